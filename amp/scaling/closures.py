"""Steps of an optimizer that computes its gradients itself, through a closure, as LBFGS does."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from amp.frontends.protocol import parameters_of


class Overflow(Exception):
    """A closure raises it to abandon the step."""


def step_or_undo(optimizer: Any, closure: Callable[[], Any]) -> Any:
    """Step, unless the closure raises `Overflow`. The weights may have moved by then, and are put back."""
    weights = [(each, each.detach().clone()) for each in parameters_of(optimizer) if each.requires_grad]
    states = {
        key: dict(state) if isinstance(state, dict) else state for key, state in optimizer.state.items()
    }
    for state in filter(lambda each: isinstance(each, dict), states.values()):
        state.update({name: copy.copy(each) for name, each in state.items() if isinstance(each, list)})
    try:
        return optimizer.step(closure)
    except Overflow:
        for parameter, values in weights:
            parameter.detach().copy_(values)
            parameter.grad = None
        optimizer.state.clear()
        optimizer.state.update(states)
        return None

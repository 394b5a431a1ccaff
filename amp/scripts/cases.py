"""From the recorded steps of a script to what `diagnose` and `tune` take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from amp.frontends.protocol import parameters_of
from amp.policy import active
from amp.scripts.calls import Calls
from amp.scripts.handover import Captured
from amp.scripts.hooks import Hooks
from amp.scripts.models import class_name, is_criterion, side_by_side
from amp.scripts.recording import Node, Result, Switches, replay, set_switches
from amp.steps.modules import ModuleStep
from amp.steps.protocol import Backward

_GAPS = (
    "A gradient flows through a tensor whose making amp could not record, such as one filled through a view. "
    "What comes before that tensor was not judged in the backward pass."
)
_NO_REGION = "The script entered no autocast region, so its models and its loss were judged as if inside one."
_SERVES = (
    "The script had run no backward pass, so it was judged as serving. If it trains later, pass --training."
)


@dataclass
class Case:
    """The calls of one step, with its loss or else its outputs."""

    step: int
    nodes: list[Node]
    losses: list[tuple[Result, Any]] = field(default_factory=list)  # with a gradient, if it is no scalar
    outputs: list[Node] = field(default_factory=list)
    switches: Switches = field(default_factory=list)  # as the backward pass found them, which may recompute


def _replay_case(calls: Calls, _: Any, case: Case, *, is_all_cast: bool) -> Any:
    """Return the case's loss, or else its outputs by the classes and functions that gave them."""
    calls.regions.replayed = active.current.get()
    given = replay(calls, case.nodes, is_all_cast=is_all_cast)
    if case.losses:
        set_switches(case.switches)
        tensors = [(given[loss.node][1][loss.path], gradient) for loss, gradient in case.losses]
        terms = [each if gradient is None else (each.float() * gradient).sum() for each, gradient in tensors]
        return functools.reduce(operator.add, terms)
    outputs: dict[str, Any] = {}
    for node in case.outputs:
        name = class_name(node.function) if node.is_module else getattr(node.function, "__name__", "result")
        outputs[f"{name}#{len(outputs) + 1}" if name in outputs else name] = given[node][0]
    return next(iter(outputs.values())) if len(outputs) == 1 else outputs


def _loose_weights(
    hooks: Hooks, nodes: list[Node], models: list[Any], optimizers: Iterable[Any]
) -> list[Any]:
    """Return the weights that the calls read and no model holds. An input may require a gradient too."""
    held = {id(each) for model in models for each in model.parameters()}
    stepped = {id(each) for optimizer in optimizers for each in parameters_of(optimizer)}
    loose = {id(each): each for node in nodes for each in node.weights if id(each) not in held}
    return [
        each
        for key, each in loose.items()
        if isinstance(each, hooks.parameter) or key in stepped or not models
    ]


def as_subject(
    calls: Calls, cases: list[Case], models: list[Any], optimizers: Iterable[Any], fault: Case | None
) -> Captured:
    """Return the step that replays the cases. `fault` is the first that was not finite, if any was."""
    if any(map(calls.hooks.frontend.is_sharded, (each for model in models for each in model.modules()))):
        raise ValueError("a step is replayed on one rank, which a sharded model cannot do; run it unsharded")
    nodes = [node for case in cases for node in case.nodes]
    has_region, trains = any(node.has_region for node in nodes), bool(cases[0].losses)
    run = functools.partial(_replay_case, calls, is_all_cast=not has_region)
    whole = side_by_side(calls.hooks, models, _loose_weights(calls.hooks, nodes, models, optimizers))
    step = ModuleStep(whole, run, Backward.TAPE if trains else Backward.INFERENCE)
    step.name = ", ".join(dict.fromkeys(class_name(each) for each in models if not is_criterion(each)))
    step.is_servable &= not has_region  # such a script is not run as after `.half()`
    first, last = cases[0].step, cases[-1].step
    steps = f"step {first}" if first == last else f"steps {first} to {last}"
    remarks = [
        f"amp ran the script, judged its {steps}, counted from 0, and ended it."
        + (f" Step {fault.step} is its first with inf or NaN." if fault else ""),
        *[_NO_REGION] * (not has_region),
        *[_SERVES] * (not (trains or fault) and calls.regions.request.inference is None),
        *[_GAPS] * (trains and any(node.has_gap for node in nodes)),
    ]
    asked = calls.regions.asked if has_region else None
    dtype, level = (None, None) if asked is None else (asked.dtype.name, asked.level)
    return Captured(step, run, cases, not trains, dtype, level, remarks)

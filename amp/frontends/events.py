"""Observers: what the dispatcher tells them about every op, forward and backward."""

from __future__ import annotations

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar

from amp.formats.recipes import Counts
from amp.frontends.protocol import attach_all
from amp.frontends.values import Source
from amp.policy import active
from amp.policy.decision import Decision
from amp.policy.policy import Policy
from amp.support.blocks import Block, Undos

Phase = Literal["forward", "backward"]


@dataclass(frozen=True, slots=True)
class Event:
    """One op that has just run. Its tensors belong to the front end: read them, never keep or change them."""

    op: str
    module: str | None  # "" in the outermost module, None outside any
    phase: Phase
    decision: Decision
    inputs: tuple[Any, ...]  # forward: the operands before any cast. Backward: the outputs' gradients
    outputs: tuple[Any, ...]  # forward: the results. Backward: the operands' gradients, None where unneeded
    call: int  # the same number in an op's forward and backward events
    policy: Policy | None = None  # that of the forward pass
    flops: int = 0  # of this phase's matrix products; 0 for other ops
    saturated: bool = False  # a saturating device clamped a value in this op or in its casts
    options: Mapping[str, Any] = field(default_factory=dict)  # settings such as `dim` (NumPy front end)
    unseen_flops: int = 0  # of products inside an op that amp cannot see into, which `flops` leaves out
    # Under a recipe, what this phase clipped and flushed in its "input", "weight" and "gradient".
    counts: Mapping[str, Counts] = field(default_factory=dict)
    # Forward: for each input, the earlier op's output that it comes from, or None. Output `i` is `(call, i)`.
    sources: tuple[Source | None, ...] = ()


Observer = Callable[[Event], None]
observers: ContextVar[tuple[Observer, ...]] = ContextVar("amp_observers", default=())
next_call = itertools.count().__next__


def ignore(event: Event) -> None:
    """Observe nothing, at little cost. As under any observer, compiled code runs eagerly."""


def follows_casts(recipients: Iterable[Observer]) -> bool:
    """Return whether an observer asks for the casts to 16 bits that a PyTorch model writes itself.

    Others get no event for them: models cast only where dtypes differ, so the events would depend on the
    policy."""
    return any(getattr(each, "follows_casts", False) for each in recipients)


def observe(observer: Observer) -> Block:
    """Send every op of this thread or task to `observer`. Run forward and backward inside the block."""
    return Block(_start_observing, observer)


def _start_observing(undos: Undos, observer: Observer) -> None:
    earlier = observers.get().count(observer)

    def stop() -> None:  # blocks may end out of order
        remaining = list(observers.get())
        if remaining.count(observer) > earlier:
            remaining.remove(observer)
        observers.set(tuple(remaining))

    undos.append(stop)
    observers.set((*observers.get(), observer))
    attach_all(undos)


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def no_interception(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that its ops are neither cast nor observed.

    It runs in a copy of the context, so there is nothing to put back that Ctrl-C could leave undone."""

    def hidden(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        observers.set(())
        active.current.set(None)
        return function(*args, **kwargs)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return contextvars.copy_context().run(hidden, *args, **kwargs)

    return run


@no_interception
def emit(event: Event, recipients: Iterable[Observer]) -> None:
    for observer in recipients:
        observer(event)

"""Observers: what each dispatcher tells them about every op, forward and backward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from amp.frontends.protocol import attach_all
from amp.policy import Decision, Policy, active


@dataclass(frozen=True, slots=True)
class Event:
    """One op that has just run. Its tensors belong to the front end: read them, never keep or change them."""

    op: str
    module: str | None  # "" in the outermost module, None outside any
    phase: Literal["forward", "backward"]
    decision: Decision
    inputs: tuple[Any, ...]  # forward: the operands before any cast. Backward: the outputs' gradients
    outputs: tuple[Any, ...]  # forward: the results. Backward: the operands' gradients, None where unneeded
    call: int  # the same number in an op's forward and backward events
    policy: Policy | None = None  # that of the forward pass
    flops: int = 0  # of this phase's matrix products; 0 for other ops
    saturated: bool = False  # a saturating device clamped a value in this op or in its casts
    options: Mapping[str, Any] = field(default_factory=dict)  # settings such as `dim` (NumPy front end)


Observer = Callable[[Event], None]
observers: ContextVar[tuple[Observer, ...]] = ContextVar("amp_observers", default=())
next_call = itertools.count().__next__


@contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Send every op of this thread or task to `observer`. Run forward and backward inside the block."""
    detach = attach_all()
    observers.set((*observers.get(), observer))
    try:
        yield
    finally:
        remaining = list(observers.get())
        if observer in remaining:
            remaining.remove(observer)
        observers.set(tuple(remaining))
        detach()


def emit(event: Event, audience: Iterable[Observer]) -> None:
    """Tell the observers. The ops that they run themselves are neither cast nor observed."""
    token = observers.set(())
    try:
        with active.resumed(None):
            for observer in audience:
                observer(event)
    finally:
        observers.reset(token)

"""The tape: a node for each op that needs a gradient, and the switch that turns recording off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from amp.frontends.numpy import writes
from amp.frontends.numpy.call import Call
from amp.policy.status import Latch
from amp.support.dtypes import Array, DType
from amp.support.resumable import wrap


class Patch(NamedTuple):
    """A gradient that is zero outside one slice. The slices of a split then fill one array between them."""

    values: Array
    key: tuple[Any, ...]
    shape: tuple[int, ...]


Backward = Callable[[Array], Sequence[Any]]  # for each operand an array, a Patch or None
Function = TypeVar("Function", bound=Callable[..., Any])


class Node:
    """One op's way back. It holds no tensor but the leaves: `backward` closes over just the arrays it
    needs."""

    __slots__ = (
        "__weakref__",
        "backward",
        "call",
        "clock",
        "dtype",
        "latch",
        "parents",
        "restore",
        "retained",
    )

    def __init__(self, call: Call, backward: Backward, parents: Sequence[Any], dtype: DType) -> None:
        self.call = call
        self.backward: Backward | None = backward
        self.parents = parents  # for each operand its node, the leaf tensor itself, or None
        self.dtype = dtype
        self.clock = writes.clock
        self.restore: Callable[[], None] | None = None  # brings back a `backward` that was dropped
        self.latch: Callable[[], Latch] | None = None  # set on the node of a scaled loss
        self.retained: Callable[[], Any] | None = None  # a weak reference to a tensor that wants `.grad`


def saved_arrays(kept: Any) -> Iterator[Array]:
    """The arrays that a node's `backward` keeps alive."""
    if isinstance(kept, np.ndarray):
        yield kept
    elif isinstance(kept, FunctionType):
        for cell in kept.__closure__ or ():
            try:
                yield from saved_arrays(cell.cell_contents)
            except ValueError:  # a variable of a branch that was not taken
                continue
    elif isinstance(kept, tuple | list | dict):
        for item in kept.values() if isinstance(kept, dict) else kept:
            yield from saved_arrays(item)


recording: ContextVar[bool] = ContextVar("amp_recording", default=True)
# Shown each new node. Recomputation uses it to drop what the node keeps.
collector: ContextVar[Callable[[Node], None] | None] = ContextVar("amp_collector", default=None)
# True while a forward pass runs for the second time, when running statistics must stand still.
replaying: ContextVar[bool] = ContextVar("amp_replaying", default=False)
_outer_modes: ContextVar[tuple[bool, ...]] = ContextVar("amp_outer_modes", default=())


class grad_mode:
    """Turn the tape on or off, as a `with` block or a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        _outer_modes.set((*_outer_modes.get(), recording.get()))
        recording.set(self._enabled)

    def __exit__(self, *_: object) -> None:
        if modes := _outer_modes.get():
            recording.set(modes[-1])
            _outer_modes.set(modes[:-1])

    def __call__(self, function: Function) -> Function:
        return wrap(function, self)


class no_grad(grad_mode):
    """Record no gradients for `amp.Tensor`s, as a `with` block or a decorator."""

    def __init__(self) -> None:
        super().__init__(False)

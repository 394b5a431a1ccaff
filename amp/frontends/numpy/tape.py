"""The tape: a node for each op that needs a gradient, and the switch that turns recording off."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from amp.frontends.numpy import writes
from amp.frontends.numpy.call import Call
from amp.policy.status import FoundInf
from amp.support.blocks import Undos, guarded_exit, undos_of
from amp.support.dtypes import DType, NDArray
from amp.support.resumable import wrap


class Patch(NamedTuple):
    """A gradient that is zero outside one slice. The gradients of a split then fill one array together."""

    values: NDArray
    key: tuple[Any, ...]
    shape: tuple[int, ...]


Backward = Callable[[NDArray], Sequence[Any]]  # for each operand an array, a Patch or None
Function = TypeVar("Function", bound=Callable[..., Any])


class Restore(NamedTuple):
    """How to get back a backward function that `recompute` dropped."""

    run: Callable[[], None]
    saved: list[NDArray]  # the arrays that the second run reads


class Node:
    """One op on the tape, with its backward function and its parents.

    It holds no tensor but the leaves: a `Saving` lists the arrays that backward needs."""

    __slots__ = (
        "__weakref__",
        "backward",
        "call",
        "clock",
        "dtype",
        "found_inf",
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
        self.restore: Restore | None = None  # brings back a `backward` that was dropped
        self.found_inf: Callable[[], FoundInf] | None = None  # set on the node of a scaled loss
        self.retained: Callable[[], Any] | None = None  # a weak reference to a tensor that wants `.grad`


@dataclass(slots=True)
class Saving:
    """A backward function with the arrays that it needs.

    It is called as `function(saved, gradient)`, and closes over no array."""

    function: Callable[[Any, NDArray], Sequence[Any]]
    saved: Sequence[Any]

    def __call__(self, gradient: NDArray) -> Sequence[Any]:
        return self.function(self.saved, gradient)


def saved_arrays(backward: Backward | None) -> list[NDArray]:
    """Return the arrays that a backward function keeps."""
    saved = backward.saved if isinstance(backward, Saving) else ()
    return [each for each in saved if isinstance(each, np.ndarray)]


recording: ContextVar[bool] = ContextVar("amp_recording", default=True)
# Called with each new node. Recomputation uses it to drop what the node keeps.
collector: ContextVar[Callable[[Node], None] | None] = ContextVar("amp_collector", default=None)
# True while a forward pass runs for the second time, when running statistics must not change.
replaying: ContextVar[bool] = ContextVar("amp_replaying", default=False)
_open_modes: ContextVar[tuple[Undos, ...]] = ContextVar("amp_open_modes", default=())


class grad_mode:
    """Turn the tape on or off, as a `with` block or a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        undos = undos_of(self)
        undos.assign(_open_modes, (*_open_modes.get(), undos))
        undos.assign(recording, self._enabled)

    @guarded_exit
    def __exit__(self, *_: object) -> None:
        if modes := _open_modes.get():
            modes[-1].run()

    def __call__(self, function: Function) -> Function:
        return wrap(function, self)


class no_grad(grad_mode):
    """Record no gradients for `amp.Tensor`s, as a `with` block or a decorator."""

    def __init__(self) -> None:
        super().__init__(False)

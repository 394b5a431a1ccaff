"""Tensors that depend on the input, and the guard on their values.

Only ops reach the graph. A value that left a tensor any other way would come back as a constant, or as a
branch taken for good, and the file would be right for the example alone. So every read of such a tensor's
array is refused unless it comes from one of the few functions known to be harmless.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from amp.export.onnx.graph import Value
from amp.frontends.numpy import interop, ops
from amp.frontends.numpy.dispatch import Op
from amp.frontends.numpy.ops.indexing import index_put, plain_key
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tensor import Tensor
from amp.policy import active
from amp.support.dtypes import NDArray

_SLOT = vars(Storage)["_array"]
_ACCESSORS = {as_array.__code__, Storage.numpy.__code__}  # their callers are the ones that read
_HARMLESS = {
    *(vars(Storage)[name].fget.__code__ for name in ("dtype", "shape", "ndim", "size")),
    *(each.__code__ for each in (Op.__call__, Storage.numel, Storage._share_with, Storage.detach)),
    *(each.__code__ for each in (Tensor.__len__, Tensor.__repr__, ops.contiguous)),
    interop._FUNCTIONS[np.squeeze].__code__,
}
current: ContextVar[Guard | None] = ContextVar("amp_onnx_guard", default=None)


def array_of(tensor: Storage) -> NDArray:
    """Past the guard."""
    array: NDArray = _SLOT.__get__(tensor)
    return array


@dataclass
class Entry:
    tensor: Tensor  # kept alive, so that its id stays its own
    value: Value
    static: bool = True  # False where the shape depends on the data
    stale: bool = False  # another view of its memory was changed in place


class Guard:
    """The input-dependent tensors of one trace."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.key: Any = None  # of the indexing op under way, which its event holds only as a copy
        self.refusal: ValueError | None = None  # kept in case the model swallows it

    def add(self, tensor: Tensor, value: Value, static: bool = True) -> None:
        tensor.__class__ = Guarded
        self.entries[id(tensor)] = Entry(tensor, value, static)

    def release(self) -> None:
        for entry in self.entries.values():
            entry.tensor.__class__ = Tensor

    def refuse(self, problem: str) -> NoReturn:
        self.refusal = ValueError(f"cannot export to ONNX: {problem}")
        raise self.refusal

    def entry(self, tensor: Any) -> Entry:
        entry = self.entries[id(tensor)]
        if entry.stale:
            self.refuse(
                "a tensor is used after a view of it was changed in place; write y = y + z, not y += z"
            )
        return entry

    def check_read(self, tensor: Tensor, frame: FrameType) -> None:
        if not self.entry(tensor).static:
            self.refuse(
                "the result of indexing with a computed mask is used further, but its shape depends on the "
                "input; use amp.where or masked_fill"
            )
        while frame.f_code in _ACCESSORS and frame.f_back is not None:
            frame = frame.f_back
        if frame.f_code in _HARMLESS:
            return
        while frame.f_globals is plain_key.__globals__ and frame.f_back is not None:
            if frame.f_code is ops.index.__code__:
                self.key = frame.f_locals["key"]
                return
            frame = frame.f_back
        while frame.f_globals.get("__name__", "").startswith("amp.") and frame.f_back is not None:
            frame = frame.f_back
        self.refuse(
            f"{frame.f_code.co_filename}, line {frame.f_lineno}, takes input-dependent values out of "
            "their tensor (.numpy(), .item(), `if`, amp.tensor, or a write into a constant), and they would "
            "be frozen. Compute with ops on tensors, such as amp.where and amp.concat"
        )

    def overwrite(self, target: Tensor, compute: Callable[[], Any]) -> Tensor:
        """A graph has no writes: the tensor now stands for the result, and its other views for nothing."""
        with active.resumed(None):  # in-place ops are never cast
            result = ops.cast(compute(), target.dtype)
        if result.shape != target.shape:
            raise ValueError(f"a result of shape {result.shape} does not fit in {target.shape}")
        for entry in self.entries.values():
            entry.stale |= np.shares_memory(array_of(entry.tensor), array_of(target))
        _SLOT.__set__(target, array_of(result))
        self.add(target, self.entries[id(result)].value)
        return target


def _guard() -> Guard:
    if (guard := current.get()) is None:
        raise ValueError("cannot export to ONNX: ops in another thread are not traced; run the model in one")
    return guard


def _updating(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: _guard().overwrite(self, lambda: function(self, other))


def _plain(part: Any) -> Any:
    return array_of(part) if isinstance(part, Guarded) else part


class Guarded(Tensor):
    """What a tensor's class is while a trace depends on it."""

    __slots__ = ()

    @property
    def _array(self) -> NDArray:  # type: ignore[override]
        _guard().check_read(self, sys._getframe(1))
        return array_of(self)

    def detach(self) -> Tensor:
        detached = super().detach()
        _guard().add(detached, _guard().entry(self).value)
        return detached

    __iadd__ = add_ = _updating(ops.add)
    __isub__ = sub_ = _updating(ops.sub)
    __imul__ = mul_ = _updating(ops.mul)
    __itruediv__ = div_ = _updating(ops.div)

    def __setitem__(self, key: Any, values: Any) -> None:
        _guard().key = key
        plain = plain_key(tuple(map(_plain, key if isinstance(key, tuple) else (key,))))
        _guard().overwrite(self, lambda: index_put(self, values, key=plain))

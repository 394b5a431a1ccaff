"""Tensors that depend on the model's input, and the checks that keep their values from being frozen.

Only ops reach the graph. A value that left a tensor any other way would come back as a constant, or as a
branch taken for good, and the file would be right for the example alone. Every such way out goes through
`Tensor.numpy`, which a `TracedTensor` refuses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import numpy as np

from amp.export.onnx.graph import Value
from amp.frontends.numpy import dispatch, ops
from amp.frontends.numpy.ops.indexing import index_put, plain_key
from amp.frontends.numpy.tensor import Tensor
from amp.policy import active
from amp.support.dtypes import NDArray
from amp.support.messages import source_lines

_FROZEN = (
    "input-dependent values are taken out of their tensor (.numpy(), .item(), `if`, amp.tensor, or a write "
    "into a constant), and they would be frozen. Use ops on tensors, such as amp.where and amp.concat"
)


def _users_line() -> str:
    return next(iter(source_lines()), "the model")


class Guard:
    """Keeps track of the input-dependent tensors of one export."""

    def __init__(self) -> None:
        self.tensors: list[TracedTensor] = []
        self._replacements: dict[int, TracedTensor] = {}  # by the id of an op's result
        # By the id of each copy made for an index key: the copy, its graph value and the user's line.
        self._index_copies: dict[int, tuple[NDArray, Value, str]] = {}
        self._refusal: ValueError | None = None  # kept in case the model catches it

    def refuse(self, problem: str, line: str | None = None) -> NoReturn:
        """Raise the error that ends the export, naming the line of the user's code."""
        self._refusal = ValueError(f"cannot export to ONNX: at {line or _users_line()}, {problem}")
        raise self._refusal

    def trace_result(self, result: Tensor, value: Value, has_fixed_shape: bool) -> None:
        """Arrange for the model to get a traced tensor in place of the result of the op that just ran."""
        self._replacements[id(result)] = TracedTensor(result.numpy(), self, value, has_fixed_shape)

    def replace_result(self, result: Any) -> Any:
        """Return what the model gets for an op's result. The dispatcher calls this after its observers."""
        return self._replacements.pop(id(result), result)

    def note_index_copy(self, copy: NDArray, value: Value) -> None:
        self._index_copies[id(copy)] = copy, value, _users_line()

    def take_traced_indices(self, key: tuple[Any, ...]) -> dict[int, Value]:
        """Return the graph values of the parts of an op's index key that depend on the input, by position."""
        copies = self._index_copies
        return {place: copies.pop(id(part))[1] for place, part in enumerate(key) if id(part) in copies}

    def require_nothing_frozen(self) -> None:
        """Raise if the model caught a refusal, or used a traced index for something that is no op."""
        if self._refusal is not None:
            raise self._refusal
        for _, _, line in self._index_copies.values():
            self.refuse(_FROZEN, line)

    def release(self) -> None:
        """Let any traced tensor that the model has kept behave as an ordinary one."""
        for tensor in self.tensors:
            tensor.guard = None
            del tensor.value


def is_traced(value: Any) -> TypeGuard[TracedTensor]:
    return isinstance(value, TracedTensor) and value.guard is not None


def _in_place(op: Callable[[Any, Any], Any], ordinary: Callable[[Any, Any], Any]) -> Any:
    """Return a method that traces `op` as an in-place update, and is `ordinary` once the export is over."""
    return lambda self, other: self._rebind(lambda: op(self, other)) if self.guard else ordinary(self, other)


class TracedTensor(Tensor):
    """A tensor that stands for a value of the graph. Ops can use it, but nothing can read its values."""

    __slots__ = ("_example", "guard", "has_fixed_shape", "is_stale", "value")

    def __init__(self, example: NDArray, guard: Guard, value: Value, has_fixed_shape: bool = True) -> None:
        super().__init__(example)
        self.guard: Guard | None = guard
        self.value = value
        self.has_fixed_shape = has_fixed_shape
        self.is_stale = False  # whether another view of its memory was changed in place
        guard.tensors.append(self)

    def graph_value(self) -> Value:
        """Return the value of the graph that the tensor stands for, or refuse if that is out of date."""
        if self.guard is not None and self.is_stale:
            self.guard.refuse(
                "a tensor is used after a view of it was changed in place; write y = y + z, not y += z"
            )
        return self.value

    @property
    def _array(self) -> NDArray:
        """The example's values, as the dispatcher and properties such as `shape` read them."""
        if (guard := self.guard) is not None:
            if dispatch.replace_result.get() != guard.replace_result:
                guard.refuse("ops in another thread are not traced; run the model in one")
            self.graph_value()
            if not self.has_fixed_shape:
                guard.refuse(
                    "the result of indexing with a computed mask is used further, but its shape depends on "
                    "the input; use amp.where or masked_fill"
                )
        return self._example

    @_array.setter
    def _array(self, array: NDArray) -> None:
        self._example = array

    def numpy(self) -> NDArray:
        if self.guard is not None:
            self.guard.refuse(_FROZEN)
        return self._example

    def _copy_as_index(self) -> NDArray:
        copy = np.array(self._array)
        if self.guard is not None and copy.size:
            self.guard.note_index_copy(copy, self.value)
        return copy

    def detach(self) -> Tensor:
        return TracedTensor(self._array, self.guard, self.value) if self.guard else super().detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.numpy(),), self.__getstate__()

    def _rebind(self, compute: Callable[[], Any]) -> Tensor:
        """Make the tensor stand for a new result, since a graph has no writes. Its other views go stale."""
        assert self.guard is not None
        with active.resumed(None):  # in-place ops are never cast
            result = ops.cast(compute(), self.dtype)
        if result.shape != self.shape:
            raise ValueError(f"a result of shape {result.shape} does not fit in {self.shape}")
        for other in self.guard.tensors:
            other.is_stale |= np.shares_memory(other._example, self._example)
        self._example, self.value, self.is_stale = result._example, result.value, False
        return self

    __iadd__ = add_ = _in_place(ops.add, Tensor.add_)
    __isub__ = sub_ = _in_place(ops.sub, Tensor.sub_)
    __imul__ = mul_ = _in_place(ops.mul, Tensor.mul_)
    __itruediv__ = div_ = _in_place(ops.div, Tensor.div_)

    def __setitem__(self, key: Any, values: Any) -> None:
        if self.guard is None:
            super().__setitem__(key, values)
        else:
            self._rebind(lambda: index_put(self, values, key=plain_key(key)))

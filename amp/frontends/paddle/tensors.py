"""Paddle's tensors as NumPy arrays and back, with no copy on a CPU, and changes to their storage."""

from __future__ import annotations

import ctypes
import sys
import types
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from amp import kernels
from amp.frontends.protocol import Undo
from amp.frontends.values import Place
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, LOW, DType, NDArray

RAW: Any = types.SimpleNamespace(**vars(paddle._C_ops))  # the built-ins as they were before amp wrapped them
PADDLE_FLOATS = {
    FLOAT16: paddle.float16,
    BFLOAT16: paddle.bfloat16,
    FLOAT32: paddle.float32,
    FLOAT64: paddle.float64,
}
FLOATS_BY_ID = {id(theirs): ours for ours, theirs in PADDLE_FLOATS.items()}  # Paddle's dtypes hash slowly
_CPU = paddle.CPUPlace()
_BASE, _OWNER = "amp_base", "amp_owner"  # attributes of tensors
# Where Paddle's name for a type of device is not amp's. PyTorch's `xpu` is Intel's GPU.
_DEVICE_TYPES = {"gpu": "cuda", "xpu": "kunlun"}


def dtype_of(tensor: Tensor) -> DType:
    return FLOATS_BY_ID.get(id(tensor.dtype)) or np.dtype(str(tensor.dtype).rpartition(".")[2])


def as_location(device: str) -> str:
    """Return amp's name for one of Paddle's devices."""
    kind, colon, index = device.partition(":")
    return _DEVICE_TYPES.get(kind, kind) + colon + index


def location_of(tensor: Tensor) -> str:
    return as_location(tensor._place_str.removeprefix("Place(").removesuffix(")"))


def is_on_host(tensor: Tensor) -> bool:
    """Return whether it is a plain tensor on the CPU, whose memory amp's kernels can read."""
    return bool(tensor.is_dense() and tensor.place.is_cpu_place())


def view_of(tensor: Tensor) -> Tensor:
    """Return a view off the tape that keeps the memory alive, whatever is done to the tensor.

    `detach()` would not: `p.grad = None` empties the gradient for all who hold it."""
    return RAW.transpose(tensor.detach(), list(range(tensor.ndim))) if tensor.is_dense() else tensor.detach()


class _Memory(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A buffer from a tensor's first element on, which keeps the tensor alive. An array's shape bounds it."""

    tensor: Tensor


def array_of(tensor: Tensor) -> NDArray:
    """Return an array on the memory of a tensor that is on the host."""
    shape, dtype = tuple(tensor.shape), dtype_of(tensor)
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = _Memory.from_address(tensor.data_ptr())
    memory.tensor = view_of(tensor)
    return np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in tensor.strides])


def tensor_of(array: NDArray) -> Tensor:
    """Return a tensor on the array's memory, or on a copy if that has gaps."""
    if array.flags.c_contiguous:
        tensor = Tensor.__new__(Tensor)  # Paddle's Python around the constructor takes longer than that
        bits = array.view(np.uint16) if array.dtype == BFLOAT16 else array
        paddle.original_init(tensor, value=bits, place=_CPU, zero_copy=True)
        return tensor
    order = np.argsort(array.strides, kind="stable")[::-1]
    return RAW.transpose(tensor_of(kernels.contiguous(array.transpose(order))), np.argsort(order).tolist())


def stored_values(tensor: Tensor) -> Tensor:
    """Return the tensor, or for the gradient of a sparse embedding the rows that it holds."""
    return tensor._get_tensor_from_selected_rows() if tensor.is_selected_rows() else tensor


def to_numpy(tensor: Tensor) -> NDArray:
    if is_on_host(tensor):
        return array_of(tensor)
    if tensor.is_selected_rows():
        rows = to_numpy(stored_values(tensor))
        whole = np.zeros((tensor.get_selected_rows().height(), *rows.shape[1:]), rows.dtype)
        np.add.at(whole, tensor.rows(), rows)
        return whole
    array: NDArray = (tensor.to_dense() if tensor.is_sparse() else tensor).numpy().view(dtype_of(tensor))
    return array


def from_numpy(array: NDArray, like: Tensor | None = None) -> Tensor:
    tensor = tensor_of(np.require(array, None, ["A", "W"]))
    return tensor if like is None or like.place.is_cpu_place() else tensor._copy_to(like.place, True)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """Return the values in a float dtype, off the tape. Paddle's own cast to fp16 is wrong on a CPU."""
    if is_on_host(tensor):
        return tensor_of(kernels.cast(array_of(tensor), dtype))
    return RAW.cast(tensor.detach(), PADDLE_FLOATS[dtype])


def is_low(tensor: Tensor) -> bool:
    return FLOATS_BY_ID.get(id(tensor.dtype)) in LOW


class _Owner:
    """Stands for the memory of a tensor and its views, which must not keep its tape alive."""


def owner_of(tensor: Tensor) -> _Owner:
    """It stays the same when a leaf joins the tape, as the result of a `PyLayer` does."""
    owner: _Owner = vars(tensor).setdefault(_OWNER, _Owner())
    return owner


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the leaf that a tensor is or views, if any."""
    return vars(tensor).get(_BASE, tensor if tensor.is_leaf else None)


def note_alias(alias: Tensor, tensor: Tensor) -> None:
    vars(alias)[_OWNER] = owner_of(tensor)


def note_view(view: Tensor, tensor: Tensor) -> None:
    if view is not tensor:
        vars(view).update({_BASE: base_of(tensor), _OWNER: owner_of(tensor)})


def locate(tensor: Any) -> Place | None:
    if not (isinstance(tensor, Tensor) and tensor.is_dense() and (start := tensor.data_ptr())):
        return None
    shape, strides = tuple(tensor.shape), tuple(tensor.strides)
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return Place(owner_of(tensor), start, start + (last + 1) * tensor.element_size(), (shape, strides))


def store(tensor: Tensor, values: Tensor) -> None:
    """Give the tensor the memory and the dtype of `values`. It stays the same object, and the same leaf."""
    values._share_underline_tensor_to(tensor)


def set_gradient_aside(tensor: Tensor) -> Undo:
    """Take a leaf's gradient away, until the result is called."""
    earlier = None if tensor.grad is None else view_of(tensor.grad)
    tensor.clear_gradient(False)

    def undo() -> None:
        tensor.clear_gradient(False)
        if earlier is not None:
            tensor.grad_ = earlier.detach()

    return undo


def substitute(tensor: Tensor, values: Tensor) -> Undo:
    earlier, put_gradient_back = tensor.detach(), set_gradient_aside(tensor)
    store(tensor, values)

    def undo() -> None:
        store(tensor, earlier)
        put_gradient_back()

    return undo


def isolate(tensor: Tensor) -> Undo:
    if tensor.is_leaf:
        return set_gradient_aside(tensor)
    stops, tensor.stop_gradient = tensor.stop_gradient, True
    return lambda: setattr(tensor, "stop_gradient", stops)


class Backup(NamedTuple):
    """A copy of a tensor's values."""

    tensor: Tensor
    memory: Tensor
    saved: NDArray

    @classmethod
    def of(cls, tensor: Tensor) -> Backup | None:
        has_values = tensor.is_dense() and tensor._is_initialized()
        return cls(tensor, view_of(tensor), to_numpy(tensor).copy()) if has_values else None

    def has_changed(self) -> bool:
        has_moved = self.tensor.data_ptr() != self.memory.data_ptr() or self.tensor.shape != self.memory.shape
        return has_moved or to_numpy(self.tensor).tobytes() != self.saved.tobytes()

    def write_back(self) -> None:
        if is_on_host(self.memory):
            np.copyto(array_of(self.memory), self.saved)
        else:
            self.memory.copy_(from_numpy(self.saved), True)
        store(self.tensor, view_of(self.memory))

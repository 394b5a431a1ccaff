"""`Tensor`: an array whose operators and methods go through the policy and the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import in_place, interop, ops, tape
from amp.frontends.numpy.storage import Storage, as_array
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, as_dtype


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


def _converter(dtype: DType) -> Callable[[Any], Any]:
    return lambda self: ops.cast(self, dtype)


class Tensor(Storage):
    """Wraps an array without copying it. Methods follow PyTorch, and take NumPy's `axis` and `keepdims`
    too."""

    __slots__ = ()

    def __repr__(self) -> str:
        values = np.array2string(self._array, separator=", ", prefix="tensor(")
        return f"tensor({values}, dtype={self.dtype}{', requires_grad=True' * self._requires_grad})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer tensor is an index, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._requires_grad and tape.recording.get():
            raise TypeError(
                "converting this tensor to an array would silently drop its gradient; call .numpy()"
            )
        return np.array(self._array, dtype, copy=copy)

    __array_ufunc__ = interop.call_ufunc
    __array_function__ = interop.call_function
    __hash__ = Storage.__hash__

    __add__, __radd__ = ops.add, _swapped(ops.add)
    __sub__, __rsub__ = ops.sub, _swapped(ops.sub)
    __mul__, __rmul__ = ops.mul, _swapped(ops.mul)
    __truediv__, __rtruediv__ = ops.div, ops.divide_into
    __pow__, __rpow__ = ops.pow, _swapped(ops.pow)
    __matmul__, __rmatmul__ = ops.matmul, _swapped(ops.matmul)
    __neg__, __abs__, __getitem__ = ops.neg, ops.abs, ops.index
    __lt__, __le__, __gt__, __ge__ = ops.lt, ops.le, ops.gt, ops.ge
    __and__ = __rand__ = ops.logical_and
    __or__ = __ror__ = ops.logical_or
    __invert__ = ops.logical_not

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.eq(self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.ne(self, other)

    __iadd__ = add_ = in_place.updating(ops.add)
    __isub__ = sub_ = in_place.updating(ops.sub)
    __imul__ = mul_ = in_place.updating(ops.mul)
    __itruediv__ = div_ = in_place.updating(ops.div)
    __setitem__, copy_, fill_, zero_ = in_place.set_item, in_place.assign, in_place.assign, in_place.clear

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Any) -> None:
        in_place.replace(self, values)

    @property
    def T(self) -> Any:
        return ops.transpose(self)

    @property
    def mT(self) -> Any:
        return ops.transpose(self, -1, -2)

    def dim(self) -> int:
        return self.ndim

    def type_as(self, other: Any) -> Any:
        return ops.cast(self, other.dtype)

    add, sub, mul, div, pow, matmul = ops.add, ops.sub, ops.mul, ops.div, ops.pow, ops.matmul
    neg, abs, square, sqrt, rsqrt, reciprocal = (
        ops.neg,
        ops.abs,
        ops.square,
        ops.sqrt,
        ops.rsqrt,
        ops.reciprocal,
    )
    exp, expm1, log, log1p, log2, log10 = ops.exp, ops.expm1, ops.log, ops.log1p, ops.log2, ops.log10
    sin, cos, tan, sinh, cosh, tanh, erf = ops.sin, ops.cos, ops.tan, ops.sinh, ops.cosh, ops.tanh, ops.erf
    sigmoid, relu, softmax, log_softmax = ops.sigmoid, ops.relu, ops.softmax, ops.log_softmax
    clip, clamp, masked_fill, gather, scatter = ops.clip, ops.clip, ops.masked_fill, ops.gather, ops.scatter
    sum, mean, var, std, prod, cumsum = ops.sum, ops.mean, ops.var, ops.std, ops.prod, ops.cumsum
    max, min, amax, amin, argmax, argmin = ops.max, ops.min, ops.max, ops.min, ops.argmax, ops.argmin
    norm, logsumexp, all, any = ops.norm, ops.logsumexp, ops.all, ops.any
    reshape, view, flatten, squeeze, unsqueeze = (
        ops.reshape,
        ops.reshape,
        ops.flatten,
        ops.squeeze,
        ops.unsqueeze,
    )
    transpose, swapaxes, permute, expand = ops.transpose, ops.transpose, ops.permute, ops.expand
    split, chunk, unbind, clone, contiguous = ops.split, ops.chunk, ops.unbind, ops.clone, ops.contiguous
    lt, le, gt, ge, eq, ne = ops.lt, ops.le, ops.gt, ops.ge, ops.eq, ops.ne
    astype = to = ops.cast
    half, bfloat16, double = _converter(FLOAT16), _converter(BFLOAT16), _converter(FLOAT64)
    long, float = _converter(np.dtype(np.int64)), _converter(FLOAT32)


Storage._result_type = Tensor


class Parameter(Tensor):
    """A tensor that a module owns and an optimizer updates."""

    master: Array | None = None  # the fp32 copy that `decorate` makes before rounding
    master_grad = False

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(np.array(as_array(data), order="C"), requires_grad)

    def _gradient_dtype(self) -> DType:
        return FLOAT32 if self.master_grad else self.dtype

    def exact(self) -> Array:
        """The master copy where the 16-bit weight is still its rounding, and the weight elsewhere."""
        if self.master is None:
            return self._array
        return np.where(
            kernels.cast(self.master, self.dtype) == self._array, self.master, self._array.astype(FLOAT32)
        )


def tensor(array: Any, requires_grad: bool = False, *, dtype: object = None) -> Tensor:
    """A tensor with a copy of the values. Arrays keep their dtype, and Python floats become fp32."""
    if isinstance(requires_grad, type | np.dtype | str):
        raise TypeError(f"the second argument is requires_grad, not {requires_grad!r}; pass dtype= by name")
    if dtype is None:
        return Tensor(np.array(as_array(array)), requires_grad)
    return Tensor(
        np.array(array.numpy() if isinstance(array, Tensor) else array, as_dtype(dtype)), requires_grad
    )

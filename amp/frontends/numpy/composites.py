"""NumPy's functions on tensors that are built from several ops, and so need no gradient of their own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp.frontends.numpy import ops
from amp.frontends.numpy.ops.common import along, array_like, axis_of, shape_of
from amp.frontends.numpy.storage import Storage, as_array
from amp.primitives.base import widened
from amp.support.dtypes import NDArray


def values_of(nest: Any) -> Any:
    """Tensors as plain arrays, in fp32 if they were 16 bits, for what has no gradient."""
    if isinstance(nest, list | tuple):
        return type(nest)(map(values_of, nest))
    return widened(nest.numpy()) if isinstance(nest, Storage) else nest


def _numbered(x: Any, start: int = 1) -> NDArray:
    shape = shape_of(x)
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def _picked(flat: Any, numbers: Any) -> Any:
    """Numbers count from 1, and 0 stands for a zero."""
    picked = ops.index(flat, np.maximum(np.asarray(numbers) - 1, 0))
    return picked if np.all(numbers) else ops.where(numbers > 0, picked, 0)


def selecting(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that only picks values or zeros: NumPy runs it on their numbers, and one op fetches."""
    return lambda a, *args, **kwargs: _picked(
        ops.reshape(a, -1),
        function(_numbered(a), *values_of(args), **{k: values_of(v) for k, v in kwargs.items()}),
    )


def joining(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same, for a function of a sequence of arrays."""

    def join(arrays: Any) -> Any:
        flat = [ops.reshape(each, -1) for each in arrays]
        starts = itertools.accumulate((each.size for each in flat), initial=1)
        return _picked(ops.concat(flat), function(list(map(_numbered, arrays, starts))))

    return join


def splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
        axis = axis_of(ary, axis)
        pieces = function(np.arange(ary.shape[axis]), values_of(indices_or_sections))
        spans = (slice(piece[0], piece[-1] + 1) if piece.size else slice(0) for piece in pieces)
        return [ops.index(ary, along(axis, span)) for span in spans]

    return split


def sort(a: Any, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = (ops.reshape(a, -1), 0) if axis is None else (a, axis)
    return ops.gather(a, axis, np.argsort(values_of(a), axis, kind, stable=stable))


def take(a: Any, indices: Any, axis: int | None = None, *, mode: Any = "raise") -> Any:
    a, axis = (ops.reshape(a, -1), 0) if axis is None else (a, axis_of(a, axis))
    return ops.index(a, along(axis, np.arange(shape_of(a)[axis]).take(values_of(indices), mode=mode)))


def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap") or np.ndim(constant_values):
        raise TypeError(
            "np.pad on an amp.Tensor repeats its values or adds one constant; call it on .numpy()"
        )
    numbers = np.pad(_numbered(array), pad_width, mode)  # type: ignore[call-overload]
    padded = _picked(ops.reshape(array, -1), numbers)
    return ops.where(numbers > 0, padded, constant_values) if constant_values else padded


def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    if axis is None:
        return ops.concat([ops.reshape(arr, -1), ops.reshape(values, -1)])
    return ops.concat([arr, values], axis)


def tensordot(a: Any, b: Any, axes: Any = 2, *, multiply: Callable[..., Any] = ops.matmul) -> Any:
    """As one product of two matrices. `Array` runs it too."""
    a, b = array_like(a), array_like(b)
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    summed = [a.shape[axis] for axis in a_axes]
    if summed != [b.shape[axis] for axis in b_axes]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned on axes {a_axes} and {b_axes}")
    a_kept = [axis for axis in range(a.ndim) if axis not in a_axes]
    b_kept = [axis for axis in range(b.ndim) if axis not in b_axes]
    rows, columns = [a.shape[axis] for axis in a_kept], [b.shape[axis] for axis in b_kept]
    left = np.transpose(a, (*a_kept, *a_axes)).reshape(math.prod(rows), math.prod(summed))
    right = np.transpose(b, (*b_axes, *b_kept)).reshape(math.prod(summed), math.prod(columns))
    return multiply(left, right).reshape((*rows, *columns))


def dot(a: Any, b: Any) -> Any:
    """The product that `np.dot` computes."""
    if not shape_of(a) or not shape_of(b):
        return ops.mul(a, b)
    return ops.matmul(a, b) if len(shape_of(b)) <= 2 else tensordot(a, b, (-1, -2))


def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if shape_of(a) and shape_of(b) else ops.mul(a, b)


def outer(a: Any, b: Any) -> Any:
    return ops.mul(ops.reshape(a, -1, 1), ops.reshape(b, 1, -1))


def kron(a: Any, b: Any) -> Any:
    left = np.kron(_numbered(a), np.ones(shape_of(b), int))
    right = np.kron(np.ones(shape_of(a), int), _numbered(b))
    return ops.mul(_picked(ops.reshape(a, -1), left), _picked(ops.reshape(b, -1), right))


def diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    if n < 0:
        raise ValueError(f"the order of np.diff must not be negative, and is {n}")
    axis = axis_of(a, axis)
    for _ in range(n):
        a = ops.sub(ops.index(a, along(axis, slice(1, None))), ops.index(a, along(axis, slice(-1))))
    return a


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return ops.mean(a, axis, keepdims)
    if shape_of(weights) != shape_of(a):
        if not isinstance(axis, int) or shape_of(weights) != (shape_of(a)[axis],):
            raise ValueError(
                f"weights of shape {shape_of(weights)} fit neither {shape_of(a)} nor one axis= of it"
            )
        weights = ops.expand(
            ops.reshape(weights, -1, *[1] * (len(shape_of(a)) - 1 - axis_of(a, axis))), shape_of(a)
        )
    return ops.div(ops.sum(ops.mul(a, weights), axis, keepdims), ops.sum(weights, axis, keepdims))


def logaddexp(a: Any, b: Any) -> Any:
    shape = np.broadcast_shapes(shape_of(a), shape_of(b))
    return ops.logsumexp(ops.stack([ops.expand(a, shape), ops.expand(b, shape)]), 0)


def stepwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function such as `floor`, whose slope is zero wherever it has one."""
    return lambda a: a._wrap(np.asarray(function(values_of(a))).astype(as_array(a).dtype))

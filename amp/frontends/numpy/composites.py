"""NumPy's functions on tensors, written with ops so that they need no gradient of their own.

A function here has the name and the arguments of NumPy's, or else builds one that does.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.frontends.numpy import ops
from amp.frontends.numpy.ops.common import along, axis_of, shape_of
from amp.frontends.numpy.storage import Storage, as_array, map_arrays
from amp.primitives.base import widened
from amp.support.dtypes import NDArray


def values_of(arguments: Any) -> Any:
    """Return the arguments with each tensor as a plain array off the tape, in fp32 if it was 16 bits."""
    return map_arrays(lambda tensor: widened(tensor.numpy()), arguments, Storage)


def without_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs in NumPy on the values of its tensors."""
    return lambda *args, **kwargs: function(*values_of(args), **{k: values_of(v) for k, v in kwargs.items()})


def _element_numbers(x: Any, start: int = 1) -> NDArray:
    """Return an array of the shape of `x` that numbers its elements from `start`."""
    shape = shape_of(x)
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def _fetch_by_number(flat: Any, numbers: Any) -> Any:
    """Return the elements of `flat` with these numbers, which count from 1. The number 0 gives a zero."""
    picked = ops.index(flat, np.maximum(np.asarray(numbers) - 1, 0))
    return picked if np.all(numbers) else ops.where(numbers > 0, picked, 0)


def selecting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that only picks values or zeros as one indexing op.

    NumPy runs the function on the elements' numbers, and the op fetches those elements."""
    on_values = without_gradient(function)
    return lambda a, *args, **kwargs: _fetch_by_number(
        ops.reshape(a, -1), on_values(_element_numbers(a), *args, **kwargs)
    )


def joining(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that joins a sequence of arrays as a concat and one indexing op."""

    def join(arrays: Any) -> Any:
        flat = [ops.reshape(each, -1) for each in arrays]
        starts = itertools.accumulate((each.size for each in flat), initial=1)
        return _fetch_by_number(ops.concat(flat), function(list(map(_element_numbers, arrays, starts))))

    return join


def splitting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `np.split` or `np.array_split` as one slice for each piece."""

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
    numbers = np.pad(_element_numbers(array), pad_width, mode)  # type: ignore[call-overload]
    padded = _fetch_by_number(ops.reshape(array, -1), numbers)
    return ops.where(numbers > 0, padded, constant_values) if constant_values else padded


def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    if axis is None:
        return ops.concat([ops.reshape(arr, -1), ops.reshape(values, -1)])
    return ops.concat([arr, values], axis)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and np.size(range(x.ndim) if axis is None else axis) > 1:
        raise TypeError(
            "np.linalg.norm on tensors has no matrix norm but Frobenius's; pass axis= for a vector norm"
        )
    return ops.norm(x, 2 if ord is None else ord, axis, keepdims)


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    """Gather along an axis, broadcasting the others and counting negative indices from the end."""
    shape = shape_of(arr)
    given = shape_of(indices)
    axis = axis_of(arr, axis)
    if len(given) != len(shape):
        raise ValueError(f"indices of shape {given} need as many axes as the array of shape {shape}")
    others = np.broadcast_shapes(*((*each[:axis], 1, *each[axis + 1 :]) for each in (shape, given)))

    def spread(x: Any, own: tuple[int, ...]) -> Any:
        full = (*others[:axis], own[axis], *others[axis + 1 :])
        return x if own == full else ops.expand(x, full)

    from_start = ops.where(ops.lt(indices, 0), ops.add(indices, np.int64(shape[axis])), indices)
    return ops.gather(spread(arr, shape), axis, spread(from_start, given))


def with_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reduction op with NumPy's `axis` and `keepdims` arguments."""
    return lambda a, axis=None, *, keepdims=False: function(a, axis, keepdims)


def with_axis_and_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reduction op with the arguments of `np.sum`."""
    return lambda a, axis=None, dtype=None, *, keepdims=False: function(a, axis, keepdims, dtype=dtype)


def with_axis_and_ddof(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a reduction op with the arguments of `np.var`."""
    return lambda a, axis=None, *, ddof=0, keepdims=False: function(a, axis, keepdims, correction=ddof)


def permuting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that reorders axes as a permute op.

    NumPy works out the order on an empty array whose sizes number the axes."""
    return lambda a, *args, **kwargs: ops.permute(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)


def reshaping(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that only adds or drops axes as a reshape. NumPy finds the shape on a stand-in."""
    if "axis" not in inspect.signature(function).parameters:
        return lambda a: ops.reshape(a, function(np.broadcast_to(0, a.shape)).shape)
    return lambda a, axis=None: ops.reshape(a, function(np.broadcast_to(0, a.shape), axis).shape)


def cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
    return ops.cumsum(a, axis, dtype=dtype)


def peak_to_peak(a: Any, axis: Any, keepdims: bool) -> Any:
    return ops.sub(ops.max(a, axis, keepdims), ops.min(a, axis, keepdims))


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return ops.sum(np.diagonal(a, offset, axis1, axis2), -1)


def concatenate(arrays: Any, axis: int | None = 0) -> Any:
    return ops.concat([np.ravel(each) for each in arrays]) if axis is None else ops.concat(arrays, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections, min(1, ary.ndim - 1))


def vsplit(ary: Any, indices_or_sections: Any) -> Any:
    return np.split(ary, indices_or_sections)


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    return a._wrap(np.full(a.shape, fill_value, dtype or a.dtype))


def outer(a: Any, b: Any) -> Any:
    return ops.mul(ops.reshape(a, -1, 1), ops.reshape(b, 1, -1))


def kron(a: Any, b: Any) -> Any:
    left = np.kron(_element_numbers(a), np.ones(shape_of(b), int))
    right = np.kron(np.ones(shape_of(a), int), _element_numbers(b))
    return ops.mul(_fetch_by_number(ops.reshape(a, -1), left), _fetch_by_number(ops.reshape(b, -1), right))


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


def piecewise_constant(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function such as `floor` for tensors. Its slope is zero, so its result is off the tape."""
    return lambda a: a._wrap(np.asarray(function(values_of(a))).astype(as_array(a).dtype))

"""Ops that rearrange values: views, casts, joins and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Dims, Result, along, array_like, axes_of, axis_of, shape_of
from amp.frontends.numpy.ops.indexing import index
from amp.frontends.numpy.storage import as_array
from amp.kernels import memory
from amp.policy import active
from amp.support.dtypes import FLOATS, DType, NDArray, as_dtype


def _as_tuple(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the sizes or axes of a call, so that `f(2, 3)` and `f((2, 3))` mean the same."""
    return tuple(arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments)


@op("cast", view=True)
def _cast(call: Call, x: NDArray, to: DType) -> Result:
    return kernels.cast(x, to), (lambda gradient: (gradient,)) if to in FLOATS else None


def cast(array: Any, dtype: object) -> Any:
    """Return the values in `dtype`, rounded to nearest even, or the array itself if it has that dtype."""
    if type(array) is np.ndarray and active.current.get() is None and not events.observers.get():
        return kernels.cast(as_array(array), as_dtype(dtype))  # no device, tape or observer is concerned
    array = np.asarray(array) if isinstance(array, float) else array_like(array)
    to = as_dtype(dtype)
    return array if array.dtype == to else _cast(array, to=to)


@op("copy", view=True)
def _copy(call: Call, x: NDArray) -> Result:
    return kernels.copy(x), lambda gradient: (gradient,)


def clone(x: Any) -> Any:
    """Return a copy in new memory, which gradients flow through."""
    return _copy(x)


def contiguous(x: Any) -> Any:
    """Return the tensor itself if its elements lie in C order, else a copy in which they do."""
    return x if x._array.flags.c_contiguous else _copy(x)


@op("reshape", view=True)
def _reshape(call: Call, x: NDArray, shape: tuple[int, ...]) -> Result:
    original = x.shape
    return kernels.reshape(x, shape), lambda gradient: (kernels.reshape(gradient, original),)


def reshape(x: Any, *shape: Any) -> Any:
    """Return the same elements in another shape, as a view where possible. One size may be -1."""
    return _reshape(array_like(x), shape=_as_tuple(shape))


def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    """Merge the axes from `start_dim` to `end_dim`, both included, into one."""
    shape = shape_of(x)
    if not shape:
        return reshape(x, 1)
    start = axis_of(x, start_dim)
    stop = axis_of(x, end_dim) + 1
    if start >= stop:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}; swap them")
    return reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def squeeze(x: Any, dim: Dims = None) -> Any:
    """Drop the axes of size 1: all of them, or those among `dim`."""
    axes = axes_of(x, dim)
    return reshape(x, [size for axis, size in enumerate(shape_of(x)) if size != 1 or axis not in axes])


def unsqueeze(x: Any, dim: int) -> Any:
    """Insert an axis of size 1 at `dim`."""
    return reshape(x, np.expand_dims(np.broadcast_to(0, shape_of(x)), dim).shape)


@op("transpose", view=True)
def _permute(call: Call, x: NDArray, dims: tuple[int, ...]) -> Result:
    return x.transpose(dims), lambda gradient: (
        gradient.transpose([dims.index(i) for i in range(len(dims))]),
    )


def permute(x: Any, *dims: Any) -> Any:
    """Return a view with the axes in the order `dims`."""
    return _permute(x, dims=tuple(axis_of(x, dim) for dim in _as_tuple(dims)))


def transpose(x: Any, *dims: Any) -> Any:
    """Swap two axes, as in PyTorch. Any other arguments are an order of axes, as in NumPy."""
    order = list(range(len(shape_of(x))))
    if len(dims) != 2:
        return permute(x, *dims) if dims else permute(x, order[::-1])
    first, second = axis_of(x, dims[0]), axis_of(x, dims[1])
    order[first], order[second] = second, first
    return _permute(x, dims=tuple(order))


@op("expand", view=True)
def _expand(call: Call, x: NDArray, shape: tuple[int, ...]) -> Result:
    original, dtype = x.shape, x.dtype
    return np.broadcast_to(x, shape), lambda gradient: (kernels.sum_to(gradient, original, dtype),)


def expand(x: Any, *shape: Any) -> Any:
    """Broadcast to `shape`, where -1 keeps a size."""
    wanted = _as_tuple(shape)
    current = (1,) * len(wanted) + shape_of(x)
    return _expand(
        array_like(x), shape=tuple(current[i - len(wanted)] if n == -1 else n for i, n in enumerate(wanted))
    )


def split(x: Any, size: int | Sequence[int], dim: int = 0) -> tuple[Any, ...]:
    """Return pieces of `size` elements along `dim`, or of each size in a list, as in PyTorch."""
    axis = axis_of(x, dim)
    length = shape_of(x)[axis]
    if min(size, default=0) < 0 or sum(size) != length if isinstance(size, Sequence) else size < 1:
        raise ValueError(f"cannot split a length of {length} into pieces of {size}")
    edges = (
        [0, *itertools.accumulate(size)]
        if isinstance(size, Sequence)
        else [*range(0, max(1, length), size), length]
    )
    return tuple(index(x, along(axis, slice(start, stop))) for start, stop in itertools.pairwise(edges))


def chunk(x: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    """Return at most `chunks` pieces along `dim`, all of one size but the last."""
    if chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}")
    return split(x, max(1, -(-shape_of(x)[axis_of(x, dim)] // chunks)), dim)


def unbind(x: Any, dim: int = 0) -> tuple[Any, ...]:
    """Return the slices along `dim`, each without that axis."""
    axis = axis_of(x, dim)
    return tuple(index(x, along(axis, i)) for i in range(shape_of(x)[axis]))


def _join(parts: Sequence[NDArray], dim: int, dtype: DType) -> tuple[NDArray, list[Any]]:
    """Concatenate the parts, and return the result and the index key of each part in it."""
    others = {(*part.shape[:dim], part.ndim, *part.shape[dim + 1 :]) for part in parts}
    if len(others) > 1:
        raise ValueError(f"cannot join shapes {[part.shape for part in parts]}; only axis {dim} may differ")
    edges = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
    out = memory.empty((*parts[0].shape[:dim], edges[-1], *parts[0].shape[dim + 1 :]), dtype)
    keys = [along(dim, slice(start, stop)) for start, stop in itertools.pairwise(edges)]
    for key, part in zip(keys, parts, strict=True):
        kernels.copy_into(out[key], part)
    return out, keys


@op("concat", integers=True)
def _concat(call: Call, *parts: NDArray, dim: int) -> Result:
    out, keys = _join(parts, dim, call.dtype)
    return out, lambda gradient: [gradient[key] for key in keys]


@op("stack", integers=True)
def _stack(call: Call, *parts: NDArray, dim: int) -> Result:
    out, keys = _join([np.expand_dims(part, dim) for part in parts], dim, call.dtype)
    return out, lambda gradient: [gradient[key].squeeze(dim) for key in keys]


def _parts_to_join(tensors: Sequence[Any]) -> list[Any]:
    if not len(tensors):
        raise ValueError("there is nothing to join; pass at least one array")
    return [array_like(part) for part in tensors]


def concat(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    """Join arrays or tensors along an axis that they have."""
    parts = _parts_to_join(tensors)
    return _concat(*parts, dim=axis_of(parts[0], dim if axis is None else axis))


def stack(tensors: Sequence[Any], dim: int = 0, *, axis: int | None = None) -> Any:
    """Join arrays or tensors of one shape along a new axis."""
    parts = _parts_to_join(tensors)
    return _stack(*parts, dim=axis_of(np.empty((0,) * (parts[0].ndim + 1)), dim if axis is None else axis))


@op("pad", integers=True)
def _pad(call: Call, x: NDArray, widths: tuple[tuple[int, int], ...], value: float) -> Result:
    out = _padded(x, widths, value, call.dtype)
    return out, lambda gradient: (_padded(gradient, [(-a, -b) for a, b in widths], 0, gradient.dtype),)


def _padded(x: NDArray, widths: Sequence[tuple[int, int]], value: float, dtype: DType) -> NDArray:
    """Return `x` padded with a constant. A negative width crops."""
    shape = tuple(size + before + after for size, (before, after) in zip(x.shape, widths, strict=True))
    if min(shape, default=0) < 0:
        raise ValueError(f"negative padding {widths} crops more than shape {x.shape} has")
    source: list[Any] = [
        slice(max(0, -a), max(0, n + min(0, b))) for n, (a, b) in zip(x.shape, widths, strict=True)
    ]
    kept = x[*source, ...]
    out = kernels.copy_into(memory.empty(shape, dtype), np.asarray(value))
    target: list[Any] = [
        slice(max(0, a), max(0, a) + n) for n, (a, _) in zip(kept.shape, widths, strict=True)
    ]
    kernels.copy_into(out[*target, ...], kept)
    return out


def pad(x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """Pad with a constant. As in PyTorch, `pad` holds (before, after) pairs from the last axis backwards."""
    ndim = len(shape_of(x))
    if mode != "constant":
        raise ValueError(f"only mode='constant' is supported, not {mode!r}; build others from indexing")
    if len(pad) % 2 or len(pad) > 2 * ndim:
        raise ValueError(f"pad must hold at most {ndim} (before, after) pairs, flattened, not {pad!r}")
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return _pad(x, widths=(*[(0, 0)] * (ndim - len(pairs)), *pairs), value=value or 0)

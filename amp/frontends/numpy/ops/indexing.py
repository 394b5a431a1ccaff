"""Reading and writing by index."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Result, array_like, axis_of
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tape import Patch, Saving
from amp.kernels import memory
from amp.primitives.base import checked_indices
from amp.support.dtypes import DType, NDArray

Key = tuple[Any, ...]


def _plain_part(part: Any) -> Any:
    """Return one part of an index key, as an array if indexing with it makes NumPy copy.

    That includes a range and an inner tuple, since a `Patch` needs a key that gives a view."""
    if part is None or part is Ellipsis or isinstance(part, int | np.integer | slice):
        return part
    array = part._copy_as_index() if isinstance(part, Storage) else np.array(as_array(part))
    return array if array.size or array.dtype == bool else array.astype(np.int64)


def plain_key(key: Any) -> Key:
    """Return an index key as a tuple, with private copies of its arrays.

    It always has an ellipsis, so that NumPy returns an array and not a scalar."""
    plain = tuple(map(_plain_part, key if isinstance(key, tuple) else (key,)))
    return plain if any(part is Ellipsis for part in plain) else (*plain, ...)


def _scatter_add_backward(key: Key, shape: tuple[int, ...], dtype: DType) -> Saving:
    """Return the backward function of reading by index arrays, which may name an element many times."""

    def backward(key: Key, gradient: NDArray) -> tuple[NDArray]:
        size = math.prod(shape)
        positions = np.arange(size).reshape(shape)[key].reshape(-1)
        sums = np.bincount(positions, kernels.cast(gradient, np.dtype(float)).reshape(-1), size)
        return (kernels.elementwise("round", dtype, sums.reshape(shape)),)

    return Saving(backward, key)


@op("index", view=True)
def _index(call: Call, x: NDArray, key: Key) -> Result:
    shape, dtype = x.shape, x.dtype
    if any(isinstance(part, np.ndarray | bool) for part in key):
        return x[key], _scatter_add_backward(key, shape, dtype)
    return x[key], lambda gradient: (Patch(gradient, key, shape),)


def index(x: Any, key: Any) -> Any:
    """Return `x[key]`, with NumPy's rules."""
    return _index(x, key=plain_key(key))


def _put(call: Call, x: NDArray, values: Any, key: Key) -> tuple[NDArray, Saving]:
    """Return a copy of `x` with `values` written at `key`, and the backward function."""
    out = kernels.copy(x, call.dtype)
    shape = np.shape(values)
    out[key] = kernels.cast(np.asarray(values), call.dtype)

    def backward(key: Key, gradient: NDArray) -> tuple[NDArray, NDArray]:
        rest = kernels.copy(gradient)
        rest[key] = 0
        taken = gradient[key]
        taken = taken.reshape((1,) * (len(shape) - taken.ndim) + taken.shape)
        return rest, kernels.sum_to(taken, shape, gradient.dtype)

    return out, Saving(backward, key)


index_put = op("index_put", integers=True)(_put)


def _key_along_axis(shape: tuple[int, ...], dim: int, indices: NDArray) -> Key:
    """Return the index key that reads `indices` along one axis, as `gather` does."""
    fits = all(
        n <= size for axis, (n, size) in enumerate(zip(indices.shape, shape, strict=False)) if axis != dim
    )
    if indices.ndim != len(shape) or not fits:
        raise ValueError(f"an index of shape {indices.shape} does not fit shape {shape} outside axis {dim}")
    grid: list[Any] = list(np.indices(indices.shape, sparse=True))
    grid[dim] = checked_indices(indices, shape[dim], "index")
    return tuple(grid)


@op("gather", "vi", integers=True)
def _gather(call: Call, x: NDArray, indices: NDArray, dim: int) -> Result:
    key = _key_along_axis(x.shape, dim, indices)
    return kernels.cast(x[key], call.dtype), _scatter_add_backward(key, x.shape, x.dtype)


def gather(x: Any, dim: int, index: Any) -> Any:
    """Return the elements at `index` along `dim`, in the shape of `index`."""
    return _gather(x, array_like(index), dim=axis_of(x, dim))


@op("scatter", "vvi", integers=True)
def _scatter(call: Call, x: NDArray, source: Any, indices: NDArray, dim: int) -> Result:
    shape = np.shape(source)
    used = tuple(map(slice, indices.shape))
    if shape and (len(shape) != indices.ndim or source[used].shape != indices.shape):
        raise ValueError(f"a source of shape {shape} is smaller than the index of shape {indices.shape}")
    out, backward = _put(call, x, source[used] if shape else source, _key_along_axis(x.shape, dim, indices))

    put_backward = backward.function

    def gradients(key: Key, gradient: NDArray) -> tuple[Any, Any]:
        rest, taken = put_backward(key, gradient)
        return rest, Patch(taken, used, shape) if shape else taken

    return out, Saving(gradients, backward.saved)


def scatter(x: Any, dim: int, index: Any, src: Any) -> Any:
    """Return a copy of `x` with `src` written at `index` along `dim`."""
    return _scatter(x, src, array_like(index), dim=axis_of(x, dim))


@op("embedding", "mi")
def _embedding(call: Call, table: NDArray, indices: NDArray, padding_idx: int | None) -> Result:
    if table.ndim != 2:
        raise ValueError(f"an embedding table has shape (entries, features), not {table.shape}")
    entries, features = table.shape
    stored = table.dtype
    dtype = call.dtype
    flat = checked_indices(indices, entries, "embedding index").reshape(-1)
    rows = np.take(table, flat, 0, memory.empty((flat.size, features), stored), "clip")

    def backward(saved: tuple[NDArray], gradient: NDArray) -> tuple[NDArray]:
        (flat,) = saved
        sums = kernels.sum_by_index(kernels.reshape(gradient, (flat.size, features)), flat, entries, dtype)
        if padding_idx is not None:
            sums[padding_idx] = 0
        return (sums,)

    return kernels.cast(rows, dtype).reshape(*indices.shape, features), Saving(backward, (flat,))


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """Return the rows of `weight` that `input` numbers. The row `padding_idx` gets no gradient."""
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise IndexError(f"padding_idx {padding_idx} is out of range for {len(weight)} entries")
    return _embedding(weight, array_like(input), padding_idx=padding_idx)

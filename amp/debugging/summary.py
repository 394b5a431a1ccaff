"""What is kept of a tensor: its extremes and a small sample, in two read-only passes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from amp.debugging.values import is_on_host
from amp.frontends.protocol import Frontend, find_frontend
from amp.support.dtypes import FLOATS, DType, NDArray

SAMPLE_SIZE = 256
_CHUNK = 1 << 17  # small enough that the second pass finds it in the cache
_INTEGERS = {size: (np.dtype(f"i{size}"), np.dtype(f"u{size}")) for size in (2, 4, 8)}
_owners: dict[type, Frontend | None] = {}


class Summary(NamedTuple):
    """A tensor's extremes, and a small sample of its values."""

    dtype: DType
    shape: tuple[int, ...]
    finite: bool
    peak: float  # the largest magnitude
    highest: float  # the largest positive value, or 0
    sample: NDArray  # the same positions in every tensor of this shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def array_of(value: Any) -> NDArray | None:
    """Return the values of a tensor of any front end, as `Arrays.values` does, or None for anything else."""
    kind = type(value)
    if kind not in _owners:
        _owners[kind] = find_frontend(value) if hasattr(value, "shape") else None
    if (frontend := _owners[kind]) is None:
        return None
    try:
        return frontend.values(value)
    except (TypeError, RuntimeError):  # nested, quantised and meta tensors have no NumPy form
        return None


def float_array(value: Any) -> NDArray | None:
    """Return the values of a float tensor, or None if it is empty or no such tensor."""
    array = array_of(value)
    return array if array is not None and array.dtype in FLOATS and array.size else None


@functools.lru_cache(maxsize=1024)
def _flat_positions(size: int) -> NDArray:
    """Return the places that a sample of so many values is taken at."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    # Steps of the golden ratio fall in line with no axis.
    return (np.arange(SAMPLE_SIZE) * 0.6180339887498949 % 1 * size).astype(np.intp)


@functools.lru_cache(maxsize=1024)
def _positions(shape: tuple[int, ...]) -> tuple[NDArray, ...]:
    return np.unravel_index(_flat_positions(math.prod(shape)), shape)


def sample_of(array: NDArray) -> NDArray:
    if not is_on_host(array):
        return np.asarray(np.take(array, _flat_positions(array.size)))
    values = array if array.ndim else array.reshape(1)
    sample: NDArray = values[_positions(values.shape)]
    return sample


def _extremes(array: NDArray) -> tuple[float, float]:
    """Return the largest magnitude, and the largest positive value.

    Floats of one sign order like their bits, and NumPy is far faster on integers than on 16-bit floats."""
    if not is_on_host(array):
        lowest, highest = float(array.min()), float(array.max())
        return math.nan if math.isnan(highest) else max(highest, -lowest), max(highest, 0.0)
    signed, unsigned = _INTEGERS[array.itemsize]
    pieces = [array]
    if array.size > _CHUNK and array.flags.c_contiguous:
        flat = array.reshape(-1)
        pieces = [flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK)]
    positive = either = 0
    for piece in pieces:
        positive = max(positive, int(np.maximum.reduce(piece.view(signed), None)))
        either = max(either, int(np.maximum.reduce(piece.view(unsigned), None)))
    magnitude = max(positive, either & ~(1 << 8 * array.itemsize - 1))
    peak, highest = np.array([magnitude, positive], unsigned).view(array.dtype).tolist()
    return peak, highest


def summarise(array: NDArray, *, finite_part: bool = False) -> Summary:
    """Return an array's `Summary`. With `finite_part`, its extremes leave out inf and NaN."""
    values = array if array.ndim else array.reshape(1)
    peak, highest = _extremes(values)
    finite = math.isfinite(peak)
    if finite_part and not finite:
        with np.errstate(invalid="ignore"):
            peak, highest = _extremes(np.where(np.isfinite(values), values, values.dtype.type(0)))
    return Summary(array.dtype, array.shape, finite, peak, highest, sample_of(values))


def summarise_all(values: Iterable[Any], *, finite_part: bool = False) -> list[Summary]:
    """Return the summaries of the float tensors among the values."""
    arrays = map(float_array, values)
    return [summarise(array, finite_part=finite_part) for array in arrays if array is not None]

"""Arithmetic on what `Arrays.values` gives: by amp's kernels on the host, and on an accelerator in place."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from amp import kernels
from amp.support.dtypes import FLOAT64, DType, NDArray

_CHUNK = 1 << 24  # values that an accelerator widens at a time
_FACTORS = np.random.default_rng(0).integers(1, 1 << 20, 4093, np.int32)  # a prime number of them


def is_on_host(values: Any) -> bool:
    return isinstance(values, np.ndarray | np.generic)


def cast(values: NDArray, dtype: DType) -> NDArray:
    """Return the values in `dtype`, with no copy if they are in it."""
    return kernels.cast(np.asarray(values), dtype) if is_on_host(values) else values.astype(dtype, copy=False)


def copy(values: NDArray, dtype: DType) -> NDArray:
    """Return a copy of the values in `dtype`."""
    return kernels.copy(np.asarray(values), dtype) if is_on_host(values) else values.astype(dtype)


def kept(values: Any) -> Any:
    """Return the values for keeping. An accelerator's go to the host if it is short of memory."""
    return values if values is None or is_on_host(values) else values.kept()


def all_finite(arrays: Iterable[NDArray]) -> bool:
    arrays = list(arrays)
    on_device = (np.isfinite(each).all() for each in arrays if not is_on_host(each))
    return kernels.all_finite(list(filter(is_on_host, arrays))) and all(on_device)


def row_distances(found: NDArray, exact: NDArray, factor: float) -> Iterable[NDArray]:
    """Return the sums of squares of the rows of `found * factor - exact`, `exact` and `found * factor`."""
    if is_on_host(found) and is_on_host(exact):
        return kernels.row_distances(found, exact, factor)
    rows, sums = max(1, _CHUNK // exact.shape[1]), []
    for start in range(0, len(exact), rows):
        ours, theirs = (each[start : start + rows].astype(FLOAT64) for each in (found, exact))
        ours = ours * factor
        sums.append([np.square(each, dtype=FLOAT64).sum(1) for each in (ours - theirs, theirs, ours)])
    return [np.concatenate(each) for each in zip(*sums, strict=True)]


def checksum(values: NDArray, earlier: int = 0) -> int:
    """Return a number that changes with the values, or with the `earlier` checksum."""
    if not is_on_host(values):
        bits = values.view(f"i{values.itemsize}").reshape(-1)
        parts = (bits[start : start + _CHUNK].astype(np.int64) for start in range(0, bits.size, _CHUNK))
        values = np.array([(x * np.resize(np.asarray(_FACTORS, like=x), x.shape)).sum() for x in parts])
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, earlier)

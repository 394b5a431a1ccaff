"""The rotation that spreads an outlier over the 16 values that will share its scale."""

from __future__ import annotations

from typing import Any

from numba import types

from amp.formats.recipes import HADAMARD_SIGNS
from amp.kernels import memory
from amp.kernels.native.buffers import Access
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import streaming_kernel
from amp.kernels.native.lanes import INT64
from amp.kernels.native.language import Buffer, Floats, at, ir_function, load, put, shape
from amp.kernels.pointwise.elementwise import contiguous
from amp.support.dtypes import BFLOAT16, FLOAT32, NDArray

_SIZE = len(HADAMARD_SIGNS)
_RUN = 256  # columns that pass through the scratch at a time
_PITCH = _RUN + LANES


@ir_function(types.none)
def _butterflies(rows: Access) -> None:
    """Apply the Hadamard transform in place, down the columns of one vector from each of 16 rows."""
    places = [INT64(row * _PITCH) for row in range(_SIZE)]
    vectors: list[Any] = [
        rows.load(place) * (sign / _SIZE**0.5) for place, sign in zip(places, HADAMARD_SIGNS, strict=True)
    ]
    for distance in (1, 2, 4, 8):
        vectors = [
            vectors[i ^ distance] - vectors[i] if i & distance else vectors[i] + vectors[i ^ distance]
            for i in range(_SIZE)
        ]
    for place, vector in zip(places, vectors, strict=True):
        rows.store(place, vector)


@streaming_kernel
def _rotate(task: int, scratch: Floats, x: Buffer, out: Buffer) -> None:
    columns = shape(x, 1)
    for left in range(0, columns, _RUN):
        start = task * _SIZE * columns + left
        wide = min(_RUN, columns - left)
        for row in range(_SIZE):
            for j in range(0, wide, LANES):
                put(scratch, row * _PITCH + j, load(x, start + row * columns + j, wide - j))
        for j in range(0, wide, LANES):
            _butterflies(at(scratch, j))
        for row in range(_SIZE):
            for j in range(0, wide, LANES):
                put(out, start + row * columns + j, load(scratch, row * _PITCH + j), wide - j)


def rotate(x: NDArray) -> NDArray:
    """Rotate each run of 16 along a matrix's rows.

    bf16 stays bf16, as on the hardware; fp16 could overflow."""
    if x.shape[1] % _SIZE:
        raise ValueError(f"the Hadamard rotation needs a multiple of {_SIZE} values, not {x.shape[1]}")
    columns = contiguous(x.T)
    out = memory.empty(columns.shape, BFLOAT16 if x.dtype == BFLOAT16 else FLOAT32)
    _rotate(len(columns) // _SIZE, _SIZE * _PITCH, columns, out)
    return out.T

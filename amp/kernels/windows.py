"""Pooling and interpolation of NHWC images: each output reads a window of rows by a window of columns."""

from __future__ import annotations

import math

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Launch, streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    full,
    get,
    lanewise,
    load,
    present,
    put,
    shape,
    store,
)
from amp.kernels.pointwise import TASK_SIZE, contiguous
from amp.kernels.taps import Taps
from amp.support.dtypes import FLOAT32, Array, DType

_if_wins = lanewise(lambda value, best, new, old: np.where((value > best) | (value != value), new, old))
_if_equal = lanewise(lambda a, b, value: np.where(a == b, value, 0.0))


@streaming_kernel
def _gather_windows(
    task: int, scratch: Floats, x: Buffer, winners: Buffer, out: Buffer,
    row_starts: Ints, row_sources: Ints, row_weights: Floats, column_starts: Ints, column_sources: Ints,
    column_weights: Floats,
    span: int,
) -> None:  # fmt: skip
    """A weighted sum; or, given `winners`, the sum of the values whose winner is at the tap's position."""
    height, width, channels = shape(out, 1), shape(out, 2), shape(out, 3)
    for line in range(task * span, min(shape(out, 0) * height, (task + 1) * span)):
        sample, row = divmod(line, height)
        for column in range(width):
            for c in range(0, channels, LANES):
                sums = full(0.0)
                for i in range(get(row_starts, row), get(row_starts, row + 1)):
                    source_line = (sample * shape(x, 1) + get(row_sources, i)) * shape(x, 2)
                    for j in range(get(column_starts, column), get(column_starts, column + 1)):
                        index = (source_line + get(column_sources, j)) * channels + c
                        value = load(x, index, channels - c)
                        if present(winners):
                            position = get(row_weights, i) + get(column_weights, j)
                            sums += _if_equal(load(winners, index, channels - c), position, value)
                        else:
                            sums += value * (get(row_weights, i) * get(column_weights, j))
                store(out, (line * width + column) * channels + c, sums, channels - c)


@streaming_kernel
def _max_windows(
    task: int, scratch: Floats, x: Buffer, winners: Buffer, out: Buffer,
    row_starts: Ints, row_sources: Ints, row_weights: Floats, column_starts: Ints, column_sources: Ints,
    column_weights: Floats,
    span: int,
) -> None:  # fmt: skip
    height, width, channels = shape(out, 1), shape(out, 2), shape(out, 3)
    for line in range(task * span, min(shape(out, 0) * height, (task + 1) * span)):
        sample, row = divmod(line, height)
        for column in range(width):
            for c in range(0, channels, LANES):
                best = full(-math.inf)
                winner = full(
                    get(row_weights, get(row_starts, row)) + get(column_weights, get(column_starts, column))
                )
                for i in range(get(row_starts, row), get(row_starts, row + 1)):
                    source = at(x, (sample * shape(x, 1) + get(row_sources, i)) * shape(x, 2) * channels + c)
                    for j in range(get(column_starts, column), get(column_starts, column + 1)):
                        value = load(source, get(column_sources, j) * channels, channels - c)
                        winner = _if_wins(value, best, get(row_weights, i) + get(column_weights, j), winner)
                        best = _if_wins(value, best, value, best)
                index = (line * width + column) * channels + c
                put(out, index, best, channels - c)
                put(winners, index, winner, channels - c)


def _run(launch: Launch, x: Array, winners: Array, rows: Taps, columns: Taps, dtype: DType) -> Array:
    out = memory.empty((x.shape[0], rows.outputs, columns.outputs, x.shape[3]), dtype)
    span = ceil_div(TASK_SIZE, max(1, max(x.shape[2], columns.outputs) * x.shape[3]))
    launch(
        ceil_div(len(x) * rows.outputs, span),
        0,
        contiguous(x),
        winners,
        out,
        *rows.tables,
        *columns.tables,
        span,
    )
    return out


@float64.twin
def resample(x: Array, rows: Taps, columns: Taps, dtype: DType) -> Array:
    """The weighted sum of each window. With transposed taps it is its own backward."""
    return _run(_gather_windows, x, NOTHING, rows, columns, dtype)


@float64.twin
def max_pool(x: Array, rows: Taps, columns: Taps, dtype: DType) -> tuple[Array, Array]:
    """Each window's largest value, and where it was: the sum of that tap's row and column weight."""
    fits_a_byte = rows.weights.max(initial=0) + columns.weights.max(initial=0) < 256
    winners = memory.empty(
        (len(x), rows.outputs, columns.outputs, x.shape[3]), np.dtype(np.uint8) if fits_a_byte else FLOAT32
    )
    return _run(_max_windows, x, winners, rows, columns, dtype), winners


@float64.twin
def max_pool_backward(gradient: Array, winners: Array, rows: Taps, columns: Taps, dtype: DType) -> Array:
    return _run(_gather_windows, gradient, winners, rows.transposed, columns.transposed, dtype)

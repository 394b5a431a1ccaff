"""Pooling and interpolation: each output reads a window of rows by a window of columns.

Images are indexed as (batch, rows, columns, channels). A task widens the rows that it reads with their
channels innermost, so any layout serves.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from amp.kernels import float64, memory, settings
from amp.kernels.images.bands import pack_pixels
from amp.kernels.images.layouts import empty_image
from amp.kernels.images.taps import Taps
from amp.kernels.layout import ceil_div
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import (
    EXACT,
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
    stride,
)
from amp.kernels.products.packing import SPARE, pack_panels, pack_rows, store_columns, store_rows
from amp.kernels.products.tiles import offsets
from amp.support.dtypes import FLOAT32, DType, NDArray

_CHANNELS = 2 * LANES  # of a task
_PIXELS = 512  # that a task reads or writes, unless one row of windows needs more
_SUM, _MAXIMUM, _SUM_OF_WINNERS = range(3)
_if_wins = lanewise(lambda value, best, new, old: np.where((value > best) | (value != value), new, old))
_if_equal = lanewise(lambda a, b, value: np.where(a == b, value, 0.0))


class _Strips(NamedTuple):
    places: NDArray  # for each strip its first and last output row, and its first and last input row
    outputs: NDArray  # the offset of each of its outputs
    read: int  # floats, at most
    written: int


@functools.lru_cache(maxsize=256)
def _strips(rows: Taps, columns: Taps) -> _Strips:
    """Cut the output rows into strips, one for each task."""
    most = max(rows.inputs * columns.inputs, rows.outputs * columns.outputs)
    span = ceil_div(rows.outputs, ceil_div(most, _PIXELS))
    places = []
    for top in range(0, rows.outputs, span):
        sources = [source for window in rows.windows[top : top + span] for source, _ in window]
        places.append(
            (top, min(rows.outputs, top + span), min(sources, default=0), max(sources, default=-1) + 1)
        )
    read = max(last - first for _, _, first, last in places) * columns.inputs
    written = span * columns.outputs
    return _Strips(
        np.array(places, np.int64),
        offsets(np.arange(written) * _CHANNELS),
        read * _CHANNELS,
        written * _CHANNELS,
    )


@kernel_calling(pack_rows, pack_panels, pack_pixels, store_rows, store_columns)
def _windows(
    task: int, scratch: Floats, x: Buffer, winners: Buffer, out: Buffer, places: Ints, outputs: Ints,
    row_starts: Ints, row_sources: Ints, row_weights: Floats, column_starts: Ints, column_sources: Ints,
    column_weights: Floats, read: int, mode: int,
) -> None:  # fmt: skip
    """Reduce the windows of one strip, for some channels, as `mode` says.

    That is a weighted sum; or the largest value, noting its tap's position in `winners`, which is contiguous;
    or the sum of the values whose winner is at the tap's position."""
    width = shape(out, 2)
    channels = shape(out, 3)
    line = shape(x, 2) * _CHANNELS
    task, strip = divmod(task, shape(places, 0))
    sample, part = divmod(task, -(-channels // _CHANNELS))
    top = get(places, 4 * strip)
    bottom = get(places, 4 * strip + 1)
    first = get(places, 4 * strip + 2)
    left, count = part * _CHANNELS, get(places, 4 * strip + 3) - first
    n = min(_CHANNELS, channels - left)
    band = at(scratch, SPARE)
    results = at(scratch, SPARE + read)
    source = at(x, sample * stride(x, 0) + first * stride(x, 1) + left * stride(x, 3))
    pack_pixels(source, count, shape(x, 2), n, band, _CHANNELS, LANES, scratch, EXACT, 0.0)
    if present(winners):
        winners = at(winners, sample * stride(winners, 0) + left)
    for row in range(top, bottom):
        for column in range(width):
            for c in range(0, n, LANES):
                value, winner = full(-math.inf if mode == _MAXIMUM else 0.0), full(0.0)
                if mode == _MAXIMUM:
                    winner += get(row_weights, get(row_starts, row)) + get(
                        column_weights, get(column_starts, column)
                    )
                for i in range(get(row_starts, row), get(row_starts, row + 1)):
                    for j in range(get(column_starts, column), get(column_starts, column + 1)):
                        index = (get(row_sources, i) - first) * line + get(column_sources, j) * _CHANNELS + c
                        own = load(band, index)
                        position = get(row_weights, i) + get(column_weights, j)
                        if mode == _MAXIMUM:
                            winner = _if_wins(own, value, position, winner)
                            value = _if_wins(own, value, own, value)
                        elif mode == _SUM:
                            value += own * (get(row_weights, i) * get(column_weights, j))
                        else:
                            pixel = get(row_sources, i) * shape(x, 2) + get(column_sources, j)
                            value += _if_equal(load(winners, pixel * channels + c, n - c), position, own)
                put(results, ((row - top) * width + column) * _CHANNELS + c, value)
                if mode == _MAXIMUM:
                    put(winners, (row * width + column) * channels + c, winner, n - c)
    target = at(out, sample * stride(out, 0) + top * stride(out, 1) + left * stride(out, 3))
    pixels = (bottom - top) * width
    if stride(out, 3) == 1:
        store_rows(results, _CHANNELS, pixels, n, scratch, 0, target, channels, EXACT)
    else:
        store_columns(results, outputs, pixels, n, target, stride(out, 3), scratch, EXACT)


def _run(
    mode: int, x: NDArray, winners: NDArray, rows: Taps, columns: Taps, dtype: DType, channels_last: bool
) -> NDArray:
    out = empty_image((len(x), rows.outputs, columns.outputs, x.shape[3]), dtype, channels_last)
    strips = _strips(rows, columns)
    tasks = len(x) * ceil_div(x.shape[3], _CHANNELS) * len(strips.places)
    arrays = x, winners, out, strips.places, strips.outputs, *rows.tables, *columns.tables
    _windows(tasks, SPARE + strips.read + strips.written, *arrays, strips.read, mode)
    return out


@float64.twin
def resample(x: NDArray, rows: Taps, columns: Taps, dtype: DType) -> NDArray:
    """Return the weighted sum of each window. With transposed taps it is its own backward."""
    return _run(_SUM, x, NOTHING, rows, columns, dtype, True)


@float64.twin
def max_pool(
    x: NDArray, rows: Taps, columns: Taps, dtype: DType, channels_last: bool = True
) -> tuple[NDArray, NDArray]:
    """Return each window's largest value, and where it was: the sum of that tap's row and column weight."""
    fits_a_byte = rows.weights.max(initial=0) + columns.weights.max(initial=0) < 256
    winners = memory.empty(
        (len(x), rows.outputs, columns.outputs, x.shape[3]), np.dtype(np.uint8) if fits_a_byte else FLOAT32
    )
    with settings.without_saturation():  # it only picks among its values
        return _run(_MAXIMUM, x, winners, rows, columns, dtype, channels_last), winners


@float64.twin
def max_pool_backward(
    gradient: NDArray, winners: NDArray, rows: Taps, columns: Taps, dtype: DType, channels_last: bool = True
) -> NDArray:
    """Return the input's gradient, in which each output's goes to the input that won its window."""
    return _run(_SUM_OF_WINNERS, gradient, winners, rows.transposed, columns.transposed, dtype, channels_last)

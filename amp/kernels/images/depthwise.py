"""Convolution with one channel in each group. It has no sum over channels, so the lanes run across groups."""

from __future__ import annotations

import functools

import numpy as np

from amp.kernels import memory
from amp.kernels.images.bands import (
    CELLS,
    PACKING,
    PLACE,
    STORING,
    BandAxis,
    add_bias,
    band_floats,
    band_pitch,
    cell_offsets,
    output_rows,
    pack_band,
    pack_outputs,
    phases_of,
    plan_bands,
    store_band,
    tap_offsets,
)
from amp.kernels.images.partition import ConvolutionPartition
from amp.kernels.layout import ceil_div
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import EXACT, Buffer, Floats, Ints, at, full, get, load, put, shape, stride
from amp.kernels.products.packing import SPARE, pack_panels, store_columns, store_rows
from amp.kernels.products.rounding import Rounding
from amp.kernels.products.tiles import offsets
from amp.support.dtypes import FLOAT32, NDArray

# A task takes two vectors of channels, whose sums hide each other's latency.
_CHANNELS = 2 * LANES
_PITCH = band_pitch(_CHANNELS)
_CELLS = 512
_MOST_PARTS = 32


@functools.lru_cache(maxsize=256)
def _partition(batch: int, axes: tuple[BandAxis, BandAxis]) -> ConvolutionPartition:
    """Return the tasks for `_CHANNELS` channels. Scratch holds the band, a row per tap, and rows of cells."""
    bands = plan_bands(batch, axes, _CELLS, _PITCH)
    phases = list(phases_of(axes).values())
    by_tap = tap_offsets(bands, axes, _PITCH)
    rows = output_rows(bands, axes, bands.cells)
    taps = np.array([(by_tap[tap], tap * _PITCH) for own in phases for tap in own], np.int64)
    starts = np.cumsum([0, *map(len, phases)], dtype=np.int64)
    tables = bands.places, cell_offsets(bands, axes, _PITCH), taps, starts, offsets(rows * _PITCH)
    taps_start = SPARE + band_floats(bands, _PITCH)
    cells_start = taps_start + len(taps) * _PITCH
    sizes = (
        taps_start,
        cells_start,
        bands.cells,
        rows.shape[2],
        axes[0].spacing == axes[1].spacing == len(phases) == 1,
    )
    return ConvolutionPartition(
        len(bands.places), cells_start + (len(phases) * bands.cells + 1) * _PITCH, tables, sizes
    )


@kernel_calling(*PACKING, *STORING)
def _depthwise(
    task: int, scratch: Floats, x: Buffer, filters: Buffer, bias: Buffer, out: Buffer,
    places: Ints, cells: Ints, taps: Ints, starts: Ints, rows: Ints,
    taps_start: int, cells_start: int, rows_per_phase: int, line: int, in_order: int,
    grid: int, peak: float, filter_grid: int, filter_peak: float, bias_grid: int,
) -> None:  # fmt: skip
    piece, index = divmod(task, shape(places, 0))
    first = piece * _CHANNELS
    place = at(places, index * PLACE)
    phases = shape(starts, 0) - 1
    n = min(_CHANNELS, shape(filters, 0) - first)
    own = at(filters, first * stride(filters, 0))
    band = at(scratch, SPARE)
    weights = at(scratch, taps_start)
    sums = at(scratch, cells_start)
    by_tap, by_channel = stride(filters, 1), stride(filters, 0)
    pack_panels(
        own, by_tap, by_channel, shape(taps, 0), n, weights, _PITCH, LANES, scratch, filter_grid, filter_peak
    )
    pack_band(at(x, first * stride(x, 3)), place, n, band, _PITCH, scratch, grid, peak)
    second = LANES if n > LANES else 0
    for phase in range(phases):
        for cell in range(get(place, CELLS)):
            patch = at(band, get(cells, cell))
            low = full(0.0)
            high = full(0.0)
            for tap in range(get(starts, phase), get(starts, phase + 1)):
                pixel, weight = at(patch, get(taps, 2 * tap)), at(weights, get(taps, 2 * tap + 1))
                low += load(pixel, 0) * load(weight, 0)
                high += load(pixel, second) * load(weight, second)
            put(sums, (phase * rows_per_phase + cell) * _PITCH, low)
            put(sums, (phase * rows_per_phase + cell) * _PITCH + LANES, high)
    add_bias(sums, _PITCH, phases, rows_per_phase, get(place, CELLS), bias, first, n, scratch, bias_grid)
    store_band(sums, rows, line, in_order, place, n, at(out, first * stride(out, 3)), scratch)


def correlate_into(
    out: NDArray,
    x: NDArray,
    filters: NDArray,
    bias: NDArray,
    axes: tuple[BandAxis, BandAxis],
    roundings: tuple[float, ...],
) -> None:
    """Correlate each channel of `x` with its row of `filters`, which is (channels, taps), into `out`."""
    partition = _partition(len(x), axes)
    tasks = partition.tasks * ceil_div(len(filters), _CHANNELS)
    _depthwise(
        tasks, partition.scratch, x, filters, bias, out, *partition.tables, *partition.sizes, *roundings
    )


@kernel_calling(*PACKING, store_rows, store_columns)
def _depthwise_filter_gradient(
    task: int, scratch: Floats, x: Buffer, g: Buffer, out: Buffer, places: Ints, cells: Ints, taps: Ints,
    rows: Ints, taps_start: int, cells_start: int, grid: int, peak: float, g_grid: int, g_peak: float,
) -> None:  # fmt: skip
    """Sum some channels' filter gradient over one part of the bands. `out` is (parts, channels, taps)."""
    parts = shape(out, 0)
    count = shape(out, 2)
    bands = shape(places, 0)
    piece, part = divmod(task, parts)
    first = piece * _CHANNELS
    n = min(_CHANNELS, shape(out, 1) - first)
    x = at(x, first * stride(x, 3))
    g = at(g, first * stride(g, 3))
    band = at(scratch, SPARE)
    sums = at(scratch, taps_start)
    slopes = at(scratch, cells_start)
    second = LANES if n > LANES else 0
    for i in range(0, count * _PITCH, LANES):
        put(sums, i, 0.0)
    for index in range(part * bands // parts, (part + 1) * bands // parts):
        place = at(places, index * PLACE)
        pack_band(x, place, n, band, _PITCH, scratch, grid, peak)
        pack_outputs(g, place, n, slopes, _PITCH, LANES, scratch, g_grid, g_peak)
        for tap in range(count):
            pixels = at(band, get(taps, 2 * tap))
            low = full(0.0)
            high = full(0.0)
            for cell in range(get(place, CELLS)):
                low += load(pixels, get(cells, cell)) * load(slopes, cell * _PITCH)
                high += load(pixels, get(cells, cell) + second) * load(slopes, cell * _PITCH + second)
            put(sums, tap * _PITCH, load(sums, tap * _PITCH) + low)
            put(sums, tap * _PITCH + LANES, load(sums, tap * _PITCH + LANES) + high)
    store_columns(sums, rows, count, n, at(out, part * stride(out, 0) + first * count), count, scratch, EXACT)


def filter_gradient(
    x: NDArray, gradient: NDArray, axes: tuple[BandAxis, BandAxis], roundings: tuple[Rounding, Rounding]
) -> NDArray:
    """Return partial sums of the filters' gradient, in fp32, as (parts, channels, taps)."""
    partition = _partition(len(x), axes)
    pieces = ceil_div(x.shape[3], _CHANNELS)
    places, cells, taps, *_ = partition.tables
    partials = memory.empty((min(len(places), ceil_div(_MOST_PARTS, pieces)), x.shape[3], len(taps)), FLOAT32)
    arrays = x, gradient, partials, places, cells, taps, offsets(taps[:, 1])
    numbers = *partition.sizes[:2], *roundings[0], *roundings[1]
    _depthwise_filter_gradient(len(partials) * pieces, partition.scratch, *arrays, *numbers)
    return partials

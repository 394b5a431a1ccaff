"""How a convolution is cut into tasks, and where its packed operands lie in a thread's scratch.

The channels and the band of a task are chosen for speed, and may follow the thread count. Whatever fixes the
order of a sum follows from the shapes alone.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from amp.kernels.images.bands import (
    BandAxis,
    Bands,
    band_floats,
    band_pitch,
    cell_offsets,
    output_rows,
    phases_of,
    plan_bands,
    tap_offsets,
)
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.tile import TILE_COLUMNS, TILE_ROWS
from amp.kernels.products.packing import SPARE, panel_size
from amp.kernels.products.tiles import offsets
from amp.support.dtypes import NDArray

# The depth of one pass of the tile, whose panel stays in the first-level cache.
DEPTH = 288
_MOST_CHANNELS = 192
_MOST_CELLS = 256
_MOST_COLUMNS = 256
# Floats of filters that a thread keeps packed from task to task.
_MOST_KEPT = 1 << 17
# Packing one value takes about as long as this many multiply-adds.
_PACKING = 8
# The weight gradient is summed in at most this many parts, of at least this many pixels, which together hold
# at most this many floats.
_MOST_PARTS = 32
_LEAST_PART = 1024
_MOST_PARTIAL = 1 << 20
_MOST_GRADIENT_ROWS = 288


class ConvolutionPartition(NamedTuple):
    tasks: int
    scratch: int
    tables: tuple[NDArray, ...]
    sizes: tuple[int, ...]


def _even_piece(count: int, most: int, unit: int) -> int:
    """Return the size of the fewest equal pieces of at most about `most`, in whole units if several."""
    pieces = ceil_div(count, max(unit, most // unit * unit))
    return count if pieces == 1 else round_up(ceil_div(count, pieces), unit)


def _column_choices(outputs: int) -> set[int]:
    limits = range(_MOST_COLUMNS, 0, -64)
    return {_even_piece(outputs, most, TILE_COLUMNS) for most in (*limits, 32)}


@functools.lru_cache(maxsize=1024)
def partition_correlation(
    batch: int, groups: int, channels: int, outputs: int, axes: tuple[BandAxis, BandAxis], threads: int
) -> ConvolutionPartition:
    """Return the tasks of a convolution, and the layout of their scratch.

    A task takes one band and some output channels, and walks the input channels a chunk at a time."""
    phases = list(phases_of(axes).values())
    taps = sum(map(len, phases))
    chunk = _even_piece(channels, min(_MOST_CHANNELS, DEPTH // max(map(len, phases))), LANES)
    pitch = band_pitch(chunk)
    panel = panel_size(chunk * taps)
    chunks = ceil_div(channels, chunk)

    def keeps_filters(columns: int) -> bool:
        return chunks * ceil_div(columns, LANES) * panel <= _MOST_KEPT

    def duration(choice: tuple[Bands, int]) -> float:
        bands, columns = choice
        tasks = groups * ceil_div(outputs, columns) * len(bands.places)
        filters = columns * taps * (min(1, threads / len(bands.places)) if keeps_filters(columns) else 1)
        packed = filters + bands.cell_shape[0] * math.prod(bands.extent)
        return ceil_div(tasks, threads) * (round_up(bands.cells, 2) * columns * taps + _PACKING * packed)

    most_cells = _MOST_CELLS * 2 // min(4, 1 + len(phases))
    all_bands = [plan_bands(batch, axes, most_cells >> halvings, pitch) for halvings in range(3)]
    bands, columns = min(
        ((each, n) for each in all_bands for n in sorted(_column_choices(outputs))), key=duration
    )

    # A phase's depth runs over its taps within each channel, so a shorter last chunk uses the same tables.
    by_tap = tap_offsets(bands, axes, pitch)
    steps = []
    slots = np.empty((taps, 2), np.int64)
    start = 0
    spans = np.empty((len(phases), 2), np.int64)
    for phase, own in enumerate(phases):
        steps.append(np.ravel(np.arange(chunk)[:, None] + by_tap[own]))
        spans[phase] = start, len(own)
        slots[own, 0], slots[own, 1] = start + np.arange(len(own)), len(own)
        start += chunk * len(own)
    sum_pitch, rows_per_phase = round_up(columns, LANES) | LANES, bands.cells + TILE_ROWS
    rows = output_rows(bands, axes, rows_per_phase)
    tables = (
        *(bands.places, cell_offsets(bands, axes, pitch), offsets(np.concatenate(steps))),
        *(slots, spans, offsets(rows * sum_pitch)),
    )
    keeps = keeps_filters(columns)
    chunk_floats = ceil_div(columns, LANES) * panel
    filters_start = SPARE + band_floats(bands, pitch)
    sums_start = filters_start + chunk_floats * (chunks if keeps else 1)
    sizes = (
        *(chunk, pitch, columns, panel, filters_start, chunk_floats if keeps else 0),
        *(
            sums_start,
            sum_pitch,
            rows_per_phase,
            rows.shape[2],
            axes[0].spacing == axes[1].spacing == len(phases) == 1,
        ),
    )
    scratch = sums_start + (len(phases) * rows_per_phase + 1) * sum_pitch
    return ConvolutionPartition(
        groups * ceil_div(outputs, columns) * len(bands.places), scratch, tables, sizes
    )


@functools.lru_cache(maxsize=1024)
def partition_weight_gradient(
    batch: int, groups: int, channels: int, outputs: int, axes: tuple[BandAxis, BandAxis], threads: int
) -> tuple[int, ConvolutionPartition]:
    """Return how many parts the pixels are summed in, and the tasks of a weight gradient.

    A task sums one part, for a piece of the weight."""
    taps = len(axes[0].shifts) * len(axes[1].shifts)
    widest = _even_piece(channels, _MOST_GRADIENT_ROWS * min(taps, 2) // taps, LANES)
    bands = plan_bands(batch, axes, _MOST_CELLS, band_pitch(widest))
    pixels, size = batch * axes[0].outputs * axes[1].outputs, groups * outputs * channels * taps
    parts = min(len(bands.places), _MOST_PARTS, pixels // _LEAST_PART, _MOST_PARTIAL // size)
    parts = 1 << max(1, parts).bit_length() - 1

    def duration(choice: tuple[int, int]) -> float:
        chunk, columns = choice
        tasks = parts * groups * ceil_div(channels, chunk) * ceil_div(outputs, columns)
        return ceil_div(tasks, threads) * (chunk * taps * columns + _PACKING * (chunk + columns))

    chunks = {
        _even_piece(channels, widest >> halvings, LANES) if halvings else widest for halvings in range(3)
    }
    chunk, columns = min(
        ((c, n) for c in sorted(chunks) for n in sorted(_column_choices(outputs))), key=duration
    )
    pitch = band_pitch(chunk)
    panel = panel_size(bands.cells)
    sum_pitch = round_up(columns, LANES) | LANES
    # The tile's rows run through a vector of channels for one tap after another, so they share a cache line.
    channel, tap = np.divmod(np.arange(chunk * taps), taps)
    order = np.lexsort((channel, tap, channel // LANES))
    patch = (channel + tap_offsets(bands, axes, pitch)[tap])[order]
    tables = (
        bands.places,
        cell_offsets(bands, axes, pitch),
        offsets(patch),
        offsets(np.argsort(order) * sum_pitch),
    )
    panels_start = SPARE + band_floats(bands, pitch)
    sums_start = panels_start + ceil_div(columns, LANES) * panel
    tasks = parts * groups * ceil_div(channels, chunk) * ceil_div(outputs, columns)
    sizes = taps, chunk, pitch, columns, panel, panels_start, sums_start, sum_pitch
    return parts, ConvolutionPartition(
        tasks, sums_start + (len(patch) + TILE_ROWS) * sum_pitch, tables, sizes
    )

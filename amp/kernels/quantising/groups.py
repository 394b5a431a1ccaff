"""The one quantiser: each group of a matrix gets a scale from its amax, and its values are rounded.

A task finds the amaxes of a tile, turns them into scales a vector at a time, and rounds the tile while it is
still in the cache. A matrix is walked as it lies in memory, so groups run along its rows or down its columns.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from amp.formats.recipes import TENSOR, Counts, Quantiser, Scale
from amp.formats.records import Format
from amp.kernels import memory
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Launch, streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    at,
    full,
    get,
    lanewise,
    larger,
    load,
    present,
    put,
    set_first,
    shape,
    uniform,
)
from amp.kernels.pointwise.elementwise import contiguous
from amp.kernels.quantising import elements
from amp.support.dtypes import BFLOAT16, FLOAT32, DType, NDArray

_BYTE = np.dtype(np.uint8)
_ONE_SCALE = np.ones((1, 1), BFLOAT16)
_GIVEN, _AMAX, _POWER_OF_TWO, _OCP_FLOOR, _TWO_LEVEL = range(5)
_RULES = {
    Scale.AMAX: _AMAX,
    Scale.POWER_OF_TWO: _POWER_OF_TWO,
    Scale.OCP_FLOOR: _OCP_FLOOR,
    Scale.TWO_LEVEL: _TWO_LEVEL,
}
_TILE = 1 << 15  # values
_LEAST_WIDTH = 256  # of a tall tile: shorter runs defeat the prefetcher

_larger_magnitude = lanewise(elements.larger_magnitude)
_largest_magnitude = lanewise(lambda peaks: peaks.fold(elements.larger_magnitude))
_unless_overflowed = lanewise(elements.unless_overflowed)
_two_level_scale = lanewise(elements.two_level_scale)
_is_flushed = lanewise(lambda x, size: np.where((size == 0.0) & (x != 0.0), 1.0, 0.0))


@functools.cache
def _quantising_kernel(format: Format) -> Launch:
    nearest = lanewise(lambda x: elements.rounded(abs(x), format))
    at_random = lanewise(lambda x, chance: elements.rounded_up_from(abs(x), 1.0 - chance, format))
    signed = lanewise(lambda size, x, ceiling: elements.signed(size, x, ceiling, format))
    encoded = lanewise(lambda element: elements.encoded(element, format))
    is_clipped = lanewise(lambda x, size: np.where((size > format.largest) & (abs(x) < math.inf), 1.0, 0.0))
    amax_scale = lanewise(lambda amax: elements.amax_scale(amax, format))
    power_of_two_scale = lanewise(lambda amax: elements.power_of_two_scale(amax, format))
    ocp_floor_scale = lanewise(lambda amax: elements.ocp_floor_scale(amax, format))
    block_scale = lanewise(lambda amax, tensor_scale: elements.block_scale(amax, tensor_scale, format))

    def body(
        task: int, scratch: Floats, x: Buffer, out: Buffer, kept_scales: Buffer, counts: Buffer,
        height: int, width: int, tile_height: int, tile_width: int, pitch: int, rule: int, encodes: int,
        stochastic: int, key: int, tensor_scale: float, least_amax: float, ceiling: float,
    ) -> None:  # fmt: skip
        """Quantise one tile.

        Groups are `height` by `width`, and scratch has `pitch` floats for each band of them."""
        rows, columns = shape(x, 0), shape(x, 1)
        down, across = divmod(task, -(-columns // tile_width))
        top, left = down * tile_height, across * tile_width
        tall, wide = min(tile_height, rows - top), min(tile_width, columns - left)
        bands = -(-tall // height)
        groups = -(-wide // width)
        start = top * columns + left
        x = at(x, start)
        out = at(out, start)
        scales = scratch
        inverses = at(scratch, bands * pitch)

        for band in range(bands if rule != _GIVEN else 0):
            first = band * height
            end = min(tall, (band + 1) * height)
            if width == 1:
                for row in range(first, end):
                    for j in range(0, wide, LANES):
                        peak = load(scales, band * pitch + j) if row > first else full(0.0)
                        peak = _larger_magnitude(peak, load(x, row * columns + j, wide - j))
                        put(scales, band * pitch + j, peak)
                continue
            for j in range(groups - groups % LANES, pitch, LANES):
                put(scales, band * pitch + j, 1.0)  # stale floats in the spare lanes could be slow subnormals
            for group in range(groups):
                peak = full(0.0)
                for row in range(first, end):
                    for j in range(group * width, min(wide, (group + 1) * width), LANES):
                        peak = _larger_magnitude(peak, load(x, row * columns + j, wide - j))
                set_first(scales, band * pitch + group, _largest_magnitude(peak))

        for i in range(0, bands * pitch, LANES):
            scale, inverse = full(tensor_scale), full(1.0)
            if rule != _GIVEN:
                amax = larger(least_amax, load(scales, i))
                if rule == _TWO_LEVEL:
                    inverse = block_scale(amax, tensor_scale)
                    scale = _two_level_scale(inverse, tensor_scale)
                else:
                    if rule == _POWER_OF_TWO:
                        scale = power_of_two_scale(amax)
                    else:
                        scale = amax_scale(amax) if rule == _AMAX else ocp_floor_scale(amax)
                    inverse = 1.0 / scale
                scale = _unless_overflowed(scale, amax)
            put(scales, i, scale)
            put(inverses, i, inverse)
            if present(kept_scales):
                band, group = divmod(i, pitch)
                slot = (top // height + band) * shape(kept_scales, 1) + left // width + group
                put(kept_scales, slot, inverse, groups - group)

        clipped, flushed = full(0.0), full(0.0)
        band, band_end = 0, height
        for row in range(tall):
            if row == band_end:
                band, band_end = band + 1, band_end + height
            slot = band * pitch
            group_end = width
            for j in range(0, wide, LANES):
                if width == 1:
                    scale, inverse = load(scales, slot + j), load(inverses, slot + j)
                else:
                    slot += j == group_end
                    group_end += width if j == group_end else 0
                    scale, inverse = full(get(scales, slot)), full(get(inverses, slot))
                i = row * columns + j
                value = load(x, i, wide - j)
                scaled = value * scale
                size = at_random(scaled, uniform(0.0, start + i, key)) if stochastic else nearest(scaled)
                element = signed(size, value, ceiling)
                put(out, i, encoded(element) if encodes else element * inverse, wide - j)
                if present(counts):
                    clipped += is_clipped(value, nearest(scaled))
                    flushed += _is_flushed(value, size)
        if present(counts):
            put(counts, 2 * task * LANES, clipped)
            put(counts, (2 * task + 1) * LANES, flushed)

    return streaming_kernel(body, f"quantise_{format.name}")


@functools.cache
def _decoding_kernel(format: Format) -> Launch:
    decoded = lanewise(lambda byte: elements.decoded(byte, format))

    def body(
        task: int,
        scratch: Floats,
        codes: Buffer,
        scales: Buffer,
        out: Buffer,
        height: int,
        width: int,
        span: int,
    ) -> None:
        rows = shape(codes, 0)
        columns = shape(codes, 1)
        groups = shape(scales, 1)
        band = -1
        for row in range(task * span, min(rows, (task + 1) * span)):
            if row // height != band:
                band = row // height
                for j in range(0, groups, LANES):
                    put(scratch, j, load(scales, band * groups + j, groups - j))
            slot, group_end = 0, width
            for j in range(0, columns, LANES):
                slot += j == group_end
                group_end += width if j == group_end else 0
                scale = load(scratch, j) if width == 1 else full(get(scratch, slot))
                i = row * columns + j
                put(out, i, decoded(load(codes, i, columns - j)) * scale, columns - j)

    return streaming_kernel(body, f"decode_{format.name}")


class _Tiling(NamedTuple):
    """The sides of a group and of a task's tile, in memory's order, and the pitch of the scales."""

    height: int
    width: int
    tile_height: int
    tile_width: int
    pitch: int


@functools.lru_cache(maxsize=1024)
def _tiling(rows: int, columns: int, height: int, width: int) -> _Tiling:
    """Choose the tiles for a matrix whose groups are `height` by `width`. A side of 0 spans its axis."""
    if not (height or width):  # any tile will do for one scale
        height = max(1, _TILE // columns)
        width = 0
    height = min(height or rows, rows)
    width = width or round_up(columns, LANES)
    step = max(width, LANES)
    pieces = ceil_div(columns, max(_TILE // height, _LEAST_WIDTH, step))
    tile_width = round_up(ceil_div(columns, pieces), step)
    pitch = round_up(tile_width // width, LANES)
    bands = max(1, min(_TILE // (height * tile_width), _TILE // pitch))
    return _Tiling(height, width, bands * height, tile_width, pitch)


def _is_column_major(x: NDArray) -> bool:
    return abs(x.strides[0]) < abs(x.strides[1]) and min(x.shape) > 1


def _group_shape(quantiser: Quantiser, transposed: bool) -> tuple[int, int]:
    """Return a group's height and width, as the matrix lies in memory."""
    across, along = quantiser.group
    return (along, across) if transposed else (across, along)


def _values_dtype(quantiser: Quantiser) -> DType:
    return BFLOAT16 if quantiser.fits_bfloat16 else FLOAT32


class Quantised(NamedTuple):
    values: NDArray  # each element times its group's scale, or else the elements' bytes
    scales: NDArray | None  # beside the bytes of several groups: what each one's are multiplied by
    counts: Counts | None


def quantise(
    x: NDArray,
    quantiser: Quantiser,
    tensor_scale: float,
    *,
    key: int = 0,
    to_bytes: bool = False,
    counting: bool = False,
) -> Quantised:
    """Quantise a non-empty matrix, with groups along its rows. The values stay multiplied by `tensor_scale`.

    `key` picks the random numbers of a stochastic rounding."""
    transposed = _is_column_major(x)
    matrix = contiguous(x.T if transposed else x)
    rows, columns = matrix.shape
    tiling = _tiling(rows, columns, *_group_shape(quantiser, transposed))
    tasks = ceil_div(rows, tiling.tile_height) * ceil_div(columns, tiling.tile_width)
    out = memory.empty(matrix.shape, _BYTE if to_bytes else _values_dtype(quantiser))
    scales = NOTHING
    if to_bytes and quantiser.group != TENSOR:
        grid = ceil_div(rows, tiling.height), ceil_div(columns, tiling.width)
        scales = memory.empty(grid, _values_dtype(quantiser))
    tallies = np.empty((tasks, 2, LANES), FLOAT32) if counting else NOTHING
    rule = _GIVEN if quantiser.group == TENSOR else _RULES[quantiser.scale]
    ceiling = quantiser.element.largest if quantiser.saturates else math.inf
    scratch = 2 * tiling.pitch * (tiling.tile_height // tiling.height)
    rounding = rule, to_bytes, quantiser.stochastic, key, tensor_scale, quantiser.least_amax, ceiling
    _quantising_kernel(quantiser.element)(tasks, scratch, matrix, out, scales, tallies, *tiling, *rounding)
    counts = Counts(x.size, *map(int, tallies.sum((0, 2), np.float64))) if counting else None
    kept = None if scales is NOTHING else scales.T if transposed else scales
    return Quantised(out.T if transposed else out, kept, counts)


def from_bytes(codes: NDArray, scales: NDArray | None, quantiser: Quantiser) -> NDArray:
    """Return the values that `quantise` would have given in place of these bytes."""
    transposed = _is_column_major(codes)
    scales = _ONE_SCALE if scales is None else scales
    codes, scales = (contiguous(each.T if transposed else each) for each in (codes, scales))
    rows, columns = codes.shape
    height, width = _group_shape(quantiser, transposed)
    height, width = height or rows, width or round_up(columns, LANES)
    if scales.shape != (ceil_div(rows, height), ceil_div(columns, width)):
        raise ValueError(f"scales of shape {scales.shape} do not belong to {rows} by {columns} values")
    out = memory.empty(codes.shape, _values_dtype(quantiser))
    span = ceil_div(_TILE, columns)
    launch = _decoding_kernel(quantiser.element)
    launch(ceil_div(rows, span), round_up(scales.shape[1], LANES), codes, scales, out, height, width, span)
    return out.T if transposed else out

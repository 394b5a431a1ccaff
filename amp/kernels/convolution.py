"""Convolution of NHWC images on the GEMM's tile.

A task widens a band of input rows, padding included, and the tile reads each patch from it through its offset
tables. No patch is ever copied, so there is no im2col buffer.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES, TILE_COLUMNS, TILE_ROWS
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import NOTHING, Buffer, Floats, Ints, at, get, inline, put, shape, stride
from amp.kernels.pointwise import contiguous, copy_into, elementwise, reshape
from amp.kernels.reductions import reduce
from amp.kernels.tiles import (
    SPARE,
    Rounding,
    grid_of,
    multiply,
    offsets,
    pack_panels,
    pack_rows,
    panel_size,
    rounding,
    store_rows,
)
from amp.support.dtypes import FLOAT32, Array, DType

Pair = tuple[int, int]
_BAND_PIXELS, _DEPTH, _COLUMNS = 256, 288, 128
# The weight gradient is summed in at most this many parts, which together hold at most this many floats.
_MOST_PARTS, _MOST_PARTIAL = 32, 1 << 20


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair  # before the first row and column; whatever the output's size needs follows the last
    dilation: Pair
    groups: int


class _Bands(NamedTuple):
    """A band is `rows` output rows of one image, or `images` whole ones."""

    count: int
    pixels: int
    floats: int
    layout: Array  # images, rows, height, width, pitch, channels, row stride, top and left padding
    pixel_offsets: Array
    tap_offsets: Array


@functools.lru_cache(maxsize=256)
def _bands(batch: int, channels: int, window: Pair, output: Pair, geometry: Geometry) -> _Bands:
    (down, across), (tall, wide) = geometry.stride, geometry.dilation
    rows = ceil_div(output[0], ceil_div(output[0] * output[1], _BAND_PIXELS))
    images = max(1, min(_BAND_PIXELS // (output[0] * output[1]), ceil_div(batch, 4)))
    images = ceil_div(batch, round_up(ceil_div(batch, images), 2))
    height = (rows - 1) * down + (window[0] - 1) * tall + 1
    width = (output[1] - 1) * across + (window[1] - 1) * wide + 1
    pitch = channels + LANES * (channels % 32 == 0)  # an odd number of cache lines uses every cache set
    image, row, column = np.ogrid[:images, :rows, : output[1]]
    pixels = ((image * height + row * down) * width + column * across) * pitch
    row, column, channel = np.ogrid[: window[0], : window[1], :channels]
    taps = (row * tall * width + column * wide) * pitch + channel
    layout = np.array([images, rows, height, width, pitch, channels, down, *geometry.padding], np.int64)
    count, floats = ceil_div(batch, images) * ceil_div(output[0], rows), images * height * width * pitch
    return _Bands(count, pixels.size, round_up(floats, LANES) + LANES, layout, offsets(pixels), offsets(taps))


@inline
def _pack_band(
    x: Buffer, layout: Ints, index: int, group: int, out_height: int, band: Floats, grid: int, peak: float
) -> tuple[int, int, int]:
    """Fill the band, and return its first image, its first output row and its count of output rows."""
    images, rows, height, width = get(layout, 0), get(layout, 1), get(layout, 2), get(layout, 3)
    pitch, channels, left = get(layout, 4), get(layout, 5), get(layout, 8)
    first_image, first_row = divmod(index, -(-out_height // rows))
    first_image, first_row = first_image * images, first_row * rows
    images = min(images, shape(x, 0) - first_image)
    for line in range(images * height):
        image, row = divmod(line, height)
        row += first_row * get(layout, 6) - get(layout, 7)
        begin = end = min(width, max(0, left))
        if 0 <= row < shape(x, 1):
            end = max(begin, min(width, shape(x, 2) + left))
        # In rising order, since every vector may spill into what follows it.
        target = at(band, line * width * pitch)
        for i in range(0, begin * pitch, LANES):
            put(target, i, 0.0)
        source = at(
            x,
            (first_image + image) * stride(x, 0)
            + row * stride(x, 1)
            + (begin - left) * stride(x, 2)
            + group * channels,
        )
        runs, length = (
            (1, (end - begin) * pitch) if stride(x, 2) == pitch == channels else (end - begin, channels)
        )
        pack_rows(source, stride(x, 2), 1, runs, length, at(target, begin * pitch), pitch, LANES, grid, peak)
        for i in range(end * pitch, width * pitch, LANES):
            put(target, i, 0.0)
    return first_image, first_row, images * min(rows, out_height - first_row)


@kernel
def _pack_filters(task: int, scratch: Floats, filters: Buffer, out: Floats, grid: int, peak: float) -> None:
    """`filters` is (groups, depth, outputs) and `out` (groups, panels, floats)."""
    group, panel = divmod(task, shape(out, 1))
    source = at(filters, group * stride(filters, 0) + panel * TILE_COLUMNS * stride(filters, 2))
    count, size = min(TILE_COLUMNS, shape(filters, 2) - panel * TILE_COLUMNS), shape(out, 2)
    pack_panels(
        source,
        stride(filters, 1),
        stride(filters, 2),
        shape(filters, 1),
        count,
        at(out, task * size),
        size,
        scratch,
        grid,
        peak,
    )


@kernel
def _correlate(
    task: int, scratch: Floats, x: Buffer, filters: Floats, bias: Buffer, out: Buffer, layout: Ints, pixels: Ints, taps: Ints,
    band_floats: int, k: int, depth: int, grid: int, peak: float, bias_grid: int, out_grid: int,
) -> None:  # fmt: skip
    groups, panel, out_height, out_width = shape(filters, 0), shape(filters, 2), shape(out, 1), shape(out, 2)
    index, group = divmod(task, groups)
    image, first_row, lines = _pack_band(x, layout, index, group, out_height, scratch, grid, peak)
    outputs, sums = shape(out, 3) // groups, at(scratch, band_floats)
    for left in range(0, outputs, _COLUMNS):
        width, channel = min(_COLUMNS, outputs - left), group * outputs + left
        pitch = width + -width % TILE_COLUMNS + LANES
        own = at(filters, (group * shape(filters, 1) + left // TILE_COLUMNS) * panel)
        for start in range(0, k, depth):
            panels = at(own, start * TILE_COLUMNS)
            multiply(
                scratch,
                pixels,
                lines * out_width,
                at(taps, start),
                min(depth, k - start),
                panels,
                panel,
                width,
                sums,
                pitch,
                start,
            )
        for line in range(lines):
            later, row = divmod(first_row + line, out_height)
            target = at(out, (image + later) * stride(out, 0) + row * stride(out, 1) + channel)
            store_rows(
                at(sums, line * out_width * pitch),
                pitch,
                out_width,
                width,
                at(bias, channel),
                bias_grid,
                target,
                stride(out, 2),
                out_grid,
            )


def _correlate_into(
    out: Array,
    x: Array,
    filters: Array,
    bias: Array | None,
    geometry: Geometry,
    dtype: DType,
    roundings: tuple[Rounding, Rounding],
) -> None:
    """`filters` is (groups, rows, columns, inputs, outputs), and `out` any view with contiguous channels."""
    groups, tall, wide, channels, outputs = filters.shape
    k = tall * wide * channels
    if not out.size or not k:
        copy_into(out, np.zeros((), dtype) if bias is None else bias)
        return
    packed = memory.empty((groups, ceil_div(outputs, TILE_COLUMNS), panel_size(k)), FLOAT32)
    _pack_filters(
        groups * packed.shape[1], SPARE, reshape(filters, (groups, k, outputs)), packed, *roundings[1]
    )
    bands = _bands(len(x), channels, (tall, wide), (out.shape[1], out.shape[2]), geometry)
    _correlate(
        *(bands.count * groups, bands.floats + (bands.pixels + TILE_ROWS) * (_COLUMNS + LANES)),
        *(x, packed, NOTHING if bias is None else contiguous(bias), out, bands.layout, bands.pixel_offsets),
        *(bands.tap_offsets, bands.floats, k, ceil_div(k, ceil_div(k, _DEPTH)), *roundings[0]),
        *(0 if bias is None else grid_of(bias.dtype, dtype), grid_of(out.dtype, dtype)),
    )


def _by_group(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])


@float64.twin
def convolve(
    x: Array,
    weight: Array,
    bias: Array | None,
    size: Pair,
    geometry: Geometry,
    dtype: DType,
    arithmetic: str | None,
) -> Array:
    """NHWC `x` with a weight in PyTorch's layout, as if all operands had first been cast to `dtype`."""
    out = memory.empty((len(x), *size, len(weight)), dtype)
    filters = _by_group(weight, geometry.groups).transpose(0, 3, 4, 2, 1)
    roundings = rounding(x, dtype, arithmetic), rounding(weight, dtype, arithmetic)
    _correlate_into(out, contiguous(x), filters, bias, geometry, dtype, roundings)
    return out


def _phases(window: int, step: int, padding: int, dilation: int) -> list[tuple[slice, slice, int, int]]:
    """For each residue of an input position modulo the stride: those positions, the taps that reach them
    in reverse, and the padding and dilation of the plain convolution that gathers their gradient."""
    phases = []
    for residue in range(step):
        taps = [tap for tap in range(window) if (residue + padding - tap * dilation) % step == 0]
        gap = taps[1] - taps[0] if len(taps) > 1 else window
        chosen = slice(taps[-1], None, -gap) if taps else slice(0)
        before = (taps[-1] * dilation - residue - padding) // step if taps else 0
        phases.append((slice(residue, None, step), chosen, before, max(1, gap * dilation // step)))
    return phases


@float64.twin
def convolve_transposed(
    x: Array,
    weight: Array,
    bias: Array | None,
    size: Pair,
    geometry: Geometry,
    dtype: DType,
    arithmetic: str | None,
) -> Array:
    """The gradient of `convolve` by its input, which multiplies no inserted zeros."""
    x, out = contiguous(x), memory.empty((len(x), *size, weight.shape[1] * geometry.groups), dtype)
    filters = _by_group(weight, geometry.groups).transpose(0, 3, 4, 1, 2)
    roundings = rounding(x, dtype, arithmetic), rounding(weight, dtype, arithmetic)
    vertical, horizontal = (_phases(*axis) for axis in zip(weight.shape[2:], *geometry[:3], strict=True))
    for rows, row_taps, top, tall in vertical:
        for columns, column_taps, left, wide in horizontal:
            plain = Geometry((1, 1), (top, left), (tall, wide), geometry.groups)
            _correlate_into(
                out[:, rows, columns], x, filters[:, row_taps, column_taps], bias, plain, dtype, roundings
            )
    return out


@kernel
def _filter_gradient(
    task: int, scratch: Floats, x: Buffer, gradient: Buffer, partials: Floats, layout: Ints, pixels: Ints, taps: Ints,
    band_floats: int, bands: int, k: int, panel: int, grid: int, peak: float, gradient_grid: int, gradient_peak: float,
) -> None:  # fmt: skip
    """`partials` is (parts, groups, taps, outputs), padded. Taps are now the tile's rows, and pixels its depth."""
    parts, groups, pitch, channels = (
        shape(partials, 0),
        shape(partials, 1),
        shape(partials, 3),
        shape(gradient, 3),
    )
    outputs, out_height, out_width = channels // groups, shape(gradient, 1), shape(gradient, 2)
    slot, block = divmod(task, -(-outputs // _COLUMNS))
    part, group = divmod(slot, groups)
    left, first = block * _COLUMNS, part * bands // parts
    width, sums = min(_COLUMNS, outputs - left), at(partials, slot * stride(partials, 1) + left)
    band, panels = at(scratch, SPARE), at(scratch, SPARE + band_floats)
    for index in range(first, (part + 1) * bands // parts):
        image, row, lines = _pack_band(x, layout, index, group, out_height, band, grid, peak)
        source = at(gradient, (image * out_height + row) * out_width * channels + group * outputs + left)
        for start in range(0, lines * out_width, _BAND_PIXELS):
            depth = min(_BAND_PIXELS, lines * out_width - start)
            pack_panels(
                at(source, start * channels),
                channels,
                1,
                depth,
                width,
                panels,
                panel,
                scratch,
                gradient_grid,
                gradient_peak,
            )
            multiply(
                band,
                taps,
                k,
                at(pixels, start),
                depth,
                panels,
                panel,
                width,
                sums,
                pitch,
                index - first + start,
            )


@float64.twin
def weight_gradient(
    x: Array,
    gradient: Array,
    window: Pair,
    geometry: Geometry,
    dtype: DType,
    arithmetic: str | None,
    stored: DType,
) -> Array:
    """The gradient of `convolve` by its weight, rounded to `dtype` and held in `stored`."""
    groups, channels, outputs = (
        geometry.groups,
        x.shape[3] // geometry.groups,
        gradient.shape[3] // geometry.groups,
    )
    out, k = memory.zeros((groups * outputs, channels, *window), stored), channels * window[0] * window[1]
    if not out.size or not gradient.size:
        return out
    bands = _bands(len(x), channels, window, (gradient.shape[1], gradient.shape[2]), geometry)
    padded = groups, round_up(k, TILE_ROWS), round_up(outputs, TILE_COLUMNS) + LANES * (outputs > 64)
    parts = min(bands.count, _MOST_PARTS, 2 * max(1, _MOST_PARTIAL // (2 * groups * k * padded[2])))
    partials, panel = memory.empty((parts, *padded), FLOAT32), panel_size(_BAND_PIXELS)
    _filter_gradient(
        *(
            parts * groups * ceil_div(outputs, _COLUMNS),
            SPARE + bands.floats + _COLUMNS // TILE_COLUMNS * panel,
        ),
        *(
            contiguous(x),
            contiguous(gradient),
            partials,
            bands.layout,
            bands.pixel_offsets,
            bands.tap_offsets,
        ),
        *(
            bands.floats,
            bands.count,
            k,
            panel,
            *rounding(x, dtype, arithmetic),
            *rounding(gradient, dtype, arithmetic),
        ),
    )
    sums = elementwise("round", dtype, reduce("sum", partials, (0,))[0, :, :k, :outputs])
    copy_into(
        _by_group(out, groups), sums.reshape(groups, *window, channels, outputs).transpose(0, 4, 3, 1, 2)
    )
    return out

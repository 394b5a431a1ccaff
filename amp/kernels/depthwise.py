"""Convolution with one channel in each group. It has no sum over channels, so the lanes run across groups."""

from __future__ import annotations

from amp.kernels import memory
from amp.kernels.bands import Geometry, Pair, pack_band, plan_bands
from amp.kernels.layout import round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    full,
    get,
    grid_of,
    load,
    put,
    rounded,
    shape,
    stride,
)
from amp.kernels.packing import (
    Rounding,
    pack_bias,
    pack_rows,
    store_rows,
)
from amp.kernels.pointwise import contiguous
from amp.kernels.reductions import reduce
from amp.support.dtypes import FLOAT32, Array, DType

_MOST_PARTS = 32


@kernel
def _depthwise(
    task: int, scratch: Floats, x: Buffer, filters: Buffer, bias: Buffer, out: Buffer, layout: Ints,
    pixels: Ints, taps: Ints, band_floats: int, grid: int, peak: float, filter_grid: int, filter_peak: float,
    bias_grid: int, out_grid: int,
) -> None:  # fmt: skip
    count, out_height, out_width, channels = shape(filters, 0), shape(out, 1), shape(out, 2), shape(out, 3)
    image, first_row, lines = pack_band(x, layout, task, 0, out_height, scratch, grid, peak)
    pitch, weights = channels + -channels % LANES, at(scratch, band_floats)
    own_bias, sums = at(weights, count * pitch), at(weights, (count + 1) * pitch)
    biased = pack_bias(bias, 0, channels, bias_grid, own_bias)
    pack_rows(filters, channels, 1, count, channels, weights, pitch, LANES, filter_grid, filter_peak)
    for line in range(lines):
        for column in range(out_width):
            patch = at(scratch, get(pixels, line * out_width + column))
            for c in range(0, channels, LANES):
                total = full(0.0)
                for tap in range(count):
                    total += load(patch, get(taps, tap * channels) + c) * load(weights, tap * pitch + c)
                put(sums, column * pitch + c, total)
        later, row = divmod(first_row + line, out_height)
        target = at(out, (image + later) * stride(out, 0) + row * stride(out, 1))
        store_rows(sums, pitch, out_width, channels, own_bias, biased, target, stride(out, 2), out_grid)


def correlate_into(
    out: Array,
    x: Array,
    filters: Array,
    bias: Array | None,
    geometry: Geometry,
    dtype: DType,
    roundings: tuple[Rounding, Rounding],
) -> None:
    """`filters` is (channels, rows, columns)."""
    channels, tall, wide = filters.shape
    bands = plan_bands(len(x), channels, (tall, wide), (out.shape[1], out.shape[2]), geometry)
    floats = bands.floats + (tall * wide + 1 + out.shape[2]) * round_up(channels, LANES)
    by_tap = contiguous(filters.transpose(1, 2, 0)).reshape(tall * wide, channels)
    arrays = x, by_tap, NOTHING if bias is None else contiguous(bias), out
    grids = 0 if bias is None else grid_of(bias.dtype, dtype), grid_of(out.dtype, dtype)
    _depthwise(
        bands.total, floats, *arrays, *bands.tables, bands.floats, *roundings[0], *roundings[1], *grids
    )


@kernel
def _depthwise_filter_gradient(
    task: int, scratch: Floats, x: Buffer, gradient: Buffer, partials: Floats, layout: Ints, pixels: Ints,
    taps: Ints, bands: int, grid: int, peak: float, gradient_grid: int, gradient_peak: float,
) -> None:  # fmt: skip
    parts, count, pitch = shape(partials, 0), shape(partials, 1), shape(partials, 2)
    out_height, out_width, channels = shape(gradient, 1), shape(gradient, 2), shape(gradient, 3)
    sums = at(partials, task * count * pitch)
    for index in range(task * bands // parts, (task + 1) * bands // parts):
        image, row, lines = pack_band(x, layout, index, 0, out_height, scratch, grid, peak)
        source = at(gradient, (image * out_height + row) * out_width * channels)
        for pixel in range(lines * out_width):
            patch = at(scratch, get(pixels, pixel))
            for c in range(0, channels, LANES):
                g = rounded(
                    gradient, load(source, pixel * channels + c, channels - c), gradient_grid, gradient_peak
                )
                for tap in range(count):
                    slot = tap * pitch + c
                    put(sums, slot, load(sums, slot) + g * load(patch, get(taps, tap * channels) + c))


def filter_gradient(
    x: Array, gradient: Array, window: Pair, geometry: Geometry, roundings: tuple[Rounding, Rounding]
) -> Array:
    """In fp32, as (channels, taps)."""
    channels = x.shape[3]
    bands = plan_bands(len(x), channels, window, (gradient.shape[1], gradient.shape[2]), geometry)
    parts = min(bands.total, _MOST_PARTS)
    partials = memory.zeros((parts, window[0] * window[1], round_up(channels, LANES)), FLOAT32)
    numbers = bands.total, *roundings[0], *roundings[1]
    _depthwise_filter_gradient(parts, bands.floats, x, gradient, partials, *bands.tables, *numbers)
    return reduce("sum", partials, (0,))[0, :, :channels].T

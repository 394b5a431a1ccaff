"""Convolution of NHWC images on the GEMM's tile.

A task widens a band of input rows, padding included, and the tile reads each patch from it through its offset
tables. No patch is ever copied, so there is no im2col buffer.
"""

from __future__ import annotations

import numpy as np

from amp.kernels import depthwise, float64, memory
from amp.kernels.bands import BAND_PIXELS, Geometry, Pair, pack_band, plan_bands
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES, TILE_ROWS
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    at,
    grid_of,
    in_pairs,
    present,
    shape,
    stride,
)
from amp.kernels.packing import (
    SPARE,
    Rounding,
    pack_bias,
    pack_panels,
    panel_size,
    rounding,
    store_rows,
)
from amp.kernels.pairs import LEAST_PAIRED, can_pair, with_partner
from amp.kernels.pointwise import contiguous, copy, copy_into, elementwise, reshape
from amp.kernels.reductions import reduce
from amp.kernels.tiles import multiply
from amp.support.dtypes import FLOAT32, Array, DType

_DEPTH, _COLUMNS = 288, 128
# The weight gradient is summed in at most this many parts, which together hold at most this many floats.
_MOST_PARTS, _MOST_PARTIAL = 32, 1 << 20


@kernel
def _pack_filters(
    task: int, scratch: Floats, filters: Buffer, partner: Buffer, out: Floats, grid: int, peak: float
) -> None:
    """`filters` is (groups, depth, outputs) and `out` (groups, panels, floats)."""
    group, panel = divmod(task, shape(out, 1))
    depth, down, across = shape(filters, 1), stride(filters, 1), stride(filters, 2)
    source = at(in_pairs(filters, partner), group * stride(filters, 0) + panel * LANES * across)
    count, size = min(LANES, shape(filters, 2) - panel * LANES), shape(out, 2)
    pack_panels(source, down, across, depth, count, at(out, task * size), size, scratch, grid, peak)


@kernel
def _correlate(
    task: int, scratch: Floats, x: Buffer, partner: Buffer, filters: Floats, bias: Buffer, out: Buffer,
    layout: Ints, pixels: Ints, taps: Ints,
    band_floats: int, k: int, depth: int, grid: int, peak: float, bias_grid: int, out_grid: int,
) -> None:  # fmt: skip
    groups, panel, out_height, out_width = shape(filters, 0), shape(filters, 2), shape(out, 1), shape(out, 2)
    index, group = divmod(task, groups)
    x, paired = in_pairs(x, partner), present(partner)
    image, first_row, lines = pack_band(x, layout, index, group, out_height, scratch, grid, peak)
    outputs, own_bias, sums = (
        shape(out, 3) // groups,
        at(scratch, band_floats),
        at(scratch, band_floats + _COLUMNS),
    )
    for left in range(0, outputs, _COLUMNS):
        width, channel = min(_COLUMNS, outputs - left), group * outputs + left
        pitch, count = width + -width % LANES + LANES, lines * out_width
        own = at(filters, (group * shape(filters, 1) + left // LANES) * panel)
        for start in range(0, k, depth):
            steps, panels, length = at(taps, start), at(own, start * LANES), min(depth, k - start)
            multiply(scratch, pixels, count, steps, length, panels, panel, width, sums, pitch, start, paired)
        biased = pack_bias(bias, channel, width, bias_grid, own_bias)
        for line in range(lines):
            later, row = divmod(first_row + line, out_height)
            source = at(sums, line * out_width * pitch)
            target = at(out, (image + later) * stride(out, 0) + row * stride(out, 1) + channel)
            store_rows(source, pitch, out_width, width, own_bias, biased, target, stride(out, 2), out_grid)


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
    if groups > 1 and channels == outputs == 1:
        depthwise.correlate_into(out, x, filters[..., 0, 0], bias, geometry, dtype, roundings)
        return
    paired = groups == 1 and channels >= LEAST_PAIRED and can_pair(channels, dtype, *roundings)
    channels, k = channels >> paired, k >> paired
    packed = memory.empty((groups, ceil_div(outputs, LANES), panel_size(k)), FLOAT32)
    halves = with_partner(filters, 3, paired)
    matrices = (half if half is NOTHING else reshape(half, (groups, k, outputs)) for half in halves)
    _pack_filters(groups * packed.shape[1], SPARE, *matrices, packed, *roundings[1])
    bands = plan_bands(len(x), channels, (tall, wide), (out.shape[1], out.shape[2]), geometry)
    floats = bands.floats + (bands.pixels + TILE_ROWS + 1) * (_COLUMNS + LANES)
    added = NOTHING if bias is None else contiguous(bias)
    arrays = *with_partner(x, 3, paired), packed, added, out, *bands.tables
    sizes = bands.floats, k, ceil_div(k, ceil_div(k, _DEPTH))
    grids = 0 if bias is None else grid_of(bias.dtype, dtype), grid_of(out.dtype, dtype)
    _correlate(bands.total * groups, floats, *arrays, *sizes, *roundings[0], *grids)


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
    task: int, scratch: Floats, x: Buffer, x_partner: Buffer, g: Buffer, g_partner: Buffer,
    partials: Floats, layout: Ints, pixels: Ints, taps: Ints,
    band_floats: int, bands: int, k: int, panel: int, grid: int, peak: float, g_grid: int, g_peak: float,
) -> None:  # fmt: skip
    """`partials` is (parts, groups, taps, outputs), padded. The tile's rows are taps, its depth pixels."""
    x, g, paired = in_pairs(x, x_partner), in_pairs(g, g_partner), present(x_partner)
    parts, groups, pitch = shape(partials, 0), shape(partials, 1), shape(partials, 3)
    out_height, out_width, channels = shape(g, 1), shape(g, 2), shape(g, 3)
    outputs = channels // groups
    slot, column = divmod(task, -(-outputs // _COLUMNS))
    part, group = divmod(slot, groups)
    left, first = column * _COLUMNS, part * bands // parts
    width, sums = min(_COLUMNS, outputs - left), at(partials, slot * stride(partials, 1) + left)
    band, panels = at(scratch, SPARE), at(scratch, SPARE + band_floats)
    for index in range(first, (part + 1) * bands // parts):
        image, row, lines = pack_band(x, layout, index, group, out_height, band, grid, peak)
        source = at(g, (image * out_height + row) * out_width * channels + group * outputs + left)
        for start in range(0, lines * out_width, BAND_PIXELS):
            depth, block = min(BAND_PIXELS, lines * out_width - start), at(source, start * channels)
            pack_panels(block, channels, 1, depth, width, panels, panel, scratch, g_grid, g_peak)
            steps, adds = at(pixels, start), index - first + start
            multiply(band, taps, k, steps, depth, panels, panel, width, sums, pitch, adds, paired)


def _summed_over_pixels(
    x: Array, gradient: Array, window: Pair, geometry: Geometry, dtype: DType, arithmetic: str | None
) -> Array:
    """In fp32, as (groups, taps by channels, outputs)."""
    groups = geometry.groups
    roundings = rounding(x, dtype, arithmetic), rounding(gradient, dtype, arithmetic)
    channels, outputs = x.shape[3] // groups, gradient.shape[3] // groups
    if groups > 1 and channels == outputs == 1:
        return depthwise.filter_gradient(x, gradient, window, geometry, roundings)
    paired = can_pair(len(x), dtype, *roundings)
    operands = *with_partner(x, 0, paired), *with_partner(gradient, 0, paired)
    bands = plan_bands(len(x) >> paired, channels, window, (gradient.shape[1], gradient.shape[2]), geometry)
    k, pitch = channels * window[0] * window[1], round_up(outputs, LANES) + LANES * (outputs > 64)
    parts = min(bands.total, _MOST_PARTS, 2 * max(1, _MOST_PARTIAL // (2 * groups * k * pitch)))
    partials = memory.empty((parts, groups, round_up(k, TILE_ROWS), pitch), FLOAT32)
    tasks, panel = parts * groups * ceil_div(outputs, _COLUMNS), panel_size(BAND_PIXELS)
    floats = SPARE + bands.floats + _COLUMNS // LANES * panel
    numbers = bands.floats, bands.total, k, panel, *roundings[0], *roundings[1]
    _filter_gradient(tasks, floats, *operands, partials, *bands.tables, *numbers)
    return reduce("sum", partials, (0,))[0, :, :k, :outputs]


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
    weight_shape = gradient.shape[3], x.shape[3] // geometry.groups, *window
    if not x.size or not gradient.size:
        return memory.zeros(weight_shape, stored)
    sums = _summed_over_pixels(contiguous(x), contiguous(gradient), window, geometry, dtype, arithmetic)
    by_tap = elementwise("round", dtype, sums).reshape(geometry.groups, *window, weight_shape[1], -1)
    return copy(by_tap.transpose(0, 4, 3, 1, 2), stored).reshape(weight_shape)

"""Convolution on the GEMM's tile, of images in any layout.

A task widens a band of input pixels, padding included, and the tile reads each patch from it through its
offset tables. No patch is ever copied, so there is no im2col buffer. The weight is packed as it is needed.
"""

from __future__ import annotations

import math

import numpy as np

from amp.kernels import float64, memory, settings
from amp.kernels.images import depthwise
from amp.kernels.images.bands import (
    CELLS,
    PACKING,
    PLACE,
    STORING,
    BandAxis,
    Geometry,
    Pair,
    add_bias,
    pack_band,
    pack_outputs,
    plain_axis,
    store_band,
    transposed_axis,
)
from amp.kernels.images.layouts import empty_image
from amp.kernels.images.partition import DEPTH, partition_correlation, partition_weight_gradient
from amp.kernels.native.functions import inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import (
    EXACT,
    NOTHING,
    Buffer,
    Floats,
    Ints,
    Previous,
    at,
    gather,
    get,
    grid_of,
    in_pairs,
    present,
    put,
    shape,
    stride,
)
from amp.kernels.pointwise.elementwise import contiguous, copy_into, reshape
from amp.kernels.products.packing import SPARE, pack_panels, pack_rows, store_columns, store_rows
from amp.kernels.products.pairs import LEAST_PAIRED, can_pair, with_partner
from amp.kernels.products.rounding import Arithmetic, Rounding, roundings_of
from amp.kernels.products.tiles import multiply
from amp.kernels.rows.reductions import bias_gradient
from amp.support.dtypes import FLOAT32, DType, NDArray

# The weight gradient's rows take a cache line for each step, and so get less depth.
_PIXEL_DEPTH = 128


@inline
def _pack_filters(
    filters: Buffer, channels: int, n: int, slots: Ints, one_phase: bool, out: Floats, panel: int,
    spare: Floats, grid: int, peak: float,
) -> None:  # fmt: skip
    """Pack the filters, with tap t of channel c in row `slots[t, 0] + c * slots[t, 1]` of the panels."""
    taps = shape(filters, 1)
    by_tap = stride(filters, 1)
    by_channel = stride(filters, 2)
    by_output = stride(filters, 3)
    if one_phase and (taps == 1 or by_channel == taps * by_tap):
        step = by_channel if taps == 1 else by_tap
        pack_panels(filters, step, by_output, channels * taps, n, out, LANES, panel, spare, grid, peak)
    elif by_tap == 1 and by_output == taps > 1 and (n + LANES) * taps <= SPARE:  # the transposed weight
        for channel in range(channels):
            pack_rows(
                at(filters, channel * by_channel), by_channel, 1, 1, n * taps, spare, 0, LANES, grid, peak
            )
            for i in range(n * taps + -(n * taps) % LANES, (n + -n % LANES) * taps, LANES):
                put(spare, i, 0.0)
            for tap in range(taps):
                row = at(out, (get(slots, 2 * tap) + channel * get(slots, 2 * tap + 1)) * LANES)
                for j in range(0, n, LANES):
                    put(row, j // LANES * panel, gather(spare, j * taps + tap, taps))
    else:
        for tap in range(taps):
            source, target = at(filters, tap * by_tap), at(out, get(slots, 2 * tap) * LANES)
            pitch = get(slots, 2 * tap + 1) * LANES
            pack_panels(source, by_channel, by_output, channels, n, target, pitch, panel, spare, grid, peak)


@kernel_calling(*PACKING, multiply, *STORING)
def _convolution(
    task: int, scratch: Floats, x: Buffer, x_partner: Buffer, filters: Buffer, filters_partner: Buffer,
    bias: Buffer, out: Buffer, places: Ints, cells: Ints, steps: Ints, slots: Ints, phases: Ints, rows: Ints,
    chunk: int, pitch: int, columns: int, panel: int, filters_start: int, filters_step: int,
    sums_start: int, sum_pitch: int, rows_per_phase: int, line: int, in_order: int,
    grid: int, peak: float, filter_grid: int, filter_peak: float, bias_grid: int,
    previous: Previous,
) -> None:  # fmt: skip
    """Compute some output channels of one band.

    With a `filters_step`, each chunk's filters lie that far after the last, and are kept."""
    channels = shape(filters, 2)
    outputs = shape(filters, 3)
    count = shape(phases, 0)
    filter_set, index = divmod(task, shape(places, 0))
    is_packed = filters_step != 0 and previous // shape(places, 0) == filter_set
    group, column = divmod(filter_set, -(-outputs // columns))
    left = column * columns
    place = at(places, index * PLACE)
    n = min(columns, outputs - left)
    m = get(place, CELLS)
    paired = present(x_partner)
    x = at(in_pairs(x, x_partner), group * channels * stride(x, 3))
    filters = at(in_pairs(filters, filters_partner), group * stride(filters, 0) + left * stride(filters, 3))
    band = at(scratch, SPARE)
    panels = at(scratch, filters_start)
    sums = at(scratch, sums_start)
    for first in range(0, channels, chunk):
        length = min(chunk, channels - first)
        if not is_packed:
            own = at(filters, first * stride(filters, 2))
            _pack_filters(own, length, n, slots, count == 1, panels, panel, scratch, filter_grid, filter_peak)
        pack_band(at(x, first * stride(x, 3)), place, length, band, pitch, scratch, grid, peak)
        # The next chunk of the weight, as runs of memory along whichever of its two axes is inside.
        upcoming = at(filters, (first + length) * stride(filters, 2))
        ahead = min(chunk, channels - first - length)
        runs = n
        run_step = stride(filters, 3)
        run = ahead * stride(filters, 2)
        if stride(filters, 2) > stride(filters, 3):
            runs = ahead
            run_step = stride(filters, 2)
            run = n * stride(filters, 3)
        runs = 0 if is_packed or not ahead or stride(filters, 1) > 1 else runs
        for phase in range(count):
            start = get(phases, 2 * phase)
            k = length * get(phases, 2 * phase + 1)
            target = at(sums, phase * rows_per_phase * sum_pitch)
            depth = -(-k // -(-k // DEPTH))
            for i in range(0, k, depth):
                own_steps, own_panels = at(steps, start + i), at(panels, (start + i) * LANES)
                multiply(
                    band, cells, m, own_steps, min(depth, k - i), own_panels, panel, n, target, sum_pitch,
                    first + i, paired, upcoming, runs, run_step, run,
                )  # fmt: skip
                runs = 0
        panels = at(panels, filters_step)
    channel = group * outputs + left
    add_bias(sums, sum_pitch, count, rows_per_phase, m, bias, channel, n, scratch, bias_grid)
    store_band(sums, rows, line, in_order, place, n, at(out, channel * stride(out, 3)), scratch)


def _correlate_into(
    out: NDArray, x: NDArray, filters: NDArray, bias: NDArray | None, axes: tuple[BandAxis, BandAxis],
    roundings: tuple[Rounding, Rounding],
) -> NDArray:  # fmt: skip
    """Correlate `x` with `filters`, which is (groups, taps, inputs, outputs), into `out`."""
    (groups, _, channels, outputs), dtype = filters.shape, out.dtype
    if not out.size or not filters.size:
        return copy_into(out, np.zeros((), dtype) if bias is None else bias)
    added = NOTHING if bias is None else contiguous(bias)
    numbers = *roundings[0], *roundings[1], EXACT if bias is None else grid_of(bias.dtype, dtype)
    if groups > 1 and channels == outputs == 1:
        depthwise.correlate_into(out, x, filters[..., 0, 0], added, axes, numbers)
        return out
    paired = groups == 1 and channels >= LEAST_PAIRED and can_pair(channels, dtype, *roundings)
    partition = partition_correlation(
        len(x), groups, channels >> paired, outputs, axes, settings.thread_count()
    )
    arrays = *with_partner(x, 3, paired), *with_partner(filters, 2, paired), added, out, *partition.tables
    _convolution(partition.tasks, partition.scratch, *arrays, *partition.sizes, *numbers)
    return out


def _by_group(weight: NDArray, groups: int) -> NDArray:
    """Return the weight as (groups, the first axis within a group, the second axis, taps)."""
    return reshape(weight, (groups, len(weight) // groups, weight.shape[1], math.prod(weight.shape[2:])))


def _plain_axes(
    x: NDArray, size: Pair, window: Pair, geometry: Geometry
) -> tuple[NDArray, tuple[BandAxis, BandAxis]]:
    """Return `x` and the axes of a plain convolution.

    For a one-pixel window, `x` drops what a stride skips."""
    axes = []
    for axis, (outputs, taps, step, padding, dilation) in enumerate(
        zip(size, window, *geometry[:3], strict=True)
    ):
        if taps == 1 and step > 1 and not padding:
            x = x[(slice(None),) * (axis + 1) + (slice(None, None, step),)]
            step = 1
        axes.append(plain_axis(outputs, taps, step, padding, dilation))
    return x, (axes[0], axes[1])


@float64.twin
def convolve(
    x: NDArray, weight: NDArray, bias: NDArray | None, size: Pair, geometry: Geometry, dtype: DType,
    arithmetic: Arithmetic, channels_last: bool = True,
) -> NDArray:  # fmt: skip
    """Convolve NHWC `x` with a weight in PyTorch's layout, as if all had first been cast to `dtype`."""
    out = empty_image((len(x), *size, len(weight)), dtype, channels_last)
    roundings = roundings_of(x, weight, dtype, arithmetic)
    x, axes = _plain_axes(x, size, (weight.shape[2], weight.shape[3]), geometry)
    return _correlate_into(
        out, x, _by_group(weight, geometry.groups).transpose(0, 3, 2, 1), bias, axes, roundings
    )


@float64.twin
def convolve_transposed(
    x: NDArray, weight: NDArray, bias: NDArray | None, size: Pair, geometry: Geometry, dtype: DType,
    arithmetic: Arithmetic, channels_last: bool = True,
) -> NDArray:  # fmt: skip
    """Return the transposed convolution, which is the gradient of `convolve` by its input."""
    out = empty_image((len(x), *size, weight.shape[1] * geometry.groups), dtype, channels_last)
    down, across = map(transposed_axis, size, weight.shape[2:], *geometry[:3])
    filters = _by_group(weight, geometry.groups).transpose(0, 3, 1, 2)
    return _correlate_into(out, x, filters, bias, (down, across), roundings_of(x, weight, dtype, arithmetic))


@kernel_calling(*PACKING, multiply, store_rows, store_columns)
def _filter_gradient(
    task: int, scratch: Floats, x: Buffer, x_partner: Buffer, g: Buffer, g_partner: Buffer, out: Buffer,
    places: Ints, cells: Ints, patch: Ints, rows: Ints,
    taps: int, chunk: int, pitch: int, columns: int, panel: int, panels_start: int, sums_start: int,
    sum_pitch: int, grid: int, peak: float, g_grid: int, g_peak: float, out_grid: int,
) -> None:  # fmt: skip
    """Sum a piece of the weight's gradient over one part of the pixels.

    `out` is (parts, groups, outputs, channels by taps). The tile's rows are a patch, its depth pixels."""
    parts = shape(out, 0)
    outputs = shape(out, 2)
    channels = shape(out, 3) // taps
    bands = shape(places, 0)
    task, piece = divmod(task, -(-channels // chunk))
    task, column = divmod(task, -(-outputs // columns))
    part, group = divmod(task, shape(out, 1))
    first = piece * chunk
    left = column * columns
    paired = present(x_partner)
    length, n = min(chunk, channels - first), min(columns, outputs - left)
    x = at(in_pairs(x, x_partner), (group * channels + first) * stride(x, 3))
    g = at(in_pairs(g, g_partner), (group * outputs + left) * stride(g, 3))
    band = at(scratch, SPARE)
    panels = at(scratch, panels_start)
    sums = at(scratch, sums_start)
    adds = 0
    target = at(out, (task * outputs + left) * channels * taps + first * taps)
    m = min(chunk, length + -length % LANES) * taps
    for index in range(part * bands // parts, (part + 1) * bands // parts):
        place = at(places, index * PLACE)
        k = get(place, CELLS)
        pack_outputs(g, place, n, panels, LANES, panel, scratch, g_grid, g_peak)
        pack_band(x, place, length, band, pitch, scratch, grid, peak)
        depth = -(-k // -(-k // _PIXEL_DEPTH))
        for i in range(0, k, depth):
            is_last = index + 1 == (part + 1) * bands // parts and i + depth >= k
            multiply(
                band, patch, m, at(cells, i), min(depth, k - i), at(panels, i * LANES), panel, n,
                sums, sum_pitch, adds, paired, target, n if is_last else 0, channels * taps, length * taps,
            )  # fmt: skip
            adds = 1
    store_columns(sums, rows, length * taps, n, target, channels * taps, scratch, out_grid)


@float64.twin
def weight_gradient(
    x: NDArray, gradient: NDArray, window: Pair, geometry: Geometry, dtype: DType, arithmetic: Arithmetic,
    stored: DType,
) -> NDArray:  # fmt: skip
    """Return the gradient of `convolve` by its weight, rounded to `dtype` and held in `stored`."""
    groups = geometry.groups
    channels, outputs = x.shape[3] // groups, gradient.shape[3] // groups
    weight_shape = gradient.shape[3], channels, *window
    if not x.size or not gradient.size:
        return memory.zeros(weight_shape, stored)
    roundings = roundings_of(x, gradient, dtype, arithmetic)
    x, axes = _plain_axes(x, (gradient.shape[1], gradient.shape[2]), window, geometry)
    if groups > 1 and channels == outputs == 1:
        partials = depthwise.filter_gradient(x, gradient, axes, roundings)
    else:
        paired = can_pair(len(x), dtype, *roundings)
        parts, partition = partition_weight_gradient(
            len(x) >> paired, groups, channels, outputs, axes, settings.thread_count()
        )
        whole = (
            memory.empty(weight_shape, stored)
            if parts == 1
            else memory.empty((parts, *weight_shape), FLOAT32)
        )
        partials = whole.reshape(parts, groups, outputs, -1)
        arrays = *with_partner(x, 0, paired), *with_partner(gradient, 0, paired), partials, *partition.tables
        numbers = (
            *partition.sizes,
            *roundings[0],
            *roundings[1],
            grid_of(stored, dtype) if parts == 1 else EXACT,
        )
        _filter_gradient(partition.tasks, partition.scratch, *arrays, *numbers)
        if parts == 1:
            return whole
    return bias_gradient(partials.reshape(len(partials), -1), dtype, stored).reshape(weight_shape)

"""Batch and group norm of (images, channels, positions) arrays, whose channels each fill a run of memory.

A task finds the statistics of a set of planes and then normalises them, while they are still in its cache.
A set is one channel of every image for batch norm, and some channels of one image for group norm.
"""

from __future__ import annotations

import functools
import math

from amp.kernels import memory
from amp.kernels.layout import ceil_div
from amp.kernels.native.functions import inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Vector,
    at,
    full,
    get,
    head,
    larger,
    load,
    prefetch,
    present,
    set_first,
    shape,
    sqrt,
    store,
    total,
)
from amp.kernels.pointwise.elementwise import TASK_SIZE, cast, contiguous
from amp.support.dtypes import FLOAT32, DType, NDArray

# Longer planes are summed in pieces, which keeps the rounding error small.
_PIECE = 1 << 12
_AHEAD = 512


@functools.partial(inline, always=True)
def _plane_sums(
    x: Buffer, factors: Buffer, start: int, planes: int, step: int, centre: Vector
) -> tuple[Vector, Vector]:
    """Return the sums of `factors` and of `factors * (x - centre)`. Without them, `x - centre` is used."""
    positions = shape(x, 2)
    sums = full(0.0)
    products = full(0.0)
    for plane in range(planes):
        stop = start + plane * step + positions
        whole = stop - positions % LANES
        for first in range(stop - positions, whole, _PIECE):
            own_sums = own_products = full(0.0)
            for i in range(first, min(whole, first + _PIECE), LANES):
                prefetch(x, i + step if planes > 1 else i + _AHEAD)
                value = factor = load(x, i) - centre
                if present(factors):
                    prefetch(factors, i + step if planes > 1 else i + _AHEAD)
                    factor = load(factors, i)
                own_sums += factor
                own_products += factor * value
            sums, products = sums + own_sums, products + own_products
        if whole < stop:
            value = head(load(x, whole, stop - whole) - centre, stop - whole, 0.0)
            factor = load(factors, whole, stop - whole) if present(factors) else value
            sums, products = sums + factor, products + factor * value
    return total(sums), total(products)


@functools.partial(inline, always=True)
def _write_plane(
    x: Buffer, centre: Vector, slope: Vector, offset: Vector, other: Buffer, other_slope: Vector, out: Buffer,
    start: int, step: int,
) -> None:  # fmt: skip
    """Write one plane of `(x - centre) * slope + offset + other * other_slope`. The next lies `step` on."""
    stop = start + shape(x, 2)
    i = start
    while i < stop:
        if stop - i < LANES <= stop - start:  # ragged stores are slow, so the last vector overlaps
            i = stop - LANES
        prefetch(out, i + step)
        value = (load(x, i, stop - i) - centre) * slope + offset
        if present(other):
            value += load(other, i, stop - i) * other_slope
        store(out, i, value, stop - i)
        i += LANES


@streaming_kernel
def _normalise_planes(
    task: int, scratch: Floats, x: Buffer, nothing: Buffer, weight: Floats, bias: Floats, out: Buffer,
    statistics: Floats, images: int, size: int, span: int, measures: int, eps: float,
) -> None:  # fmt: skip
    """Normalise `span` sets. A set has `size` channels of `images` images, and a row of `statistics`."""
    channels, positions = shape(x, 1), shape(x, 2)
    for index in range(task * span, min(shape(statistics, 0), (task + 1) * span)):
        start = index * size * positions
        own = at(statistics, 3 * index)
        count = images * size * positions
        if measures:
            centre = full(0.0)
            step = positions * (channels if images > 1 else 1)
            for _ in range(2):
                sums, squares = _plane_sums(x, nothing, start, images * size, step, centre)
                missed = sums / count
                set_first(own, 0, centre)
                set_first(own, 1, missed)
                set_first(own, 2, larger(full(0.0), squares / count - missed * missed))
                if get(own, 1) * get(own, 1) <= get(own, 2) < math.inf:
                    break
                # The variance of far-off data cancels away in fp32, unless it is taken about its mean.
                centre += missed
        centre = full(get(own, 0))
        inverse = 1 / sqrt(full(get(own, 2)) + eps)
        for plane in range(index * size, (index + 1) * size):
            slope = inverse * get(weight, plane % channels) if present(weight) else inverse
            offset = full(get(bias, plane % channels) if present(bias) else 0.0) - slope * get(own, 1)
            for image in range(images):
                first = (image * channels + plane) * positions
                _write_plane(x, centre, slope, offset, nothing, offset, out, first, channels * positions)


@streaming_kernel
def _normalise_planes_backward(
    task: int, scratch: Floats, x: Buffer, g: Buffer, nothing: Buffer, weight: Floats, out: Buffer,
    statistics: Floats, by_weight: Floats, by_bias: Floats, images: int, size: int, span: int,
    measured: int, eps: float,
) -> None:  # fmt: skip
    channels, positions = shape(x, 1), shape(x, 2)
    for index in range(task * span, min(shape(statistics, 0), (task + 1) * span)):
        own = at(statistics, 3 * index)
        count = images * size * positions
        centre = full(get(own, 0))
        missed = get(own, 1)
        inverse = 1 / sqrt(full(get(own, 2)) + eps)
        tilt = shift = full(0.0)
        for plane in range(index * size, (index + 1) * size):
            sums, products = _plane_sums(x, g, plane * positions, images, channels * positions, centre)
            products = (products - sums * missed) * inverse
            set_first(by_weight, plane, products)
            set_first(by_bias, plane, sums)
            scale = get(weight, plane % channels) if present(weight) else 1.0
            tilt, shift = tilt - products * scale, shift - sums * scale
        tilt = tilt * inverse * inverse / count
        shift = shift * inverse / count - tilt * missed
        for plane in range(index * size, (index + 1) * size if present(out) else 0):
            slope = inverse * get(weight, plane % channels) if present(weight) else inverse
            for image in range(images):
                first, step = (image * channels + plane) * positions, channels * positions
                if measured:
                    _write_plane(x, centre, tilt, shift, g, slope, out, first, step)
                else:  # the input, which may be inf, takes no part
                    _write_plane(g, full(0.0), slope, full(0.0), nothing, slope, out, first, step)


def _sets(x: NDArray, groups: int) -> tuple[int, int, int, int, int]:
    """Return the counts of tasks, of sets, of images and channels in a set, and of sets in a task."""
    images, size = (1, x.shape[1] // groups) if groups else (len(x), 1)
    sets = len(x) * x.shape[1] // (images * size)
    span = ceil_div(TASK_SIZE, x.size // sets)
    return ceil_div(sets, span), sets, images, size, span


def _flat(x: NDArray) -> NDArray:
    return x.reshape(len(x), x.shape[1], -1)


def _floats(per_channel: NDArray | None) -> NDArray:
    return NOTHING if per_channel is None else contiguous(cast(per_channel, FLOAT32))


def normalise_planes(
    x: NDArray, weight: NDArray | None, bias: NDArray | None, groups: int, eps: float, dtype: DType,
    statistics: NDArray | None = None,
) -> tuple[NDArray, NDArray]:  # fmt: skip
    """Normalise a contiguous, non-empty `x` by groups of channels, or across the batch if `groups` is 0.

    Also returns each set's `statistics`, unless they are given: its mean in two parts, and its variance."""
    (tasks, sets, *sizes), out, measures = _sets(x, groups), memory.empty(x.shape, dtype), statistics is None
    if statistics is None:
        statistics = memory.empty((sets, 3), FLOAT32)
    _normalise_planes(
        tasks, 0, _flat(x), NOTHING, _floats(weight), _floats(bias), out, statistics, *sizes, measures, eps
    )
    return out, statistics


def normalise_planes_backward(
    x: NDArray, gradient: NDArray, weight: NDArray | None, statistics: NDArray, groups: int, eps: float,
    *, measured: bool, needs_input: bool,
) -> tuple[NDArray | None, NDArray, NDArray]:  # fmt: skip
    """Return the gradient of `x`, and in fp32 those of the weight and the bias, for group norm by image."""
    tasks, _, *sizes = _sets(x, groups)
    out = memory.empty(x.shape, x.dtype) if needs_input else NOTHING
    by_weight, by_bias = (memory.empty(x.shape[:2] if groups else x.shape[1:2], FLOAT32) for _ in range(2))
    arrays = (
        _flat(x),
        _flat(contiguous(gradient)),
        NOTHING,
        _floats(weight),
        out,
        contiguous(statistics),
        by_weight,
        by_bias,
    )
    _normalise_planes_backward(tasks, 0, *arrays, *sizes, measured, eps)
    return out if needs_input else None, by_weight, by_bias

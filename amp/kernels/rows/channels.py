"""Per-channel statistics and affine maps of (batch, positions, channels) arrays: batch and group norm."""

from __future__ import annotations

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel, streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    at,
    full,
    has_nan,
    lanewise,
    load,
    present,
    put,
    set_first,
    shape,
    store,
    stride,
)
from amp.kernels.pointwise.elementwise import contiguous
from amp.support.dtypes import FLOAT32, FLOAT64, LARGEST, DType, NDArray

# Elements that a task walks once per vector of channels, which must stay in the first-level cache.
_STRIP = 1 << 12
_STRIPS_PER_TASK = 8
_beyond = lanewise(lambda x, limit: np.where(abs(x) <= limit, 0.0, np.nan))


def _rows(channels: int) -> int:
    return max(8, _STRIP // max(channels, LANES))


def _padded(*per_channel: NDArray, like: NDArray) -> NDArray:
    """Return the coefficients as (batch, kinds, channels) in fp32, padded to whole vectors."""
    table = np.zeros((like.shape[0], len(per_channel), round_up(like.shape[2], LANES)), FLOAT32)
    with np.errstate(over="ignore"):
        for kind, values in enumerate(per_channel):
            table[:, kind, : like.shape[2]] = values
    return table


@streaming_kernel
def _channel_sums(
    task: int, scratch: Floats, x: Buffer, other: Buffer, centres: Floats, out: Floats, rows: int
) -> None:
    positions = shape(x, 1)
    channels = shape(x, 2)
    padded = shape(out, 3)
    sample, part = divmod(task, shape(out, 1))
    first = part * rows * _STRIPS_PER_TASK
    sums = at(out, 2 * task * padded)
    for j in range(0, 2 * padded, LANES):
        put(sums, j, 0.0)
    for top in range(first, min(positions, first + rows * _STRIPS_PER_TASK), rows):
        for j in range(0, channels, LANES):
            centre = load(centres, sample * padded + j)
            plain = full(0.0)
            products = full(0.0)
            for row in range(top, min(positions, top + rows)):
                index = (sample * positions + row) * channels + j
                value = load(x, index, channels - j) - centre
                factor = load(other, index, channels - j) if present(other) else value
                plain += factor
                products += factor * value
            put(sums, j, load(sums, j) + plain)
            put(sums, padded + j, load(sums, padded + j) + products)


@float64.twin
def channel_sums(x: NDArray, other: NDArray | None, centre: NDArray) -> tuple[NDArray, NDArray]:
    """Return the float64 sums over positions of `other` and of `other * (x - centre)`.

    None for `other` stands for `x - centre`."""
    rows = _rows(x.shape[2])
    parts = ceil_div(x.shape[1], rows * _STRIPS_PER_TASK)
    out = memory.empty((x.shape[0], parts, 2, round_up(x.shape[2], LANES)), FLOAT32)
    second = NOTHING if other is None else contiguous(other)
    _channel_sums(x.shape[0] * parts, 0, contiguous(x), second, _padded(centre, like=x), out, rows)
    with np.errstate(invalid="ignore"):
        sums = out.sum(1, FLOAT64)[..., : x.shape[2]]
    return sums[:, 0], sums[:, 1]


@streaming_kernel
def _channel_affine(
    task: int, scratch: Floats, x: Buffer, other: Buffer, table: Floats, out: Buffer, span: int
) -> None:
    positions = shape(x, 1)
    channels = shape(x, 2)
    padded = shape(table, 2)
    sample, part = divmod(task, -(-positions // span))
    own = at(table, 4 * sample * padded)
    for row in range(part * span, min(positions, (part + 1) * span)):
        for j in range(0, channels, LANES):
            index = (sample * positions + row) * channels + j
            value = (load(x, index, channels - j) - load(own, j)) * load(own, padded + j) + load(
                own, 2 * padded + j
            )
            if present(other):
                value += load(other, index, channels - j) * load(own, 3 * padded + j)
            store(out, index, value, channels - j)


@float64.twin
def channel_affine(
    x: NDArray,
    centre: NDArray,
    slope: NDArray,
    offset: NDArray,
    dtype: DType,
    other: NDArray | None = None,
    other_slope: NDArray | None = None,
) -> NDArray:
    """Return `(x - centre) * slope + offset + other * other_slope`, with values by sample and channel."""
    out = memory.empty(x.shape, dtype)
    span = _rows(x.shape[2]) * _STRIPS_PER_TASK
    table = _padded(centre, slope, offset, offset if other_slope is None else other_slope, like=x)
    second = NOTHING if other is None else contiguous(other)
    _channel_affine(x.shape[0] * ceil_div(x.shape[1], span), 0, contiguous(x), second, table, out, span)
    return out


@kernel
def _blend_statistics(
    task: int, scratch: Floats, batch: Floats, mean: Buffer, variance: Buffer, moved: Floats, rate: float,
    correction: float, largest_mean: float, largest_variance: float,
) -> None:  # fmt: skip
    """Update the running statistics, unless one would overflow, and set `moved` to say which."""
    set_first(moved, 0, 0.0)
    channels = shape(mean, 0)
    for writes in range(2):
        for i in range(0, channels, LANES):
            n = channels - i
            new_mean = load(batch, 3 * i, n, 3) + load(batch, 3 * i + 1, n, 3)
            new_mean = load(mean, i * stride(mean, 0), n, stride(mean, 0)) * (1 - rate) + new_mean * rate
            new_variance = load(batch, 3 * i + 2, n, 3) * (correction * rate)
            new_variance += load(variance, i * stride(variance, 0), n, stride(variance, 0)) * (1 - rate)
            if writes:
                put(mean, i * stride(mean, 0), new_mean, n, stride(mean, 0))
                put(variance, i * stride(variance, 0), new_variance, n, stride(variance, 0))
            elif has_nan(_beyond(new_mean, largest_mean) + _beyond(new_variance, largest_variance)):
                return
    set_first(moved, 0, 1.0)


@float64.twin
def blend_statistics(
    batch: NDArray, mean: NDArray, variance: NDArray, rate: float, correction: float
) -> NDArray | bool:
    """Move running statistics towards a batch's, whose rows hold a mean in two parts and a variance.

    The result says whether they moved. An overflowing batch would spoil every evaluation, and moves none."""
    if FLOAT64 in (mean.dtype, variance.dtype):
        return float64.blend_statistics(batch, mean, variance, rate, correction)
    moved, limits = memory.empty((), FLOAT32), (LARGEST[mean.dtype], LARGEST[variance.dtype])
    _blend_statistics(1, 0, batch, mean, variance, moved, rate, correction, *limits)
    return moved

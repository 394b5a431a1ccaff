"""Per-channel statistics and affine maps of (batch, positions, channels) arrays: batch and group norm."""

from __future__ import annotations

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import streaming_kernel
from amp.kernels.native.language import NOTHING, Buffer, Floats, at, full, load, present, put, shape, store
from amp.kernels.pointwise import contiguous
from amp.support.dtypes import FLOAT32, FLOAT64, Array, DType

# Elements that a task walks once per vector of channels, which must stay in the first-level cache.
_BLOCK, _BLOCKS_PER_TASK = 1 << 12, 8


def _rows(channels: int) -> int:
    return max(8, _BLOCK // max(channels, LANES))


def _padded(*per_channel: Array, like: Array) -> Array:
    """Coefficients as (batch, kinds, channels) in fp32, in whole vectors."""
    table = np.zeros((like.shape[0], len(per_channel), round_up(like.shape[2], LANES)), FLOAT32)
    with np.errstate(over="ignore"):
        for kind, values in enumerate(per_channel):
            table[:, kind, : like.shape[2]] = values
    return table


@streaming_kernel
def _channel_sums(
    task: int, scratch: Floats, x: Buffer, other: Buffer, centres: Floats, out: Floats, rows: int
) -> None:
    positions, channels, padded = shape(x, 1), shape(x, 2), shape(out, 3)
    sample, part = divmod(task, shape(out, 1))
    first, sums = part * rows * _BLOCKS_PER_TASK, at(out, 2 * task * padded)
    for j in range(0, 2 * padded, LANES):
        put(sums, j, 0.0)
    for top in range(first, min(positions, first + rows * _BLOCKS_PER_TASK), rows):
        for j in range(0, channels, LANES):
            centre, plain, products = load(centres, sample * padded + j), full(0.0), full(0.0)
            for row in range(top, min(positions, top + rows)):
                index = (sample * positions + row) * channels + j
                value = load(x, index, channels - j) - centre
                factor = load(other, index, channels - j) if present(other) else value
                plain += factor
                products += factor * value
            put(sums, j, load(sums, j) + plain)
            put(sums, padded + j, load(sums, padded + j) + products)


@float64.twin
def channel_sums(x: Array, other: Array | None, centre: Array) -> tuple[Array, Array]:
    """Over positions, in float64: the sums of `other` and of `other * (x - centre)`. None stands for `x -
    centre`."""
    rows = _rows(x.shape[2])
    parts = ceil_div(x.shape[1], rows * _BLOCKS_PER_TASK)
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
    positions, channels, padded = shape(x, 1), shape(x, 2), shape(table, 2)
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
    x: Array,
    centre: Array,
    slope: Array,
    offset: Array,
    dtype: DType,
    other: Array | None = None,
    other_slope: Array | None = None,
) -> Array:
    """`(x - centre) * slope + offset + other * other_slope`, with coefficients per sample and channel."""
    out, span = memory.empty(x.shape, dtype), _rows(x.shape[2]) * _BLOCKS_PER_TASK
    table = _padded(centre, slope, offset, offset if other_slope is None else other_slope, like=x)
    second = NOTHING if other is None else contiguous(other)
    _channel_affine(x.shape[0] * ceil_div(x.shape[1], span), 0, contiguous(x), second, table, out, span)
    return out

"""Softmax, log-softmax and cross-entropy along the last axis. Each row is widened once, into scratch."""

from __future__ import annotations

import functools
import math

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div
from amp.kernels.native.functions import inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    Vector,
    at,
    exp_nonpositive,
    full,
    get,
    head,
    lanewise,
    larger,
    largest,
    load,
    log,
    present,
    put,
    set_first,
    shape,
    store,
    stride,
    total,
)
from amp.kernels.pointwise.elementwise import TASK_SIZE, cast, contiguous
from amp.support.dtypes import FLOAT32, DType, NDArray


def row_tasks(x: NDArray, size: int = TASK_SIZE) -> tuple[int, int, int, int]:
    """Return the tasks, rows, row width and rows per task of a kernel along the last axis."""
    rows = math.prod(x.shape[:-1])
    width = x.shape[-1]
    span = ceil_div(size, max(width, LANES))
    return ceil_div(rows, span) if width else 0, rows, width, span


@inline
def exponentiate(row: Floats, width: int, top: Vector) -> Vector:
    """Replace the row by e^(x - top) and return its sum. Lanes past `width` must hold -inf."""
    sums = full(0.0)
    for j in range(0, width, LANES):
        value = exp_nonpositive(load(row, j) - top)
        put(row, j, value)
        sums += value
    return total(sums)


@functools.partial(inline, always=True)
def _widen_row(source: Buffer, width: int, row: Floats) -> Vector:
    """Copy a row to scratch, with -inf in the lanes past it, and return its largest value."""
    top = full(-math.inf)
    for j in range(0, width, LANES):
        value = head(load(source, j, width - j), width - j, -math.inf)
        put(row, j, value)
        top = larger(value, top)
    return largest(top)


@streaming_kernel
def _softmax(
    task: int, scratch: Floats, x: Buffer, out: Buffer, rows: int, width: int, span: int, logarithm: int
) -> None:
    for row in range(task * span, min(rows, (task + 1) * span)):
        source = at(x, row * width)
        target = at(out, row * width)
        top = _widen_row(source, width, scratch)
        normaliser = exponentiate(scratch, width, top)
        inverse = 1 / normaliser
        log_sum = log(normaliser)
        for j in range(0, width, LANES):
            value = load(source, j, width - j) - top - log_sum if logarithm else load(scratch, j) * inverse
            store(target, j, value, width - j)


@float64.twin
def softmax(x: NDArray, dtype: DType, logarithm: bool) -> NDArray:
    """Return the softmax along the last axis, or its logarithm."""
    out, (tasks, *rows) = memory.empty(x.shape, dtype), row_tasks(x)
    _softmax(tasks, x.shape[-1] + LANES, contiguous(x), out, *rows, logarithm)
    return out


@streaming_kernel
def _softmax_backward(
    task: int,
    scratch: Floats,
    y: Buffer,
    gradient: Buffer,
    out: Buffer,
    rows: int,
    width: int,
    span: int,
    logarithm: int,
) -> None:
    for row in range(task * span, min(rows, (task + 1) * span)):
        start = row * width
        sums = full(0.0)
        for j in range(0, width, LANES):
            g = load(gradient, start + j, width - j)
            sums += g if logarithm else g * load(y, start + j, width - j)
        sums = total(sums)
        for j in range(0, width, LANES):
            g, value = load(gradient, start + j, width - j), load(y, start + j, width - j)
            store(
                out,
                start + j,
                g - exp_nonpositive(value) * sums if logarithm else (g - sums) * value,
                width - j,
            )


@float64.twin
def softmax_backward(y: NDArray, gradient: NDArray, dtype: DType, logarithm: bool) -> NDArray:
    """Return the input's gradient, from the result `y`."""
    out, (tasks, *rows) = memory.empty(y.shape, dtype), row_tasks(y)
    _softmax_backward(tasks, 0, contiguous(y), contiguous(gradient), out, *rows, logarithm)
    return out


_LANE_NUMBERS = np.arange(LANES, dtype=FLOAT32)
_one_hot = lanewise(lambda lanes, position: np.where(lanes == position, 1.0, 0.0))
# What backward needs of each row. The largest value and the logarithm stay apart, as their sum would lose the
# latter's digits. The label is in two parts, each of which fp32 holds exactly.
_WEIGHT, _TOP, _LOG_SUM, _LABEL_HIGH, _LABEL_LOW, _STATISTICS = range(6)
_LOW_LABELS = 1 << 24


@streaming_kernel
def _cross_entropy(
    task: int, scratch: Floats, x: Buffer, labels: Ints, weights: Buffer, terms: Floats, statistics: Floats,
    rows: int, width: int, span: int, ignored: int,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        label = get(labels, row * stride(labels, 0))
        counts = label != ignored
        label = label if counts else 0
        if not 0 <= label < width:
            raise IndexError
        top = _widen_row(at(x, row * width), width, scratch)
        picked = get(scratch, label)
        log_sum = log(exponentiate(scratch, width, top))
        weight = full(1.0 if counts else 0.0)
        if counts and present(weights):
            weight = load(weights, label, 1)
        set_first(terms, row, (top - picked + log_sum) * weight if counts else full(0.0))
        set_first(statistics, _WEIGHT * rows + row, weight)
        set_first(statistics, _TOP * rows + row, top)
        set_first(statistics, _LOG_SUM * rows + row, log_sum)
        set_first(statistics, _LABEL_HIGH * rows + row, label // _LOW_LABELS)
        set_first(statistics, _LABEL_LOW * rows + row, label % _LOW_LABELS)


@float64.twin
def cross_entropy(
    x: NDArray, labels: NDArray, weights: NDArray | None, ignored: int
) -> tuple[NDArray, NDArray]:
    """Return each row's loss, and statistics for backward that start with each row's weight.

    `labels` is a vector of int64. One that is out of range raises an IndexError."""
    terms, (tasks, *rows) = memory.empty(x.shape[:-1], FLOAT32), row_tasks(x)
    statistics = memory.empty((_STATISTICS, len(labels)), FLOAT32)
    by_class = NOTHING if weights is None else contiguous(cast(weights, FLOAT32))
    _cross_entropy(
        tasks, x.shape[-1] + LANES, contiguous(x), labels, by_class, terms, statistics, *rows, ignored
    )
    return terms, statistics


@streaming_kernel
def _cross_entropy_backward(
    task: int, scratch: Floats, x: Buffer, out: Buffer, statistics: Floats, gradient: Floats, divisor: Floats,
    lanes: Floats, rows: int, width: int, span: int,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        top = get(statistics, _TOP * rows + row)
        log_sum = get(statistics, _LOG_SUM * rows + row)
        share = get(statistics, _WEIGHT * rows + row)
        if get(divisor, 0):
            share /= get(divisor, 0)
        factor = get(gradient, row if shape(gradient, 0) > 1 else 0) * share
        label = int(get(statistics, _LABEL_HIGH * rows + row)) * _LOW_LABELS
        label += int(get(statistics, _LABEL_LOW * rows + row))
        for j in range(0, width, LANES):
            probability = exp_nonpositive(load(x, row * width + j, width - j) - top - log_sum)
            store(
                out, row * width + j, (probability - _one_hot(load(lanes, 0), label - j)) * factor, width - j
            )


@float64.twin
def cross_entropy_backward(x: NDArray, statistics: NDArray, gradient: NDArray, divisor: NDArray) -> NDArray:
    """Return the logits' gradient. `gradient` is one value or one a row, and a `divisor` of 0 counts as 1."""
    out, (tasks, *rows) = memory.empty(x.shape, x.dtype), row_tasks(x)
    per_row = contiguous(statistics), contiguous(cast(gradient, FLOAT32)).reshape(-1)
    _cross_entropy_backward(tasks, 0, contiguous(x), out, *per_row, divisor, _LANE_NUMBERS, *rows)
    return out

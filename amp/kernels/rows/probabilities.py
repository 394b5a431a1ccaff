"""Softmax, log-softmax and cross-entropy along the last axis. Each row is widened once, into scratch."""

from __future__ import annotations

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
    store,
    total,
)
from amp.kernels.pointwise.elementwise import TASK_SIZE, contiguous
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


@streaming_kernel
def _softmax(
    task: int, scratch: Floats, x: Buffer, out: Buffer, tops: Floats, log_sums: Floats,
    rows: int, width: int, span: int, logarithm: int,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        source = at(x, row * width)
        target = at(out, row * width)
        top = full(-math.inf)
        for j in range(0, width, LANES):
            value = head(load(source, j, width - j), width - j, -math.inf)
            put(scratch, j, value)
            top = larger(value, top)
        top = largest(top)
        normaliser = exponentiate(scratch, width, top)
        inverse = 1 / normaliser
        log_sum = log(normaliser)
        if present(tops):
            set_first(tops, row, top)
            set_first(log_sums, row, log_sum)
            continue
        for j in range(0, width, LANES):
            value = load(source, j, width - j) - top - log_sum if logarithm else load(scratch, j) * inverse
            store(target, j, value, width - j)


@float64.twin
def softmax(x: NDArray, dtype: DType, logarithm: bool) -> NDArray:
    """Return the softmax along the last axis, or its logarithm."""
    out, (tasks, *rows) = memory.empty(x.shape, dtype), row_tasks(x)
    _softmax(tasks, x.shape[-1] + LANES, contiguous(x), out, NOTHING, NOTHING, *rows, logarithm)
    return out


@float64.twin
def softmax_statistics(x: NDArray) -> tuple[NDArray, NDArray]:
    """Return each row's largest value and log(sum(e^(x - largest))).

    Their sum would lose the log's digits."""
    tops = np.full(x.shape[:-1], -np.inf, FLOAT32)
    log_sums = np.zeros(x.shape[:-1], FLOAT32)
    tasks, *rows = row_tasks(x)
    _softmax(tasks, x.shape[-1] + LANES, contiguous(x), NOTHING, tops, log_sums, *rows, True)
    return tops, log_sums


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


@streaming_kernel
def _cross_entropy_backward(
    task: int, scratch: Floats, x: Buffer, out: Buffer, tops: Floats, log_sums: Floats, labels: Ints,
    factors: Floats,
    lanes: Floats, rows: int, width: int, span: int,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        top = get(tops, row)
        log_sum = get(log_sums, row)
        factor = get(factors, row)
        label = get(labels, row)
        for j in range(0, width, LANES):
            probability = exp_nonpositive(load(x, row * width + j, width - j) - top - log_sum)
            store(
                out, row * width + j, (probability - _one_hot(load(lanes, 0), label - j)) * factor, width - j
            )


@float64.twin
def cross_entropy_backward(
    x: NDArray, statistics: tuple[NDArray, NDArray], labels: NDArray, factors: NDArray, dtype: DType
) -> NDArray:
    """Return `(softmax(x) - one_hot(labels)) * factors`, row by row."""
    out, (tasks, *rows) = memory.empty(x.shape, dtype), row_tasks(x)
    per_row = np.ascontiguousarray(labels, np.int64), np.ascontiguousarray(factors, FLOAT32)
    _cross_entropy_backward(tasks, 0, contiguous(x), out, *statistics, *per_row, _LANE_NUMBERS, *rows)
    return out

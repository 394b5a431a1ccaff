"""Layer norm and RMS norm along the last axis, with two-pass statistics in fp32."""

from __future__ import annotations

from amp.kernels import float64, memory
from amp.kernels.layout import round_up
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import streaming_kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    at,
    full,
    get,
    head,
    load,
    present,
    put,
    set_first,
    shape,
    sqrt,
    store,
    total,
)
from amp.kernels.pointwise.elementwise import TASK_SIZE, contiguous
from amp.kernels.rows.probabilities import row_tasks
from amp.kernels.rows.reductions import reduce
from amp.support.dtypes import FLOAT32, DType, NDArray


@streaming_kernel
def _layer_norm(
    task: int, scratch: Floats, x: Buffer, weight: Buffer, bias: Buffer, out: Buffer, statistics: Floats,
    rows: int, width: int, span: int, centre: int, eps: float,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        sums = squares = full(0.0)
        for j in range(0, width, LANES):
            value = load(x, row * width + j, width - j)
            put(scratch, j, value)
            sums += value
        mean = total(sums) / width if centre else full(0.0)
        for j in range(0, width, LANES):
            value = head(load(scratch, j) - mean, width - j, 0.0)
            squares += value * value
        inverse = 1 / sqrt(total(squares) / width + eps)
        set_first(statistics, 2 * row, mean)
        set_first(statistics, 2 * row + 1, inverse)
        for j in range(0, width, LANES):
            value = (load(scratch, j) - mean) * inverse
            if present(weight):
                value *= load(weight, j, width - j)
            if present(bias):
                value += load(bias, j, width - j)
            store(out, row * width + j, value, width - j)


def _optional(array: NDArray | None) -> NDArray:
    return NOTHING if array is None else contiguous(array)


@float64.twin
def layer_norm(
    x: NDArray, weight: NDArray | None, bias: NDArray | None, dtype: DType, centre: bool, eps: float
) -> tuple[NDArray, NDArray]:
    """Return the result, and each row's mean and inverse deviation. Without `centre` it is RMS norm."""
    out, statistics = memory.empty(x.shape, dtype), memory.empty((*x.shape[:-1], 2), FLOAT32)
    tasks, *rows = row_tasks(x)
    arrays = contiguous(x), _optional(weight), _optional(bias), out, statistics
    _layer_norm(tasks, x.shape[-1] + LANES, *arrays, *rows, centre, eps)
    return out, statistics


@streaming_kernel
def _layer_norm_backward(
    task: int, scratch: Floats, x: Buffer, gradient: Buffer, weight: Buffer, out: Buffer, statistics: Floats,
    partials: Floats, rows: int, width: int, span: int, centre: int,
) -> None:  # fmt: skip
    padded = shape(partials, 2)
    weight_sums = at(partials, 2 * task * padded)
    bias_sums = at(partials, (2 * task + 1) * padded)
    scaled = at(scratch, padded)
    for j in range(0, 2 * padded, LANES):
        put(weight_sums, j, 0.0)
    for row in range(task * span, min(rows, (task + 1) * span)):
        mean, inverse = get(statistics, 2 * row), get(statistics, 2 * row + 1)
        sums = products = full(0.0)
        for j in range(0, width, LANES):
            g = load(gradient, row * width + j, width - j)
            normal = head((load(x, row * width + j, width - j) - mean) * inverse, width - j, 0.0)
            put(weight_sums, j, load(weight_sums, j) + g * normal)
            put(bias_sums, j, load(bias_sums, j) + g)
            if present(weight):
                g *= load(weight, j, width - j)
            put(scratch, j, normal)
            put(scaled, j, g)
            sums += g
            products += g * normal
        sums = total(sums) / width if centre else full(0.0)
        products = total(products) / width
        for j in range(0, width, LANES):
            store(
                out,
                row * width + j,
                (load(scaled, j) - sums - load(scratch, j) * products) * inverse,
                width - j,
            )


@float64.twin
def layer_norm_backward(
    x: NDArray, gradient: NDArray, weight: NDArray | None, statistics: NDArray, dtype: DType, centre: bool
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the gradient of `x` in `dtype`, and those of the weight and the bias in fp32."""
    width = x.shape[-1]
    padded = round_up(x.shape[-1], LANES)
    tasks, *rows = row_tasks(x, max(TASK_SIZE, 16 * width))
    out, partials = memory.empty(x.shape, dtype), memory.empty((tasks, 2, padded), FLOAT32)
    arrays = contiguous(x), contiguous(gradient), _optional(weight), out, statistics, partials
    _layer_norm_backward(tasks, 2 * padded, *arrays, *rows, centre)
    sums = reduce("sum", partials, (0,))
    return out, sums[0, 0, :width], sums[0, 1, :width]

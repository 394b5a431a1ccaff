"""The batched matrix product: any mix of fp32, fp16 and bf16, any strides, summed in fp32."""

from __future__ import annotations

import numpy as np

from amp.kernels import memory, settings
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
    grid_of,
    holds_float32,
    in_pairs,
    load,
    present,
    put,
    shape,
    stride,
)
from amp.kernels.pointwise.elementwise import broadcast_shape, contiguous, copy_into, reshape
from amp.kernels.products import few_rows
from amp.kernels.products.packing import (
    SPARE,
    pack_bias,
    pack_panels,
    pack_rows,
    store_rows,
)
from amp.kernels.products.pairs import LEAST_PAIRED, can_pair, with_partner
from amp.kernels.products.partition import STRIP_ROWS, partition_product
from amp.kernels.products.rounding import Arithmetic, Rounding, roundings_of
from amp.kernels.products.tiles import multiply
from amp.support.dtypes import FLOAT32, FLOAT64, DType, NDArray


@kernel_calling(pack_rows, pack_panels, multiply, store_rows)
def _gemm(
    task: int, scratch: Floats, a: Buffer, a_partner: Buffer, b: Buffer, b_partner: Buffer, bias: Buffer,
    out: Buffer, rows: Ints, steps: Ints,
    task_rows: int, task_columns: int, depth: int, panel: int, by_panels: int, b_start: int, b_step: int,
    c_start: int, a_grid: int, a_peak: float, b_grid: int, b_peak: float, bias_grid: int, out_grid: int,
    scale: float, previous: Previous,
) -> None:  # fmt: skip
    """Compute one rectangle of one matrix of `a @ b * scale + bias`.

    With a `b_step`, each depth of `b` is packed that far after the last, and kept for the next task."""
    m = shape(out, 2)
    n = shape(out, 3)
    k = shape(a, 3)
    a = in_pairs(a, a_partner)
    b = in_pairs(b, b_partner)
    paired = present(a_partner)
    down = -(-m // task_rows)
    task, row = divmod(task, down)
    is_packed = b_step != 0 and previous // down == task
    task, column = divmod(task, -(-n // task_columns))
    outer, inner = divmod(task, shape(out, 1))
    top, left = row * task_rows, column * task_columns
    height, width = min(task_rows, m - top), min(task_columns, n - left)
    a_row = stride(a, 2)
    a_depth = stride(a, 3)
    b_depth = stride(b, 2)
    b_column = stride(b, 3)
    a = at(a, outer * stride(a, 0) + inner * stride(a, 1) + top * a_row)
    b = at(b, outer * stride(b, 0) + inner * stride(b, 1) + left * b_column)
    out = at(out, ((outer * shape(out, 1) + inner) * m + top) * n + left)
    packed_a = at(scratch, SPARE)
    packed_b = at(scratch, b_start)
    pitch = task_columns + LANES
    for start in range(0, k, depth):
        length = min(depth, k - start)
        b_slice = at(b, start * b_depth)
        if not is_packed:
            pack_panels(
                b_slice, b_depth, b_column, length, width, packed_b, LANES, panel, scratch, b_grid, b_peak
            )
        # What this thread will pack next of `b`: the following slice, or the same one of the next columns.
        # The strips share out its runs of memory, and so do all tasks that keep these columns.
        upcoming, deep, wide = at(b_slice, depth * b_depth), min(depth, k - start - length), width
        strips, turn = -(-height // STRIP_ROWS), 0
        if b_step != 0 and (previous >= 0 or not deep):
            upcoming, deep, wide = at(b_slice, width * b_column), length, min(task_columns, n - left - width)
            strips, turn = down, row
        elif not deep:
            upcoming, deep, wide = at(b, width * b_column), min(depth, k), min(task_columns, n - left - width)
        runs, run_step, run = (deep, b_depth, wide) if b_column == 1 else (wide, b_column, deep)
        runs = -(-runs // strips)
        for i in range(0, height, STRIP_ROWS):
            count = min(STRIP_ROWS, height - i)
            strip = at(a, i * a_row + start * a_depth)
            if by_panels:
                pack_panels(
                    strip, a_depth, a_row, length, count, packed_a, LANES, panel, scratch, a_grid, a_peak
                )
            else:
                pack_rows(
                    strip, a_row, a_depth, count, length, packed_a, depth + LANES, LANES, a_grid, a_peak
                )
            sums, target = at(scratch, c_start + (i * pitch if k > depth else 0)), at(out, i * n)
            fetch = at(upcoming, (turn + i // STRIP_ROWS) * runs * run_step), runs, run_step, run
            if start + length == k and holds_float32(out) and by_panels:  # a weight's gradient is in no cache
                fetch = target, count, n, width
            multiply(
                packed_a, rows, count, steps, length, packed_b, panel, width, sums, pitch, start, paired,
                fetch[0], fetch[1], fetch[2], fetch[3],
            )  # fmt: skip
            if start + length == k:
                for line in range(count if scale != 1 else 0):
                    for j in range(line * pitch, line * pitch + width, LANES):
                        put(sums, j, load(sums, j) * scale)
                biased = pack_bias(bias, left, width, bias_grid, scratch)
                store_rows(sums, pitch, count, width, scratch, biased, target, n, out_grid)
        packed_b = at(packed_b, b_step)


def two_batch_axes(x: NDArray, batch: tuple[int, ...]) -> NDArray:
    """Broadcast a non-empty stack of matrices to `batch`, and give it the four axes that kernels take."""
    if not batch:
        return x[None, None]
    if x.shape[:-2] != batch:
        x = np.broadcast_to(x, (*batch, *x.shape[-2:]))
    return x[None] if len(batch) == 1 else reshape(x, (-1, *x.shape[-3:]))


def matmul(
    a: NDArray,
    b: NDArray,
    dtype: DType,
    *,
    bias: NDArray | None = None,
    arithmetic: Arithmetic = None,
    stored: DType | None = None,
    round_result: bool = True,
    result_shape: tuple[int, ...] | None = None,
) -> NDArray:
    """Return `a @ b + bias` for stacks of matrices, as if each operand had first been cast to `dtype`.

    The result is rounded once to `dtype`, unless it is to be summed further, and held in `stored`.
    `result_shape` is for a caller who would reshape it."""
    (m, k), (b_rows, n) = a.shape[-2:], b.shape[-2:]
    if k != b_rows or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: {k} columns against {b_rows} rows")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    if dtype == FLOAT64:
        product: NDArray = a @ b
        return (product if bias is None else product + bias).reshape(
            product.shape if result_shape is None else result_shape
        )
    result = memory.empty((*batch, m, n) if result_shape is None else result_shape, stored or dtype)
    out = result.reshape(*batch, m, n)
    if not out.size or not k:
        copy_into(out, np.zeros((), dtype) if bias is None else bias)
        return result
    added = NOTHING if bias is None else contiguous(bias)
    grids = 0 if bias is None else grid_of(bias.dtype, dtype), grid_of(out.dtype, dtype) * round_result
    a_rounding, b_rounding = roundings_of(a, b, dtype, arithmetic)
    roundings = *a_rounding, *b_rounding, *grids
    paired = k >= LEAST_PAIRED and can_pair(k, dtype, a_rounding, b_rounding)
    if not batch and few_rows.suits(a, b):
        few_rows.multiply_into(out, a, b, added, paired, *roundings)
        return result
    _multiply_into(out, a, b, added, paired, *roundings, 1.0)
    return result


def scaled_matmul(
    a: NDArray, b: NDArray, scale: float, dtype: DType, stored: DType, bias: NDArray | None = None
) -> NDArray:
    """Return `(a @ b) * scale + bias` for two non-empty matrices, whose values are taken as they are.

    The result is rounded once to `dtype`, and held in `stored`."""
    m, k = a.shape
    n = b.shape[1]
    if k != len(b) or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: {k} columns against {len(b)} rows")
    out = memory.empty((m, n), stored)
    exact = Rounding(EXACT, 0.0)
    paired = k >= LEAST_PAIRED and can_pair(k, a.dtype if a.dtype == b.dtype else FLOAT32, exact, exact)
    added, bias_grid = (NOTHING, EXACT) if bias is None else (contiguous(bias), grid_of(bias.dtype, dtype))
    _multiply_into(out, a, b, added, paired, *exact, *exact, bias_grid, grid_of(stored, dtype), scale)
    return out


def _multiply_into(
    out: NDArray, a: NDArray, b: NDArray, bias: NDArray, paired: bool, *numbers: float
) -> None:
    """Partition the product and launch `_gemm`. `numbers` are its last arguments: roundings and scale."""
    batch = out.shape[:-2]
    m, n = out.shape[-2:]
    k = a.shape[-1]
    left, right = two_batch_axes(a, batch), two_batch_axes(b, batch)
    by_panels = a.strides[-2] == a.itemsize != a.strides[-1] and m > 1
    by_columns = b.strides[-1] != b.itemsize
    operands = *with_partner(left, 3, paired), *with_partner(right, 2, paired)
    partition = partition_product(
        out.size // (m * n), m, n, k >> paired, by_panels, by_columns, settings.thread_count()
    )
    arrays = *operands, bias, out.reshape(*left.shape[:2], m, n), partition.rows, partition.steps
    _gemm(partition.tasks, partition.scratch, *arrays, *partition.sizes, *numbers)

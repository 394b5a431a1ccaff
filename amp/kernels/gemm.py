"""The batched matrix product: any mix of fp32, fp16 and bf16, any strides, summed in fp32."""

from __future__ import annotations

import numpy as np

from amp.kernels import few_rows, memory, settings
from amp.kernels.blocking import STRIP_ROWS, plan_product
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import (
    NOTHING,
    Buffer,
    Floats,
    Ints,
    Previous,
    at,
    grid_of,
    in_pairs,
    present,
    shape,
    stride,
)
from amp.kernels.packing import (
    SPARE,
    pack_bias,
    pack_panels,
    pack_rows,
    rounding,
    store_rows,
)
from amp.kernels.pairs import LEAST_PAIRED, can_pair, with_partner
from amp.kernels.pointwise import broadcast_shape, contiguous, copy_into, reshape
from amp.kernels.tiles import multiply
from amp.support.dtypes import FLOAT64, Array, DType

# With few rows, reading the right operand sets the pace. If it is large and row-major it goes unpacked.
_LEAST_STREAMED = 1 << 20


@kernel
def _gemm(
    task: int, scratch: Floats, a: Buffer, a_partner: Buffer, b: Buffer, b_partner: Buffer, bias: Buffer,
    out: Buffer, rows: Ints, steps: Ints,
    block_rows: int, block_columns: int, depth: int, panel: int, by_panels: int, b_start: int, b_step: int,
    c_start: int, a_grid: int, a_peak: float, b_grid: int, b_peak: float, bias_grid: int, out_grid: int,
    previous: Previous,
) -> None:  # fmt: skip
    """With a `b_step`, each depth of `b` is packed that far after the last, and kept for the next task."""
    m, n, k = shape(out, 2), shape(out, 3), shape(a, 3)
    a, b, paired = in_pairs(a, a_partner), in_pairs(b, b_partner), present(a_partner)
    down = -(-m // block_rows)
    task, row = divmod(task, down)
    is_packed = b_step != 0 and previous // down == task
    task, column = divmod(task, -(-n // block_columns))
    outer, inner = divmod(task, shape(out, 1))
    top, left = row * block_rows, column * block_columns
    height, width = min(block_rows, m - top), min(block_columns, n - left)
    a_row, a_depth, b_depth, b_column = stride(a, 2), stride(a, 3), stride(b, 2), stride(b, 3)
    a = at(a, outer * stride(a, 0) + inner * stride(a, 1) + top * a_row)
    b = at(b, outer * stride(b, 0) + inner * stride(b, 1) + left * b_column)
    out = at(out, ((outer * shape(out, 1) + inner) * m + top) * n + left)
    packed_a, packed_b, pitch = at(scratch, SPARE), at(scratch, b_start), block_columns + LANES
    for start in range(0, k, depth):
        length, block = min(depth, k - start), at(b, start * b_depth)
        if not is_packed:
            pack_panels(block, b_depth, b_column, length, width, packed_b, panel, scratch, b_grid, b_peak)
        for i in range(0, height, STRIP_ROWS):
            count, strip = min(STRIP_ROWS, height - i), at(a, i * a_row + start * a_depth)
            if by_panels:
                pack_panels(strip, a_depth, a_row, length, count, packed_a, panel, scratch, a_grid, a_peak)
            else:
                pack_rows(
                    strip, a_row, a_depth, count, length, packed_a, depth + LANES, LANES, a_grid, a_peak
                )
            sums = at(scratch, c_start + (i * pitch if k > depth else 0))
            multiply(packed_a, rows, count, steps, length, packed_b, panel, width, sums, pitch, start, paired)
            if start + length == k:
                biased = pack_bias(bias, left, width, bias_grid, scratch)
                store_rows(sums, pitch, count, width, scratch, biased, at(out, i * n), n, out_grid)
        packed_b = at(packed_b, b_step)


def _two_batch_axes(x: Array, batch: tuple[int, ...]) -> Array:
    if not batch:
        return x[None, None]
    x = np.broadcast_to(x, (*batch, *x.shape[-2:]))
    return x[None] if len(batch) == 1 else reshape(x, (-1, *x.shape[-3:]))


def matmul(
    a: Array,
    b: Array,
    dtype: DType,
    *,
    bias: Array | None = None,
    arithmetic: str | None = None,
    stored: DType | None = None,
    round_result: bool = True,
) -> Array:
    """`a @ b + bias` for stacks of matrices, as if each operand had first been cast to `dtype`.

    The result is rounded once to `dtype`, unless it is to be summed further, and held in `stored`."""
    (m, k), (b_rows, n) = a.shape[-2:], b.shape[-2:]
    if k != b_rows or (bias is not None and bias.shape != (n,)):
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: {k} columns against {b_rows} rows")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    if dtype == FLOAT64:
        product: Array = a @ b
        return product if bias is None else product + bias
    out = memory.empty((*batch, m, n), stored or dtype)
    if not out.size or not k:
        return copy_into(out, np.zeros((), dtype) if bias is None else bias)
    added = NOTHING if bias is None else contiguous(bias)
    grids = 0 if bias is None else grid_of(bias.dtype, dtype), grid_of(out.dtype, dtype) * round_result
    a_rounding, b_rounding = rounding(a, dtype, arithmetic), rounding(b, dtype, arithmetic)
    roundings = *a_rounding, *b_rounding, *grids
    by_columns = b.strides[-1] != b.itemsize
    if (
        m <= few_rows.MOST_ROWS
        and b.size >= _LEAST_STREAMED
        and n > few_rows.COLUMNS
        and not (batch or by_columns)
    ):
        few_rows.multiply_into(out, a, b, added, *roundings)
        return out
    left, right = _two_batch_axes(a, batch), _two_batch_axes(b, batch)
    by_panels = a.strides[-2] == a.itemsize != a.strides[-1] and m > 1
    paired = k >= LEAST_PAIRED and can_pair(k, dtype, a_rounding, b_rounding)
    operands = *with_partner(left, 3, paired), *with_partner(right, 2, paired)
    plan = plan_product(out.size // (m * n), m, n, k >> paired, by_panels, by_columns, settings.threads)
    arrays = *operands, added, out.reshape(*left.shape[:2], m, n), plan.rows, plan.steps
    _gemm(plan.tasks, plan.scratch, *arrays, *plan.blocking, *roundings)
    return out

"""Adding rows into a table by index: the gradient of an embedding."""

from __future__ import annotations

import numpy as np

from amp.kernels import float64, memory
from amp.kernels.layout import ceil_div
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import Buffer, Floats, Ints, full, get, load, shape, store
from amp.kernels.pointwise.elementwise import TASK_SIZE, contiguous
from amp.support.dtypes import DType, NDArray


@kernel
def _sum_by_index(
    task: int, scratch: Floats, rows: Buffer, order: Ints, starts: Ints, out: Buffer, span: int
) -> None:
    width = shape(out, 1)
    for slot in range(task * span, min(shape(out, 0), (task + 1) * span)):
        for j in range(0, width, LANES):
            sums = full(0.0)
            for position in range(get(starts, slot), get(starts, slot + 1)):
                sums += load(rows, get(order, position) * width + j, width - j)
            store(out, slot * width + j, sums, width - j)


@float64.twin
def sum_by_index(rows: NDArray, indices: NDArray, slots: int, dtype: DType) -> NDArray:
    """Return a table whose row i is the fp32 sum of the rows whose index is i. Indices must be in range."""
    out = memory.empty((slots, rows.shape[1]), dtype)
    span = ceil_div(TASK_SIZE, max(1, rows.shape[1]))
    starts = np.concatenate([[0], np.cumsum(np.bincount(indices, minlength=slots))]).astype(np.int64)
    order = np.argsort(indices, kind="stable").astype(np.int64)
    _sum_by_index(ceil_div(slots, span), 0, contiguous(rows), order, starts, out, span)
    return out

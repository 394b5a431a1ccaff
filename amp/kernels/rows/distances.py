"""How far each row of one matrix is from that of another, in one pass over both."""

from __future__ import annotations

import math

import numpy as np

from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.language import Buffer, Floats, full, load, set_first, total
from amp.kernels.pointwise.elementwise import contiguous
from amp.kernels.rows.probabilities import row_tasks
from amp.support.dtypes import CASTABLE, FLOAT32, FLOAT64, NDArray

_LEAST_SUM = 1e-25  # below it, the squares have left fp32's range


@kernel
def _row_distances(
    task: int, scratch: Floats, found: Buffer, exact: Buffer, out: Floats, rows: int, width: int, span: int,
    factor: float,
) -> None:  # fmt: skip
    for row in range(task * span, min(rows, (task + 1) * span)):
        errors = wanted = given = full(0.0)
        for j in range(0, width, LANES):
            ours = load(found, row * width + j, width - j) * factor
            theirs = load(exact, row * width + j, width - j)
            errors += (ours - theirs) * (ours - theirs)
            wanted += theirs * theirs
            given += ours * ours
        set_first(out, 3 * row, total(errors))
        set_first(out, 3 * row + 1, total(wanted))
        set_first(out, 3 * row + 2, total(given))


def row_distances(found: NDArray, exact: NDArray, factor: float) -> NDArray:
    """Return three rows of float64 sums of squares: of `found * factor - exact`, and of its two terms.

    The second is that of `exact`. The matrices have one shape."""
    if {found.dtype, exact.dtype} <= CASTABLE:
        sums = np.empty((len(exact), 3), FLOAT32)
        tasks, *rows = row_tasks(exact)
        _row_distances(tasks, 0, contiguous(found), contiguous(exact), sums, *rows, factor)
        if sums[:, 1].max() > _LEAST_SUM and sums.max() < math.inf:
            return sums.T.astype(FLOAT64)
    with np.errstate(all="ignore"):
        ours, theirs = found.astype(FLOAT64) * factor, exact.astype(FLOAT64)
        return np.stack([np.einsum("ij,ij->i", each, each) for each in (ours - theirs, theirs, ours)])

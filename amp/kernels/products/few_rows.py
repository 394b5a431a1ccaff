"""The product of a few rows with a large row-major matrix, which is read once and so is not worth packing."""

from __future__ import annotations

from amp.kernels.layout import ceil_div
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.language import Buffer, Floats, at, get, load, prefetch, put, rounded, shape, stride
from amp.kernels.products.packing import pack_bias, pack_rows, store_rows
from amp.support.dtypes import NDArray

MOST_ROWS = 12
# The sums of a task stay in the first-level cache, while four rows of the matrix stay in registers.
COLUMNS = 512
_DEPTH = 256
_PITCH = COLUMNS + LANES
_ROWS_AHEAD = 8


@kernel_calling(pack_rows, store_rows, streaming=True)
def _few_rows(
    task: int, scratch: Floats, a: Buffer, b: Buffer, bias: Buffer, out: Buffer,
    a_grid: int, a_peak: float, b_grid: int, b_peak: float, bias_grid: int, out_grid: int,
) -> None:  # fmt: skip
    m = shape(a, 0)
    k = shape(a, 1)
    n = shape(b, 1)
    step = stride(b, 0)
    left = task * COLUMNS
    width = min(COLUMNS, n - left)
    sums = at(scratch, _PITCH)
    factors = at(scratch, (m + 1) * _PITCH)
    for j in range(0, m * _PITCH, LANES):
        put(sums, j, 0.0)
    for start in range(0, k, _DEPTH):
        length = min(_DEPTH, k - start)
        pack_rows(
            at(a, start * stride(a, 1)),
            stride(a, 0),
            stride(a, 1),
            m,
            length,
            factors,
            _DEPTH,
            LANES,
            a_grid,
            a_peak,
        )
        for i in range(0, length, 4):
            rows = at(b, (start + i) * step + left)
            for j in range(0, width, LANES):
                for ahead in range(_ROWS_AHEAD, _ROWS_AHEAD + 4):
                    prefetch(rows, ahead * step + j)
                if width - j >= LANES and length - i >= 4:
                    w, x = load(rows, j), load(rows, step + j)
                    y, z = load(rows, 2 * step + j), load(rows, 3 * step + j)
                else:
                    w = load(rows, j, width - j)
                    x = load(rows, step + j, (width - j) * (length - i > 1))
                    y = load(rows, 2 * step + j, (width - j) * (length - i > 2))
                    z = load(rows, 3 * step + j, (width - j) * (length - i > 3))
                if b_grid or b_peak:
                    w, x = rounded(b, w, b_grid, b_peak), rounded(b, x, b_grid, b_peak)
                    y, z = rounded(b, y, b_grid, b_peak), rounded(b, z, b_grid, b_peak)
                for row in range(m):
                    own = at(factors, row * _DEPTH + i)
                    slot = row * _PITCH + j
                    total = load(sums, slot) + w * get(own, 0) + x * get(own, 1)
                    put(sums, slot, total + y * get(own, 2) + z * get(own, 3))
    biased = pack_bias(bias, left, width, bias_grid, scratch)
    store_rows(sums, _PITCH, m, width, scratch, biased, at(out, left), n, out_grid)


def multiply_into(out: NDArray, a: NDArray, b: NDArray, bias: NDArray, *roundings: float) -> None:
    floats = (len(a) + 1) * _PITCH + len(a) * _DEPTH
    _few_rows(ceil_div(b.shape[1], COLUMNS), floats, a, b, bias, out, *roundings)

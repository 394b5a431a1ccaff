"""The register tile, which multiplies packed operands for every matrix product.

The tile finds the left operand through two tables of offsets, one by row and one by depth. A transposed
matrix and a convolution's patches are then only other tables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.functions import routine
from amp.kernels.native.host import LANES, MULTIPLIES_PAIRS, TILE_COLUMNS, TILE_ROWS
from amp.kernels.native.lanes import FLOAT, FLOATS, INT64, INTS, Lanes, call, splat
from amp.kernels.native.language import (
    Buffer,
    Floats,
    Ints,
    at,
    elements_per_line,
    get,
    ir_function,
    prefetch,
    prefetch_far,
)
from amp.support.dtypes import NDArray

_EVEN_SHARE = max(1, 2 * TILE_ROWS // 3)
_HEIGHTS = sorted({TILE_ROWS, _EVEN_SHARE, max(1, TILE_ROWS // 3)}, reverse=True)
_WIDTHS = range(TILE_COLUMNS, 0, -LANES)
# A wide tile's step outlasts the loop's own work, and LLVM spills its sums if it may reorder several.
_UNROLLED = 4 if TILE_COLUMNS == LANES else 1


def offsets(values: Any) -> NDArray:
    """Return a table of offsets, padded with its first: the tile reads whole tiles or vectors of rows."""
    flat = np.asarray(values, np.int64).reshape(-1)
    return np.concatenate([flat, np.full(max(TILE_ROWS, LANES), flat[0] if flat.size else 0)])


def _add_product(builder: Any, total: Any, left: Any, right: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, total)


def _add_products_of_pairs(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Emit two multiply-adds in fp32, which treat whatever is subnormal as zero."""
    pairs = builder.bitcast(left, INTS), builder.bitcast(right, INTS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


def _emit_tile(
    height: int, width: int, accumulate: Callable[..., Any], a: Access, rows: Access, steps: Access,
    depth: Any, b: Access, panel: Any, c: Access, pitch: Any, add: Any,
) -> None:  # fmt: skip
    """Emit the loop that multiplies `height` rows by `width` columns, with the sums in registers."""
    builder = a.builder
    vectors = width // LANES
    panels = [builder.mul(panel, INT64(part)) for part in range(vectors)]
    starts = [get(rows, INT64(row)) for row in range(height)]
    sources = [a.pointer(start, FLOAT) for start in starts]
    targets = [
        builder.add(builder.mul(pitch, INT64(row)), INT64(LANES * part))
        for row in range(height)
        for part in range(vectors)
    ]
    sums = [cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in targets]
    for target in targets:
        prefetch(c, target)

    def advance(k: Any) -> None:
        step = get(steps, k)
        right = [b.load(builder.add(start, builder.mul(k, INT64(LANES)))).value for start in panels]
        for row, source in enumerate(sources):
            a.check(builder.add(starts[row], step))
            left = splat(builder, builder.load(builder.gep(source, [step])))
            for total, column in zip(sums[row * vectors :], right, strict=False):
                builder.store(accumulate(builder, builder.load(total), left, column), total)

    unrolled = builder.and_(depth, INT64(-_UNROLLED))
    with cgutils.for_range_slice(builder, INT64(0), unrolled, INT64(_UNROLLED)) as (k, _):
        for extra in range(_UNROLLED):
            advance(builder.add(k, INT64(extra)))
    with cgutils.for_range_slice(builder, unrolled, depth, INT64(1)) as (k, _):
        advance(k)

    def write(adding: bool) -> None:
        for target, total in zip(targets, sums, strict=True):
            result = Lanes(builder, builder.load(total))
            c.store(target, result + c.load(target) if adding else result)

    choose(builder, builder.icmp_signed("!=", add, INT64(0)), lambda: write(True), lambda: write(False))


def _least_covering(builder: Any, count: Any, sizes: Sequence[int], emit: Callable[[int], None]) -> None:
    """Branch to the smallest of these falling sizes that covers `count`, or to the largest."""
    if len(sizes) == 1:
        emit(sizes[0])
        return
    needs_largest = builder.icmp_signed(">", count, INT64(sizes[1]))
    choose(
        builder,
        needs_largest,
        lambda: emit(sizes[0]),
        lambda: _least_covering(builder, count, sizes[1:], emit),
    )


@ir_function(types.none)
def _tile(
    m: Any, n: Any, a: Access, rows: Access, steps: Access, depth: Any, b: Access, panel: Any, c: Access,
    pitch: Any, add: Any, paired: Any,
) -> None:  # fmt: skip
    """Multiply with the smallest tile that covers `m` by `n`, or the largest. All sum in the same order."""

    builder = a.builder

    def emit(accumulate: Callable[..., Any]) -> None:
        operands = accumulate, a, rows, steps, depth, b, panel, c, pitch, add

        def of_width(width: int) -> None:
            _least_covering(builder, m, _HEIGHTS, lambda height: _emit_tile(height, width, *operands))

        _least_covering(builder, n, _WIDTHS, of_width)

    if MULTIPLIES_PAIRS:
        in_pairs = builder.icmp_signed("!=", paired, INT64(0))
        choose(builder, in_pairs, lambda: emit(_add_products_of_pairs), lambda: emit(_add_product))
    else:
        emit(_add_product)


@routine
def multiply(
    a: Floats, rows: Ints, m: int, steps: Ints, depth: int, b: Floats, panel: int, n: int, c: Floats,
    pitch: int, add: int, paired: bool, upcoming: Buffer, runs: int, run_step: int, run: int,
) -> None:  # fmt: skip
    """Compute `c[i, j] (+)= sum(a[rows[i] + steps[k]] * b[k, j])`, with `b` in panels `panel` apart.

    `c` needs room for whole tiles of rows and whole vectors. A tile's panels stay in the cache while the rows
    pass over them. The tiles leave memory idle, so between them `runs` of `upcoming` are fetched, a few cache
    lines at a time: whatever is packed or stored next."""
    line = elements_per_line(upcoming)
    fetched = 0
    share = -(-runs * -(-run // line) // (-(-m // TILE_ROWS) * -(-n // TILE_COLUMNS)))
    for j in range(0, n, TILE_COLUMNS):
        columns = at(b, j // LANES * panel)
        i = 0
        while i < m:
            for _ in range(share if runs > 0 else 0):
                prefetch_far(upcoming, fetched)
                fetched += line
                if fetched >= run:
                    upcoming = at(upcoming, run_step)
                    runs = runs - 1
                    fetched = 0
            # A very short tile waits on its own sums, so the last two share their rows evenly.
            height = _EVEN_SHARE if TILE_ROWS < m - i <= 2 * _EVEN_SHARE else min(TILE_ROWS, m - i)
            sums = at(c, i * pitch + j)
            _tile(height, n - j, a, at(rows, i), steps, depth, columns, panel, sums, pitch, add, paired)
            i += height

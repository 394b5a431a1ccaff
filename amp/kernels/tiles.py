"""The heart of every matrix product: the register tile that multiplies packed operands.

The tile finds the left operand through two tables of offsets, one by row and one by depth. A transposed
matrix and a convolution's patches are then only other tables.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.host import LANES, TILE_COLUMNS, TILE_ROWS
from amp.kernels.native.lanes import FLOAT, FLOATS, INT64, Lanes, call, splat
from amp.kernels.native.language import (
    Floats,
    Ints,
    at,
    get,
    inline,
    prefetch,
    primitive,
)
from amp.support.dtypes import Array

_EVEN_SHARE = max(1, 2 * TILE_ROWS // 3)


def offsets(values: Any) -> Array:
    """A table for the tile, which reads whole tiles of rows: the padding repeats the first."""
    flat = np.asarray(values, np.int64).reshape(-1)
    return np.concatenate([flat, np.full(TILE_ROWS, flat[0] if flat.size else 0)])


def _emit_tile(
    height: int,
    a: Access,
    rows: Access,
    steps: Access,
    depth: Any,
    b: Access,
    c: Access,
    pitch: Any,
    add: Any,
) -> None:
    builder, vectors = a.builder, TILE_COLUMNS // LANES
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
        first = builder.mul(k, INT64(TILE_COLUMNS))
        right = [b.load(builder.add(first, INT64(LANES * part))).value for part in range(vectors)]
        for row, source in enumerate(sources):
            a.check(builder.add(starts[row], step))
            left = splat(builder, builder.load(builder.gep(source, [step])))
            for total, column in zip(sums[row * vectors :], right, strict=False):
                builder.store(
                    call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, column, builder.load(total)),
                    total,
                )

    unrolled = builder.and_(depth, INT64(-4))
    with cgutils.for_range_slice(builder, INT64(0), unrolled, INT64(4)) as (k, _):
        for extra in range(4):
            advance(builder.add(k, INT64(extra)))
    with cgutils.for_range_slice(builder, unrolled, depth, INT64(1)) as (k, _):
        advance(k)

    def write(adding: bool) -> None:
        for target, total in zip(targets, sums, strict=True):
            result = Lanes(builder, builder.load(total))
            c.store(target, result + c.load(target) if adding else result)

    choose(builder, builder.icmp_signed("!=", add, INT64(0)), lambda: write(True), lambda: write(False))


@primitive(types.none)
def _tile(
    a: Access, rows: Access, count: Any, steps: Access, depth: Any, b: Access, c: Access, pitch: Any, add: Any
) -> None:
    """The shortest tile that covers `count` rows, or the tallest. All sum in the same order."""

    def among(height: int, *shorter: int) -> None:
        def emit() -> None:
            _emit_tile(height, a, rows, steps, depth, b, c, pitch, add)

        if shorter:
            choose(
                a.builder, a.builder.icmp_signed(">", count, INT64(shorter[0])), emit, lambda: among(*shorter)
            )
        else:
            emit()

    among(*sorted({TILE_ROWS, _EVEN_SHARE, max(1, TILE_ROWS // 3)}, reverse=True))


@inline
def multiply(
    a: Floats,
    rows: Ints,
    m: int,
    steps: Ints,
    depth: int,
    b: Floats,
    panel: int,
    n: int,
    c: Floats,
    pitch: int,
    add: int,
) -> None:
    """`c[i, j] (+)= sum(a[rows[i] + steps[k]] * b[k, j])`, with `b` in panels that start `panel` apart.

    `c` needs room for whole tiles. One panel stays in the first-level cache while the rows pass over it."""
    for j in range(0, n, TILE_COLUMNS):
        columns = at(b, j // TILE_COLUMNS * panel)
        i = 0
        while i < m:
            # A very short tile waits on its own sums, so the last two share their rows evenly.
            height = _EVEN_SHARE if TILE_ROWS < m - i <= 2 * _EVEN_SHARE else min(TILE_ROWS, m - i)
            _tile(a, at(rows, i), height, steps, depth, columns, at(c, i * pitch + j), pitch, add)
            i += height

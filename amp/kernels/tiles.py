"""The heart of every matrix product: packing operands to fp32, and the register tile that multiplies them.

The tile finds the left operand through two tables of offsets, one by row and one by depth. A transposed
matrix and a convolution's patches are then only other tables.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels import reductions
from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.host import LANES, TILE_COLUMNS, TILE_ROWS
from amp.kernels.native.lanes import FLOAT, FLOATS, INT64, Lanes, call, shuffle, splat
from amp.kernels.native.language import (
    BFLOAT_GRID,
    EXACT,
    HALF_GRID,
    Buffer,
    Floats,
    Ints,
    at,
    get,
    head,
    inline,
    load,
    prefetch,
    present,
    primitive,
    put,
    rounded,
    store,
)
from amp.kernels.pointwise import cast
from amp.support.dtypes import BFLOAT16, FLOAT16, LOW, Array, DType

_GRIDS: dict[object, int] = {"float16": HALF_GRID, "tf32": 13, "hf32": 12}
_DTYPE_GRIDS = {FLOAT16: HALF_GRID, BFLOAT16: BFLOAT_GRID}
# Rows that a packing loop asks for ahead of itself: the hardware does not prefetch across a long stride.
_AHEAD = 4


class Rounding(NamedTuple):
    """What packing does to an operand; the last two arguments of `language.rounded`."""

    grid: int
    peak: float


def grid_of(stored: DType, dtype: DType) -> int:
    """The grid that makes values stored in one dtype count as values of `dtype`."""
    return EXACT if stored == dtype else _DTYPE_GRIDS.get(dtype, EXACT)


def rounding(x: Array, dtype: DType, arithmetic: str | None) -> Rounding:
    """Folds the cast to `dtype` and the device's matrix arithmetic into packing."""
    grid = grid_of(x.dtype, dtype)
    if arithmetic == "int16" and x.size:
        peak = float(cast(reductions.peak(x), dtype))
        # An inf or NaN must reach the result, and 32767 / peak must be finite.
        return Rounding(grid, peak if 1e-33 < peak < np.inf else 0.0)
    if arithmetic is None or dtype in LOW or x.dtype == FLOAT16:
        return Rounding(grid, 0.0)
    return Rounding(_GRIDS.get(arithmetic, EXACT), 0.0)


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

    among(*sorted({TILE_ROWS, max(1, 2 * TILE_ROWS // 3), max(1, TILE_ROWS // 3)}, reverse=True))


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
        for i in range(0, m, TILE_ROWS):
            _tile(a, at(rows, i), m - i, steps, depth, columns, at(c, i * pitch + j), pitch, add)


@primitive(types.none)
def _transpose(source: Access, target: Access, pitch: Any) -> None:
    """A square of LANES, as 8 by 8 blocks in the three shuffle rounds that AVX does in one instruction
    each."""
    builder, eight = source.builder, ir.VectorType(FLOAT, 8)
    rounds = (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    )
    source.check(INT64(0), INT64(LANES * LANES - 1))
    target.check(INT64(0), builder.add(builder.mul(pitch, INT64(LANES - 1)), INT64(LANES - 1)))
    for top in range(0, LANES, 8):
        for left in range(0, LANES, 8):
            lines = [
                builder.load(source.pointer(INT64((top + i) * LANES + left), FLOAT, eight), align=4)
                for i in range(8)
            ]
            for distance, low, high in rounds:
                lines = [
                    shuffle(builder, lines[i & ~distance], lines[i | distance], high if i & distance else low)
                    for i in range(8)
                ]
            for column, line in zip((0, 2, 1, 3, 4, 6, 5, 7), lines, strict=True):
                slot = builder.add(builder.mul(pitch, INT64(left + column)), INT64(top))
                builder.store(line, target.pointer(slot, FLOAT, eight), align=4)


@inline
def pack_rows(
    x: Buffer,
    row_step: int,
    step: int,
    rows: int,
    length: int,
    out: Floats,
    pitch: int,
    jump: int,
    grid: int,
    peak: float,
) -> None:
    """Widen and round `rows` runs of `length`. Each vector lands `jump` after the last, each row `pitch`
    on."""
    for row in range(rows):
        source, target = row * row_step, row * pitch
        for i in range(0, length, LANES):
            prefetch(x, source + _AHEAD * row_step + i * step)
            put(out, target, rounded(x, load(x, source + i * step, length - i, step), grid, peak))
            target += jump


# A transposed operand passes through the first-level cache in strips of this depth.
_STRIP = 256
SPARE = LANES * _STRIP


def panel_size(depth: int) -> int:
    """Floats in a panel. The odd cache line keeps neighbouring panels out of each other's cache sets."""
    return (depth + -depth % LANES) * TILE_COLUMNS + LANES


@inline
def pack_panels(
    x: Buffer,
    depth_step: int,
    column_step: int,
    depth: int,
    n: int,
    out: Floats,
    panel: int,
    spare: Floats,
    grid: int,
    peak: float,
) -> None:
    """Lay a `depth` by `n` matrix out as panels of TILE_COLUMNS, padded with zeros.

    `panel` is at least `panel_size(depth)`, and `spare` has SPARE floats."""
    if depth_step == 1 and column_step != 1:
        for j in range(0, n + -n % TILE_COLUMNS, LANES):
            target = at(out, j // TILE_COLUMNS * panel + j % TILE_COLUMNS)
            for start in range(0, depth, _STRIP):
                length, count = min(_STRIP, depth - start), max(0, min(LANES, n - j))
                pack_rows(
                    at(x, j * column_step + start),
                    column_step,
                    1,
                    count,
                    length,
                    spare,
                    LANES,
                    LANES * LANES,
                    grid,
                    peak,
                )
                for k in range(0, length, LANES):
                    for missing in range(count, LANES):
                        put(spare, (k + missing) * LANES, 0.0)
                    _transpose(at(spare, k * LANES), at(target, (start + k) * TILE_COLUMNS), TILE_COLUMNS)
    elif TILE_COLUMNS == LANES:
        pack_rows(x, depth_step, column_step, depth, n, out, LANES, panel, grid, peak)
    else:
        for j in range(0, n, TILE_COLUMNS):
            target, count = at(out, j // TILE_COLUMNS * panel), min(TILE_COLUMNS, n - j)
            for k in range(depth if count < TILE_COLUMNS else 0):
                put(target, (k + 1) * TILE_COLUMNS - LANES, 0.0)
            pack_rows(
                at(x, j * column_step),
                depth_step,
                column_step,
                depth,
                count,
                target,
                TILE_COLUMNS,
                LANES,
                grid,
                peak,
            )


@inline
def store_rows(
    sums: Floats,
    pitch: int,
    rows: int,
    n: int,
    bias: Buffer,
    bias_grid: int,
    out: Buffer,
    row_step: int,
    grid: int,
) -> None:
    """Add the bias, round once, and write rows of `n` contiguous results."""
    for row in range(rows):
        for j in range(0, n, LANES):
            value = load(sums, row * pitch + j)
            if present(bias):
                value += rounded(bias, load(bias, j, n - j), bias_grid, 0.0)
            if grid:
                value = rounded(out, head(value, n - j, 0.0), grid, 0.0)
            store(out, row * row_step + j, value, n - j)

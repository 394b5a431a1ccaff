"""The register tile, which multiplies packed operands for every matrix product.

The tile finds the left operand through two tables of offsets, one by row and one by depth. A transposed
matrix and a convolution's patches are then only other tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.functions import routine
from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import FLOAT, FLOATS, INT64, VOID, Lanes, emit_prefetch, splat
from amp.kernels.native.language import (
    Buffer,
    Floats,
    Ints,
    at,
    elements_per_line,
    get,
    has_partner,
    ir_function,
    partner,
    prefetch_far,
)
from amp.kernels.native.tile import TILE, TILE_COLUMNS, TILE_ROWS, Multiply, multiply_floats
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


def _tile_function(module: Any, height: int, width: int, accumulate: Multiply) -> Any:
    """Return a function that multiplies `height` rows by `width` columns, with the sums in registers.

    Inside its caller, LLVM would leave the loop's pointers on the stack and load them again in each step."""
    floats, ints = FLOAT.as_pointer(), INT64.as_pointer()
    kind = ir.FunctionType(VOID, [floats, ints, ints, INT64, floats, INT64, floats, INT64, INT64])
    function = ir.Function(module, kind, module.get_unique_name(f"tile_{height}_by_{width}"))
    function.linkage = "internal"
    for attribute in ("noinline", "nounwind"):
        function.attributes.add(attribute)
    builder = ir.IRBuilder(function.append_basic_block())
    a, rows, steps, depth, b, panel, c, pitch, add = function.args

    def vector_at(start: Any, index: Any) -> Any:
        return builder.bitcast(builder.gep(start, [index]), FLOATS.as_pointer())

    parts = range(width // LANES)
    panels = [builder.gep(b, [builder.mul(panel, INT64(part))]) for part in parts]
    sources = [builder.gep(a, [builder.load(builder.gep(rows, [INT64(row)]))]) for row in range(height)]
    sums = [[cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in parts] for _ in sources]

    def targets() -> Iterator[tuple[Any, Any]]:
        for row, own in enumerate(sums):
            line = builder.gep(c, [builder.mul(pitch, INT64(row))])
            yield from ((vector_at(line, INT64(LANES * part)), own[part]) for part in parts)

    def advance(k: Any) -> None:
        step, place = builder.load(builder.gep(steps, [k])), builder.mul(k, INT64(LANES))
        right = [Lanes(builder, builder.load(vector_at(start, place), align=4)) for start in panels]
        for source, own in zip(sources, sums, strict=True):
            left = Lanes(builder, splat(builder, builder.load(builder.gep(source, [step]))))
            for total, column in zip(own, right, strict=True):
                builder.store(accumulate(left.wrap(builder.load(total)), left, column).value, total)

    for target, _ in targets():
        emit_prefetch(builder, target)
    unrolled = builder.and_(depth, INT64(-_UNROLLED))
    with cgutils.for_range_slice(builder, INT64(0), unrolled, INT64(_UNROLLED)) as (k, _):
        for extra in range(_UNROLLED):
            advance(builder.add(k, INT64(extra)))
    if _UNROLLED > 1:
        with cgutils.for_range_slice(builder, unrolled, depth, INT64(1)) as (k, _):
            advance(k)
    with builder.if_then(builder.icmp_signed("!=", add, INT64(0))):
        for target, total in targets():
            builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
    for target, total in targets():
        builder.store(builder.load(total), target, align=4)
    builder.ret_void()
    return function


def _emit_tile(
    height: int, width: int, accumulate: Multiply, a: Access, rows: Access, steps: Access,
    depth: Any, b: Access, panel: Any, c: Access, pitch: Any, add: Any,
) -> None:  # fmt: skip
    """Emit a call of the tile, and under bounds checks a check of all that it reads and writes."""
    builder, zero = a.builder, INT64(0)
    if numba.config.BOUNDSCHECK:
        with cgutils.for_range(builder, depth) as loop:
            a.check(*(builder.add(get(rows, INT64(row)), get(steps, loop.index)) for row in range(height)))
        last_panel = builder.mul(panel, INT64(width // LANES - 1))
        b.check(zero, builder.add(last_panel, builder.sub(builder.mul(depth, INT64(LANES)), INT64(1))))
        c.check(zero, builder.add(builder.mul(pitch, INT64(height - 1)), INT64(width - 1)))
    left, right, sums = (each.pointer(zero, FLOAT) for each in (a, b, c))
    tables = rows.pointer(zero, INT64), steps.pointer(zero, INT64)
    function = _tile_function(builder.module, height, width, accumulate)
    builder.call(function, [left, *tables, depth, right, panel, sums, pitch, add])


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

    def emit(accumulate: Multiply) -> None:
        operands = accumulate, a, rows, steps, depth, b, panel, c, pitch, add

        def of_width(width: int) -> None:
            _least_covering(builder, m, _HEIGHTS, lambda height: _emit_tile(height, width, *operands))

        _least_covering(builder, n, _WIDTHS, of_width)

    if (pairs := TILE.pairs) is not None:
        in_pairs = builder.icmp_signed("!=", paired, INT64(0))
        choose(builder, in_pairs, lambda: emit(pairs.multiply), lambda: emit(multiply_floats))
    else:
        emit(multiply_floats)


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
                if has_partner(upcoming):
                    prefetch_far(partner(upcoming), fetched)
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

"""Widening and rounding operands into panels for the tile, and rounding its sums into a result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels.native import formats
from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.functions import inline, routine
from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import FLOAT, FLOATS, INT64, Lanes, shuffle
from amp.kernels.native.language import (
    BFLOAT_GRID,
    EXACT,
    HALF_GRID,
    Buffer,
    Floats,
    Ints,
    at,
    gather,
    get,
    has_partner,
    head,
    ir_function,
    load,
    pair,
    partner,
    prefetch,
    present,
    put,
    rounded,
    saturates,
    store,
)
from amp.kernels.native.tile import TILE

# Rows that these loops ask for ahead of themselves: the hardware does not prefetch across a long stride.
# Short rows pass too quickly for so few to cover the wait.
_AHEAD = 4
_AHEAD_OF_SHORT = 16
_SHORT_VECTORS = 8
_INTERLEAVED = [half + lane for lane in range(LANES) for half in (0, LANES)]

Cases = list[tuple[formats.Float32, int]]  # of a stored format and a grid
PAIRED_CASES: Cases = [(formats.BFLOAT16, EXACT), (formats.FLOAT32, BFLOAT_GRID)]
PLAIN_CASES = [
    *PAIRED_CASES,
    (formats.FLOAT16, EXACT),
    (formats.FLOAT32, EXACT),
    (formats.FLOAT32, HALF_GRID),
]


def _emit_transpose(source: Access, rows: Sequence[Any], target: Access, pitch: Any) -> None:
    """Emit a transpose of the LANES vectors at the offsets `rows`, to vectors `pitch` apart.

    It goes as 8 by 8 squares, in the three shuffle rounds that AVX does in one instruction each. Second
    halves are written first, and all in rising order, so that vectors which end in zeros may overlap."""
    builder = source.builder
    eight = ir.VectorType(FLOAT, 8)
    rounds = (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    )
    target.check(INT64(0), builder.add(builder.mul(pitch, INT64(LANES - 1)), INT64(LANES - 1)))
    for top in reversed(range(0, LANES, 8)):
        starts = rows[top : top + 8]
        source.check(*starts, *(builder.add(start, INT64(LANES - 1)) for start in starts))
        for left in range(0, LANES, 8):
            places = (source.pointer(builder.add(start, INT64(left)), FLOAT, eight) for start in starts)
            lines = [builder.load(place, align=4) for place in places]
            for distance, low, high in rounds:
                lines = [
                    shuffle(builder, lines[i & ~distance], lines[i | distance], high if i & distance else low)
                    for i in range(8)
                ]
            for column, line in enumerate((0, 2, 1, 3, 4, 6, 5, 7)):
                slot = builder.add(builder.mul(pitch, INT64(left + column)), INT64(top))
                builder.store(lines[line], target.pointer(slot, FLOAT, eight), align=4)


@ir_function(types.none)
def _transpose_square(source: Access, target: Access, pitch: Any) -> None:
    _emit_transpose(source, [INT64(row * LANES) for row in range(LANES)], target, pitch)


@ir_function(types.none)
def _transpose_rows(source: Access, rows: Access, target: Access, pitch: Any) -> None:
    _emit_transpose(source, [get(rows, INT64(row)) for row in range(LANES)], target, pitch)


def for_each_case(x: Access, grid: Any, cases: Cases, emit: Callable[[Access, Any], None]) -> Any:
    """Emit a loop of its own for each usual pairing of format and grid, and return whether one ran.

    With both as constants the loop has no branch. Saturation and rare pairings are left to the caller."""
    builder = x.builder
    ran = cgutils.alloca_once_value(builder, cgutils.false_bit)
    builder.store(cgutils.false_bit, ran)
    for stored, known_grid in cases:
        applies = builder.and_(x.holds(stored), builder.icmp_signed("==", grid, INT64(known_grid)))
        with builder.if_then(applies):
            emit(x.known_as(stored.code, saturates=False), INT64(known_grid))
            builder.store(cgutils.true_bit, ran)
    return builder.load(ran)


@contextmanager
def _each_vector(builder: Any, rows: Any, vectors: Any) -> Iterator[Callable[[Any, Any], Any]]:
    """Yield a function from a pitch and a jump to the offset of the current vector."""
    with cgutils.for_range(builder, rows) as row, cgutils.for_range(builder, vectors) as vector:
        yield lambda pitch, jump: builder.add(builder.mul(row.index, pitch), builder.mul(vector.index, jump))


@ir_function(types.boolean)
def _pack_whole(
    x: Access, row_step: Any, rows: Any, vectors: Any, out: Access, pitch: Any, jump: Any, grid: Any
) -> Any:
    """Pack the whole vectors of each row by a branch-free loop, and return False if none fits the format."""
    builder = x.builder
    is_short = builder.icmp_signed("<=", vectors, INT64(_SHORT_VECTORS))
    ahead = builder.mul(row_step, builder.select(is_short, INT64(_AHEAD_OF_SHORT), INT64(_AHEAD)))

    def fetch(known: Access, source: Any) -> Lanes:
        prefetch(known, builder.add(source, ahead))
        return known.load(source)

    def emit(known: Access, known_grid: Any, paired: bool = False) -> None:
        with _each_vector(builder, rows, vectors) as offset:
            source = offset(row_step, INT64(LANES))
            value = fetch(known, source)
            if not paired:
                value = rounded(known, value, known_grid, value.like(0.0))
            elif known.stored is formats.BFLOAT16 or TILE.pairs is None:
                value = formats.pair(value, fetch(known.partner(), source))
            else:
                both = TILE.pairs.narrow(value, fetch(known.partner(), source))
                value = value.wrap(builder.bitcast(shuffle(builder, both, both, _INTERLEAVED), FLOATS))
            out.store(offset(pitch, jump), value)

    if TILE.pairs is None:
        return for_each_case(x, grid, PLAIN_CASES, emit)
    return choose(
        builder,
        x.has_partner(),
        lambda: for_each_case(x, grid, PAIRED_CASES, functools.partial(emit, paired=True)),
        lambda: for_each_case(x, grid, PLAIN_CASES, emit),
    )


@routine
def pack_rows(
    x: Buffer, row_step: int, step: int, rows: int, length: int, out: Floats, pitch: int, jump: int,
    grid: int, peak: float,
) -> None:  # fmt: skip
    """Widen and round `rows` runs of `length`, to vectors that lie `jump` apart in rows `pitch` apart."""
    # A ragged end spills into the next row's place, so rows that lie close must be written in order.
    plain = (
        step == 1 and not peak and not (grid and saturates(x)) and (length % LANES == 0 or pitch % LANES == 0)
    )
    whole = length // LANES
    if not (plain and _pack_whole(x, row_step, rows, whole, out, pitch, jump, grid)):
        whole = 0
    for row in range(rows if whole * LANES < length else 0):
        source, target = row * row_step, row * pitch + whole * jump
        for i in range(whole * LANES, length, LANES):
            prefetch(x, source + _AHEAD * row_step + i * step)
            value = rounded(x, load(x, source + i * step, length - i, step), grid, peak)
            if has_partner(x):
                second = load(partner(x), source + i * step, length - i, step)
                value = pair(value, rounded(x, second, grid, 0.0))
            put(out, target, value)
            target += jump


# A transposed operand passes through the first-level cache in strips of this depth.
_STRIP = 256
_STRIP_PITCH = _STRIP + LANES
SPARE = LANES * _STRIP_PITCH


def panel_size(depth: int) -> int:
    """Return the floats in a panel. The odd cache line keeps neighbours out of each other's cache sets."""
    return (depth + -depth % LANES) * LANES + LANES


@routine
def pack_panels(
    x: Buffer, depth_step: int, column_step: int, depth: int, n: int, out: Floats, pitch: int, panel: int,
    spare: Floats, grid: int, peak: float,
) -> None:  # fmt: skip
    """Lay a `depth` by `n` matrix out as vectors of LANES columns, padded with zeros.

    They lie `pitch` apart along the depth, and `panel` apart along the columns. `spare` has SPARE floats."""
    if column_step == 1 or not 0 < depth_step < abs(column_step) or depth == 1:
        pack_rows(x, depth_step, column_step, depth, n, out, pitch, panel, grid, peak)
        return
    for j in range(0, n, LANES):
        count = min(LANES, n - j)
        start = 0
        while start < depth:
            if depth - start < LANES <= depth:  # ragged loads are slow, so the last square overlaps
                start = depth - LANES
            length = min(_STRIP, depth - start)
            length -= length % LANES if length > LANES else 0
            source = at(x, j * column_step + start * depth_step)
            target = at(out, j // LANES * panel + start * pitch)
            pack_rows(source, column_step, depth_step, count, length, spare, LANES, LANES * LANES, grid, peak)
            for k in range(0, length, LANES):
                for missing in range(count, LANES):
                    put(spare, (k + missing) * LANES, 0.0)
                if length >= LANES:
                    _transpose_square(at(spare, k * LANES), at(target, k * pitch), pitch)
                else:
                    for row in range(length):
                        put(target, row * pitch, gather(spare, row, LANES))
            start += length


@inline
def pack_bias(bias: Buffer, start: int, n: int, grid: int, out: Floats) -> int:
    """Pack `n` values of the bias from `start`, if there is a bias, and return whether there is."""
    if present(bias):
        pack_rows(at(bias, start), 0, 1, 1, n, out, 0, LANES, grid, 0.0)
    return 1 if present(bias) else 0


@ir_function(types.boolean)
def _store_whole(
    sums: Access,
    pitch: Any,
    rows: Any,
    vectors: Any,
    bias: Access,
    biased: Any,
    out: Access,
    row_step: Any,
    grid: Any,
) -> Any:
    """Store the whole vectors of each row by a branch-free loop, and return False if none fits the format."""
    builder = out.builder
    lanes = INT64(LANES)

    def emit(known: Access, known_grid: Any) -> None:
        with _each_vector(builder, rows, vectors) as offset:
            plain = sums.load(offset(pitch, lanes))
            adds = builder.icmp_signed("!=", biased, INT64(0))
            value = plain.wrap(
                choose(
                    builder,
                    adds,
                    lambda: (plain + bias.load(offset(INT64(0), lanes))).value,
                    lambda: plain.value,
                )
            )
            prefetch(known, builder.add(offset(row_step, lanes), builder.mul(row_step, INT64(_AHEAD))))
            known.store(offset(row_step, lanes), rounded(known, value, known_grid, value.like(0.0)))

    return for_each_case(out, grid, PLAIN_CASES, emit)


@routine
def store_rows(
    sums: Floats,
    pitch: int,
    rows: int,
    n: int,
    bias: Floats,
    biased: int,
    out: Buffer,
    row_step: int,
    grid: int,
) -> None:
    """Add the packed bias, round once, and write rows of `n` contiguous results."""
    whole = n // LANES
    if saturates(out) or not _store_whole(sums, pitch, rows, whole, bias, biased, out, row_step, grid):
        whole = 0
    for row in range(rows if whole * LANES < n else 0):
        for j in range(whole * LANES, n, LANES):
            value = load(sums, row * pitch + j)
            if biased:
                value += load(bias, j)
            if grid:
                value = rounded(out, head(value, n - j, 0.0), grid, 0.0)
            store(out, row * row_step + j, value, n - j)


@routine
def store_columns(
    sums: Floats, rows: Ints, length: int, n: int, out: Buffer, column_step: int, spare: Floats, grid: int
) -> None:
    """Round once, and write `sums[rows[i] + j]` to `out[j * column_step + i]`. `rows` is padded."""
    for j in range(0, n, LANES):
        start = 0
        while start < length:
            if length - start < LANES <= length:  # ragged stores are slow, so the last square overlaps
                start = length - LANES
            count = min(_STRIP, length - start)
            count -= count % LANES if count > LANES else 0
            for i in range(0, count, LANES):
                _transpose_rows(at(sums, j), at(rows, start + i), at(spare, i), _STRIP_PITCH)
            target = at(out, j * column_step + start)
            store_rows(spare, _STRIP_PITCH, min(LANES, n - j), count, spare, 0, target, column_step, grid)
            start += count

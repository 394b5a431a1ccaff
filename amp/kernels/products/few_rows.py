"""Products of a few rows with a matrix that is read once, where it lies, and so is not worth packing.

Reading the matrix sets their pace, so 16 bits halve their time on any CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from amp.kernels import settings
from amp.kernels.layout import ceil_div, round_up
from amp.kernels.native import formats
from amp.kernels.native.buffers import Access, choose
from amp.kernels.native.functions import inline, routine
from amp.kernels.native.host import FIRST_CACHE, LANES, SECOND_CACHE
from amp.kernels.native.kernel import kernel_calling
from amp.kernels.native.lanes import FLOATS, INT64, Lanes, shuffle, splat
from amp.kernels.native.language import (
    EXACT,
    Buffer,
    Floats,
    Previous,
    as_buffer,
    at,
    get,
    ir_function,
    prefetch_far,
    put,
    rounded,
    saturates,
    shape,
    stride,
)
from amp.kernels.native.tile import DOT_ROWS, TILE, multiply_floats
from amp.kernels.products.packing import (
    PAIRED_CASES,
    PLAIN_CASES,
    for_each_case,
    pack_bias,
    pack_rows,
    store_rows,
)
from amp.support.dtypes import NDArray

MOST_ROWS_BY_ROWS = 12  # that are faster here than on the tile, if the matrix is row-major
LINES = 4  # columns or rows of the matrix that are read side by side
STEP = 2 * LANES  # packed rows are padded with zeros to a multiple of this
_AHEAD = 4096  # elements of the matrix that are asked for ahead of their use
_TASK_SIZE = 1 << 16  # elements of a column-major matrix
_DEPTH = 256  # rows of a row-major matrix for which the factors are packed at a time


@ir_function(types.boolean)
def _is_plain(b: Access, grid: Any) -> Any:
    """Return whether the loops below have a case for this format and grid."""
    return for_each_case(b, grid, PLAIN_CASES, lambda *case: None)


def _emit_steps(builder: Any, length: Any, step: int, emit: Callable[[Any, Any], None]) -> None:
    """Emit `emit(index, None)` for each whole step, and then `emit(index, what is left)` if anything is."""
    whole = builder.and_(length, INT64(-step))
    with cgutils.for_range_slice(builder, INT64(0), whole, INT64(step)) as (index, _):
        emit(index, None)
    with builder.if_then(builder.icmp_signed("<", whole, length), likely=False):
        emit(whole, builder.sub(length, whole))


def _read(b: Access, grid: Any, index: Any, count: Any) -> Lanes:
    value = b.load(index, count, INT64(1))
    return rounded(b, value, grid, value.like(0.0))  # type: ignore[no-any-return]


def _read_pairs(b: Access, index: Any, count: Any, *, is_bfloat: bool) -> Lanes:
    """Return two vectors' worth of values as bf16, with neighbours in one lane."""
    builder = b.builder
    assert TILE.pairs is not None
    if is_bfloat and count is None:
        b.check(index, builder.add(index, INT64(STEP - 1)))
        return Lanes(builder, builder.load(b.pointer(index, formats.SHORTS.element, FLOATS), align=1))
    rest = count and builder.sub(count, INT64(LANES))
    halves = b.load(index, count, INT64(1)), b.load(builder.add(index, INT64(LANES)), rest, INT64(1))
    return Lanes(builder, builder.bitcast(TILE.pairs.narrow(*halves), FLOATS))


def _totals(vectors: list[Lanes]) -> Lanes:
    """Return a vector that starts with the sum of each one's lanes."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [
            x.wrap(shuffle(x.builder, x.value, y.value, range(0, 2 * LANES, 2)))
            + x.wrap(shuffle(x.builder, x.value, y.value, range(1, 2 * LANES, 2)))
            for x, y in pairs
        ]
    return vectors[0]


@ir_function(types.none)
def _dot_tiles(
    a: Access, a_pitch: Any, m: Any, b: Access, step: Any, count: Any, k: Any, sums: Access, pitch: Any,
    grid: Any, paired: Any, ahead: Any,
) -> None:  # fmt: skip
    """Write the dot products of `m` packed rows with `count` columns, of at most LINES, to a vector a row."""
    builder = a.builder
    last = builder.sub(count, INT64(1))
    lines = [builder.select(builder.icmp_signed("<", INT64(i), last), INT64(i), last) for i in range(LINES)]
    starts = [builder.mul(line, step) for line in lines]

    def emit_rows(height: int, known: Access, known_grid: Any, in_pairs: bool) -> None:
        is_short = known.stored is not formats.FLOAT32
        read: Any = functools.partial(_read, known, known_grid)
        if in_pairs:
            read = functools.partial(_read_pairs, known, is_bfloat=is_short)
        passes = builder.sdiv(builder.add(m, INT64(height - 1)), INT64(height))
        with cgutils.for_range(builder, passes) as loop:
            rows = [builder.add(builder.mul(loop.index, INT64(height)), INT64(i)) for i in range(height)]
            zero = ir.Constant(FLOATS, None)
            slots = [[cgutils.alloca_once_value(builder, zero) for _ in starts] for _ in rows]
            # The passes share out the fetching of later columns, so that memory works while they compute.
            turns = [builder.srem(INT64(line), passes) for line in range(LINES)]
            fetched = [
                builder.select(builder.icmp_signed("==", turn, loop.index), builder.add(start, ahead), start)
                for turn, start in zip(turns, starts, strict=True)
            ]
            multiply = TILE.pairs.multiply if in_pairs and TILE.pairs else multiply_floats

            def advance(index: Any, left: Any) -> None:
                for start in fetched:
                    for part in range(0, LANES << in_pairs, LANES << is_short):
                        prefetch_far(known, builder.add(builder.add(start, index), INT64(part)))
                columns = [read(builder.add(start, index), left) for start in starts]
                for row, own in zip(rows, slots, strict=True):
                    place = builder.lshr(index, INT64(int(in_pairs)))
                    factor = a.load(builder.add(builder.mul(row, a_pitch), place))
                    for slot, column in zip(own, columns, strict=True):
                        builder.store(multiply(factor.wrap(builder.load(slot)), factor, column).value, slot)

            _emit_steps(builder, k, LANES << in_pairs, advance)
            for row, own in zip(rows, slots, strict=True):
                sums.store(builder.mul(row, pitch), _totals([Lanes(builder, builder.load(x)) for x in own]))

    def emit(known: Access, known_grid: Any, in_pairs: bool = False) -> None:
        tall, short = (functools.partial(emit_rows, n, known, known_grid, in_pairs) for n in (DOT_ROWS, 1))
        if DOT_ROWS == 1:
            short()
        else:
            choose(builder, builder.icmp_signed(">", m, INT64(1)), tall, short)

    def in_floats() -> Any:
        return for_each_case(b, grid, PLAIN_CASES, emit)

    def in_pairs() -> Any:
        cases = [*PAIRED_CASES, (formats.FLOAT32, EXACT)]
        return for_each_case(b, grid, cases, functools.partial(emit, in_pairs=True))

    if TILE.pairs is None:
        in_floats()
    else:
        choose(builder, builder.icmp_signed("!=", paired, INT64(0)), in_pairs, in_floats)


@routine
def multiply_by_columns(
    a: Floats, a_pitch: int, m: int, b: Buffer, column_step: int, depth_step: int, n: int, k: int,
    sums: Floats, pitch: int, spare: Floats, grid: int, peak: float, paired: bool,
) -> None:  # fmt: skip
    """Compute `sums[i, j] = sum(a[i, k] * b[j * column_step + k * depth_step])` for rows from `pack_factors`.

    `sums` needs whole tiles of rows and one vector more in each. `spare` holds LINES such rows as `a`'s."""
    is_plain = depth_step == 1 and not peak and not (grid and saturates(b)) and _is_plain(b, grid)
    ahead = -(-_AHEAD // (LINES * k)) * LINES * column_step if is_plain else 0
    for j in range(0, n, LINES):
        columns, step, count = at(b, j * column_step), column_step, min(LINES, n - j)
        if not is_plain:
            pack_rows(columns, column_step, depth_step, count, k, spare, a_pitch, LANES, grid, peak)
            columns, step = as_buffer(spare), a_pitch
        own_grid = grid if is_plain else EXACT
        _dot_tiles(a, a_pitch, m, columns, step, count, k, at(sums, j), pitch, own_grid, paired, ahead)


@ir_function(types.none)
def _add_lines(
    a: Access, a_pitch: Any, m: Any, b: Access, step: Any, count: Any, n: Any, sums: Access, pitch: Any,
    grid: Any, ahead: Any,
) -> None:  # fmt: skip
    """Add to each of `m` rows of sums its factors times `count` rows of `b`, of at most LINES."""
    builder = a.builder

    def emit(known: Access, known_grid: Any, lines: int) -> None:
        starts = [builder.mul(INT64(line), step) for line in range(lines)]

        def advance(index: Any, left: Any) -> None:
            values = []
            for start in starts:
                prefetch_far(known, builder.add(builder.add(start, index), ahead))
                values.append(_read(known, known_grid, builder.add(start, index), left))
            with cgutils.for_range(builder, m) as row:
                slot = builder.add(builder.mul(row.index, pitch), index)
                total = sums.load(slot)
                for line, value in enumerate(values):
                    factor = get(a, builder.add(builder.mul(row.index, a_pitch), INT64(line)))
                    total = multiply_floats(total, value.wrap(splat(builder, factor)), value)
                sums.store(slot, total)

        _emit_steps(builder, n, LANES, advance)

    def of_lines(lines: int) -> Callable[[], Any]:
        return lambda: for_each_case(b, grid, PLAIN_CASES, functools.partial(emit, lines=lines))

    choose(builder, builder.icmp_signed("==", count, INT64(LINES)), of_lines(LINES), of_lines(1))


@routine
def multiply_by_rows(
    a: Floats, a_pitch: int, m: int, b: Buffer, depth_step: int, column_step: int, n: int, k: int,
    sums: Floats, pitch: int, spare: Floats, grid: int, peak: float,
) -> None:  # fmt: skip
    """Compute `sums[i, j] += sum(a[i, k] * b[k * depth_step + j * column_step])`.

    `spare` holds LINES such rows as those of `sums`."""
    is_plain = column_step == 1 and not peak and not (grid and saturates(b)) and _is_plain(b, grid)
    ahead = -(-_AHEAD // (LINES * n)) * LINES * depth_step if is_plain else 0
    i = 0
    while i < k:
        rows, step, count = at(b, i * depth_step), depth_step, LINES if k - i >= LINES else 1
        if not is_plain:
            pack_rows(rows, depth_step, column_step, count, n, spare, pitch, LANES, grid, peak)
            rows, step = as_buffer(spare), pitch
        _add_lines(
            at(a, i), a_pitch, m, rows, step, count, n, sums, pitch, grid if is_plain else EXACT, ahead
        )
        i += count


@ir_function(types.none)
def _pair_neighbours(row: Access, index: Any) -> None:
    """Replace two vectors of a packed row by one of bf16 pairs, at half their index."""
    if TILE.pairs is not None:
        row.store(row.builder.lshr(index, INT64(1)), _read_pairs(row, index, None, is_bfloat=False))


@inline
def pack_factors(
    a: Buffer, row_step: int, step: int, m: int, k: int, out: Floats, pitch: int, grid: int, peak: float,
    paired: bool,
) -> None:  # fmt: skip
    """Pack the left operand for `multiply_by_columns`, with zeros up to whole steps and whole tiles."""
    padded = k + -k % STEP
    for row in range(m + -m % DOT_ROWS):
        for i in range(padded - LANES if row < m else 0, padded, LANES):
            put(out, row * pitch + i, 0.0)
    pack_rows(a, row_step, step, m, k, out, pitch, LANES, grid, peak)
    for row in range(m if paired else 0):
        for i in range(0, padded, STEP):
            _pair_neighbours(at(out, row * pitch), i)


@kernel_calling(pack_rows, multiply_by_columns, store_rows)
def _few_rows_by_columns(
    task: int, scratch: Floats, a: Buffer, b: Buffer, bias: Buffer, out: Buffer, columns: int, a_pitch: int,
    paired: int, a_grid: int, a_peak: float, b_grid: int, b_peak: float, bias_grid: int, out_grid: int,
    previous: Previous,
) -> None:  # fmt: skip
    m, k, n = shape(a, 0), shape(a, 1), shape(b, 1)
    left, pitch = task * columns, columns + LANES
    width = min(columns, n - left)
    spare = at(scratch, pitch)
    factors = at(spare, LINES * a_pitch)
    sums = at(factors, (m + -m % DOT_ROWS) * a_pitch)
    if previous < 0:
        pack_factors(a, stride(a, 0), stride(a, 1), m, k, factors, a_pitch, a_grid, a_peak, paired != 0)
    multiply_by_columns(
        factors, a_pitch, m, at(b, left * stride(b, 1)), stride(b, 1), stride(b, 0), width, k, sums, pitch,
        spare, b_grid, b_peak, paired != 0,
    )  # fmt: skip
    biased = pack_bias(bias, left, width, bias_grid, scratch)
    store_rows(sums, pitch, m, width, scratch, biased, at(out, left), n, out_grid)


@kernel_calling(pack_rows, multiply_by_rows, store_rows)
def _few_rows_by_rows(
    task: int, scratch: Floats, a: Buffer, b: Buffer, bias: Buffer, out: Buffer, columns: int,
    a_grid: int, a_peak: float, b_grid: int, b_peak: float, bias_grid: int, out_grid: int,
) -> None:  # fmt: skip
    m, k, n = shape(a, 0), shape(a, 1), shape(b, 1)
    left, pitch = task * columns, columns | LANES
    width = min(columns, n - left)
    sums = at(scratch, LINES * pitch)
    factors = at(sums, m * pitch)
    for j in range(0, m * pitch, LANES):
        put(sums, j, 0.0)
    for start in range(0, k, _DEPTH):
        length = min(_DEPTH, k - start)
        own = at(a, start * stride(a, 1))
        pack_rows(own, stride(a, 0), stride(a, 1), m, length, factors, _DEPTH, LANES, a_grid, a_peak)
        multiply_by_rows(
            factors, _DEPTH, m, at(b, start * stride(b, 0) + left * stride(b, 1)), stride(b, 0), stride(b, 1),
            width, length, sums, pitch, scratch, b_grid, b_peak,
        )  # fmt: skip
    biased = pack_bias(bias, left, width, bias_grid, scratch)
    store_rows(sums, pitch, m, width, scratch, biased, at(out, left), n, out_grid)


def factor_pitch(k: int) -> int:
    """Return the floats from one packed row to the next. An odd number of cache lines uses every set."""
    return round_up(k, STEP) + LANES


def suits(a: NDArray, b: NDArray) -> bool:
    """Return whether the product of two matrices is faster here than on the tile."""
    m, k, n = map(int, (*a.shape, b.shape[1]))
    if b.strides[0] == b.itemsize and k > 1:  # each thread keeps all of `a` in its second-level cache
        return m <= TILE.most_dot_rows and k >= STEP and 4 * m * k <= SECOND_CACHE
    return m <= MOST_ROWS_BY_ROWS and n >= LANES


def multiply_into(
    out: NDArray, a: NDArray, b: NDArray, bias: NDArray, paired: bool, *roundings: float
) -> None:
    """Compute `a @ b + bias`. `paired` allows bf16 pairs. How the work is cut changes no sum's order."""
    (m, k), n = a.shape, b.shape[1]
    if b.strides[0] == b.itemsize and k > 1:
        columns, pitch, rows = (
            round_up(ceil_div(_TASK_SIZE, k), LANES),
            factor_pitch(k),
            round_up(m, DOT_ROWS),
        )
        floats = (LINES + rows) * pitch + (1 + rows) * (columns + LANES)
        _few_rows_by_columns(
            ceil_div(n, columns), floats, a, b, bias, out, columns, pitch, paired, *roundings
        )
        return
    # A task's sums stay in the first-level cache, and it reads runs as long as that allows.
    threads = settings.thread_count() if b.size >= _TASK_SIZE else 1
    tasks = round_up(ceil_div(8 * m * n, FIRST_CACHE), threads)
    columns = round_up(ceil_div(n, tasks), STEP)
    floats = (LINES + m) * (columns + LANES) + m * _DEPTH
    _few_rows_by_rows(ceil_div(n, columns), floats, a, b, bias, out, columns, *roundings)

"""The register tile of each kind of CPU: its shape, how its operands are packed, and how it multiplies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from amp.kernels.native import host
from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import FLOATS, INT16, Lanes, call

TWO_SHORTS = ir.VectorType(INT16, 2 * LANES)
Multiply = Callable[[Lanes, Lanes, Lanes], Lanes]  # from a sum and two factors to the new sum


def multiply_floats(total: Lanes, left: Lanes, right: Lanes) -> Lanes:
    values = left.value, right.value, total.value
    return total.wrap(call(total.builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *values))


def _multiply_pairs(total: Lanes, left: Lanes, right: Lanes) -> Lanes:
    """Emit two multiply-adds in fp32, which treat whatever is subnormal as zero."""
    values = total.value, left.bits().value, right.bits().value
    return total.wrap(call(total.builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, *values))


def _narrow_two(first: Lanes, second: Lanes) -> Any:
    return call(first.builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", TWO_SHORTS, second.value, first.value)


class Pairs(NamedTuple):
    """Instructions for two bf16 values in each fp32 lane."""

    narrow: Callable[[Lanes, Lanes], Any]  # rounds two vectors, and gives the bits of both in order
    multiply: Multiply


class Tile(NamedTuple):
    """The sums that stay in registers: all of those but one row of the right operand and two broadcasts."""

    needs: str  # the CPU's features
    rows: int  # each also takes an integer register, of which x86 has few, so a large tile grows in width
    columns: int
    dot_rows: int  # of the tile for few rows, which keeps a whole vector for each of its sums
    most_dot_rows: int  # beyond these, packing beats converting the matrix again for each `dot_rows`
    pairs: Pairs | None = None


# The first that the CPU has is chosen.
TILES = {
    # AMD's cores, which alone have SSE4a, issue a product of pairs as often as an fp32 multiply-add. By
    # published timings Intel's take four times as long, and are faster without it.
    "avx512-bf16": Tile("avx512bf16 avx512f avx sse4a", 6, 64, 4, 48, Pairs(_narrow_two, _multiply_pairs)),
    "avx512": Tile("avx512f avx", 6, 64, 4, 48),
    "avx": Tile("avx", 6, 16, 1, 6),
    "neon": Tile("neon", 6, 16, 1, 6),
    "sse2": Tile("", 2, 16, 1, 6),
}
TILE = next(tile for tile in TILES.values() if set(tile.needs.split()) <= host.FEATURES)
TILE_ROWS, TILE_COLUMNS, DOT_ROWS = TILE.rows, TILE.columns, TILE.dot_rows  # kernels read only plain numbers

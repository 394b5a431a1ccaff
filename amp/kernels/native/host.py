"""What the CPU that Numba compiles for can do, and the register tile that follows from it."""

from __future__ import annotations

from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _FEATURES.split(",") if name.startswith("+"))
IS_X86: bool = TRIPLE.startswith("x86_64")
IS_ARM: bool = TRIPLE.startswith(("aarch64", "arm64"))

# Without these instructions LLVM calls a runtime helper that Numba does not link, which segfaults.
CONVERTS_HALF = IS_ARM or {"f16c", "avx"} <= FEATURES

# AVX512-BF16 multiplies two bf16 values in each lane. AMD's cores, which alone have SSE4a, issue it as often
# as an fp32 multiply-add. By published timings Intel's take four times as long, and are faster without it.
MULTIPLIES_PAIRS = {"avx512bf16", "avx512f", "avx", "sse4a"} <= FEATURES

# Kernels work on 16 floats at a time on every host, and LLVM splits that into the registers there are.
# Reductions then take the same order everywhere, and two AVX2 registers hide each other's latency.
LANES = 16


def register_tile(width: int, registers: int) -> tuple[int, int]:
    """Return the rows and columns of the GEMM tile for `registers` vectors of `width` floats.

    Accumulators take every register but one row of the right operand and two for broadcasts. Each row also
    needs an integer register, of which x86 has few, so a large tile grows in width."""
    per_row = max(LANES // width, registers // 8)
    return (registers - per_row - 2) // per_row, per_row * width


def _vector_unit() -> tuple[int, int]:
    """Return the floats in a vector register, and the number of those registers."""
    if {"avx512f", "avx"} <= FEATURES:
        return 16, 32
    if "avx" in FEATURES:
        return 8, 16
    return (4, 32) if IS_ARM else (4, 16)


TILE_ROWS, TILE_COLUMNS = register_tile(*_vector_unit())

"""What the CPU that Numba compiles for can do, and the sizes of its caches."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(name[1:] for name in _FEATURES.split(",") if name.startswith("+"))
IS_X86: bool = TRIPLE.startswith("x86_64")
IS_ARM: bool = TRIPLE.startswith(("aarch64", "arm64"))

# Without these instructions LLVM calls a runtime helper that Numba does not link, which segfaults.
CONVERTS_HALF = IS_ARM or {"f16c", "avx"} <= FEATURES

# Kernels work on 16 floats at a time on every host, and LLVM splits that into the registers there are.
# Reductions then take the same order everywhere, and two AVX2 registers hide each other's latency.
LANES = 16


def _cache_bytes(level: int, usual: int) -> int:
    """Return the size of a core's data cache at this level. Only Linux tells, and not on every host."""
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, own_level, size = ((cache / name).read_text("ascii") for name in ("type", "level", "size"))
            if int(own_level) == level and not kind.startswith("Instruction"):
                return int(size.strip().removesuffix("K")) << 10 or usual
    return usual


FIRST_CACHE, SECOND_CACHE = _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10)

"""Compiling a function to native code on first use, with a disk cache that cannot go stale."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from amp.kernels.native import host


@functools.cache
def _digest() -> str:
    """Numba keys its cache on one file. A kernel also depends on its helpers, the host and bounds checks."""
    settings = (
        host.CPU_NAME,
        sorted(host.FEATURES),
        host.TILE_ROWS,
        host.TILE_COLUMNS,
        numba.config.BOUNDSCHECK,
    )
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def renamed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A copy under a name of its own, which picks its cache file and its symbol.

    Closures of one function would otherwise share both, apart from a counter that restarts in each process:
    two kernels cached by different processes could then link to each other's code."""
    clone = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    clone.__qualname__ = re.sub(r"\W", "_", f"{name}_{_digest()}")
    return clone


def compile_native(function: Callable[..., int], name: str, arity: int) -> Any:
    """A C function of `arity` int64 values, as a Numba `cfunc`."""
    clone = renamed(function, name)
    signature = numba.int64(*[numba.int64] * arity)
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(clone)
    except (RuntimeError, OSError):  # no folder is writable, or the disk is full
        return numba.cfunc(signature, error_model="numpy")(clone)

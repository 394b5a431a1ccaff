"""Compiling a function to native code on first use, with a disk cache that cannot go stale."""

from __future__ import annotations

import contextlib
import functools
import gc
import hashlib
import math
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import compiler
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from amp.kernels import forking, settings
from amp.kernels.native import host, tile
from amp.kernels.native.cache import KernelCache
from amp.support.blocks import Block, Undos

_NEEDLESS_PASSES = "inline_closure_likes", "nopython_rewrites"

forking.locks.append(global_compiler_lock)  # which the user's own Numba functions take too


@functools.cache
def _digest() -> str:
    """Return a hash of the kernels' source, the host and bounds checking. Numba's key covers one file."""
    facts = host.CPU_NAME, sorted(host.FEATURES), tile.TILE.needs
    digest = hashlib.sha256(repr((facts, numba.config.BOUNDSCHECK)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def symbol(name: str) -> str:
    return re.sub(r"\W", "_", f"{name}_{_digest()}")


def _renamed(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a copy of the function under a name of its own, which picks its cache file and its symbol.

    Closures of one function would otherwise share both, apart from a counter that restarts in each process:
    two kernels cached by different processes could then link to each other's code."""
    clone = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    clone.__qualname__ = symbol(name)
    return clone


class _UnoptimisedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """A library that only holds a function's IR, for the kernel that links it.

    Numba would optimise it and generate its machine code, and then do both again inside each caller."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None: ...

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's pipeline without two slow passes, for closures and array expressions, which no kernel has."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.passes = [each for each in passes.passes if each[0].name() not in _NEEDLESS_PASSES]
        passes.finalize()
        return [passes]


def _pause_collector(undos: Undos) -> None:
    """Switch the cycle collector off. It would scan the compiler's growing heap again and again."""
    if gc.isenabled():
        undos.append(gc.enable)
        gc.disable()


def compile_to_ir(
    function: Callable[..., Any], name: str, parameters: Sequence[Any], always_inline: bool
) -> Any:
    """Return a Numba compile result that other functions can call. Call this only during a compilation."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.forceinline = "numpy", always_inline
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _UnoptimisedLibrary(cpu_target.target_context.codegen(), name)
    clone = _renamed(function, name)
    return compiler.compile_extra(*contexts, clone, parameters, None, flags, {}, library, _Pipeline)


def compile_native(function: Callable[..., int], name: str, arity: int) -> Any:
    """Compile a function of `arity` int64 values to a Numba `cfunc`, through the disk cache."""
    signature = (numba.int64,) * arity, numba.int64
    with forking.loading, Block(_pause_collector):
        clone = _renamed(function, name)
        native = CFunc(clone, signature, locals={}, options={"error_model": "numpy"})
        with contextlib.suppress(RuntimeError, OSError):  # no folder is writable
            native._cache = KernelCache(clone)  # type: ignore[attr-defined]
        native.compile()
    return native


_QUIET_SECONDS = 5.0
_last_message = -math.inf


def announce(name: str) -> None:
    """Say that a kernel is about to compile, since seconds of silence look like a hang."""
    global _last_message
    for listener in settings.compile_listeners:
        listener(name)
    if not settings.compile_listeners and sys.stderr and time.monotonic() - _last_message > _QUIET_SECONDS:
        _last_message = time.monotonic()
        print(
            f"amp: compiling kernels for this CPU, which later runs reuse ({name})",
            file=sys.stderr,
            flush=True,
        )

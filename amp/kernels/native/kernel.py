"""`@kernel`: a function of one task, launched over all its tasks on the pool."""

from __future__ import annotations

import inspect
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from amp.kernels import memory, settings
from amp.kernels.native import pool
from amp.kernels.native.buffers import ANY_BUFFER, FLOAT_BUFFER, INT_BUFFER, Access, read
from amp.kernels.native.compiler import compile_native, renamed
from amp.kernels.native.lanes import INT64
from amp.kernels.native.language import at, inline
from amp.support.dtypes import FLOAT32, Array

_TYPES = {
    "Buffer": ANY_BUFFER,
    "Floats": FLOAT_BUFFER,
    "Ints": INT_BUFFER,
    "int": types.int64,
    "float": types.float64,
}
_KERNELS: dict[str, Kernel] = {}
_NO_SCRATCH = np.zeros((1, 1), np.float32)
# Floats per thread that stay allocated between launches, and so stay in that core's cache.
_KEPT_SCRATCH = 1 << 19
_local = threading.local()


def _scratch(threads: int, floats: int) -> Array:
    if floats > _KEPT_SCRATCH:
        return memory.empty((threads, floats + -floats % 16), FLOAT32)
    kept: Array = getattr(_local, "scratch", _NO_SCRATCH)
    if kept is _NO_SCRATCH or len(kept) < threads:
        kept = _local.scratch = np.ndarray(
            (threads, _KEPT_SCRATCH), FLOAT32, memory.pages(threads * _KEPT_SCRATCH * 4)
        )
    return kept


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _unpack_and_call(context: Any, name: Any, job: Any, task: Any, worker: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    kernel = _KERNELS[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, job, task, worker = values
        for listener in settings.compile_listeners:
            listener(kernel.name)
        status = read(builder, job, 8 * pool.STATUS)
        scratch = Access.of_array(
            context, builder, FLOAT_BUFFER, read(builder, job, 8 * pool.SCRATCH), status
        )
        arguments = [task, at(scratch, builder.mul(worker, scratch.stride(INT64(0)))).value]
        for position, kind in enumerate(kernel.parameters, pool.ARGUMENTS):
            word = read(builder, job, 8 * position, ir.DoubleType() if kind == types.float64 else INT64)
            is_number = isinstance(kind, types.Number)
            arguments.append(
                word if is_number else Access.of_array(context, builder, kind, word, status).value
            )
        dispatcher: Any = inline(renamed(kernel.body, f"{kernel.name}_body"))
        body = dispatcher.get_compile_result(types.none(types.int64, FLOAT_BUFFER, *kernel.parameters))
        context.add_linking_libs([body.library])
        outcome, _ = context.call_internal_no_propagate(builder, body.fndesc, body.signature, arguments)
        return builder.zext(outcome.is_error, INT64)

    return types.int64(name, job, task, worker), generate


class Kernel:
    """Wraps `body(task, scratch, *arrays, *numbers)`, whose annotations give the types.

    Tasks write disjoint outputs, and sums are split by shape alone, so results never depend on the threads.
    """

    def __init__(self, body: Callable[..., None], name: str = "") -> None:
        self.body = body
        self.name = name or body.__name__.strip("_")
        annotations = [each.annotation for each in inspect.signature(body).parameters.values()][2:]
        self.parameters = [_TYPES[annotation] for annotation in annotations]
        self._arrays = sum(not isinstance(kind, types.Number) for kind in self.parameters)
        codes = "".join("d" if annotation == "float" else "q" for annotation in annotations)
        self._pack = struct.Struct("q" * pool.ARGUMENTS + codes).pack
        self._entry = 0
        if _KERNELS.setdefault(self.name, self) is not self:
            raise ValueError(f"two kernels are named {self.name!r}")

    def _load(self) -> None:
        name = self.name

        def entry(job: int, task: int, worker: int) -> int:
            return _unpack_and_call(name, job, task, worker)  # type: ignore[no-any-return]

        self._launch = pool.launcher()
        self._native = compile_native(entry, name, 3)
        self._entry = self._native.address

    def __call__(self, tasks: int, scratch_floats: int, *arguments: Any) -> None:
        if not self._entry:
            self._load()
        threads = settings.threads if tasks > 1 else 1
        scratch = _scratch(threads, scratch_floats) if scratch_floats else _NO_SCRATCH
        status = settings.saturation.get()
        job = self._pack(
            self._entry,
            tasks,
            threads,
            pool.WORKERS.rouse(threads) if threads > 1 else 0,
            id(scratch),
            0 if status is None else status.address,
            *map(id, arguments[: self._arrays]),
            *arguments[self._arrays :],
        )
        if self._launch(job):
            raise IndexError(f"the {self.name} kernel went out of bounds, which is a bug in amp")


kernel = Kernel

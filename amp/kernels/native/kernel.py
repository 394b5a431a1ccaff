"""`@kernel`: a function of one task, launched over all its tasks on the pool."""

from __future__ import annotations

import functools
import inspect
import operator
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
    "Previous": types.int64,
}
Launch = Callable[..., None]
Variant = tuple[Any, ...]  # whether stores saturate, then each array's dtype; empty where any will do
_VARIANTS: dict[str, tuple[Kernel, Variant]] = {}
_saturation, _rouse, _dtype = settings.saturation.get, pool.WORKERS.rouse, operator.attrgetter("dtype")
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
def _unpack_and_call(context: Any, name: Any, job: Any, task: Any, worker: Any, previous: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    kernel, variant = _VARIANTS[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, job, task, worker, previous = values
        for listener in settings.compile_listeners:
            listener(kernel.name)

        def word(position: int, kind: Any = INT64) -> Any:
            return read(builder, job, 8 * position, kind)

        status = INT64(0) if variant and not variant[0] else word(pool.STATUS)
        scratch = Access.of_array(context, builder, FLOAT_BUFFER, word(pool.SCRATCH), status)
        arguments = [task, at(scratch, builder.mul(worker, scratch.stride(INT64(0)))).value]
        for position, kind in enumerate(kernel.parameters[: kernel.arrays]):
            header = read(builder, word(pool.ARRAYS), tuple.__basicsize__ + 8 * position)
            buffer = Access.of_array(context, builder, kind, header, status)
            arguments.append((buffer.known_as(ord(variant[1 + position].char)) if variant else buffer).value)
        for position, kind in enumerate(kernel.given[kernel.arrays :], pool.NUMBERS):
            arguments.append(word(position, ir.DoubleType() if kind == types.float64 else INT64))
        if kernel.remembers:
            arguments.append(previous)
        body = kernel.compiled_body
        context.add_linking_libs([body.library])
        outcome, _ = context.call_internal_no_propagate(builder, body.fndesc, body.signature, arguments)
        return builder.zext(outcome.is_error, INT64)

    return types.int64(name, job, task, worker, previous), generate


class Kernel:
    """Wraps `body(task, scratch, *arrays, *numbers)`, whose annotations give the types.

    Tasks write disjoint outputs, and sums are split by shape alone, so results never depend on the threads.
    A `streaming` kernel does so little per element that the branches on format would show. Launches of
    several tasks then get a variant with the formats as constants, which only LLVM has to compile again.
    """

    def __init__(self, body: Callable[..., None], name: str = "", *, streaming: bool = False) -> None:
        self.body = body
        self.name = name or body.__name__.strip("_")
        self.streaming = streaming
        annotations = [each.annotation for each in inspect.signature(body).parameters.values()][2:]
        self.parameters = [_TYPES[annotation] for annotation in annotations]
        self.remembers = annotations[-1] == "Previous"
        self.given = self.parameters[: len(annotations) - self.remembers]
        self.arrays = sum(not isinstance(kind, types.Number) for kind in self.parameters)
        codes = "".join("d" if kind == types.float64 else "q" for kind in self.given[self.arrays :])
        self._pack = struct.Struct("q" * pool.NUMBERS + codes).pack
        self._entries: dict[Variant, int] = {}
        self._natives: list[Any] = []  # which own the code

    @functools.cached_property
    def compiled_body(self) -> Any:
        dispatcher: Any = inline(renamed(self.body, f"{self.name}_body"), always=self.streaming)
        return dispatcher.get_compile_result(types.none(types.int64, FLOAT_BUFFER, *self.parameters))

    def _load(self, variant: Variant) -> int:
        name = "_".join([self.name, *(str(getattr(each, "name", each)) for each in variant)])
        if _VARIANTS.setdefault(name, (self, variant))[0] is not self:
            raise ValueError(f"two kernels are named {self.name!r}")

        def entry(job: int, task: int, worker: int, previous: int) -> int:
            return _unpack_and_call(name, job, task, worker, previous)  # type: ignore[no-any-return]

        self._launch = pool.launcher()
        self._natives.append(native := compile_native(entry, name, 4))
        return self._entries.setdefault(variant, native.address)

    def launch(self, tasks: int, scratch_floats: int, *arguments: Any) -> None:
        status, threads, workers = _saturation(), 1, 0
        variant: Variant = ()
        if tasks > 1:
            if self.streaming:
                variant = (status is not None, *map(_dtype, arguments[: self.arrays]))
            if (threads := settings.threads) > 1:
                workers = _rouse(threads)
        entry = self._entries.get(variant) or self._load(variant)
        scratch = _scratch(threads, scratch_floats) if scratch_floats else _NO_SCRATCH
        flag = 0 if status is None else status.address
        job = self._pack(
            entry, tasks, threads, workers, id(scratch), flag, id(arguments), *arguments[self.arrays :]
        )
        if self._launch(job):
            raise IndexError(f"the {self.name} kernel went out of bounds, which is a bug in amp")


def kernel(body: Callable[..., None], name: str = "") -> Launch:
    """`launch(tasks, floats of scratch per thread, *arrays, *numbers)`."""
    return Kernel(body, name).launch


def streaming_kernel(body: Callable[..., None], name: str = "") -> Launch:
    return Kernel(body, name, streaming=True).launch

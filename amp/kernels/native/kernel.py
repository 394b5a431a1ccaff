"""`@kernel`: a function of one task, launched over all its tasks on the pool."""

from __future__ import annotations

import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from amp.kernels import forking, memory, settings
from amp.kernels.native import pool
from amp.kernels.native.buffers import FLOAT_BUFFER, Access, read
from amp.kernels.native.compiler import announce, compile_native
from amp.kernels.native.functions import KernelFunction, load_routines
from amp.kernels.native.lanes import INT64
from amp.kernels.native.language import at
from amp.support.dtypes import FLOAT32, NDArray

Launch = Callable[..., None]
Routines = Sequence[Callable[..., None]]
Variant = tuple[Any, ...]  # whether stores saturate, then each array's dtype; empty where any will do
_VARIANTS: dict[str, tuple[Kernel, Variant]] = {}
_dtype = operator.attrgetter("dtype")
_NO_SCRATCH = np.zeros((1, 1), np.float32)
# Floats per thread that stay allocated between launches, and so stay in that core's cache.
_KEPT_SCRATCH = 1 << 19
_local = threading.local()


class Launched(NamedTuple):
    """One launch, as a recording notes it."""

    run: pool.Launcher
    job: bytes
    scratch: NDArray
    arrays: tuple[NDArray, ...]


class Constants(NamedTuple):
    """The last arguments of a body that several kernels share, which each kernel fixes."""

    number: int = 0
    emit: Callable[[Any], list[Any]] = lambda builder: []


_NO_CONSTANTS = Constants()


def _scratch(threads: int, floats: int) -> NDArray:
    """Return a row of at least `floats` of scratch memory for each thread."""
    if floats > _KEPT_SCRATCH:
        return memory.empty((threads, floats + -floats % 16), FLOAT32)
    kept: NDArray = getattr(_local, "scratch", _NO_SCRATCH)
    if kept is _NO_SCRATCH or len(kept) < threads:
        kept = _local.scratch = np.ndarray(
            (threads, _KEPT_SCRATCH), FLOAT32, memory.pages(threads * _KEPT_SCRATCH * 4)
        )
    return kept


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _unpack_and_call(context: Any, name: Any, job: Any, task: Any, worker: Any, previous: Any) -> Any:
    """Emit code that reads a kernel's arguments from its job, and runs one task."""
    if not isinstance(name, types.StringLiteral):
        return None
    kernel, variant = _VARIANTS[name.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, job, task, worker, previous = values
        announce(kernel.name)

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
        if kernel.takes_previous:
            arguments.append(previous)
        arguments += kernel.constants.emit(builder)
        return builder.zext(kernel.function.emit_call(context, builder, arguments)[0].is_error, INT64)

    return types.int64(name, job, task, worker, previous), generate


class Kernel:
    """Wraps `body(task, scratch, *arrays, *numbers)`, whose annotations give the types.

    Tasks write disjoint outputs, and sums are split by shape alone, so results never depend on the threads.
    A `streaming` kernel does so little per element that the branches on format would show. Launches of
    several tasks then get a variant with the formats as constants, which only LLVM has to compile again.
    """

    def __init__(
        self, body: Callable[..., None] | KernelFunction, name: str = "", *, streaming: bool = False,
        routines: Routines = (), constants: Constants = _NO_CONSTANTS,
    ) -> None:  # fmt: skip
        if not isinstance(body, KernelFunction):
            name = name or body.__name__.strip("_")
            body = KernelFunction(body, f"{name}_body", always_inline=True)
        self.name, self.function, self.constants = name, body, constants
        self.streaming = streaming
        self.routines = routines
        self.parameters = self.function.parameters[2:]
        self.takes_previous = self.function.annotations[-1] == "Previous"
        self.given = self.parameters[: len(self.parameters) - self.takes_previous - constants.number]
        self.arrays = sum(not isinstance(kind, types.Number) for kind in self.parameters)
        codes = "".join("d" if kind == types.float64 else "q" for kind in self.given[self.arrays :])
        self._pack = struct.Struct("q" * pool.NUMBERS + codes).pack
        self._entries: dict[Variant, int] = {}
        self._natives: list[Any] = []  # which own the code

    def _load(self, variant: Variant) -> int:
        """Compile a variant, or read it from the cache, and return the address of its entry point."""
        name = "_".join([self.name, *(str(getattr(each, "name", each)) for each in variant)])
        if _VARIANTS.setdefault(name, (self, variant))[0] is not self:
            raise ValueError(f"two kernels are named {self.name!r}")

        def entry(job: int, task: int, worker: int, previous: int) -> int:
            return _unpack_and_call(name, job, task, worker, previous)  # type: ignore[no-any-return]

        with forking.loading:
            self._natives += load_routines(self.routines)
            self._natives.append(native := compile_native(entry, name, 4))
        return self._entries.setdefault(variant, native.address)

    def launch(self, tasks: int, scratch_floats: int, *arguments: Any) -> None:
        status = settings.saturation.get()
        threads = 1
        variant: Variant = ()
        if tasks > 1:
            threads = settings.thread_count()
            if self.streaming:
                variant = (status is not None, *map(_dtype, arguments[: self.arrays]))
        entry = self._entries.get(variant) or self._load(variant)
        run, team = pool.team(threads)
        scratch = _scratch(threads, scratch_floats) if scratch_floats else _NO_SCRATCH
        flag = 0 if status is None else status.address
        job = self._pack(
            entry, tasks, threads, team, id(scratch), flag, id(arguments), *arguments[self.arrays :]
        )
        if (recording := settings.recording.get()) is not None:
            recording.append(None if flag else Launched(run, job, scratch, arguments[: self.arrays]))
        if run(job):
            raise IndexError(f"the {self.name} kernel went out of bounds, which is a bug in amp")


def kernel(body: Callable[..., None], name: str = "") -> Launch:
    """Return `launch(tasks, floats of scratch per thread, *arrays, *numbers)` for the body of one task."""
    return Kernel(body, name).launch


def streaming_kernel(body: Callable[..., None], name: str = "") -> Launch:
    return Kernel(body, name, streaming=True).launch


def kernel_calling(
    *routines: Callable[..., None], streaming: bool = False
) -> Callable[[Callable[..., None]], Launch]:
    """Return a `kernel` decorator for a body that calls these `@routine`s. List callees before callers."""
    return lambda body: Kernel(body, streaming=streaming, routines=routines).launch

"""The settings of a kernel launch: whose threads and memory it uses, and whether stores saturate."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from amp.support.blocks import Block, assigned, guarded_exit, undos_of
from amp.support.cpus import usable_cpus
from amp.support.dtypes import DType, NDArray

MOST_THREADS = 1024


def _default_threads() -> int:
    available = min(usable_cpus(), MOST_THREADS)
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(requested), available) if requested.isdecimal() and int(requested) else available


_threads = _default_threads()


def set_num_threads(count: int) -> None:
    """Set how many threads the kernels use on NumPy's arrays. Results do not depend on it."""
    global _threads
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MOST_THREADS}, not {count}")
    _threads = operator.index(count)


def get_num_threads() -> int:
    """Return the kernels' thread count: by default the usable CPUs, or `OMP_NUM_THREADS` if that is fewer."""
    return _threads


class OpenMP(NamedTuple):
    """The addresses of two functions of an OpenMP library that is already loaded."""

    parallel: int  # GOMP_parallel
    thread_number: int  # omp_get_thread_num


class Runtime(NamedTuple):
    """Another library's threads and allocator, which kernels use while they work on its tensors."""

    threads: Callable[[], int]
    allocate: Callable[[tuple[int, ...], DType, tuple[int, ...] | None], NDArray]  # as `memory.empty`
    openmp: OpenMP | None  # None for amp's own pool


runtime: ContextVar[Runtime | None] = ContextVar("amp_runtime", default=None)


def thread_count() -> int:
    """Return how many threads a kernel that is launched now would use."""
    borrowed = runtime.get()
    return _threads if borrowed is None else min(borrowed.threads(), MOST_THREADS)


class Saturation:
    """While entered, the kernels' stores clamp overflow and turn NaN into 0, and set `happened`."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()
        self.address = ctypes.addressof(self._word)

    @property
    def happened(self) -> bool:
        return bool(self._word.value)

    @happened.setter
    def happened(self, value: bool) -> None:
        self._word.value = value

    def __enter__(self) -> Self:
        self._undos = undos_of(self)
        self._undos.assign(saturation, self)
        return self

    @guarded_exit
    def __exit__(self, *_: object) -> None:
        self._undos.run()


saturation: ContextVar[Saturation | None] = ContextVar("amp_saturation", default=None)


def without_saturation() -> Block:
    return assigned(saturation, None)


# While it is a list, each launch is noted in it. `None` in the list means that the launches are not all.
recording: ContextVar[list[Any] | None] = ContextVar("amp_recording", default=None)


def note_host_work() -> None:
    """Say that Python has read or written an array's values, so that the launches cannot be replayed."""
    if (launches := recording.get()) is not None:
        launches.append(None)


# Called with a kernel's name just before it compiles. With no listener, a note goes to standard error.
compile_listeners: list[Callable[[str], None]] = []

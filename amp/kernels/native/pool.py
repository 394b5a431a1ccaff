"""The one thread pool: the caller and spinning workers draw a kernel's tasks from atomic counters.

Numba's own layers do not fit. Its OpenMP layer kills a forked child and resets PyTorch's thread count, and
its workqueue aborts under concurrent callers. Here a launch never waits for a worker to wake, and a caller
that finds the pool busy runs its tasks itself.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from amp.kernels.native import host
from amp.kernels.native.compiler import compile_native
from amp.kernels.native.lanes import INT32, INT64, VOID, call
from amp.kernels.native.language import inline
from amp.kernels.settings import MOST_THREADS

# The words of a job. ARRAYS is the `id` of a tuple that starts with the arrays, and the numbers come last.
ENTRY, TASKS, THREADS, POOL, SCRATCH, STATUS, ARRAYS, NUMBERS = range(8)
# The words of the pool. Those that several cores write lie on cache lines of their own.
_JOB, _EPOCH, _STOP, _BUSY, _FAILED, _ACTIVE, _TAKEN, _LINE = 0, 1, 2, 16, 17, 32, 48, 16
# Rounds of about 3 microseconds that a worker waits for the next launch: longer than the Python between ops.
_PATIENCE = 400


def _word(builder: Any, base: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(base, INT64.as_pointer()), [index])


def _atomic(emit: Callable[..., Any]) -> Any:
    def typed(context: Any, base: Any, index: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(builder, _word(builder, values[0], values[1]), values[2])

        return types.int64(types.int64, types.int64, types.int64), generate

    return intrinsic(typed)


_add = _atomic(lambda builder, slot, value: builder.atomic_rmw("add", slot, value, "seq_cst"))
_swap = _atomic(lambda builder, slot, value: builder.atomic_rmw("xchg", slot, value, "seq_cst"))


@intrinsic  # type: ignore[untyped-decorator]
def _read(context: Any, base: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word(builder, *values), "seq_cst", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _relax(context: Any, spins: Any) -> Any:
    """Pause, and now and then offer the core to another thread in case there are more threads than cores."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if host.IS_X86:
            call(builder, "llvm.x86.sse2.pause", VOID)
        if os.name == "posix":
            with builder.if_then(builder.icmp_signed("==", builder.and_(values[0], INT64(127)), INT64(127))):
                call(builder, "sched_yield", INT32)
        return builder.add(values[0], INT64(1))

    return types.int64(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _run_task(context: Any, job: Any, task: Any, worker: Any, previous: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        entry = builder.load(_word(builder, values[0], INT64(ENTRY)))
        return builder.call(builder.inttoptr(entry, ir.FunctionType(INT64, [INT64] * 4).as_pointer()), values)

    return types.int64(*[types.int64] * 4), generate


@inline
def _drain(pool: int, job: int, worker: int) -> None:
    """Take this thread's own share of the tasks, whose data its cache most likely holds, then help others."""
    tasks, threads, previous = _read(job, TASKS), _read(job, THREADS), -1
    for turn in range(threads):
        share = (worker + turn) % threads
        first, stop = share * tasks // threads, (share + 1) * tasks // threads
        task = first + _add(pool, _TAKEN + share * _LINE, 1)
        while task < stop:
            if _run_task(job, task, worker, previous):
                _swap(pool, _FAILED, 1)
            previous, task = task, first + _add(pool, _TAKEN + share * _LINE, 1)


def _launch(job: int) -> int:
    pool, failed = _read(job, POOL), 0
    if not pool or _swap(pool, _BUSY, 1):
        for task in range(_read(job, TASKS)):
            failed |= _run_task(job, task, 0, task - 1)
        return int(failed)
    for share in range(_read(job, THREADS)):
        _swap(pool, _TAKEN + share * _LINE, 0)
    _swap(pool, _JOB, job)
    _add(pool, _EPOCH, 1)
    _drain(pool, job, 0)
    _swap(pool, _JOB, 0)  # a worker signs in before it reads the job, so none can join from here on
    spins = 0
    while _read(pool, _ACTIVE):
        spins = _relax(spins)
    failed = _swap(pool, _FAILED, 0)
    _swap(pool, _BUSY, 0)
    return int(failed)


def _serve(pool: int, worker: int) -> int:
    """Work until no launch has come for a while; return the last one seen."""
    seen, spins = -1, 0
    while spins < _PATIENCE * 128 and not _read(pool, _STOP):
        spins = _relax(spins)
        if _read(pool, _EPOCH) != seen:
            seen = _read(pool, _EPOCH)
            _add(pool, _ACTIVE, 1)
            job = _read(pool, _JOB)
            if job and worker < _read(job, THREADS):
                _drain(pool, job, worker)
                spins = 0
            _add(pool, _ACTIVE, -1)
    return int(seen)


@functools.cache
def _compiled() -> tuple[Any, Any]:
    return compile_native(_launch, "launch", 1), compile_native(_serve, "serve", 2)


@functools.cache
def launcher() -> Callable[[bytes], int]:
    """Runs a packed job without the GIL, and returns whether a task raised."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(_compiled()[0].address)


class Pool:
    def __init__(self) -> None:
        self._reset()
        atexit.register(self._stop)  # before the code that the workers spin in is unloaded
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words = np.zeros(_TAKEN + _LINE * MOST_THREADS, np.int64)
        self._address: int = self._words.ctypes.data
        self._workers: list[threading.Thread] = []
        self._asleep: list[threading.Semaphore] = []
        self._growing = threading.Lock()

    def rouse(self, threads: int) -> int:
        """Have `threads - 1` workers looking for tasks, and return the pool's address."""
        if len(self._workers) < threads - 1:
            self._grow(threads)
        while self._asleep:
            try:
                self._asleep.pop().release()
            except IndexError:  # another caller woke it
                break
        return self._address

    def _grow(self, threads: int) -> None:
        serve = _compiled()[1].ctypes
        with self._growing:
            while len(self._workers) < threads - 1 and not self._words[_STOP]:
                index = len(self._workers) + 1
                worker = threading.Thread(
                    target=self._work, args=(serve, index), name=f"amp-{index}", daemon=True
                )
                worker.start()
                self._workers.append(worker)

    def _work(self, serve: Callable[[int, int], int], index: int) -> None:
        alarm = threading.Semaphore(0)
        while True:
            seen = serve(self._address, index)
            if self._words[_STOP]:
                return
            if seen == self._words[_EPOCH]:
                self._asleep.append(alarm)
                alarm.acquire()

    def _stop(self) -> None:
        self._words[_STOP] = 1
        for worker in self._workers:
            while worker.is_alive():
                self.rouse(0)
                worker.join(0.01)


WORKERS = Pool()

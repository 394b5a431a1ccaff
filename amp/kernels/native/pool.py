"""Running a kernel's tasks on several threads, which draw them from atomic counters.

The threads are PyTorch's own OpenMP team when the data is PyTorch's, since two teams that spin would
take each other's cores. Otherwise they are the caller and amp's one pool of workers.

Numba's own layers do not fit. Its OpenMP layer kills a forked child and resets PyTorch's thread count, and
its workqueue aborts under concurrent callers. Here a launch never waits for a worker to wake, and a caller
that finds the pool busy runs its tasks itself.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import inspect
import itertools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from amp.kernels import settings
from amp.kernels.native import host
from amp.kernels.native.compiler import compile_native
from amp.kernels.native.functions import inline
from amp.kernels.native.lanes import INT32, INT64, VOID, call
from amp.kernels.settings import MOST_THREADS

# The words of a job. TEAM is the address of the pool, or of an OpenMP team.
# ARRAYS is the `id` of a tuple that starts with the arrays, and the numbers come last.
ENTRY, TASKS, THREADS, TEAM, SCRATCH, STATUS, ARRAYS, NUMBERS = range(8)
# The words of an OpenMP team: the addresses of three functions.
_PARALLEL, _JOIN, _THREAD_NUMBER = range(3)
# The words of the pool. Those that several cores write lie on cache lines of their own.
_JOB = 0
_EPOCH = 1
_STOP = 2
_BUSY = 16
_FAILED = 17
_ACTIVE = 32
_TAKEN = 48
_LINE = 16
# Rounds of about 3 microseconds that a worker waits for the next launch: longer than the Python between ops.
_IDLE_ROUNDS = 400


def _word(builder: Any, base: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(base, INT64.as_pointer()), [index])


def _atomic(emit: Callable[..., Any]) -> Any:
    """Return an intrinsic that applies an atomic operation to the word `index` at the address `base`."""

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
def _pause(context: Any, spins: Any) -> Any:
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
def _run_tasks(pool: int, job: int, worker: int) -> None:
    """Run this thread's own share of the tasks, whose data its cache most likely holds, then help others."""
    tasks = _read(job, TASKS)
    threads = _read(job, THREADS)
    previous = -1
    for turn in range(threads):
        share = (worker + turn) % threads
        first, stop = share * tasks // threads, (share + 1) * tasks // threads
        task = first + _add(pool, _TAKEN + share * _LINE, 1)
        while task < stop:
            if _run_task(job, task, worker, previous):
                _swap(pool, _FAILED, 1)
            previous = task
            task = first + _add(pool, _TAKEN + share * _LINE, 1)


def _launch(job: int) -> int:
    """Run a job on the pool, or alone if the pool is busy, and return whether a task raised."""
    pool = _read(job, TEAM)
    failed = 0
    if not pool or _swap(pool, _BUSY, 1):
        for task in range(_read(job, TASKS)):
            failed |= _run_task(job, task, 0, task - 1)
        return int(failed)
    for share in range(_read(job, THREADS)):
        _swap(pool, _TAKEN + share * _LINE, 0)
    _swap(pool, _JOB, job)
    _add(pool, _EPOCH, 1)
    _run_tasks(pool, job, 0)
    _swap(
        pool, _JOB, 0
    )  # a worker counts itself active before it reads the job, so none can join from here on
    spins = 0
    while _read(pool, _ACTIVE):
        spins = _pause(spins)
    failed = _swap(pool, _FAILED, 0)
    _swap(pool, _BUSY, 0)
    return int(failed)


def _serve(pool: int, worker: int) -> int:
    """Run jobs until none has come for a while, and return the number of the last one seen."""
    seen = -1
    spins = 0
    while spins < _IDLE_ROUNDS * 128 and not _read(pool, _STOP):
        spins = _pause(spins)
        if _read(pool, _EPOCH) != seen:
            seen = _read(pool, _EPOCH)
            _add(pool, _ACTIVE, 1)
            job = _read(pool, _JOB)
            if job and worker < _read(job, THREADS):
                _run_tasks(pool, job, worker)
                spins = 0
            _add(pool, _ACTIVE, -1)
    return int(seen)


@intrinsic  # type: ignore[untyped-decorator]
def _words_on_stack(context: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.alloca(INT64, values[0])
        cgutils.memset(builder, words, builder.mul(values[0], INT64(8)), 0)
        return builder.ptrtoint(words, INT64)

    return types.int64(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _parallel_region(context: Any, openmp: Any, function: Any, argument: Any, threads: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.inttoptr(values[0], ir.FunctionType(VOID, [INT64, INT64, INT32, INT32]).as_pointer())
        builder.call(start, [values[1], values[2], builder.trunc(values[3], INT32), INT32(0)])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), generate


@intrinsic  # type: ignore[untyped-decorator]
def _thread_number(context: Any, function: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ask = builder.inttoptr(values[0], ir.FunctionType(INT32, []).as_pointer())
        return builder.sext(builder.call(ask, []), INT64)

    return types.int64(types.int64), generate


def _launch_on_openmp(job: int) -> int:
    """Run a job on an OpenMP team. Its counters are its own, so any number of threads may be launching."""
    team, threads = _read(job, TEAM), _read(job, THREADS)
    counters = _words_on_stack(_TAKEN + threads * _LINE)
    _swap(counters, _JOB, job)
    _parallel_region(_read(team, _PARALLEL), _read(team, _JOIN), counters, threads)
    return int(_read(counters, _FAILED))


def _join_openmp(counters: int) -> int:
    """Run tasks as one thread of an OpenMP team."""
    job = _read(counters, _JOB)
    _run_tasks(counters, job, _thread_number(_read(_read(job, TEAM), _THREAD_NUMBER)))
    return 0


@intrinsic  # type: ignore[untyped-decorator]
def _call(context: Any, function: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(
            builder.inttoptr(values[0], ir.FunctionType(INT64, [INT64]).as_pointer()), values[1:]
        )

    return types.int64(types.int64, types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _write(context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], _word(builder, values[0], INT64(0)))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


def _launch_again(words: int) -> int:
    """Run a replay's program, whose address is the first word, on the buffers at the other words.

    It has the two counts, then (word to set, buffer, offset) for each array, then (launcher, job)."""
    program = _read(words, 0)
    jobs = 2 + 3 * _read(program, 0)
    for at in range(2, jobs, 3):
        _write(_read(program, at), _read(words, 1 + _read(program, at + 1)) + _read(program, at + 2))
    for at in range(jobs, jobs + 2 * _read(program, 1), 2):
        if _call(_read(program, at), _read(program, at + 1)):
            return 1
    return 0


Launcher = Callable[[bytes], int]  # runs a packed job without the GIL, and returns whether a task raised


@functools.cache
def _native(function: Callable[..., int]) -> Any:
    return compile_native(function, function.__name__, len(inspect.signature(function).parameters))


@functools.cache
def _launcher(function: Callable[[int], int]) -> Launcher:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(_native(function).address)


def replayer() -> Launcher:
    return _launcher(_launch_again)


@functools.cache
def _openmp_team(openmp: settings.OpenMP) -> Any:
    return (ctypes.c_int64 * 3)(openmp.parallel, _native(_join_openmp).address, openmp.thread_number)


def team(threads: int) -> tuple[Launcher, int]:
    """Return the function that runs a job on that many threads, and the job's TEAM word."""
    if threads == 1:
        return _launcher(_launch), 0
    borrowed = settings.runtime.get()
    if borrowed is not None and borrowed.openmp is not None:
        return _launcher(_launch_on_openmp), ctypes.addressof(_openmp_team(borrowed.openmp))
    return _launcher(_launch), WORKERS.wake(threads)


class Pool:
    """amp's worker threads, which spin while launches keep coming and otherwise sleep."""

    def __init__(self) -> None:
        self._reset()
        atexit.register(self._stop)  # before the code that the workers spin in is unloaded
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._words = np.zeros(_TAKEN + _LINE * MOST_THREADS, np.int64)
        self.address: int = self._words.ctypes.data
        # Workers keep these lists themselves, so that an interrupt of a caller cannot lose or double one.
        self._workers: list[threading.Thread] = []
        self._asleep: set[queue.SimpleQueue[None]] = set()
        self._indices = itertools.count(1)
        self._started = 0

    def wake(self, threads: int) -> int:
        """Have `threads - 1` workers looking for tasks, and return the pool's address."""
        if self._started < threads - 1:
            self._grow(threads)
        if self._asleep:
            for alarm in tuple(self._asleep):
                if alarm.empty():
                    alarm.put(None)
        return self.address

    def _grow(self, threads: int) -> None:
        """Start workers up to `threads - 1`. Callers that race may start one too many, which gets no work."""
        serve = _native(_serve).ctypes
        while self._started < threads - 1 and not self._words[_STOP]:
            name = f"amp-{self._started + 1}"
            threading.Thread(target=self._work, args=(serve,), name=name, daemon=True).start()
            self._started += 1

    def _work(self, serve: Callable[[int, int], int]) -> None:
        alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        index = next(self._indices)
        self._workers.append(threading.current_thread())
        while not self._words[_STOP]:
            if serve(self.address, index) == self._words[_EPOCH] and not self._words[_STOP]:
                self._asleep.add(alarm)
                alarm.get()
                self._asleep.discard(alarm)

    def _stop(self) -> None:
        self._words[_STOP] = 1
        for worker in self._workers:
            while worker.is_alive():
                self.wake(0)
                worker.join(0.01)


WORKERS = Pool()

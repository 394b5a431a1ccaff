"""Timing contenders against each other: each in a process of its own, taking turns."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

# A contender is a module with `prepare(case, **settings)`, which returns the function to time.
Entry = tuple[str, dict[str, Any]]
_TURN_SECONDS, _SLOW_SECONDS, _SLOW_ROUNDS = 0.1, 2.5, 2
_REPEATED_SECONDS = 0.3  # a shorter call is made twice in a turn, since the first finds the caches cold
_SETTLE_SECONDS = 0.03
# OpenBLAS's threads spin for about this long after their last call.
_BLAS_SETTLE_SECONDS = 0.2
# A turn from which a hypervisor took more than this share is taken again. A parallel op waits for its slowest
# thread, so such a turn can be several times slower.
MOST_STOLEN, _ATTEMPTS = 0.03, 6


class Timing(NamedTuple):
    median_ms: float
    spread: float  # the interquartile range of the turns' medians, over the median
    speed: float  # the median over rounds of the first contender's time over this one's
    first_result: float | None  # of the first call, before anything has trained
    stolen: float  # the median share of a turn that went to other virtual machines


class Turn(NamedTuple):
    stolen: float
    seconds: float


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    pairs = (line.partition(":") for line in (info.read_text().splitlines() if info.exists() else ()))
    fields = {key.strip(): value.strip() for key, _, value in pairs}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    units = [
        flag
        for flag in ("avx2", "f16c", "avx512f", "avx512_bf16", "amx_bf16")
        if flag in fields.get("flags", "").split()
    ]
    generation = f"family {fields.get('cpu family')} model {fields.get('model')}"
    return f"{fields['model name']}, {generation} ({', '.join(units)})"


def use_threads(threads: int) -> None:
    """Before any contender starts. XLA reads no variable and takes every CPU that it may use."""
    os.environ.update(
        dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    )
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def _stolen_seconds() -> float:
    """For each CPU, since boot. Only Linux tells."""
    stat = Path("/proc/stat")
    ticks = int(stat.read_text().split()[8]) if stat.exists() else 0
    return ticks and ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def _attempt(function: Callable[[], Any]) -> Turn:
    seconds: list[float] = []
    stolen = _stolen_seconds()
    while sum(seconds) < _TURN_SECONDS or (len(seconds) < 2 and seconds[0] < _REPEATED_SECONDS):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return Turn((_stolen_seconds() - stolen) / sum(seconds), statistics.median(seconds))


def _turn(function: Callable[[], Any]) -> Turn:
    """The least disturbed attempt, whatever its time."""
    attempts = [_attempt(function)]
    while attempts[-1].stolen > MOST_STOLEN and len(attempts) < _ATTEMPTS:
        attempts.append(_attempt(function))
    return min(attempts, key=lambda attempt: attempt.stolen)


def _serve(module: str, pipe: Connection) -> None:
    contender, function = importlib.import_module(module), None
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        if request is None:
            pipe.send(_turn(function))
        else:
            function = contender.prepare(request[0], **request[1])
            result = function()
            pipe.send(result if isinstance(result, float) else None)


class Arena:
    """Keeps each contender's process from one case to the next."""

    def __init__(self) -> None:
        self._pipes: dict[str, Connection] = {}

    def _ask(self, label: str, module: str, request: Any) -> Any:
        if label not in self._pipes:
            context = multiprocessing.get_context("spawn")
            self._pipes[label], far_end = context.Pipe()
            context.Process(target=_serve, args=(module, far_end), daemon=True).start()
            far_end.close()  # so that a contender's crash ends the wait
        self._pipes[label].send(request)
        answer = self._pipes[label].recv()
        time.sleep(_BLAS_SETTLE_SECONDS if "numpy" in label + module else _SETTLE_SECONDS)
        return answer

    def race(
        self,
        case: str,
        entries: Mapping[str, Entry],
        rounds: int,
        check: Callable[[dict[str, Any]], None] = lambda _: None,
    ) -> dict[str, Timing]:
        """`check` sees every contender's first result before anything is timed."""
        first = {
            label: self._ask(label, module, (case, settings)) for label, (module, settings) in entries.items()
        }
        check(first)
        turns: dict[str, list[Turn]] = {label: [] for label in entries}
        for number in range(rounds):
            for label in list(entries)[:: -1 if number % 2 else 1]:
                if number < _SLOW_ROUNDS or min(turn.seconds for turn in turns[label]) < _SLOW_SECONDS:
                    turns[label].append(self._ask(label, entries[label][0], None))
        baseline = next(iter(turns.values()))
        return {label: _summary(own, baseline, first[label]) for label, own in turns.items()}


def _summary(turns: list[Turn], baseline: list[Turn], first_result: float | None) -> Timing:
    """Ratios within a round, so that drift in the machine's speed cancels."""
    low, median, high = statistics.quantiles([turn.seconds for turn in turns], n=4, method="inclusive")
    speed = statistics.median(
        theirs.seconds / ours.seconds for theirs, ours in zip(baseline, turns, strict=False)
    )
    stolen = statistics.median(turn.stolen for turn in turns)
    return Timing(1000 * median, (high - low) / median, speed, first_result, stolen)

"""What a launch reads from its surroundings: the thread count, and whether stores saturate."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable
from contextvars import ContextVar

MOST_THREADS = 1024


def _default_threads() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    available = min(available, MOST_THREADS)
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(requested), available) if requested.isdecimal() and int(requested) else available


threads = _default_threads()


def set_num_threads(count: int) -> None:
    """Set how many threads the kernels use. Results do not depend on it."""
    global threads
    if not 1 <= operator.index(count) <= MOST_THREADS:
        raise ValueError(f"the thread count must be from 1 to {MOST_THREADS}, not {count}")
    threads = operator.index(count)


def get_num_threads() -> int:
    """The kernels' threads: the CPUs this process may use, or `OMP_NUM_THREADS` if that is fewer."""
    return threads


class Saturation:
    """While entered, the kernels' stores clamp overflow and turn NaN into 0, and set `happened`."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()
        self.address = ctypes.addressof(self._word)

    @property
    def happened(self) -> bool:
        return bool(self._word.value)

    def __enter__(self) -> Saturation:
        self._token = saturation.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        saturation.reset(self._token)


saturation: ContextVar[Saturation | None] = ContextVar("amp_saturation", default=None)

# Told a kernel's name when the disk cache lacks it, just before it compiles.
compile_listeners: list[Callable[[str], None]] = []

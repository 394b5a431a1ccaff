"""The pool of large buffers. A page that is reused costs nothing; a fresh one costs a fault and a clear."""

from __future__ import annotations

import bisect
import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np

from amp.support.dtypes import Array, DType

# Below this, malloc already recycles memory.
SMALLEST_POOLED = 1 << 16
_HUGE_PAGE = 1 << 21


def pages(size: int) -> mmap.mmap:
    """Private anonymous memory, which goes back to the system when it is dropped."""
    try:
        block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size / 2**30:.1f} GiB; use a smaller batch") from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)  # packing strides across more pages than the TLB holds
    return block


class BufferPool:
    """Lends blocks of bytes, whatever the dtype or shape.

    NumPy makes every view keep the lent array alive, so a block comes back only when nothing can reach it.
    Idle blocks are dropped to keep the total within `slack` of the most that was ever in use at once, and
    never exceed `idle_limit` bytes after a loan.
    """

    def __init__(self, idle_limit: int = 1 << 30, slack: float = 0.25) -> None:
        self.idle_limit = idle_limit
        self.slack = slack
        self.in_use = self.idle = self.peak = 0
        self._most_in_use = 0
        self._idle: list[mmap.mmap] = []  # by size; among equals the one returned last comes first
        self._loans: dict[int, tuple[weakref.ref[Array], mmap.mmap]] = {}
        self._returned: deque[weakref.ref[Array]] = deque()  # a weakref callback may fire under the lock
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _collect(self) -> None:
        while self._returned:
            _, block = self._loans.pop(id(self._returned.popleft()))
            self.in_use -= len(block)
            self.idle += len(block)
            bisect.insort_left(self._idle, block, key=len)

    def _drop_idle(self, allowed: float) -> None:
        while self._idle and self.idle > allowed:
            position = bisect.bisect_left(self._idle, self.idle - allowed, key=len)
            self.idle -= len(self._idle.pop(min(position, len(self._idle) - 1)))

    def lend(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None, size: int) -> Array:
        with self._lock:
            self._collect()
            position = bisect.bisect_left(self._idle, size, key=len)
            if position < len(self._idle) and len(self._idle[position]) <= 1.5 * size:
                block = self._idle.pop(position)
                self.idle -= len(block)
            else:
                block = pages(size + -size % mmap.PAGESIZE)
            self.in_use += len(block)
            self.peak = max(self.peak, self.in_use)
            self._most_in_use = max(self._most_in_use, self.in_use)
            self._drop_idle(min(self.idle_limit, self._most_in_use * (1 + self.slack) - self.in_use))
            array: Array = np.ndarray(shape, dtype, block, 0, strides)
            loan = weakref.ref(array, self._returned.append)
            self._loans[id(loan)] = loan, block
            return array

    def reset_peak(self) -> int:
        """Start measuring `peak` afresh, and return the bytes now in use."""
        with self._lock:
            self._collect()
            self.peak = self.in_use
            return self.in_use

    def release(self) -> None:
        """Give every idle block back to the system."""
        with self._lock:
            self._collect()
            self._drop_idle(0)
            self._most_in_use = self.in_use


POOL = BufferPool()


def empty(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None) -> Array:
    """An uninitialised array. `strides` must lay it out without gaps."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED:
        return np.ndarray(shape, dtype, None, 0, strides if size else None)
    return POOL.lend(shape, dtype, strides, size)


def zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    array = empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0)
    return array


def owner(array: Array) -> Any:
    """The array that all views of this memory keep alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array

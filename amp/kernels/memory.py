"""The pool of large buffers. A page that is reused costs nothing; a fresh one costs a fault and a clear."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from amp.support.dtypes import Array, DType

# Below this, malloc already recycles memory.
SMALLEST_POOLED = 1 << 16
_PAGE, _HUGE_PAGE = mmap.PAGESIZE, 1 << 21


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

    def __init__(self, idle_limit: int = 1 << 30, slack: float = 0.5) -> None:
        self.idle_limit = idle_limit
        self.slack = slack
        self.in_use = self.idle = self.peak = 0
        self._most_in_use = 0
        self._idle: dict[int, list[mmap.mmap]] = {}  # by size; the last of each is the warmest
        self._loans: dict[int, tuple[weakref.ref[Array], mmap.mmap]] = {}
        self._returned: list[weakref.ref[Array]] = []  # a weakref callback may fire under the lock
        self._give_back = self._returned.append
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def _collect(self) -> None:
        while self._returned:
            block = self._loans.pop(id(self._returned.pop()))[1]
            size = len(block)
            self.in_use -= size
            self.idle += size
            self._idle.setdefault(size, []).append(block)

    def _drop_idle(self, allowed: float) -> None:
        while self.idle > max(0, allowed):
            sizes = [size for size, blocks in self._idle.items() if blocks]
            size = min((size for size in sizes if size >= self.idle - allowed), default=max(sizes))
            self._idle[size].pop(0)
            self.idle -= size
        self._idle = {size: blocks for size, blocks in self._idle.items() if blocks}

    def _nearest(self, size: int) -> list[mmap.mmap]:
        """The idle blocks of the smallest size that is not much too large; failing those, a new block."""
        sizes = [each for each, blocks in self._idle.items() if blocks and size <= each <= 1.5 * size]
        if sizes:
            return self._idle[min(sizes)]
        self._most_in_use = max(self._most_in_use, self.peak, self.in_use + size)
        self._drop_idle(self._most_in_use * (1 + self.slack) - self.in_use - size)
        fresh = [pages(size)]
        self.idle += size
        return fresh

    def lend(self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None, size: int) -> Array:
        size += -size % _PAGE
        with self._lock:
            self._collect()
            if self.idle > self.idle_limit:
                self._drop_idle(self.idle_limit)
            block = (self._idle.get(size) or self._nearest(size)).pop()
            self.idle -= len(block)
            self.in_use += len(block)
            if self.in_use > self.peak:
                self.peak = self.in_use
            array: Array = np.ndarray(shape, dtype, block, 0, strides)
            loan = weakref.ref(array, self._give_back)
            self._loans[id(loan)] = loan, block
            return array

    def reset_peak(self) -> int:
        """Start measuring `peak` afresh, and return the bytes now in use."""
        with self._lock:
            self._collect()
            self._most_in_use, self.peak = max(self._most_in_use, self.peak), self.in_use
            return self.in_use

    def release(self) -> None:
        """Give every idle block back to the system."""
        with self._lock:
            self._collect()
            self._drop_idle(0)
            self._most_in_use = self.peak = self.in_use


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

"""The pool of large buffers. A page that is reused costs nothing; a fresh one costs a fault and a clear."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import math
import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np

from amp.kernels.settings import note_host_work, runtime
from amp.support.dtypes import DType, NDArray

# Below this, malloc already recycles memory.
SMALLEST_POOLED = 1 << 16
_LEAST_COLLECTED = 1 << 29
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 1 << 21
LEAST_HUGE = 2 * _HUGE_PAGE  # holds a whole huge page, wherever it starts


def pages(size: int) -> mmap.mmap:
    """Return private anonymous memory, which goes back to the system when it is dropped."""
    try:
        buffer = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size / 2**30:.1f} GiB; use a smaller batch") from None
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            buffer.madvise(mmap.MADV_HUGEPAGE)  # packing strides across more pages than the TLB holds
    return buffer


@functools.cache
def _madvise() -> Any:
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return advise


def advise_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages for memory from `malloc`. It is often fresh, and a fault per small page adds up."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise()(address - address % _PAGE, size, mmap.MADV_HUGEPAGE)


class BufferPool:
    """Lends buffers of bytes, whatever the dtype or shape.

    NumPy makes every view keep the lent array alive, so a buffer comes back only when nothing can reach it.
    Idle buffers are dropped to keep the total within `slack` of the most that was ever in use at once, and
    never exceed `idle_limit` bytes after a loan.
    """

    def __init__(self, idle_limit: int = 1 << 30, slack: float = 0.5) -> None:
        self.idle_limit = idle_limit
        self.slack = slack
        self.in_use = self.idle = self.peak = 0
        self._most_in_use = 0
        self._collects_at = _LEAST_COLLECTED
        self._idle: dict[int, list[mmap.mmap]] = {}  # by size; the last of each is the warmest
        self._loans: dict[int, tuple[weakref.ref[NDArray], mmap.mmap]] = {}
        self._returned: list[weakref.ref[NDArray]] = []  # a weakref callback may fire under the lock
        self._give_back = self._returned.append
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()
        self._is_counted = False

    def _take_back(self) -> None:
        """Make the returned buffers idle, and recount if an interrupt or a fork cut the last change short.

        Every change to the pool starts here."""
        was_counted, self._is_counted = self._is_counted, False
        if not was_counted:
            self._returned += [loan for loan, _ in self._loans.values() if loan() is None]
            self.in_use = sum(len(buffer) for _, buffer in self._loans.values())
            self.idle = sum(size * len(buffers) for size, buffers in self._idle.items())
        while self._returned:
            if (loan := self._loans.pop(id(self._returned.pop()), None)) is not None:
                size = len(loan[1])
                self.in_use -= size
                self.idle += size
                self._idle.setdefault(size, []).append(loan[1])

    def _drop_idle(self, allowed: float) -> None:
        """Free idle buffers until at most `allowed` bytes are idle."""
        while self.idle > max(0, allowed):
            sizes = [size for size, buffers in self._idle.items() if buffers]
            size = min((size for size in sizes if size >= self.idle - allowed), default=max(sizes))
            self._idle[size].pop(0)
            self.idle -= size
        self._idle = {size: buffers for size, buffers in self._idle.items() if buffers}

    def _nearest(self, size: int) -> list[mmap.mmap]:
        """Return the idle buffers of the smallest size that is not much too large, or else one new buffer."""
        sizes = [each for each, buffers in self._idle.items() if buffers and size <= each <= 1.5 * size]
        if sizes:
            return self._idle[min(sizes)]
        self._most_in_use = max(self._most_in_use, self.peak, self.in_use + size)
        self._drop_idle(self._most_in_use * (1 + self.slack) - self.in_use - size)
        fresh = [pages(size)]
        self.idle += size
        return fresh

    def _collect_garbage(self) -> None:
        """Run Python's collector, which counts objects, not bytes, and so lets arrays in cycles pile up.

        Each collection waits until twice what outlived the last one is in use."""
        if gc.isenabled():
            gc.collect()
        with self._lock:
            self._take_back()
            self._collects_at = max(self._collects_at, 2 * self.in_use)
            self._is_counted = True

    def lend(
        self, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None, size: int
    ) -> NDArray:
        """Return an uninitialised array of `size` bytes, whose buffer comes back when the array dies."""
        size += -size % _PAGE
        if self.in_use + size > self._collects_at and not self._idle.get(size):
            self._collect_garbage()
        with self._lock:
            self._take_back()
            if self.idle > self.idle_limit:
                self._drop_idle(self.idle_limit)
            buffer = (self._idle.get(size) or self._nearest(size)).pop()
            self.idle -= len(buffer)
            self.in_use += len(buffer)
            if self.in_use > self.peak:
                self.peak = self.in_use
            array: NDArray = np.ndarray(shape, dtype, buffer, 0, strides)
            loan = weakref.ref(array, self._give_back)
            self._loans[id(loan)] = loan, buffer
            self._is_counted = True
            return array

    def reset_peak(self) -> int:
        """Start measuring `peak` afresh, and return the bytes now in use."""
        with self._lock:
            self._take_back()
            self._most_in_use, self.peak = max(self._most_in_use, self.peak), self.in_use
            self._is_counted = True
            return self.in_use

    def release(self) -> None:
        """Give every idle buffer back to the system."""
        with self._lock:
            self._take_back()
            self._drop_idle(0)
            self._most_in_use = self.peak = self.in_use
            self._is_counted = True


POOL = BufferPool()


def empty(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None = None) -> NDArray:
    """Return an uninitialised array. `strides` must lay it out without gaps."""
    if (borrowed := runtime.get()) is not None:
        return borrowed.allocate(shape, dtype, strides)
    size = math.prod(shape) * dtype.itemsize
    if size < SMALLEST_POOLED:
        return np.ndarray(shape, dtype, None, 0, strides if size else None)
    return POOL.lend(shape, dtype, strides, size)


def zeros(shape: tuple[int, ...], dtype: DType) -> NDArray:
    array = empty(shape, dtype)
    note_host_work()
    array.reshape(-1).view(np.uint8).fill(0)
    return array


def owner(array: NDArray) -> Any:
    """Return the array that all views of this memory keep alive."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array

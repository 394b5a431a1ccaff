"""A log of in-place writes, so that backward can tell when an array that it kept has changed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

from amp.kernels.memory import owner
from amp.support.dtypes import NDArray

clock = 0  # the time of the latest write
_tick = itertools.count(1).__next__
_written: dict[int, tuple[weakref.ref[NDArray], int]] = {}


def record(array: NDArray) -> None:
    """Log a write to the array's memory."""
    global clock
    memory = owner(array)
    key = id(memory)
    log = _written
    reference = log[key][0] if key in log else weakref.ref(memory, lambda _: log.pop(key, None))
    clock = time = _tick()
    log[key] = reference, time


def changed_since(array: NDArray, time: int) -> bool:
    """Return whether the array's memory was written after `clock` had this value."""
    entry = _written.get(id(owner(array)))
    return entry is not None and entry[1] > time


def set_aside(array: NDArray) -> Callable[[], None]:
    """Return a function that forgets the writes to the array's memory from now on, once they are undone."""
    key = id(owner(array))
    entry = _written.get(key)

    def forget() -> None:
        _written.pop(key, None)
        _written.update({} if entry is None else {key: entry})

    return forget

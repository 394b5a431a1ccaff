"""A log of in-place writes, so that backward can tell when an array that it kept has changed."""

from __future__ import annotations

import itertools
import weakref

from amp.kernels.memory import owner
from amp.support.dtypes import Array

clock = 0  # the time of the latest write
_tick = itertools.count(1).__next__
_written: dict[int, tuple[weakref.ref[Array], int]] = {}


def record(array: Array) -> None:
    global clock
    memory = owner(array)
    key, log = id(memory), _written
    reference = log[key][0] if key in log else weakref.ref(memory, lambda _: log.pop(key, None))
    clock = time = _tick()
    log[key] = reference, time


def changed_since(array: Array, time: int) -> bool:
    entry = _written.get(id(owner(array)))
    return entry is not None and entry[1] > time

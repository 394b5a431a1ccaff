"""The base class of `Array`, which holds what the dispatcher reads of it and none of its operators."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from amp.frontends import events
from amp.frontends.paths import KeyPath
from amp.policy import active
from amp.policy.status import FoundInf
from amp.support.dtypes import LOW, NDArray


class Marked(np.ndarray[Any, np.dtype[Any]]):
    """An ndarray with a key path, and a few facts about where its values came from."""

    _result_type: type[Marked]  # `Array`, which sets this when it is defined
    key_path: KeyPath | None = None  # of the weight that this is, or is a view of
    keeps_float64 = False  # the program asked for float64, which is otherwise just NumPy's default
    clipped_under: tuple[weakref.ref[FoundInf], ...] = ()  # the scalers in mid-step when `np.clip` wrote it
    former_base: Any = None  # what held its 16-bit memory, before it was unscaled


class _LatestPriority(threading.local):
    """The `Array` whose `__array_priority__` NumPy has just read, which reveals `plain.dot(array)`."""

    array_id: int | None = None


latest_priority = _LatestPriority()


def mark(values: NDArray, key_path: KeyPath | None = None, keeps_float64: bool = False) -> Marked:
    """Return an `Array` that views a plain array."""
    array = values.view(Marked._result_type)
    if key_path is not None:
        array.key_path = key_path
    if keeps_float64:
        array.keeps_float64 = True
    return array


def unmarked(value: Any) -> Any:
    """Return a plain view of an `Array`, and any other value as it is."""
    return value.view(np.ndarray) if isinstance(value, Marked) else value


def as_scalar(value: Any) -> Any:
    """Return a 16-bit scalar in fp32, and any other value as it is.

    NumPy sums and saves a list of scalars in their own dtype, where amp cannot intercept it."""
    return np.float32(value) if isinstance(value, np.generic) and value.dtype in LOW else value


def key_path_among(operands: Iterable[Marked]) -> KeyPath | None:
    """Return the key path of the largest operand that has one, and of the last among equals.

    That picks a weight matrix over its bias or its input."""
    found, size = None, 0
    for operand in operands:
        if operand.key_path is not None and operand.size >= size:
            found, size = operand.key_path, operand.size
    return found


def in_block() -> bool:
    """Return whether a policy is in force.

    An observed block that casts nothing counts, since it is the fp32 run that a diagnosis compares with."""
    region = active.current.get()
    return region is not None and (region.policy is not None or bool(events.observers.get()))

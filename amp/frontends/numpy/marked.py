"""What an `Array` is, apart from its operators: an ndarray with the marks that the dispatcher reads."""

from __future__ import annotations

import functools
import importlib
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
    key_path: KeyPath | None = None  # of the weight that this is, or is a view of
    keeps_float64 = False  # the program asked for float64, which is otherwise just NumPy's default
    clipped_under: tuple[weakref.ref[FoundInf], ...] = ()  # the scalers in mid-step when `np.clip` wrote it
    former_base: Any = None  # what held its 16-bit memory, before it was unscaled


@functools.cache
def _array_type() -> type[Marked]:
    """Loaded by name, as front ends are: `Array` is built on the ops, whose results it holds."""
    found: type[Marked] = importlib.import_module("amp.frontends.numpy.array.ndarray").Array
    return found


def mark(values: NDArray, key_path: KeyPath | None = None, keeps_float64: bool = False) -> Marked:
    """An `Array` of the same memory as a plain array."""
    array = values.view(_array_type())
    if key_path is not None:
        array.key_path = key_path
    if keeps_float64:
        array.keeps_float64 = True
    return array


def unmarked(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Marked) else value


def as_scalar(value: Any) -> Any:
    """A 16-bit scalar in fp32. NumPy sums and saves a list of scalars in their dtype, out of amp's sight."""
    return np.float32(value) if isinstance(value, np.generic) and value.dtype in LOW else value


def weight_read(operands: Iterable[Marked]) -> KeyPath | None:
    """Of several named operands the largest, and then the last: the matrix, not its bias or its input."""
    found, size = None, 0
    for operand in operands:
        if operand.key_path is not None and operand.size >= size:
            found, size = operand.key_path, operand.size
    return found


def in_block() -> bool:
    """Whether a policy is in force. A watched block that casts nothing counts, since it is the fp32 run
    that a diagnosis compares with."""
    region = active.current.get()
    return region is not None and (region.policy is not None or bool(events.observers.get()))

"""The arguments that `diagnose` and `tune` share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from amp.steps.state import save_random_state

MOST_BATCHES = 256
# Told what is being done, how many steps of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """Show no progress."""


def positive_or_none(name: str, value: Any) -> float | None:
    """Return the value as a float, or None, and raise for anything but a positive finite number."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def batch_list(batches: Any) -> list[Any]:
    """Return the batches as a list, or raise for a lone batch, none or too many."""
    iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if not iterable or isinstance(batches, Mapping | str) or hasattr(batches, "shape"):
        raise TypeError(f"batches must be a list of batches, not {type(batches).__name__}; pass [batch]")
    restore_random_state = save_random_state(())  # a loader that shuffles draws from it
    try:
        found = list(itertools.islice(batches, MOST_BATCHES + 1))
    finally:
        restore_random_state()
    if not found:
        raise ValueError("there are no batches; pass at least one")
    if len(found) > MOST_BATCHES:
        raise ValueError(f"there are over {MOST_BATCHES} batches; pass a few typical ones")
    return found

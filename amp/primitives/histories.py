"""The amaxes that delayed scaling remembers. They belong to a layer's weight, and go when it does."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from amp.support.blocks import Block, assigned
from amp.support.dtypes import NDArray
from amp.support.warnings import NotCastWarning, warn_once

_NOTHING_YET = np.zeros(0, np.float32)


class History:
    """One layer's amaxes by role, oldest first. The dict is replaced, and never written to."""

    def __init__(self, amaxes: Mapping[str, NDArray] | None = None) -> None:
        self.amaxes = dict(amaxes or {})

    def largest(self, role: str, length: int) -> float:
        """Return the largest of the role's last `length` amaxes, or 0 if there is none."""
        return float(self.amaxes.get(role, _NOTHING_YET)[-length:].max(initial=0))

    def record(self, role: str, amax: float, length: int) -> None:
        """Append a finite amax.

        An inf comes from a skipped step, and would set the scale for `length` more."""
        if math.isfinite(amax):
            latest = np.append(self.amaxes.get(role, _NOTHING_YET), np.float32(amax))[-length:]
            self.amaxes = {**self.amaxes, role: latest}


_Entries = dict[int, tuple[weakref.ref[Any], History]]  # by the weight's `id`, since tensors cannot be keys
_lasting: _Entries = {}
_on_trial: ContextVar[_Entries | None] = ContextVar("amp_histories", default=None)
# In a recomputation: each history's amaxes as its forward pass found them, since backward moves them on.
replayed: ContextVar[dict[History, dict[str, NDArray]] | None] = ContextVar("amp_replayed", default=None)


def _entries() -> _Entries:
    trial = _on_trial.get()
    return _lasting if trial is None else trial


def find_history(weight: Any) -> History | None:
    reference, history = _entries().get(id(weight), (None, None))
    return history if reference is not None and reference() is weight else None


def history_of(weight: Any) -> History:
    """Return the weight's history, and start one if it has none."""
    if (history := find_history(weight)) is None:
        entries = _entries()
        key = id(weight)
        history = History()
        entries[key] = weakref.ref(weight, lambda _: entries.pop(key, None)), history
    return history


def history_or_warn(leaf: Any) -> History | None:
    """Return the history of the leaf tensor behind a layer's weight. With no leaf, warn and return None."""
    if leaf is not None:
        return history_of(leaf)
    warn_once(
        "delayed scaling keeps its history with a leaf tensor, such as a Parameter. This weight is computed "
        "anew in each step or is a plain array, so its layer is scaled by its current values, as under "
        "fp8-tensorwise",
        NotCastWarning,
    )
    return None


def snapshot() -> dict[History, dict[str, NDArray]]:
    """Return the value for `replayed` in a recomputation of what runs now."""
    earlier = replayed.get()
    return {each: each.amaxes for _, each in list(_entries().values())} if earlier is None else earlier


def forget(weights: Iterable[Any]) -> None:
    """Clear the histories of weights that have been loaded, since they describe other values."""
    for history in filter(None, map(find_history, weights)):
        history.amaxes = {}


def set_aside() -> Block:
    """Return a block for a trial run, which starts from the histories as they are and leaves them so."""
    copies = {key: (weight, History(history.amaxes)) for key, (weight, history) in list(_entries().items())}
    return assigned(_on_trial, copies)

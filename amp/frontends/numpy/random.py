"""The random stream of the NumPy front end: a seed, and a count of the keys drawn from it."""

from __future__ import annotations

import hashlib
import operator
import os
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar

import numpy as np

_seed = int.from_bytes(os.urandom(7))
_drawn = 0
_lock = threading.Lock()


def manual_seed(seed: int) -> None:
    """Seed the initial weights and the dropout masks of `amp.nn`. PyTorch has its own generator."""
    set_state({"seed": seed, "drawn": 0})


def get_state() -> dict[str, int]:
    return {"seed": _seed, "drawn": _drawn}


def set_state(state: Mapping[str, int]) -> None:
    global _seed, _drawn
    try:
        _seed, _drawn = operator.index(state["seed"]), operator.index(state["drawn"])
    except TypeError:
        raise TypeError(f"a seed must be a whole number, not {state['seed']!r}") from None


def _draw() -> int:
    """Advance the stream, and return its next key."""
    global _drawn
    with _lock:
        _drawn = position = _drawn + 1
    return int.from_bytes(
        hashlib.blake2b(f"{_seed}:{position}".encode(), digest_size=8).digest(), signed=True
    )


def _reset_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)

# A recomputation swaps this to record keys, and then to hand the same ones out again.
source: ContextVar[Callable[[], int]] = ContextVar("amp_keys", default=_draw)


def next_key() -> int:
    """Return 64 random bits from the stream."""
    return source.get()()


def generator() -> np.random.Generator:
    """Return a NumPy generator that is seeded from the stream."""
    return np.random.default_rng(next_key() % 2**64)

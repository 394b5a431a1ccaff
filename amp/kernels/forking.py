"""`fork` waits for a thread that is loading a kernel. In the child, nobody would release its locks."""

from __future__ import annotations

# Hooks run last to first. That of `logging` takes a lock which Numba needs, so it has to be the earlier one.
import logging  # noqa: F401
import os
import threading
from typing import Any

loading = threading.RLock()  # held while kernels are imported, compiled or read from the cache
locks: list[Any] = [loading]  # in the order in which they nest
_held: list[Any] = []


def _acquire() -> None:
    for lock in locks:
        lock.acquire()
        _held.append((threading.get_ident(), lock))


def _release() -> None:
    """Release only this thread's locks: Ctrl-C can end the wait early, and the fork then goes ahead."""
    while _held and _held[-1][0] == threading.get_ident():
        _held.pop()[1].release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)

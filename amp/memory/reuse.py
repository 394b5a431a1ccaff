"""The controls of the buffer pool."""

from __future__ import annotations

import operator

from amp.kernels.memory import POOL


def set_pool_limit(limit: int) -> int:
    """Keep at most `limit` bytes of dead buffers for reuse, and return the old limit. 0 turns reuse off."""
    if operator.index(limit) < 0:
        raise ValueError(f"the pool's limit is a number of bytes from 0, not {limit}")
    previous, POOL.idle_limit = POOL.idle_limit, operator.index(limit)
    POOL.release()
    return previous


def release_buffers() -> None:
    """Give the dead buffers that the pool holds back to the system."""
    POOL.release()

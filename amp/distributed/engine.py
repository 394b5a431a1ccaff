"""What a backend provides. Its arrays are flat, contiguous and writable, and ranks count within the group."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from amp.support.dtypes import FLOATS, NDArray

Wait = Callable[[], object]
SUMMABLE = FLOATS | {np.dtype(np.int32), np.dtype(np.int64)}


class Engine(Protocol):
    def start_sum(self, array: NDArray) -> Wait:
        """Begin summing in place. The dtype is one of `SUMMABLE`."""

    def broadcast(self, raw: NDArray, source: int) -> None: ...

    def all_gather(self, raw: NDArray, rows: NDArray) -> None:
        """Fill one row for each rank. Like `broadcast` it takes bytes, so any dtype travels."""

    def subgroup(self, ranks: Sequence[int]) -> Engine | None:
        """Return the engine of `ranks`, which ascend, or None outside them. Every rank calls this."""

    def close(self) -> None: ...


class Alone:
    """A group of one rank, which needs no library."""

    def start_sum(self, array: NDArray) -> Wait:
        return lambda: None

    def broadcast(self, raw: NDArray, source: int) -> None:
        pass

    def all_gather(self, raw: NDArray, rows: NDArray) -> None:
        rows[0] = raw

    def subgroup(self, ranks: Sequence[int]) -> Engine | None:
        return self

    def close(self) -> None:
        pass

"""Sharing flags and small messages between ranks. All that a backend has to provide is a sum of integers."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from amp.support.dtypes import NDArray


@dataclass(frozen=True)
class Peers:
    """A group of ranks, as one of them sees it. Every rank must make the same calls in the same order."""

    rank: int
    size: int
    add_up: Callable[[NDArray], object]  # sums a flat int32 array over the ranks, in place

    def any(self, flags: list[bool]) -> list[bool]:
        """Return, for each flag, whether any rank has set it."""
        counts = np.array(flags, np.int32)
        self.add_up(counts)
        return [bool(count) for count in counts]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, which is JSON data. If all are None, that takes a single small sum."""
        text = b"" if value is None else json.dumps(value).encode()
        lengths = np.zeros(self.size, np.int32)
        lengths[self.rank] = len(text)
        self.add_up(lengths)
        if not lengths.any():
            return [None] * self.size
        # Each rank fills its own row and leaves zeros in the others, so the sum holds every row unchanged.
        rows = np.zeros((self.size, int(lengths.max()) // 4 + 1), np.int32)
        rows[self.rank].view(np.uint8)[: len(text)] = np.frombuffer(text, np.uint8)
        self.add_up(rows.reshape(-1))
        texts = [row.tobytes()[:length] for row, length in zip(rows, lengths, strict=True)]
        return [json.loads(each) if each else None for each in texts]

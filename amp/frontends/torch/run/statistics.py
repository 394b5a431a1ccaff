"""Keeping inf and NaN out of the norms' running statistics, in six kernels for a whole forward pass.

In a first pass each norm guards its own, and the order of the norms is noted. From then on they update their
statistics in place, as without amp. One kernel copies all of them before the first norm, and after the last
one each value that is no longer finite goes back. A pass that never reaches that norm is checked when a
statistic is updated again, at backward, or at the end of the block.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from amp.frontends.torch import accelerator, private
from amp.support.blocks import Undos

_passes: Any = WeakIdKeyDictionary()  # by statistic: references to all that its latest pass updated, in order


class Guard:
    """The statistics of the forward pass that is running in one outermost block."""

    def __init__(self) -> None:
        self.is_open = True  # a task may outlive the block whose context it has copied
        self._seen: dict[int, Tensor] = {}  # by id, in order
        self._copied: dict[int, Tensor] = {}  # those that are expected, and have yet to be checked
        self._copy: Tensor | None = None  # of their values, in one row
        self._updated: set[int] = set()

    def before(self, statistics: Sequence[Tensor]) -> bool:
        """Return whether statistics that are about to be updated have a copy, making it if possible."""
        first = statistics[0]
        if id(first) in self._seen:
            self.end_pass()
        updated = {id(each): each for each in statistics}
        self._seen |= updated
        if not self._copied and (references := _passes.get(first)):
            expected = (each() for each in references)
            self._copied = {id(x): x for x in expected if _is_plain(x) and x.device == first.device}
            self._copy = torch.cat(list(self._copied.values()))
        if is_copied := updated.keys() <= self._copied.keys():
            self._updated.update(updated)
        return is_copied

    def after(self, statistics: Sequence[Tensor]) -> None:
        """Check all, if these were the last that were expected."""
        if next(reversed(self._copied)) in map(id, statistics):
            self._check()

    def _check(self) -> None:
        """Put back the updated values that are not finite. The host does not wait.

        The norms have saved their statistics for backward, so the tape must not notice the write."""
        copied, copy, updated = list(self._copied.values()), self._copy, self._updated
        self._copied, self._copy, self._updated = {}, None, set()
        if copy is None or not updated:
            return
        with private.without_function_modes(), private.keeping_versions(tuple(copied)), torch.no_grad():
            values = torch.cat(copied)
            parts = values.where(values - values == 0, copy).split_with_sizes(list(map(len, copied)))
            pairs = [pair for pair in zip(copied, parts, strict=True) if id(pair[0]) in updated]
            private.foreach_copy_(*zip(*pairs, strict=True))

    def end_pass(self) -> None:
        """Check what is left, and note the order for the next pass."""
        self._check()
        seen, self._seen = list(self._seen.values()), {}
        if seen and [id(each()) for each in _passes.get(seen[0], ())] != list(map(id, seen)):
            references = tuple(map(weakref.ref, seen))
            for each in seen:
                _passes[each] = references

    def close(self) -> None:
        self.is_open = False
        self.end_pass()


_guard: ContextVar[Guard | None] = ContextVar("amp_statistics", default=None)


def _is_plain(tensor: Tensor | None) -> bool:
    if type(tensor) is not Tensor or tensor.is_cpu or tensor.is_inference():  # which has no version
        return False
    return tensor.dtype is torch.float32 and tensor.ndim == 1


def guard_until(undos: Undos) -> None:
    """Guard running statistics until `undos` is run, unless an outer block does so already."""
    if (outer := _guard.get()) is None or not outer.is_open:
        guard = Guard()
        undos.append(guard.close)
        undos.assign(_guard, guard)


def guard_of(statistics: Sequence[Tensor]) -> Guard | None:
    """Return the guard that takes on statistics which are about to be updated, or None if the call must.

    A captured graph, or a transform, might not hold the later check."""
    guard = _guard.get()
    if guard is None or not guard.is_open or not all(map(_is_plain, statistics)):
        return None
    if private.is_transforming_ops() or accelerator.is_capturing(statistics[0].device):
        return None
    return guard if guard.before(statistics) else None


def end_pass() -> None:
    if (guard := _guard.get()) is not None:
        guard.end_pass()

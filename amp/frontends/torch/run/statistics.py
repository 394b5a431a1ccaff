"""Keeping a batch with inf or NaN out of the norms' running statistics, in six kernels for a whole model.

On an accelerator each norm updates its statistics in place, as it would without amp. One kernel has copied
them all before the first does, and they are checked together: at backward, at the end of the block, or
when one is updated again. If any is then not finite, all go back. A lone norm guards its own at once.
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

_companions: Any = WeakIdKeyDictionary()  # by statistic: references to all that were last updated with it


class _Guard:
    """The statistics that one outermost block has yet to check, by their ids."""

    def __init__(self) -> None:
        self.is_open = True  # a task may outlive the block whose context it has copied
        self._updated: dict[int, Tensor] = {}
        self._copied: list[tuple[list[Tensor], Tensor]] = []  # each group, with its values in one row
        self._covered: set[int] = set()
        self._lone: Sequence[Tensor] = ()  # those of a first norm that was not known to have companions

    def note(self, statistics: Sequence[Tensor]) -> bool:
        """Make sure of a copy of statistics that are about to be updated. Return False if they are alone."""
        first = statistics[0]
        other = next(iter(self._updated.values()), first)
        if other.device != first.device or id(first) in self._updated or any(x is first for x in self._lone):
            self.settle()
        if not (self._updated or self._lone or first in _companions):
            self._lone = statistics
            return False
        if not self._covered.issuperset(map(id, statistics)):
            known = (each() for each in _companions.get(first, ()))
            group = {id(x): x for x in (*known, *statistics) if _is_plain(x) and x.device == first.device}
            fresh = [each for key, each in group.items() if key not in self._covered]
            self._copied.append((fresh, torch.cat(fresh)))
            self._covered.update(group)
        self._updated.update({id(each): each for each in statistics})
        return True

    def settle(self) -> None:
        """Check the statistics that were updated, and put them back if need be. The host does not wait."""
        updated, copied, lone = self._updated, self._copied, self._lone
        self._updated, self._copied, self._covered, self._lone = {}, [], set(), ()
        if not (statistics := list(updated.values())):
            return
        with private.without_function_modes(), private.without_versions(), torch.no_grad():
            if not lone and len(copied) == 1 and list(map(id, copied[0][0])) == list(updated):
                before = copied[0][1]
            else:
                parts = {
                    id(each): part
                    for group, row in copied
                    for each, part in zip(group, row.split_with_sizes([len(x) for x in group]), strict=True)
                }
                before = torch.cat([parts[key] for key in updated])
                references = tuple(map(weakref.ref, (*lone, *statistics)))
                for each in (*lone, *statistics):
                    _companions[each] = references
            after = torch.cat(statistics)
            kept = torch.where((after - after).any(), before, after)  # NaN unless the value is finite
            private.foreach_copy_(statistics, kept.split_with_sizes([len(each) for each in statistics]))

    def close(self) -> None:
        self.is_open = False
        self.settle()


_guard: ContextVar[_Guard | None] = ContextVar("amp_statistics", default=None)


def _is_plain(tensor: Tensor | None) -> bool:
    return type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.ndim == 1 and not tensor.is_cpu


def guard_until(undos: Undos) -> None:
    """Guard running statistics until `undos` is run, unless an outer block does so already."""
    if (outer := _guard.get()) is None or not outer.is_open:
        guard = _Guard()
        undos.append(guard.close)
        undos.assign(_guard, guard)


def are_guarded(statistics: Sequence[Tensor]) -> bool:
    """Take on statistics that are about to be updated, or return False if the call must guard them itself.

    A captured graph, or a transform, might not hold the later check."""
    guard = _guard.get()
    if guard is None or not guard.is_open or not all(map(_is_plain, statistics)):
        return False
    if private.is_transforming_ops() or accelerator.is_capturing(statistics[0].device):
        return False
    return guard.note(statistics)


def settle() -> None:
    """Check now, as a forward pass has ended."""
    if (guard := _guard.get()) is not None:
        guard.settle()

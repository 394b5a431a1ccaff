"""The blocks of amp's that take the place of a script's own `torch.autocast` regions."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.compiler import is_compiling, is_exporting

from amp.casting.context import auto_cast
from amp.frontends.events import observers
from amp.frontends.torch.intercept import autocast
from amp.frontends.torch.tensors import NUMPY_FLOATS
from amp.policy import active
from amp.policy.active import Region
from amp.policy.policy import Policy
from amp.policy.status import StatusFlag
from amp.scripts import notices
from amp.scripts.request import Request
from amp.support.blocks import Block, Undos
from amp.support.dtypes import DType
from amp.support.patches import patch


class _ScriptBlock(auto_cast):
    """One region may run few of a script's ops or none, so it gives no warning about what it did not meet."""

    def __init__(self, regions: Regions, policy: Policy, asked: DType) -> None:
        super().__init__(policy=policy)
        self._regions, self._asked, self._matched = regions, asked, regions.matched
        self._saw_op = self._ran_recipe = True

    def _open(self, outer: Region | None) -> Region:
        if outer is None and observers.get():  # a hook calls the model, in a replay's backward pass
            outer = self._regions.replayed
        region = super()._open(outer)
        region.due, region.stands_for = frozenset(), self._asked
        if outer is None and self._regions.new_flag is not None:
            region.status = self._regions.new_flag()
        return region


class Regions:
    """Runs a script's regions under one policy."""

    def __init__(self, request: Request, undos: Undos) -> None:
        self.request = request
        self.policy = Policy(**request.policy)
        self.count = 0  # of those that were entered
        self.asked: DType | None = None  # by the latest one
        self.replayed: Region | None = None  # that of the latest replay of a case
        self.matched: set[str] = set()
        self.new_flag: Callable[[], StatusFlag] | None = None  # for each outermost region
        self.on_entry: Callable[[Undos], None] | None = None
        self._block = functools.lru_cache(maxsize=8)(functools.partial(_ScriptBlock, self))
        self._in_dtype = functools.lru_cache(maxsize=8)(lambda policy, dtype: replace(policy, dtype=dtype))
        patch(undos, autocast, "stand_in", self._stand_in)
        atexit.register(self._tell_of_idle_entries)

    def policy_for(self, asked: DType) -> Policy:
        """Return the policy of a region that asks for this dtype."""
        return self._in_dtype(self.policy, asked) if self.request.keeps_dtype else self.policy

    def block(self, asked: DType) -> Block:
        """Return the block for a region that asks for this dtype."""
        return Block(self._begin, asked)

    def _begin(self, undos: Undos, asked: DType) -> None:
        if not self.count:
            notices.note_region(self.request)
        if active.imposed() is None:
            self.count, self.asked = self.count + 1, asked
        block = self._block(self.policy_for(asked), asked)
        block.__enter__()
        undos.append(functools.partial(block.__exit__, None))
        if self.on_entry is not None:
            self.on_entry(undos)

    def _stand_in(self, dtype: torch.dtype) -> Block | None:
        """Take over a region, unless it is nested in one of another dtype: that is the model's own choice."""
        asked, outer = NUMPY_FLOATS[dtype], active.current.get()
        if outer is not None and outer.low_dtype is not None and outer.stands_for != asked:
            return None
        if is_compiling() and not is_exporting():
            sys.modules["amp.frontends.torch.compiled.dynamo"].leave_frame_to_python()
        return self.block(asked)

    def _tell_of_idle_entries(self) -> None:
        idle = sorted(Policy(**self.request.policy).scoped_entries - self.matched)
        if idle and self.count and self.request.first_step is None and not hasattr(sys, "last_value"):
            notices.tell(
                f"{', '.join(map(repr, idle))} in the policy matched no op inside the script's regions, and "
                "so took no effect. Paths are those of the model's named_modules()"
            )

"""The blocks of amp's that take the place of a script's own regions."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from amp.casting.context import auto_cast
from amp.frontends.events import observers
from amp.policy import active
from amp.policy.active import Region
from amp.policy.policy import Policy
from amp.policy.status import StatusFlag
from amp.scripts import notices
from amp.scripts.request import Request
from amp.support.blocks import Block, Undos
from amp.support.dtypes import DType


class Asked(NamedTuple):
    """The settings of a script's own region. Its lists count as a part of the model, and hold in replays."""

    dtype: DType
    level: str | None = None  # None in a framework that has no levels
    use_promote: bool = True
    white: frozenset[str] = frozenset()
    black: frozenset[str] = frozenset()
    chosen: frozenset[str] = frozenset()  # "dtype" or "level", where it departs from a region around it

    def inside(self, outer: Asked) -> Asked:
        """Return these settings for a nested region. What it changes is the model's own choice."""
        changed = {name for name in ("dtype", "level") if getattr(self, name) != getattr(outer, name)}
        return self._replace(chosen=outer.chosen | changed)


@functools.lru_cache(maxsize=64)
def with_own_choices(policy: Policy, asked: Asked) -> Policy:
    """Return the policy with a region's lists and choices. Where both name an op, the policy holds."""
    white, black = policy.custom_white_list, policy.custom_black_list
    return replace(
        policy,
        use_promote=policy.use_promote and asked.use_promote,
        custom_white_list=white | (asked.white - black),
        custom_black_list=black | (asked.black - white - policy.keep_16bit),
        **{name: getattr(asked, name) for name in asked.chosen if policy.level != "O0"},
    )


class _ScriptBlock(auto_cast):
    """One region may run few of a script's ops or none, so it gives no warning about what it did not meet."""

    def __init__(self, regions: Regions, policy: Policy, asked: Asked) -> None:
        super().__init__(policy=with_own_choices(policy, asked))
        self._regions, self._asked, self._matched = regions, asked, regions.matched
        self._saw_op = self._ran_recipe = True

    def _open(self, outer: Region | None) -> Region:
        if outer is None and observers.get():  # a hook calls the model, in a replay's backward pass
            outer = self._regions.replayed
        region = super()._open(outer)
        region.due, region.stands_for = frozenset(), self._asked
        if region.imposed and region.policy and not region.imposed.is_exact:
            region.policy = with_own_choices(region.policy, self._asked)
        if outer is None and self._regions.new_flag is not None:
            region.status = self._regions.new_flag()
        return region


class Regions:
    """Runs a script's regions under one policy."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.policy = Policy(**request.policy)
        self.count = 0  # of those that were entered
        self.asked: Asked | None = None  # by the latest outermost one
        self.replayed: Region | None = None  # that of the latest replay of a case
        self.matched: set[str] = set()
        self.new_flag: Callable[[], StatusFlag] | None = None  # for each outermost region
        self.on_entry: Callable[[Undos], None] | None = None
        self._block = functools.lru_cache(maxsize=8)(functools.partial(_ScriptBlock, self))
        self._changed: Callable[..., Policy] = functools.lru_cache(maxsize=8)(replace)
        atexit.register(self._tell_of_idle_entries)

    def policy_for(self, asked: Asked) -> Policy:
        """Return the policy for a region, with its dtype and level unless the command has named those."""
        dtype = asked.dtype if self.request.keeps_dtype else self.policy.dtype
        level = (self.request.keeps_level and asked.level) or self.policy.level
        return self._changed(self.policy, dtype=dtype, level=level)

    def block(self, asked: Asked) -> Block:
        """Return the block for a region that has these settings."""
        return Block(self._begin, asked)

    def _begin(self, undos: Undos, asked: Asked) -> None:
        if not self.count:
            notices.note_region(self.request)
        if active.imposed() is None:
            self.count, self.asked = self.count + 1, self.asked if asked.chosen else asked
        block = self._block(self.policy_for(asked), asked)
        block.__enter__()
        undos.append(functools.partial(block.__exit__, None))
        if self.on_entry is not None:
            self.on_entry(undos)

    def _tell_of_idle_entries(self) -> None:
        idle = sorted(Policy(**self.request.policy).scoped_entries - self.matched)
        if idle and self.count and self.request.first_step is None and not hasattr(sys, "last_value"):
            notices.tell(
                f"{', '.join(map(repr, idle))} in the policy matched no op inside the script's regions, and "
                "so took no effect. Paths are those of the model's named_modules()"
            )

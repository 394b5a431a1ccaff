"""The `auto_cast` region in force, private to each thread and asyncio task."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from amp.policy import devices
from amp.policy.decision import Decision, decide
from amp.policy.devices import Profile
from amp.policy.policy import Policy
from amp.policy.status import StatusFlag
from amp.support.dtypes import DType
from amp.support.messages import warn_once


class Caster:
    """A policy on one device, which remembers its decisions."""

    def __init__(self, policy: Policy, profile: Profile) -> None:
        policy.require_support(profile)
        self.policy = policy
        self.profile = profile
        self.scoped = bool(policy.scoped_entries)
        self._decisions: dict[tuple[str, tuple[DType, ...], str | None], Decision] = {}

    def decide(self, op: str, dtypes: tuple[DType, ...], module: str | None) -> Decision:
        key = op, dtypes, module if self.scoped else None
        decision = self._decisions.get(key)
        if decision is None:
            decision = self._decisions[key] = decide(self.policy, self.profile, op, dtypes, module)
        if decision.rule == "float64":
            warn_once(
                f"{op} got float64, NumPy's default, which auto_cast never lowers; "
                "convert the data with .astype(np.float32)",
                key="float64",
            )
        return decision


_caster = functools.lru_cache(maxsize=64)(Caster)


@dataclass(eq=False)
class Region:
    """One entry into `auto_cast`. Tape nodes keep it, so it outlives its `with` block."""

    policy: Policy | None  # None where casting is off, O0 included
    profile: Profile | None  # None leaves the device to where the data lives
    model: Any = None
    status: StatusFlag = field(default_factory=StatusFlag)  # shared with the regions nested inside
    matched: set[str] = field(default_factory=set)  # the scoped entries that an op has matched
    paths: dict[int, str] | None = None  # the module paths under `model`, found on first use
    _casters: dict[str, Caster] = field(default_factory=dict)

    def caster(self, location: str = "cpu") -> Caster:
        """The policy for data on a PyTorch device type. Only a region that casts has one."""
        caster = self._casters.get(location)
        if caster is None:
            profile = self.profile or devices.profile_of_location(location)
            caster = self._casters[location] = _caster(self.policy, profile)
        return caster

    def decide(
        self, op: str, dtypes: tuple[DType, ...], module: str | None, location: str = "cpu"
    ) -> Decision:
        decision = self.caster(location).decide(op, dtypes, module)
        if decision.scoped:
            self.matched |= decision.scoped
        return decision


current: ContextVar[Region | None] = ContextVar("amp_region", default=None)


@contextmanager
def resumed(region: Region | None) -> Iterator[None]:
    """Run under a region that was captured earlier, as a recomputation must."""
    token = current.set(region)
    try:
        yield
    finally:
        current.reset(token)

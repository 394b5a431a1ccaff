"""The `auto_cast` region in force, private to each thread and asyncio task."""

from __future__ import annotations

import functools
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from amp.policy import devices, status
from amp.policy.decision import Decision, decide
from amp.policy.policy import Policy
from amp.policy.profile_files import Profile
from amp.policy.status import StatusFlag
from amp.support.blocks import Block, assigned
from amp.support.dtypes import FLOAT32, DType
from amp.support.warnings import NotCastWarning, warn_once


class Caster:
    """A policy on one device, which remembers its decisions."""

    def __init__(self, policy: Policy, profile: Profile) -> None:
        policy.require_support(profile)
        self.policy = policy
        self.profile = profile
        self.scoped = bool(policy.scoped_entries)
        self._decisions: dict[tuple[str, tuple[DType, ...], tuple[str, ...]], Decision] = {}

    def decide(self, op: str, dtypes: tuple[DType, ...], paths: tuple[str, ...] = ()) -> Decision:
        """Return the policy's decision for an op on these dtypes, at these module paths."""
        key = op, dtypes, paths
        decision = self._decisions.get(key)
        if decision is None:
            decision = self._decisions[key] = decide(self.policy, self.profile, op, dtypes, paths)
        if decision.rule == "float64":
            warn_once(
                f"{op} got float64, NumPy's default, which auto_cast never lowers; "
                "convert the data with .astype(np.float32)",
                NotCastWarning,
                key="float64",
            )
        return decision


_caster = functools.lru_cache(maxsize=64)(Caster)


@functools.lru_cache(maxsize=64)
def in_dtype(policy: Policy, profile: Profile, dtype: DType) -> Policy:
    """Return the policy for a region that names another dtype.

    In fp32 it widens what it would have lowered."""
    if dtype != FLOAT32:
        return replace(policy, dtype=dtype)
    return Policy(policy.device, policy.dtype, custom_black_list=profile.white | profile.black)


class Imposed(NamedTuple):
    """The policy and device under test, which take the place of those that the tested code asks for."""

    policy: Policy | None
    profile: Profile | None
    is_exact: bool  # whether this is the fp32 reference


@dataclass(eq=False)
class Region:
    """One entry into `auto_cast`. Tape nodes keep it, so it outlives its `with` block."""

    policy: Policy | None  # None where casting is off, O0 included
    profile: Profile | None  # None leaves the device to where the data lives
    model: Any = None
    status: StatusFlag = field(default_factory=StatusFlag)  # shared with the regions nested inside
    matched: set[str] = field(default_factory=set)  # the scoped entries that an op has matched
    due: frozenset[str] = frozenset()  # those that an op should have matched by the block's end
    model_path: str | None = None  # that of `model` itself, where `apply` has opened the region
    paths: Any = None  # the `Paths` under `model`, found on first use
    recent_paths: deque[Any] = field(default_factory=lambda: deque(maxlen=4))  # under outermost modules
    bindings: tuple[object, ...] = ()  # of the calls of `apply` whose models are running
    waiting: Policy | None = None  # that of a model's method, which has yet to call a module
    is_inference: bool = False  # whether gradients were off when it was entered
    imposed: Imposed | None = None  # set by a replay, and inherited by the regions inside
    stands_for: Any = None  # the settings of the script's own region that `amp run` has taken over
    saw_op: bool = False  # besides those that asked for a caster
    ran_recipe: bool = False  # here or in a region inside
    shortcuts: Any = None  # what the PyTorch front end runs for the calls that it has seen under this policy
    _casters: dict[str, Caster] = field(default_factory=dict)

    def wake(self) -> None:
        """Put the policy that is waiting, if any, in force."""
        if self.waiting is not None:
            self.policy, self.waiting = self.waiting, None
            status.latest.set(self.status)

    @property
    def low_dtype(self) -> DType | None:
        """Return the dtype that it casts to, or will."""
        policy = self.policy or self.waiting
        return None if policy is None else policy.dtype

    @property
    def is_idle(self) -> bool:
        """Return whether no op has run in it."""
        return not (self.saw_op or self._casters)

    def caster(self, location: str = "cpu") -> Caster:
        """Return the `Caster` for data on a device. Only a region that casts has one."""
        caster = self._casters.get(location)
        if caster is None:
            profile = self.profile or devices.profile_of_location(location)
            caster = self._casters[location] = _caster(self.policy, profile)
            if (
                self.profile
                and not self.imposed
                and (left_out := devices.numerics_left_out(profile, location))
            ):
                warn_once(left_out, NotCastWarning)
        return caster

    def caster_in(self, dtype: DType, location: str) -> Caster:
        """Return the `Caster` inside a `torch.autocast` of the model's own that names a dtype."""
        usual = self.caster(location)
        if dtype == usual.policy.dtype:
            return usual
        return _caster(in_dtype(usual.policy, usual.profile, dtype), usual.profile)


current: ContextVar[Region | None] = ContextVar("amp_region", default=None)


def imposed() -> Imposed | None:
    """Return what a replay has imposed on the current region, if anything."""
    region = current.get()
    return None if region is None else region.imposed


def impose(*, is_exact: bool = False) -> Region:
    """Make the blocks inside the current region take its policy and device, and return the region.

    That is how a program with an `auto_cast` of its own is replayed under another policy, or in fp32."""
    region = current.get()
    assert region is not None
    region.imposed = Imposed(region.policy, region.profile, is_exact)
    return region


def resumed(region: Region | None) -> Block:
    """Return a block that puts an earlier region in force, as a recomputation needs."""
    return assigned(current, region)

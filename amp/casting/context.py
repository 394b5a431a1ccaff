"""`auto_cast`: the context and decorator that puts a policy in force."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from amp.frontends.protocol import Undo, attach_all, available
from amp.policy import Policy, active, devices, status
from amp.policy.active import Region
from amp.support.dtypes import FLOAT16, as_float_dtype
from amp.support.files import PathLike
from amp.support.messages import warn
from amp.support.resumable import wrap

Function = TypeVar("Function", bound=Callable[..., Any])


class _Entry(NamedTuple):
    owner: auto_cast
    region: Region
    outer: Region | None
    detach: Undo
    frontends: int  # how many were attached


# Kept here and not on the object, which can then be shared, nested, re-entered and pickled.
_entries: ContextVar[tuple[_Entry, ...]] = ContextVar("amp_entries", default=())


class auto_cast:
    """Run ops in the precision that the policy chooses, as a `with` block or a decorator.

    `policy`, a `Policy` or the path of a policy file, stands in for the lists, level, dtype and
    `use_promote`. `model` is the module that scoped entries' paths start from. A nested context
    inherits only the device and `model`.
    """

    def __init__(
        self,
        enable: bool = True,
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        level: str = "O1",
        dtype: object = "float16",
        use_promote: bool = True,
        *,
        device: PathLike | None = None,
        policy: Policy | PathLike | None = None,
        model: Any = None,
    ) -> None:
        if isinstance(enable, str) or callable(enable):
            raise TypeError(
                f"enable must be True or False, not {enable!r}; write auto_cast(device=...) to name a "
                "device, and @auto_cast() with parentheses to decorate"
            )
        if model is not None and not hasattr(model, "named_modules"):
            raise TypeError(f"model must be a module of amp.nn or PyTorch, not {type(model).__name__}")
        if not enable:
            as_float_dtype(dtype)  # any float will do while casting is off
            dtype = FLOAT16
        settings = Policy(None, dtype, level, custom_white_list, custom_black_list, use_promote)
        self.policy = settings if policy is None else _given_policy(policy, settings)
        self.enable = bool(enable)
        self.model = model
        self.device = self.policy.device if device is None else devices.get_profile(device).source
        if self.enable and self.device is not None:
            self.policy.require_support(devices.get_profile(self.device))
        self._matched: set[str] = set()

    def _open(self, outer: Region | None) -> Region:
        profile = outer.profile if self.device is None and outer is not None else None
        if profile is None and (device := self.device or devices.chosen_device()):
            profile = devices.get_profile(device)
        casts = self.enable and self.policy.level != "O0"
        if casts and profile is not None:
            self.policy.require_support(profile)
        region = Region(self.policy if casts else None, profile, self.model, matched=self._matched)
        if outer is not None:
            region.status = outer.status
            if self.model is None:
                region.model, region.paths = outer.model, outer.paths
        return region

    def __enter__(self) -> auto_cast:
        outer = active.current.get()
        region = self._open(outer)
        with active.resumed(region):  # a front end attaches for the region that is current
            entry = _Entry(self, region, outer, attach_all(), len(available()))
        _entries.set((*_entries.get(), entry))
        active.current.set(region)
        if region.policy is not None:
            status.latest.set(region.status)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        entries = list(_entries.get())
        mine = [index for index, entry in enumerate(entries) if entry.owner is self]
        if not mine:
            return  # a generator that was paused inside the block is being closed from another context
        entry = entries.pop(mine[-1])
        if mine[-1] < len(entries):  # out of order: the next block now returns to where this one would have
            entries[mine[-1]] = entries[mine[-1]]._replace(outer=entry.outer)
        else:
            active.current.set(entry.outer)
        _entries.set(tuple(entries))
        entry.detach()
        if error_type is None and entry.region.policy is not None and len(mine) == 1:
            self._warn_of_unmatched_entries()
            if len(available()) > entry.frontends:
                warn("torch was first imported inside auto_cast, so its ops were not cast; import it earlier")

    def _warn_of_unmatched_entries(self) -> None:
        for entry in sorted(self.policy.scoped_entries - self._matched):
            warn(
                f"the list entry {entry!r} matched no op. Paths are those of named_modules(), "
                "relative to model= or else to the outermost module called"
            )

    def __call__(self, function: Function) -> Function:
        return wrap(function, self)


def _given_policy(policy: Policy | PathLike, settings: Policy) -> Policy:
    if settings != Policy():
        raise ValueError(
            "policy= already holds the lists, level, dtype and use_promote; pass those alone, "
            "or change the policy with dataclasses.replace"
        )
    return as_policy(policy)


def as_policy(policy: Policy | PathLike) -> Policy:
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy or the path of a policy file, not {type(policy).__name__}")
    return policy

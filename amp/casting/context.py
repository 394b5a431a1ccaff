"""`auto_cast`: the context and decorator that puts a policy in force."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from amp.frontends.groups import MODELS, as_module
from amp.frontends.paths import running
from amp.frontends.protocol import Frontend, attach_all, available, unserved_release
from amp.policy import active, devices, status
from amp.policy.active import Region
from amp.policy.policy import Policy
from amp.support.blocks import Undos, guarded_exit, undos_of
from amp.support.dtypes import FLOAT16, as_float_dtype
from amp.support.files import PathLike
from amp.support.resumable import wrap
from amp.support.warnings import NotCastWarning, UnusedPolicyWarning, warn, warn_once

Function = TypeVar("Function", bound=Callable[..., Any])


class _Entry(NamedTuple):
    """One open `with` block of an `auto_cast`."""

    owner: auto_cast
    region: Region
    outer: Region | None
    undos: Undos
    frontends: list[Frontend]  # that were attached


# Kept here and not on the object, which can then be shared, nested, re-entered and pickled.
_entries: ContextVar[tuple[_Entry, ...]] = ContextVar("amp_entries", default=())


def _leave(region: Region) -> None:
    """End a region, and put the one around it back in force."""
    entries = list(_entries.get())
    place = next((index for index, entry in enumerate(entries) if entry.region is region), None)
    if place is None:
        return
    outer = entries.pop(place).outer
    if place < len(entries):  # out of order: the next block now returns to where this one would have
        entries[place] = entries[place]._replace(outer=outer)
    else:
        active.current.set(outer)
    _entries.set(tuple(entries))


def is_being_traced() -> bool:
    """Return whether `torch.compile` is tracing, which cannot follow context variables."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


class auto_cast:
    """Run ops in the precision that the policy chooses, as a `with` block or a decorator.

    `policy`, a `Policy` or the path of a policy file, stands in for the lists, level, dtype,
    `use_promote` and recipe. `model` is the module that scoped entries' paths start from. `recipe`
    quantises the linear layers that `keep_16bit` does not name. A nested context inherits only the
    device and `model`.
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
        recipe: PathLike | None = None,
        keep_16bit: Iterable[str] | None = None,
    ) -> None:
        if isinstance(enable, str) or callable(enable):
            raise TypeError(
                f"enable must be True or False, not {enable!r}; write auto_cast(device=...) to name a "
                "device, and @auto_cast() with parentheses to decorate"
            )
        module = None if model is None else as_module(model)
        if module is None and model is not None:
            raise TypeError(f"model must be {MODELS}, not {type(model).__name__}")
        if not enable:
            as_float_dtype(dtype)  # any float will do while casting is off
            dtype = FLOAT16
        lists = custom_white_list, custom_black_list
        settings = Policy(None, dtype, level, *lists, use_promote, recipe=recipe, keep_16bit=keep_16bit)
        self.policy = settings if policy is None else _given_policy(policy, settings)
        self.enable = bool(enable)
        self.model: Any = module
        self.device = self.policy.device if device is None else devices.get_profile(device).source
        if self.enable and self.device is not None:
            self.policy.require_support(devices.get_profile(self.device))
        self._matched: set[str] = set()
        self._ran_recipe = False
        self._saw_op = False  # in any entry: a decorated generator enters once for each item

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            from amp.casting.compiled import DeferredBlock

            return DeferredBlock(cls, args, kwargs)
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # for `help` and `inspect.signature`

    def _open(self, outer: Region | None) -> Region:
        """Return a new region for this block, inside `outer`."""
        profile = outer.profile if self.device is None and outer is not None else None
        if profile is None and (device := self.device or devices.chosen_device()):
            profile = devices.get_profile(device)
        casts = self.enable and self.policy.level != "O0"
        if casts and profile is not None:
            self.policy.require_support(profile)
        region = Region(self.policy if casts else None, profile, self.model, matched=self._matched)
        region.due = self.policy.scoped_entries
        region.is_inference = not all(each.is_grad_enabled() for each in available())
        if outer is not None:
            outer.saw_op = True  # the inner block answers for itself
            region.status, region.bindings, region.imposed = outer.status, outer.bindings, outer.imposed
            region.stands_for = outer.stands_for
            if casts and outer.imposed is not None:
                region.policy, region.profile = outer.imposed.policy, outer.imposed.profile
            if self.model is None:
                region.model, region.model_path, region.paths = outer.model, outer.model_path, outer.paths
        return region

    def __enter__(self) -> auto_cast:
        undos = undos_of(self)
        outer = active.current.get()
        region = self._open(outer)
        try:
            undos.append(functools.partial(_leave, region))
            _entries.set((*_entries.get(), _Entry(self, region, outer, undos, available())))
            active.current.set(region)
            undos.assign(running, running.get())  # a module that is interrupted may not get to leave
            attach_all(undos)
        except BaseException:
            undos.run()
            raise
        if region.policy is not None:
            status.latest.set(region.status)
        return self

    @guarded_exit
    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        mine = [entry for entry in _entries.get() if entry.owner is self]
        if not mine:
            return  # a generator that was paused inside the block is being closed from another context
        entry = mine[-1]
        entry.undos.run()
        self._saw_op = self._saw_op or not entry.region.is_idle
        self._ran_recipe = self._ran_recipe or entry.region.ran_recipe
        if entry.outer is not None:
            entry.outer.ran_recipe |= entry.region.ran_recipe
            entry.outer.matched |= entry.region.matched
        if error_type is None and entry.region.policy is not None and len(mine) == 1:
            warn_of_idle_entries(entry.region.due, self._matched)
            if late := [each.name for each in available() if each not in entry.frontends]:
                warn(
                    f"{late[0]} was first imported inside auto_cast, so its ops were not cast; "
                    "import it earlier",
                    NotCastWarning,
                )
            elif not self._saw_op:
                _warn_of_idle_block()
            elif not (self._ran_recipe or entry.region.is_idle):
                _warn_of_idle_recipe(entry.region.policy)

    def __call__(self, function: Function) -> Function:
        return wrap(function, self, self._entrance)

    def _entrance(self) -> AbstractContextManager[Any]:
        """Return the context to enter. Dynamo enters only one that was made in the code it traces."""
        if is_being_traced():
            from amp.casting.compiled import DeferredBlock

            return DeferredBlock(self, (), {})
        return self


def warn_of_idle_entries(due: frozenset[str], matched: set[str]) -> None:
    """Warn of the scoped entries that should have matched an op, and did not."""
    for entry in sorted(due - matched):
        matched.add(entry)
        warn_once(
            f"the list entry {entry!r} matched no op that amp can cast, so it took no effect. Paths are "
            "those of named_modules(), relative to model= or else to the outermost module called, or the key "
            "paths of the nest given to amp.asarray. Code that casts a weight itself is not covered",
            UnusedPolicyWarning,
        )


def _warn_of_idle_block() -> None:
    warn_once(
        "amp saw no op in this auto_cast block, so nothing was cast. Python cannot intercept plain NumPy "
        "arrays: wrap the weights once, before the block, with `params = amp.asarray(params)`"
        + unserved_release(),
        NotCastWarning,
    )


def _warn_of_idle_recipe(policy: Policy) -> None:
    if policy.recipe is not None and not (policy.keep_16bit or policy.custom_black_list):
        warn_once(
            f"nothing in this block was quantised by {policy.recipe}. A recipe is for linear layers whose "
            "shapes the hardware takes; Policy.explain(op, shapes=...) gives the reason for an op",
            UnusedPolicyWarning,
        )


def _given_policy(policy: Policy | PathLike, settings: Policy) -> Policy:
    """Return the `policy=` argument as a `Policy`, or raise if other settings were given too."""
    if settings != Policy():
        raise ValueError(
            "policy= already holds the lists, level, dtype, use_promote and recipe; pass those alone, "
            "or change the policy with dataclasses.replace"
        )
    return as_policy(policy)


def as_policy(policy: Policy | PathLike) -> Policy:
    """Return a `Policy` as it is, or load it from a file."""
    if isinstance(policy, str | os.PathLike):
        return Policy.load(policy)
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy or the path of a policy file, not {type(policy).__name__}")
    return policy

"""Paddle's own casting. On an accelerator its tracer casts, under lists that amp derives from the policy."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

import paddle
from paddle.amp import amp_lists
from paddle.base import core

from amp.frontends import paths
from amp.frontends.paddle import tensors
from amp.policy import active, entries
from amp.policy.active import Caster, Region
from amp.policy.targets import table
from amp.policy.vocabulary import OPS
from amp.support.blocks import Undos
from amp.support.dtypes import FLOAT32
from amp.support.warnings import NotCastWarning, warn_once

# The region in which the model has switched casting off, with Paddle's own `auto_cast(False)`.
switched_off: ContextVar[Region | None] = ContextVar("amp_paddle_switched_off", default=None)
# Paddle's names for further ops, which a script's own lists have brought in.
further_names: dict[str, list[str]] = {}


def location() -> str:
    """Return the device whose casting is in force."""
    return tensors.as_location(paddle.get_device())


def is_casting(region: Region) -> bool:
    return region.policy is not None and switched_off.get() is not region


class _Settings(NamedTuple):
    level: Any
    dtype: str
    use_promote: bool
    lists: tuple[set[str], set[str]]  # the white one and the black one

    @classmethod
    def read(cls) -> _Settings:
        tracer = paddle.base.framework._dygraph_tracer()
        return cls(tracer._amp_level, tracer._amp_dtype, tracer._use_promote, tracer._get_amp_op_list())

    def write(self) -> None:
        tracer = paddle.base.framework._dygraph_tracer()
        tracer._amp_level, tracer._amp_dtype, tracer._use_promote = self[:3]
        tracer._set_amp_op_list(*self.lists)


_OFF = _Settings(core.AmpLevel.O0, "float32", True, (set(), set()))


@functools.lru_cache(maxsize=4096)
def _settings(caster: Caster, where: tuple[str, ...]) -> tuple[_Settings, frozenset[str]]:
    """Return the tracer's settings for the module at this path, and the scoped entries that apply there.

    Where ops share a name in Paddle, that name takes the safest of their lists."""
    policy, names = caster.policy, table("paddle")["names"] | further_names
    own = {name: [name] for name in table("paddle")["own"]}
    custom = {entries.split(each)[0] for each in policy.custom_white_list | policy.custom_black_list}
    if unnamed := sorted(op for op in custom & OPS.keys() - names.keys() if OPS[op].kind != "view"):
        raise ValueError(f"Paddle's lists have no name for {', '.join(unnamed)}; take that off the policy")
    sharing: dict[str, list[str]] = {}
    scoped: frozenset[str] = frozenset()
    for op, spellings in (names | own).items():
        decision = caster.decide(op, (FLOAT32,), where)
        scoped |= decision.scoped
        for name in spellings if op in names or op in custom else ():
            sharing.setdefault(name, []).append("black" if decision.rule == "kernel" else decision.rule)
    rest = caster.decide("", (FLOAT32,), where).rule  # of the ops that no entry names
    level = {"black": "OD", "white": "O2"}.get(rest, policy.level)
    white = set() if rest == "black" else amp_lists.white_list()[policy.dtype.name][level] - sharing.keys()
    black = amp_lists.black_list()[policy.dtype.name][level] - sharing.keys()
    white |= {name for name, rules in sharing.items() if set(rules) == {"white"}}
    black |= {name for name, rules in sharing.items() if "black" in rules}
    promotes = policy.use_promote and rest != "white"
    return _Settings(getattr(core.AmpLevel, level), policy.dtype.name, promotes, (white, black)), scoped


def follow(undos: Undos) -> None:
    """Make an accelerator's tracer cast as the policy asks of the running module, until `undos` is run."""
    region = active.current.get()
    if region is None or (device := location()) == "cpu":
        return
    region.saw_op, settings = True, _OFF
    if is_casting(region):
        caster = region.caster(device)
        path = paths.current_path(region) if caster.scoped else None
        settings, scoped = _settings(caster, () if path is None else (path,))
        region.matched |= scoped
        if caster.policy.recipe is not None:
            warn_once(
                "on an accelerator Paddle runs no recipe, so its layers stay in 16 bits", NotCastWarning
            )
    undos.append(_Settings.read().write)
    settings.write()

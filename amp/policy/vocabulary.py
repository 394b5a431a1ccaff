"""The one set of op names, and the aliases that lead to them."""

from __future__ import annotations

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from amp.policy.targets import table
from amp.support.messages import unknown


@dataclass(frozen=True)
class OpInfo:
    name: str
    kind: str | None = None  # see ops.toml
    aliases: tuple[str, ...] = ()
    default_list: str | None = None  # "white" or "black" for a user's op, which no profile knows
    traits: frozenset[str] = frozenset()  # see ops.toml

    @property
    def is_product(self) -> bool:
        """Return whether the op is a matrix product or a convolution."""
        return self.kind in ("matmul", "conv")


OPS: dict[str, OpInfo] = {}
_SPELLINGS: dict[str, tuple[str, ...]] = {}
_UNLISTABLE: list[OpInfo] = []  # known by their traits only


def _add(info: OpInfo) -> None:
    OPS[info.name] = info
    for spelling in (info.name, *info.aliases):
        _SPELLINGS[spelling] = (*_SPELLINGS.get(spelling, ()), info.name)


def lookup(spelling: str) -> tuple[str, ...]:
    """Return the ops that a lower-case spelling names: none, one, or several for Paddle's `pool2d`."""
    return _SPELLINGS.get(spelling, ())


def resolve(spelling: object) -> tuple[str, ...]:
    """Return the ops for a name that a user typed, or raise with the nearest match."""
    if not isinstance(spelling, str):
        raise TypeError(f"an op is named by a string such as 'gelu', not by {spelling!r}")
    name = spelling.strip().lower()
    if names := lookup(name):
        return names
    if name in table("paddle")["own"]:  # which only Paddle runs. A user's op may still take the name
        return (name,)
    raise unknown("op", spelling, _SPELLINGS, "`amp ops` lists them all.")


def having(trait: str) -> frozenset[str]:
    """Return the names of the ops that have this trait of ops.toml."""
    known = [*OPS.values(), *_UNLISTABLE]
    names = frozenset(info.name for info in known if trait in info.traits)
    if not names:
        raise unknown("trait", trait, {each for info in known for each in info.traits})
    return names


def add_user_op(name: str, list_class: str | None) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"op name {name!r} must be a lower-case identifier such as 'my_op'")
    if name in _SPELLINGS:
        raise ValueError(f"the op name {name!r} is taken; choose another")
    if list_class not in (None, "white", "black", "promote"):
        raise unknown("list class", list_class, ["white", "black", "promote"])
    _add(OpInfo(name, default_list=None if list_class == "promote" else list_class))


for _name, _fields in tomllib.loads(Path(__file__).with_name("ops.toml").read_text("utf-8")).items():
    _aliases = tuple(_fields.get("aliases", ()))
    _traits = frozenset(_fields.get("traits", ()))
    _info = OpInfo(_name, _fields.get("kind"), _aliases, traits=_traits)
    if _fields.get("listable", True):
        _add(_info)
    else:
        _UNLISTABLE.append(_info)

"""Several modules as one model: a dict or list of them, or an object that holds them, such as a pipeline."""

from __future__ import annotations

from typing import Any

from amp.frontends.protocol import frontend_of
from amp.support.nests import children

MODELS = "a module of amp.nn, PyTorch or Paddle, a dict or list of them, or an object that holds them"
_DEEPEST = 4


def as_module(model: Any) -> Any:
    """Return a module as it is, and a group as a new module whose children are its members. Else None."""
    return None if isinstance(model, type) else _gathered(model, _DEEPEST, opens_objects=True)


def _gathered(value: Any, depth: int, *, opens_objects: bool) -> Any:
    """An object is opened only outside any other: what a tokenizer or a trainer refers to is no member."""
    if hasattr(value, "named_modules") and not isinstance(value, type):
        return value
    parts = children(value)
    if opens_objects and not parts:
        parts, opens_objects = getattr(value, "__dict__", {}), False
    found = {
        str(key): _gathered(each, depth - 1, opens_objects=opens_objects)
        for key, each in (parts.items() if depth else ())
    }
    members = {key: each for key, each in found.items() if each is not None}
    return frontend_of(next(iter(members.values()))).container(members) if members else None

"""Remembering how a call ran, so that the next one of the same form skips the dispatcher's bookkeeping.

Only the route is kept, never a tensor. It serves calls that no observer and no saturation watches.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from amp.frontends.torch.catalog import Op
from amp.policy.active import Caster

Shortcut = Callable[[Any, dict[str, Any]], Any]  # takes a call's args and kwargs

_SETTINGS = frozenset({bool, str, type(None), torch.dtype})
_NUMBERS = frozenset({int, float})
_MOST_FORMS = 4096


@functools.lru_cache(maxsize=64)
def shortcuts_of(caster: Caster) -> dict[Hashable, tuple[Shortcut, frozenset[str]]]:
    """By form: the shortcut, and the scoped entries that such a call matches."""
    return {}


def as_it_is(function: Callable[..., Any]) -> Shortcut:
    return lambda args, kwargs: function(*args, **kwargs)


def remember(caster: Caster, form: Hashable, shortcut: Shortcut, matched: frozenset[str]) -> None:
    known = shortcuts_of(caster)
    if len(known) >= _MOST_FORMS:
        known.clear()
    known[form] = shortcut, matched


def form_of(
    op: Op, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], module: str | None
) -> Hashable | None:
    """All that the route depends on, or None for arguments such as lists, which are not worth describing."""
    form: list[Any] = [function, module, *kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor or kind is Parameter or isinstance(value, Tensor):
            form.append((value.dtype, value.ndim, value.is_cpu or value.device, value.layout))
        elif kind in _SETTINGS:
            form.append(value)
        elif kind in _NUMBERS or (kind is tuple and all(type(each) is int for each in value)):
            form.append((kind, value) if op.kind in ("matmul", "conv") else kind)  # a recipe holds strides
        else:
            return None
    return tuple(form)

"""Remembering the route of a call, so that the next one of the same form skips the decision and the planning.

Only routes are kept, never a tensor. They serve calls that no observer and no saturation watches.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Parameter

from amp.frontends.torch.calls import Route
from amp.policy.active import Caster

_SETTINGS = frozenset({bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_LONGEST_SEQUENCE = 64
_MOST_FORMS = 4096


class Fit:
    """How a Python number fares in 16 bits."""

    EXACT: Final = "exact"
    ROUNDED: Final = "rounded"
    TOO_LARGE: Final = "too large"  # for fp16 at least


def fit_of(number: float) -> str:
    if -256 <= number <= 256 and not number % 1:  # both formats hold these integers
        return Fit.EXACT
    return Fit.TOO_LARGE if abs(number) > 65504 else Fit.ROUNDED


@functools.lru_cache(maxsize=64)
def shortcuts_of(caster: Caster) -> dict[Hashable, tuple[Route, frozenset[str]]]:
    """By form: the route, and the scoped entries that such a call matches."""
    return {}


def remember(caster: Caster, form: Hashable, route: Route, matched: frozenset[str]) -> None:
    known = shortcuts_of(caster)
    if len(known) >= _MOST_FORMS:
        known.clear()
    known[form] = route, matched


def form_of(form: list[Any], values: Iterable[Any], exact: bool) -> Hashable | None:
    """Add all that a route depends on, or give None for arguments that are not worth describing.

    Numbers are `exact` for ops that may be emulated, as a recipe holds their strides, scale or epsilon.
    """
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            form.append((value.dtype, value.ndim, value.is_cpu or value.device, exact and value.layout))
        elif kind in _SETTINGS:
            form.append(value)
        elif kind is int or kind is float:
            form.append((kind, value if exact or not value else fit_of(value)))
        elif kind in _SEQUENCES and len(value) <= _LONGEST_SEQUENCE:
            if (inner := form_of([list], value, exact)) is None:
                return None
            form.append(inner)
        elif kind is slice:
            form.append(kind)
        elif isinstance(value, Tensor):
            form.append((kind, value.dtype, value.ndim, value.device, value.layout))
        else:
            return None
    return tuple(form)

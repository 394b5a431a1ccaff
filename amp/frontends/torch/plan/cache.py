"""Remembering the plan of a call, so that the next one of the same form skips the decision and the planning.

It serves calls that no observer and no saturation watches.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Parameter

from amp.frontends.torch.plan.records import Plan
from amp.frontends.torch.private import owner_of
from amp.frontends.weights import is_master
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
def plans_of(caster: Caster) -> dict[Hashable, tuple[Plan | None, frozenset[str]]]:
    """By form: the plan, or None to run the call as it is; and the scoped entries that it matches."""
    return {}


def remember(caster: Caster, form: Hashable, plan: Plan | None, matched: frozenset[str]) -> None:
    known = plans_of(caster)
    if len(known) >= _MOST_FORMS:
        known.clear()
    known[form] = plan, matched


def form_of(
    form: list[Any], values: Iterable[Any], with_layout: bool, sources: list[Tensor]
) -> Hashable | None:
    """Add all that a plan depends on, or give None for arguments that are not worth describing.

    `sources` gains each tensor, or the one that it is a view of."""
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            sources.append(source := owner_of(value))
            place, layout = value.is_cpu or value.device, with_layout and value.layout
            form.append((value.dtype, value.ndim, place, layout, is_master(source)))
        elif kind in _SETTINGS:
            form.append(value)
        elif kind is int or kind is float:
            form.append((kind, value and fit_of(value)))
        elif kind in _SEQUENCES and len(value) <= _LONGEST_SEQUENCE:
            if (inner := form_of([list], value, with_layout, sources)) is None:
                return None
            form.append(inner)
        elif kind is slice:
            form.append(kind)
        elif isinstance(value, Tensor):
            sources.append(source := owner_of(value))
            form.append((kind, value.dtype, value.ndim, value.device, value.layout, is_master(source)))
        else:
            return None
    return tuple(form)

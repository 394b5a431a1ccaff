"""Plans: how calls of one form run. A plan holds no tensor and no function, so that any executor can read it.

Each is remembered, so that the next call of its form that nothing watches skips the planning.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import Parameter

from amp.formats.records import OpPrecision
from amp.frontends.torch.plan.catalog import Op
from amp.frontends.torch.plan.invocation import Slot
from amp.frontends.torch.private import owner_of
from amp.frontends.weights import is_master
from amp.policy.active import Caster


class Target(enum.Enum):
    """What will run the call."""

    EAGER = enum.auto()
    COMPILED = enum.auto()  # a graph for this process, which may hold amp's own ops
    EXPORTED = enum.auto()  # a graph for anywhere: the policy's casts, and nothing of this CPU or a preview


class Conversion(enum.Enum):
    """What is done to one argument first."""

    CAST = enum.auto()  # to the plan's dtype
    COPY = enum.auto()  # a master that the model widens itself, so that ops then read it in fp32
    DTYPE = enum.auto()  # a dtype is replaced by the plan's
    WIDEN = enum.auto()  # to fp32
    FILL = enum.auto()  # a tensor's finite values are clamped to the dtype's range, and then cast
    FILL_NUMBER = enum.auto()  # a finite number is clamped likewise


class Method(enum.Enum):
    """How PyTorch's own kernels run the call."""

    NATIVE = enum.auto()
    WIDENED = enum.auto()  # in fp32 and rounded once, on PyTorch's tape: for ops that save little
    EMULATED = enum.auto()  # likewise in both passes, with the device's rounding and only 16 bits on the tape
    PICKED = enum.auto()  # the op picks values from its first operand, and only those are cast


Conversions = tuple[tuple[Slot, Conversion], ...]


@dataclass(frozen=True, slots=True)
class Plan:
    op: Op
    dtype: torch.dtype
    precision: OpPrecision
    method: Method = Method.NATIVE
    conversions: Conversions = ()
    operands: tuple[Slot, ...] = ()  # every tensor among the arguments
    masters: tuple[Slot, ...] = ()  # those that an op in fp32 reads rounded
    low: torch.dtype = torch.float32  # what they are rounded to
    statistics: tuple[Slot, ...] = ()  # running statistics, which a non-finite batch must leave alone
    gradient_rule: str | None = None  # for an emulated product, a name in `products.RULES`
    # Where each operand of amp's primitive stands, or None if it is absent. With these, tensors that allow it
    # go to the primitive, and `method` and `conversions` are for the rest.
    primitive_operands: tuple[Slot | None, ...] = ()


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

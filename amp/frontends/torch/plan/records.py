"""A plan: how calls of one form run. It holds no tensor and no function, so that any executor can read it."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch

from amp.formats.records import Precision
from amp.frontends.torch.plan.catalog import Op
from amp.frontends.torch.plan.invocation import Slot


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
    precision: Precision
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

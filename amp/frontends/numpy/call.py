"""`Call`: one run of an op, as its definition, its tape node and its events see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from amp.frontends import events
from amp.frontends.dispatch import Reporter
from amp.frontends.paths import Frame
from amp.policy.active import Region
from amp.policy.decision import Decision, precision_of, uncast
from amp.primitives.base import Request
from amp.primitives.histories import History
from amp.support.dtypes import DType


@dataclass(slots=True)
class Call:
    """One run of an op.

    Its definition computes in `dtype`, and returns each gradient in the dtype that it got the operand in."""

    op: str
    dtype: DType
    needs: Sequence[bool]  # whether each operand needs a gradient
    decision: Decision
    region: Region | None
    frame: Frame | None
    number: int
    saturates: bool = False
    observed: bool = True
    history: History | None = None  # of the weight, under a recipe with delayed scaling
    reporter: Reporter | None = None  # if the forward pass had observers, or the device saturates

    @classmethod
    def internal(cls, name: str, dtype: DType, needs: Sequence[bool]) -> Call:
        """Return the call of one of amp's own tape nodes, which no policy or observer sees."""
        return cls(name, dtype, needs, uncast((dtype,), name), None, None, events.next_call(), observed=False)

    @property
    def arithmetic(self) -> str | None:
        return self.decision.arithmetic

    @property
    def request(self) -> Request:
        return Request(precision_of(self.dtype, self.decision.arithmetic), self.needs)

    def new_reporter(self) -> Reporter:
        return Reporter(self.op, self.decision, self.region, self.frame, self.number)

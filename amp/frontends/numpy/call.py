"""`Call`: one run of an op, as its definition, its tape node and its events see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from amp.frontends import events
from amp.frontends.paths import Frame, path_of
from amp.policy.active import Region
from amp.policy.decision import Decision, precision_of, uncast
from amp.primitives.base import Request
from amp.primitives.histories import History
from amp.primitives.quantised import Tally
from amp.support.dtypes import DType


@dataclass(slots=True)
class Call:
    """A definition computes in `dtype`, and returns each gradient in the dtype that it got the operand in."""

    op: str
    dtype: DType
    needs: Sequence[bool]  # whether each operand needs a gradient
    decision: Decision
    region: Region | None
    frame: Frame | None
    number: int
    saturates: bool = False
    flops: int = 0  # a matrix product sets this
    observed: bool = True
    history: History | None = None  # of the weight, under a recipe with delayed scaling
    tally: Tally | None = None  # a product under a recipe sets this

    @classmethod
    def internal(cls, name: str, dtype: DType, needs: Sequence[bool]) -> Call:
        """For a node that the toolkit puts on the tape, which no policy or observer sees."""
        return cls(name, dtype, needs, uncast((dtype,), name), None, None, events.next_call(), observed=False)

    @property
    def arithmetic(self) -> str | None:
        return self.decision.arithmetic

    @property
    def request(self) -> Request:
        return Request(precision_of(self.dtype, self.decision.arithmetic), self.needs)

    @property
    def module(self) -> str | None:
        return path_of(self.frame, self.region)

    def announce(
        self,
        phase: Literal["forward", "backward"],
        inputs: tuple[Any, ...],
        outputs: tuple[Any, ...],
        saturated: bool,
        options: Mapping[str, Any],
    ) -> None:
        """Tell the observers."""
        policy = None if self.region is None else self.region.policy
        flops = self.flops * (1 if phase == "forward" else sum(self.needs[:2]))
        facts = self.decision, inputs, outputs, self.number, policy, flops, saturated, options
        counts = {} if self.tally is None else dict(getattr(self.tally, phase))
        events.emit(events.Event(self.op, self.module, phase, *facts, counts=counts), events.observers.get())

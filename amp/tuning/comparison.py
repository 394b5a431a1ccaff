"""A step under a policy beside its fp32 twin, paired op by op."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.debugging.summary import Summary
from amp.policy import Policy
from amp.policy.vocabulary import OPS
from amp.support.dtypes import FLOAT16, LARGEST, LOW
from amp.tuning.trace import Record, Trace

_OFF_CENTRE = 1e30  # stands in for the error of values that are not finite


class Site(NamedTuple):
    """What one list entry can name."""

    op: str
    module: str | None


class Run(NamedTuple):
    trace: Trace
    loss: float
    loss_position: int
    finite: bool


def peak(summaries: Sequence[Summary]) -> float:
    return max((each.peak for each in summaries), default=0.0)


def finite(summaries: Sequence[Summary]) -> bool:
    return all(each.finite for each in summaries)


def sample_error(found: Sequence[Summary], exact: Sequence[Summary], scale: float = 1.0) -> float:
    """The relative L2 error of the first tensor, estimated from its sample. Masks' fills are left out."""
    if not found or not exact or found[0].shape != exact[0].shape:
        return 0.0
    with np.errstate(all="ignore"):
        ours, theirs = found[0].sample.astype(np.float64) / scale, exact[0].sample.astype(np.float64)
        if not exact[0].finite or exact[0].peak > LARGEST[FLOAT16]:
            kept = np.isfinite(theirs) & (np.abs(ours) * scale != LARGEST[found[0].dtype])
            ours, theirs = ours[kept], theirs[kept]
        gap = ours - theirs
        error = math.sqrt(float(gap @ gap) / (energy(exact[0], float(theirs @ theirs)) or math.inf))
    return error if math.isfinite(error) else _OFF_CENTRE


def energy(summary: Summary, sampled: float) -> float:
    """The sample's sum of squares, but no less than its share of the peak's, which it may have missed."""
    return max(sampled, summary.peak**2 * len(summary.sample) / summary.size)


class Pair:
    """One op in both runs. An op that only the policy's run has stands in for its own twin."""

    def __init__(self, low: Record, exact: Record | None, scale: float) -> None:
        if exact is not None and exact.outputs[0].shape != low.outputs[0].shape:
            exact = None
        self.low, self.exact, self.paired, self._scale = low, exact or low, exact is not None, scale
        self.site = Site(*low.key[:2])
        self.op = self.site.op
        self.kind = OPS[self.op].kind if self.op in OPS else None
        self.is_low = low.decision.dtype in LOW
        self.stores_low = any(each.dtype in LOW for each in low.outputs)
        self.rounds_operands = self.is_low or low.decision.arithmetic == "float16"
        self.is_lowered = self.is_low and low.decision.rule in ("white", "level")
        self.listable = self.is_low and low.decision.rule != "uncast" and self.op in OPS

    @functools.cached_property
    def magnitude(self) -> float:
        """The largest fp32 value that the forward pass has to hold in 16 bits."""
        if not self.paired:
            return 0.0
        operands = self.exact.operands[:1] if self.kind == "norm" else self.exact.operands
        return max(peak(self.exact.outputs) * self.stores_low, peak(operands) * self.rounds_operands)

    @functools.cached_property
    def narrow_gradients(self) -> list[Summary]:
        """The fp32 gradients, unscaled, that the backward pass has to hold in 16 bits."""
        if not self.paired:
            return []
        rounds = self.is_low and self.kind != "norm"
        outgoing = zip(self.low.outgoing, self.exact.outgoing, strict=False)
        return [
            *(self.exact.incoming if self.stores_low or self.rounds_operands else ()),
            *(exact for low, exact in outgoing if rounds or low.dtype in LOW),
        ]

    @functools.cached_property
    def error(self) -> float:
        return sample_error(self.low.outputs, self.exact.outputs)

    def gradient_errors(self) -> tuple[float, float]:
        """Of the gradient that the op receives, and of the one that it passes to its first operand."""
        low, exact, scale = self.low, self.exact, self._scale if self.paired else 1.0
        return sample_error(low.incoming, exact.incoming, scale), sample_error(
            low.outgoing, exact.outgoing, scale
        )

    @property
    def broke(self) -> bool:
        """Whether the forward op was seen to give an inf, a NaN or a saturated value."""
        return self.low.saturated or not finite(self.low.outputs)

    @property
    def broke_backward(self) -> bool:
        low, exact = self.low, self.exact
        seen = low.saturated_backward or not finite(low.outgoing) or not finite(low.incoming)
        return seen and finite(exact.outgoing) and finite(exact.incoming)


@dataclass
class Comparison:
    batch: int
    exact: Run
    low: Run
    policy: Policy
    scale: float
    gradient_error: float  # inf if a gradient is not finite

    def __post_init__(self) -> None:
        twins = {record.key: record for record in self.exact.trace.records}
        self.pairs = [Pair(each, twins.get(each.key), self.scale) for each in self.low.trace.records]
        self.backward = [self.pairs[position] for position in self.low.trace.backward_order]
        self.limit = LARGEST[self.policy.dtype]
        self.format = ml_dtypes.finfo(self.policy.dtype)

    @property
    def finite(self) -> bool:
        return self.low.finite and math.isfinite(self.gradient_error)

    def flops(self) -> tuple[int, int]:
        """Matrix FLOPs in 16 bits, and in all."""
        return sum(p.low.flops for p in self.pairs if p.is_low), sum(p.low.flops for p in self.pairs)

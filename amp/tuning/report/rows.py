"""The records that a report's tables are made of."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from amp.support.messages import place
from amp.tuning.analysis.harm import allowed_error, harms, percent, sensitivity, worst_part_error
from amp.tuning.replay.comparison import Comparison, Pair, peak

_MOST_HARMS = 16
_MASK_FILL = 1e9  # masks add minus this, or the dtype's lowest value


@dataclass
class BatchResult:
    """One batch's losses and errors."""

    fp32_loss: float
    loss: float
    gradient_error: float  # NaN if the step has no gradients
    error: float = math.nan  # what the tolerance applies to
    allowed_error: float = math.inf
    sensitivity: float | None = None  # fp32's own error when the weights move by a rounding, if measured
    device_error: float | None = None  # of the device's own fp32, where that is the reference
    batch: int = 0
    step: int = 0  # of training, before it
    worst_part_error: float = math.nan  # of one weight matrix's gradient, or of one output less its offset
    harmed: tuple[str, ...] = ()  # a phrase on each of the worst-harmed gradients, outputs and decisions

    @classmethod
    def of(cls, comparison: Comparison) -> BatchResult:
        return cls(
            fp32_loss=comparison.exact.loss,
            loss=comparison.low.loss,
            gradient_error=comparison.error if comparison.exact.backward.has_gradients else math.nan,
            error=comparison.error,
            allowed_error=allowed_error(comparison),
            sensitivity=sensitivity(comparison),
            device_error=comparison.device_error,
            batch=comparison.batch,
            step=comparison.step,
            worst_part_error=worst_part_error(comparison),
            harmed=tuple(each.text for each in harms(comparison)[:_MOST_HARMS]),
        )

    @property
    def loss_error(self) -> float:
        gap = abs(self.loss - self.fp32_loss)
        if not math.isfinite(gap):
            return math.inf
        if not self.fp32_loss:
            return math.inf if gap else 0.0
        return gap / abs(self.fp32_loss)


def _holds_a_mask(pair: Pair) -> bool:
    """Return whether the op's large values are a mask's fill, which is meant to leave the range."""
    tensors = [*pair.exact.operands, *pair.exact.outputs]
    return pair.magnitude >= _MASK_FILL and all(each.highest < _MASK_FILL for each in tensors)


@dataclass
class ModuleRange:
    """The fp32 magnitudes of what a module's ops hold in 16 bits: the median of one tensor, and the peak."""

    typical: float = math.inf
    peak: float = 0.0
    gradient_peak: float = 0.0

    def add(self, pair: Pair) -> None:
        if not _holds_a_mask(pair):
            self.peak = max(self.peak, pair.magnitude)
        self.gradient_peak = max(self.gradient_peak, peak(pair.narrow_gradients))
        if not pair.exact.outputs:  # hand-written gradients only
            return
        values = np.abs(pair.exact.outputs[0].sample)
        if (values := np.sort(values[values > 0])).size:
            self.typical = min(self.typical, float(values[values.size // 2]))


@dataclass
class OpRow:
    """All calls of one op in one dtype. The peak is that of its fp32 results."""

    calls: int = 0
    flops: int = 0
    peak: float = 0.0

    def add(self, pair: Pair) -> None:
        self.calls += 1
        self.flops += pair.low.flops
        if pair.paired:
            self.peak = max(self.peak, peak(pair.exact.results))


class LayerRow(NamedTuple):
    """A layer under a recipe."""

    op: str
    module: str | None
    error: float  # its estimated part of the step's error; the squares add up
    result_error: float  # of its own results, given the same operands
    share: float  # of matrix FLOPs
    clipped: dict[str, float]  # the share of values, by operand
    flushed: dict[str, float]

    def cells(self) -> tuple[str, ...]:
        """Return the row's text under `LAYER_COLUMNS`."""

        def worst(shares: dict[str, float]) -> str:
            role = max(shares, key=shares.__getitem__, default="")
            return f"{shares[role]:.3%} of {role}" if shares.get(role) else "0"

        figures = percent(self.error), percent(self.result_error), f"{self.share:.1%}"
        return place(self.op, self.module), *figures, worst(self.clipped), worst(self.flushed)


LAYER_COLUMNS = ("layer", "error caused", "own result off", "FLOPs", "clipped", "flushed")

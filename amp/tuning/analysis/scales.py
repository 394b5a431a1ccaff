"""Which loss scale fits the gradients, worked out from their fp32 values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from amp.support.dtypes import FLOAT16, DType
from amp.tuning.analysis.precision import gradient_underflow
from amp.tuning.replay.comparison import Comparison, Pair, peak

SCALES = 2.0 ** np.arange(25)
USUAL_SCALE = 65536.0
# The largest gradient varies far more between batches and dropout masks than the largest activation.
GRADIENT_HEADROOM = 32.0


class ScaleFit(NamedTuple):
    """A scale, and the 16-bit ops whose gradients are still too large or too small at it."""

    scale: float
    too_large: list[Pair]
    too_small: list[Pair]


def first_scale(dtype: DType) -> float:
    """Return the loss scale that training starts from. bf16 has the range of fp32, and needs none."""
    return USUAL_SCALE if dtype == FLOAT16 else 1.0


def highest_scale(pairs: Iterable[Pair], limit: float) -> float:
    """Return the largest of `SCALES` at which every 16-bit gradient stays in range, or else the smallest.

    The pairs need only their forward pass under the policy."""
    largest = max((pair.gradient_peak for pair in pairs), default=0.0)
    fitting = 2.0 ** math.floor(math.log2(limit / largest)) if largest else math.inf
    return float(np.clip(fitting, SCALES[0], SCALES[-1]))


def fit_scale(comparisons: Sequence[Comparison], tolerance: float | None) -> ScaleFit:
    """Return the scale that leaves the fewest FLOPs in need of fp32.

    Without a tolerance, underflow is accepted."""
    if not comparisons[0].exact.backward.takes_scale:
        return ScaleFit(1.0, [], [])
    rows = []
    costs = np.zeros(len(SCALES))
    underflows = np.zeros(len(SCALES))
    crowding = np.zeros(len(SCALES))
    for comparison in comparisons:
        for pair in comparison.backward:
            load = peak(pair.narrow_gradients) * SCALES / comparison.limit
            large = load * GRADIENT_HEADROOM > 1
            small = np.zeros(len(SCALES), bool)
            if tolerance is not None:
                errors = gradient_underflow(comparison, pair, SCALES)
                small = errors > tolerance / 2
                underflows += errors > tolerance / 8
            if pair.listable:
                rows.append((pair, large, small))
                costs += (pair.low.flops + 1) * (large | small)
            elif pair.rounds_operands and not pair.is_low:  # the device rounds these whatever the lists say
                crowding += large
    usual = first_scale(comparisons[0].policy.dtype)
    best = np.lexsort((np.abs(np.log2(SCALES / usual)), underflows, costs, crowding))[0]
    return ScaleFit(
        float(SCALES[best]),
        [pair for pair, large, _ in rows if large[best]],
        [pair for pair, _, small in rows if small[best]],
    )

"""Which loss scale fits the gradients, worked out from their fp32 values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from amp.policy.policy import Policy
from amp.support.dtypes import FLOAT16
from amp.tuning.analysis.precision import gradient_underflow
from amp.tuning.replay.comparison import Comparison, Pair, peak

SCALES = 2.0 ** np.arange(25)
USUAL_SCALE = 65536.0
# The largest gradient varies far more between batches and dropout masks than the largest activation.
GRADIENT_HEADROOM = 32.0
_LEAST_HEADROOM = 2.0


class ScaleFit(NamedTuple):
    """A scale, and the 16-bit ops whose gradients are still too large or too small at it."""

    scale: float
    too_large: list[Pair]
    too_small: list[Pair]


def first_scale(policy: Policy) -> float:
    """Return the loss scale that training starts from. bf16 has the range of fp32, and needs none."""
    return policy.loss_scale or (USUAL_SCALE if policy.dtype == FLOAT16 else 1.0)


def highest_scale(pairs: Iterable[Pair], limit: float) -> float:
    """Return the largest of `SCALES` at which every 16-bit gradient stays in range, or else the smallest.

    The pairs need only their forward pass under the policy."""
    largest = max((pair.gradient_peak for pair in pairs), default=0.0)
    fitting = 2.0 ** math.floor(math.log2(limit / largest)) if largest else math.inf
    return float(np.clip(fitting, SCALES[0], SCALES[-1]))


def fit_scale(comparisons: Sequence[Comparison], most_underflow: float) -> ScaleFit:
    """Return the scale that leaves the fewest FLOPs in need of fp32, and among those one with headroom.

    Underflow comes before headroom: it is silent, while a scaler skips an overflow and comes down."""
    if not comparisons[0].exact.backward.takes_scale:
        return ScaleFit(1.0, [], [])
    rows = []
    costs, crowded, flushed, unavoidable = np.zeros((4, len(SCALES)))
    for comparison in comparisons:
        for pair in comparison.backward:
            load = peak(pair.narrow_gradients) * SCALES / comparison.limit
            lacks_headroom = load * GRADIENT_HEADROOM > 1
            large = (load * _LEAST_HEADROOM > 1) | lacks_headroom[0]  # a scaler cannot go below 1
            errors = gradient_underflow(comparison, pair, SCALES)
            small = errors > most_underflow
            flushed += np.round(errors, 2)
            if pair.listable:
                rows.append((pair, large, small))
                costs += (pair.low.flops + 1) * (large | small)
                crowded += lacks_headroom & ~lacks_headroom[0]
            elif pair.rounds_operands and not pair.is_low:  # the device rounds these whatever the lists say
                unavoidable += lacks_headroom
    usual = first_scale(comparisons[0].policy)
    best = np.lexsort((np.abs(np.log2(SCALES / usual)), flushed, crowded, costs, unavoidable))[0]
    return ScaleFit(
        float(SCALES[best]),
        [pair for pair, large, _ in rows if large[best]],
        [pair for pair, _, small in rows if small[best]],
    )

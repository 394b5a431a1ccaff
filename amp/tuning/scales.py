"""Which loss scale fits the gradients, worked out from their fp32 values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amp.support.dtypes import FLOAT16
from amp.tuning.comparison import Comparison, Pair, peak
from amp.tuning.erosion import gradient_underflow

SCALES = 2.0 ** np.arange(25)
USUAL_SCALE = 65536.0
# The largest gradient varies far more between batches and dropout masks than the largest activation.
GRADIENT_HEADROOM = 32.0


class Fit(NamedTuple):
    """A scale, and the 16-bit ops whose gradients are still too large or too small at it."""

    scale: float
    too_large: list[Pair]
    too_small: list[Pair]


def fit_scale(comparisons: Sequence[Comparison], tolerance: float | None) -> Fit:
    """The scale that leaves the fewest FLOPs in need of fp32. Without a tolerance, underflow is accepted."""
    rows = []
    costs, erosion, crowding = np.zeros(len(SCALES)), np.zeros(len(SCALES)), np.zeros(len(SCALES))
    for comparison in comparisons:
        for pair in comparison.backward:
            load = peak(pair.narrow_gradients) * SCALES / comparison.limit
            large, small = load * GRADIENT_HEADROOM > 1, np.zeros(len(SCALES), bool)
            if tolerance is not None:
                errors = gradient_underflow(comparison, pair, SCALES)
                small = errors > tolerance / 2
                erosion += errors > tolerance / 8
            if pair.listable:
                rows.append((pair, large, small))
                costs += (pair.low.flops + 1) * (large | small)
            elif pair.rounds_operands and not pair.is_low:  # the device rounds these whatever the lists say
                crowding += large
    usual = USUAL_SCALE if comparisons[0].policy.dtype == FLOAT16 else 1.0
    best = np.lexsort((np.abs(np.log2(SCALES / usual)), erosion, costs, crowding))[0]
    return Fit(
        float(SCALES[best]),
        [pair for pair, large, _ in rows if large[best]],
        [pair for pair, _, small in rows if small[best]],
    )

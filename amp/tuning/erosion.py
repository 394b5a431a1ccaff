"""What goes wrong with no inf: gradients that underflow, and rounding that a later op magnifies."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from amp.debugging.summary import Summary
from amp.support.dtypes import Array
from amp.tuning.comparison import Comparison, Pair, energy, peak

_MAGNIFIED = 8.0  # an ordinary op grows the error of its operands by far less
_MOST_STEPS = 32
_SHIFTS = frozenset({"add", "sub", "neg", "relu", "dropout"})  # a large offset passes through these
# A value that rounds across a kink flips its gradient, which is no fault of the op.
_KINKED = frozenset({"relu", "leaky_relu", "prelu", "relu6", "hardtanh", "abs", "clip", "where", "l1_loss"})
_KINKED |= {"max", "min", "maximum", "minimum", "max_pool2d", "adaptive_max_pool2d"}


def underflow_error(summary: Summary, scales: Array, step: float) -> Array:
    """The relative L2 error that a grid with this smallest step gives the tensor, at each scale."""
    values = np.abs(np.nan_to_num(summary.sample.astype(np.float64), posinf=0, neginf=0))
    # A value is lost whole, or else moves by the root mean square of a uniform rounding.
    lost = np.minimum(values, (step / math.sqrt(12) / scales)[:, None])
    errors: Array = np.sqrt(np.square(lost).sum(1) / (energy(summary, float(values @ values)) or math.inf))
    return errors


def gradient_underflow(comparison: Comparison, pair: Pair, scales: Array) -> Array:
    """The worst among the op's gradients. A bias's is left out: it is often zero but for rounding noise."""
    step = float(comparison.format.smallest_subnormal)
    errors = np.zeros(len(scales))
    for each in pair.narrow_gradients:
        at_risk = 0 < each.peak * scales[0] < 1e4 * step * math.sqrt(each.size)
        if at_risk and (len(each.shape) > 1 or any(each is other for other in pair.exact.incoming)):
            errors = np.maximum(errors, underflow_error(each, scales, step))
    return errors


def flushed_share(comparison: Comparison, pair: Pair) -> float:
    """The share of the nonzero values that round to zero, in the gradient that suffers most."""
    smallest = float(comparison.format.smallest_subnormal) / 2 / comparison.scale
    samples = [np.abs(each.sample[each.sample != 0]) for each in pair.narrow_gradients]
    return max((float(np.mean(each <= smallest)) for each in samples if each.size), default=0.0)


class Loss(NamedTuple):
    """`rounder` dropped digits, and the error became `error` in `magnifier`."""

    rounder: Pair
    magnifier: Pair
    phase: str
    error: float
    cure: list[Pair]


def rounders(comparison: Comparison, pair: Pair) -> list[Pair]:
    """The 16-bit ops behind this one's error: the nearest one on each path, and, while their own
    operands were already as large (or as small), the ones before them. The earliest cause comes first."""
    tiny = float(comparison.format.smallest_normal)
    found: dict[Pair, None] = {}
    pending, seen = [(pair, True)], {pair}
    while pending and len(seen) < _MOST_STEPS:
        current, searching = pending.pop()
        size = peak(current.exact.outputs)
        for earlier in (comparison.pairs[position] for position in current.low.producers):
            before = peak(earlier.exact.outputs)
            alike = before < tiny if size < tiny else before > size / 2 and current.op in _SHIFTS
            if earlier in seen or earlier.error <= comparison.format.eps / 64 or not (searching or alike):
                continue
            seen.add(earlier)
            if earlier.listable:
                found[earlier] = None
            pending.append((earlier, not earlier.listable))
    return sorted(found, key=lambda each: (peak(each.exact.outputs) >= tiny, -_growth(each)))


def _growth(pair: Pair) -> float:
    return peak(pair.exact.outputs) / (peak(pair.exact.operands[:1]) or 1.0)


def _blame(comparison: Comparison, pair: Pair) -> list[Pair]:
    own = [pair] if pair.listable else []
    if own and peak(pair.exact.outputs) < comparison.format.smallest_normal <= peak(pair.exact.operands[:1]):
        return own
    return [*rounders(comparison, pair), *own]


def precision_losses(comparison: Comparison, tolerance: float) -> list[Loss]:
    """The ops whose error is far above that of what they were given, the worst first."""
    rounding = float(comparison.format.eps) / 2
    losses = []
    # Rounding flips about one value in 1/eps across a kink. Samples miss those few, until a product spreads
    # them over its whole result as an error near the root of eps.
    has_kinks = any(pair.op in _KINKED for pair in comparison.pairs)
    flips = math.sqrt(comparison.format.eps) / 2 * has_kinks
    for pair in comparison.pairs:
        given = max([rounding, *(comparison.pairs[position].error for position in pair.low.producers)])
        if not pair.paired or pair.broke or given > 1:
            continue
        phase, error = "forward", pair.error
        if error <= max(tolerance, _MAGNIFIED * given) and pair.op not in _KINKED and comparison.finite:
            received, error = pair.gradient_errors()
            phase, given = "backward", max(given, received, flips)
            if (
                error > tolerance
                and gradient_underflow(comparison, pair, np.array([comparison.scale])) > error / 4
            ):
                continue
        if error > max(tolerance, _MAGNIFIED * given) and (blamed := _blame(comparison, pair)):
            losses.append(Loss(blamed[0], pair, phase, error, blamed))
    return sorted(losses, key=lambda loss: (loss.phase != "forward", -loss.error))

"""What goes wrong with no inf: gradients that underflow, and rounding that a later op magnifies."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from amp.debugging.summary import Summary
from amp.policy.vocabulary import having
from amp.steps.protocol import Backward
from amp.support.dtypes import LOW, NDArray
from amp.tuning.replay.comparison import Comparison, Pair, energy, peak

_MAGNIFIED = 8.0  # an ordinary op grows the error of its operands by far less
_MOST_STEPS = 32
_GROSSLY_MAGNIFIED = 50.0  # beyond any op of the models that docs/diagnose.md lists as healthy
_LARGE_OP_ERROR = 0.1  # a tensor that is so far off is damaged, whatever the rest of the step is like
_SEVERE_OP_ERROR = 0.3  # more than a few values that flip at a steep slope can account for
_KEEPS_OFFSET = having("keeps_offset")
_SELECTS = having("selects")
_KINKED = having("kinked")  # a gradient that flips across a kink is no fault of the op


def underflow_error(summary: Summary, scales: NDArray, step: float) -> NDArray:
    """Return the relative L2 error that a grid with this smallest step gives the tensor, at each scale."""
    values = np.abs(np.nan_to_num(summary.sample.astype(np.float64), posinf=0, neginf=0))
    # A value is lost whole, or else moves by the root mean square of a uniform rounding.
    lost = np.minimum(values, (step / math.sqrt(12) / scales)[:, None])
    errors: NDArray = np.sqrt(np.square(lost).sum(1) / (energy(summary, float(values @ values)) or math.inf))
    return errors


def gradient_underflow(comparison: Comparison, pair: Pair, scales: NDArray) -> NDArray:
    """Return, at each scale, the largest error that underflow gives one of the op's gradients.

    A bias's gradient is left out: it is often zero but for rounding noise."""
    step = float(comparison.format.smallest_subnormal)
    errors = np.zeros(len(scales))
    for each in pair.narrow_gradients:
        at_risk = 0 < each.peak * scales[0] < 1e4 * step * math.sqrt(each.size)
        if at_risk and (len(each.shape) > 1 or any(each is other for other in pair.exact.incoming)):
            errors = np.maximum(errors, underflow_error(each, scales, step))
    return errors


def flushed_share(comparison: Comparison, pair: Pair) -> float:
    """Return the share of the nonzero values that round to zero, in the gradient that suffers most."""
    smallest = float(comparison.format.smallest_subnormal) / 2 / comparison.scale
    samples = [np.abs(each.sample[each.sample != 0]) for each in pair.narrow_gradients]
    return max((float(np.mean(each <= smallest)) for each in samples if each.size), default=0.0)


class PrecisionLoss(NamedTuple):
    """An op, `cause`, whose rounding grew into a large `error` in a later op, `magnifier`."""

    cause: Pair
    magnifier: Pair
    phase: str
    error: float
    cure: list[Pair]


def upstream_low_precision_ops(comparison: Comparison, pair: Pair) -> list[Pair]:
    """Return the 16-bit ops behind this one's error, the earliest cause first.

    They are the nearest on each path, and the ones before those while their operands were as large, or as
    small."""
    tiny = float(comparison.format.smallest_normal)
    found: dict[Pair, None] = {}
    pending, seen = [(pair, True)], {pair}
    while pending and len(seen) < _MOST_STEPS:
        current, searching = pending.pop()
        size = peak(current.exact.outputs)
        for earlier in comparison.producers(current):
            before = peak(earlier.exact.outputs)
            alike = before < tiny if size < tiny else before > size / 2 and current.op in _KEEPS_OFFSET
            if earlier in seen or earlier.error <= comparison.format.eps / 64 or not (searching or alike):
                continue
            seen.add(earlier)
            rounds = earlier.listable and (earlier.is_forced_low or earlier.op not in _SELECTS)
            if rounds:
                found[earlier] = None
            pending.append((earlier, not rounds))
    return sorted(found, key=lambda each: (peak(each.exact.outputs) >= tiny, -_growth(each)))


def _growth(pair: Pair) -> float:
    """Return how much larger the op's result is than its first operand."""
    return peak(pair.exact.outputs) / (peak(pair.exact.operands[:1]) or 1.0)


def flushed_operand(comparison: Comparison, pair: Pair) -> float:
    """Return the peak of an fp32 operand that the op rounds to subnormals, or else 0."""
    peaks = (each.peak for each in pair.low.operands if pair.rounds_operands and each.dtype not in LOW)
    return next((each for each in peaks if 0 < each < comparison.format.smallest_normal), 0.0)


def _ops_to_blame(comparison: Comparison, pair: Pair) -> list[Pair]:
    """Return the ops to keep in fp32 so that this one's result comes out right."""
    own = [pair] if pair.listable else []
    if own and flushed_operand(comparison, pair):
        return own
    if own and peak(pair.exact.outputs) < comparison.format.smallest_normal <= peak(pair.exact.operands[:1]):
        return own
    return [*upstream_low_precision_ops(comparison, pair), *own]


def precision_losses(comparison: Comparison) -> list[PrecisionLoss]:
    """Return the ops whose lost digits do harm, the worst first."""
    tolerance = comparison.tolerance
    if comparison.recipe_flops:
        return []  # its rounding dwarfs that of 16 bits, which the same step without it shows
    if not comparison.is_accurate:
        commensurate = min(comparison.error / 4, _LARGE_OP_ERROR) if tolerance.is_default else 0.0
        return _magnified(comparison, max(tolerance.for_one_op, commensurate), _MAGNIFIED)
    if not tolerance.is_default:
        return []
    if comparison.error > tolerance.for_one_op:
        return _magnified(comparison, tolerance.for_one_op, _GROSSLY_MAGNIFIED)
    # It has left no mark yet, as when a fresh model makes no use of its rotary angles. It will leave one.
    losses = _magnified(comparison, _SEVERE_OP_ERROR, _GROSSLY_MAGNIFIED)
    used = _ops_feeding_loss(comparison) if losses else set()
    tiny = comparison.format.smallest_normal
    return [each for each in losses if each.magnifier in used and peak(each.magnifier.exact.outputs) > tiny]


def _ops_feeding_loss(comparison: Comparison) -> set[Pair]:
    if (position := comparison.low.loss_position) is None:
        return set(comparison.pairs)
    used = {comparison.pairs[position]}
    for pair in reversed(comparison.pairs):
        if pair in used:
            used.update(comparison.producers(pair))
    return used


def underflows(comparison: Comparison, least: float) -> dict[Pair, float]:
    """Return the ops whose gradients suffer most from underflow, with their errors over `least`."""
    scale = np.array([comparison.scale])
    errors = {pair: float(gradient_underflow(comparison, pair, scale)[0]) for pair in comparison.backward}
    threshold = max(least, max(errors.values(), default=0) / 4)
    return {pair: error for pair, error in errors.items() if error > threshold}


def suffers_underflow(comparison: Comparison) -> bool:
    """Return whether underflow accounts for an error that the tolerance would let pass as rounding."""
    least = comparison.tolerance.for_one_op
    most = comparison.tolerance.value
    return least < comparison.error <= most and bool(underflows(comparison, max(least, comparison.error / 2)))


def is_sound(comparison: Comparison) -> bool:
    """Return whether the run is within the tolerance, and no single op or underflow has damaged it."""
    return comparison.is_accurate and not precision_losses(comparison) and not suffers_underflow(comparison)


def _magnified(comparison: Comparison, tolerance: float, factor: float) -> list[PrecisionLoss]:
    """Return the ops whose error is over `tolerance`, and over `factor` times that of their operands."""
    rounding = float(comparison.format.eps) / 2
    scale = np.array([comparison.scale])
    losses = []
    # Rounding flips about one value in 1/eps across a kink. Samples miss those few, until a product spreads
    # them over its whole result as an error near the root of eps.
    has_kinks = any(pair.op in _KINKED for pair in comparison.pairs)
    flips = math.sqrt(comparison.format.eps) / 2 if has_kinks else 0.0
    for pair in comparison.pairs:
        given = max([rounding, *(each.error for each in comparison.producers(pair))])
        if not pair.paired or pair.overflowed or given > 1:
            continue
        if comparison.exact.backward is Backward.UNSCALED:
            given = max(given, flips)  # any op may be part of the backward pass
        phase, error = "forward", pair.error
        is_clear = error <= max(tolerance, factor * given)
        if is_clear and not comparison.is_accurate and pair.op not in _KINKED and comparison.finite:
            received, error = pair.gradient_errors()
            phase = "backward"
            given = max(given, received, flips)
            if error > tolerance and gradient_underflow(comparison, pair, scale) > error / 4:
                continue  # underflow has a finding of its own
        if error > max(tolerance, factor * given) and (blamed := _ops_to_blame(comparison, pair)):
            losses.append(PrecisionLoss(blamed[0], pair, phase, error, blamed))
    return sorted(losses, key=lambda loss: (loss.phase != "forward", -loss.error))

"""What goes wrong with no inf: gradients that underflow, and rounding that a later op magnifies."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from amp.debugging.summary import Summary
from amp.policy.vocabulary import having
from amp.steps.protocol import Backward
from amp.support.dtypes import LOW, NDArray
from amp.tuning.analysis.harm import harms, is_strained
from amp.tuning.replay.comparison import Comparison, Pair, energy, peak, sample_error
from amp.tuning.replay.distance import FEWEST_VALUES

NOTABLE_UNDERFLOW = 0.1  # the error of one op's gradient that is worth a warning
_MOST_STEPS = 32
_MAGNIFIED = 8.0  # an ordinary op grows the error of its operands by far less
_GROSSLY_MAGNIFIED = 50.0  # beyond any op of the models that docs/verdicts.md lists as healthy
_DAMAGED = 0.3  # a result that is so far off does harm, whatever the step's results are like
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
    """An op, `magnifier`, whose result or gradient is much further off than what it was given."""

    magnifier: Pair
    phase: str
    error: float
    suspects: list[Pair]  # the ops whose rounding may be behind it, the likeliest first
    is_centred: bool = False  # whether the error is relative to the values' spread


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
            is_wanted = searching or alike or earlier.kind == "view"  # which a cast may be behind
            if earlier in seen or earlier.error <= comparison.format.eps / 64 or not is_wanted:
                continue
            seen.add(earlier)
            rounds = earlier.listable and (earlier.is_forced_low or earlier.op not in _SELECTS)
            if rounds or earlier.op == "cast":
                found[earlier] = None
            pending.append((earlier, (searching or alike) and not rounds))
    sizes = {each: peak(each.exact.outputs) for each in found}
    return sorted(found, key=lambda each: (sizes[each] >= tiny, -_growth(each), -sizes[each]))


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
    """Return the ops at which a run's harm may have arisen, the likeliest first."""
    damaging = damaging_losses(comparison)
    # A recipe's rounding dwarfs that of 16 bits, which the same step without it shows.
    if comparison.recipe_flops or not harms(comparison):
        return damaging
    least = max(comparison.tolerance.for_one_op, comparison.tolerance.value / 4)
    used = _ops_feeding_loss(comparison)
    losses = [*_forward_losses(comparison, least), *_backward_losses(comparison, least)]
    return damaging + sorted(
        (each for each in losses if each.magnifier in used and each.suspects),
        key=lambda each: (each.phase != "forward", -min(each.error, 1.0)),
    )


def damaging_losses(comparison: Comparison) -> list[PrecisionLoss]:
    """Return the gross losses that do harm even if the results pass, as those of a fresh model may.

    A small difference of large values is off by no more than they are, and is often only added back."""
    limit, is_trimmed = max(_DAMAGED, comparison.tolerance.value), comparison.has_other_choices
    return [
        loss
        for loss in gross_losses(comparison)
        if (pair := loss.magnifier).op not in _KEEPS_OFFSET or is_strained(comparison)
        if sample_error(pair.low.outputs, pair.exact.outputs, trimmed=is_trimmed) > limit
    ]


def gross_losses(comparison: Comparison) -> list[PrecisionLoss]:
    """Return the ops that magnify their operands' error grossly, which is worth a warning at least."""
    if comparison.recipe_flops:
        return []
    least, tiny = comparison.tolerance.for_one_op, comparison.format.smallest_normal
    losses = [
        each
        for each in _magnified(comparison, least, _GROSSLY_MAGNIFIED)
        if each.suspects and peak(each.magnifier.exact.outputs) > tiny
    ]
    used = _ops_feeding_loss(comparison) if losses else set()
    return sorted((each for each in losses if each.magnifier in used), key=lambda each: -each.error)


def is_sound(comparison: Comparison) -> bool:
    """Return whether no result is harmed, and no op's is damaged."""
    return not harms(comparison) and not damaging_losses(comparison)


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


def _flips(comparison: Comparison) -> float:
    """Return the error that kinks give a gradient.

    Rounding flips about one value in 1/eps across a kink. Samples miss those few, until a product spreads
    them over its whole result as an error near the root of eps."""
    has_kinks = any(pair.op in _KINKED for pair in comparison.pairs)
    return math.sqrt(comparison.format.eps) / 2 if has_kinks else 0.0


def only_picks(pair: Pair) -> bool:
    """Return whether the op moves or selects values, and computes none."""
    return pair.kind == "view" or pair.op in _SELECTS


def _computes(pair: Pair) -> bool:
    """Return whether the op can magnify an error. One that picks values only follows another choice."""
    flips = pair.low.is_derivative and pair.op in _KINKED
    has_values = any(each.size >= FEWEST_VALUES for each in pair.low.outputs)
    return pair.paired and has_values and not (pair.overflowed or only_picks(pair) or flips)


def _magnified(comparison: Comparison, least: float, factor: float) -> Iterator[PrecisionLoss]:
    """Yield the ops whose error is over `least`, and over `factor` times that of their operands."""
    floor = float(comparison.format.eps) / 2
    if comparison.exact.backward is Backward.UNSCALED:  # any op may be part of the backward pass
        floor = max(floor, _flips(comparison))
    for pair in comparison.pairs:
        if pair.error > max(least, factor * floor) and _computes(pair):
            given = max([floor, *(each.error for each in comparison.producers(pair))])
            if pair.error > factor * given and given <= 1:
                yield PrecisionLoss(pair, "forward", pair.error, _ops_to_blame(comparison, pair))


def _forward_losses(comparison: Comparison, least: float) -> Iterator[PrecisionLoss]:
    """Yield the magnifiers, and the ops that round away the spread of values around a large offset.

    Calls of one op that feed each other, as those of a running sum do, count as one."""
    yield from _magnified(comparison, least, _MAGNIFIED)
    entering: dict[Pair, float] = {}  # the error that came in from other ops
    for pair in comparison.pairs:
        producers = comparison.producers(pair)
        given = (entering[x] if x.site == pair.site else x.centred_error for x in producers)
        entering[pair] = max([float(comparison.format.eps) / 2, *given])
        error = pair.centred_error if pair.stores_low and (_computes(pair) or pair.op == "cast") else 0.0
        if pair.op == "cast" and _changes_whole_numbers(pair):
            yield PrecisionLoss(pair, "forward", pair.error, [pair])
        elif error > max(least, _MAGNIFIED * entering[pair]) and (pair.listable or pair.op == "cast"):
            yield PrecisionLoss(pair, "forward", error, [pair], is_centred=error > 2 * pair.error)


def _changes_whole_numbers(cast: Pair) -> bool:
    """Return whether a cast has turned ids or positions into others, however near."""
    before, after = cast.exact.outputs[0].sample, cast.low.outputs[0].sample
    return np.array_equal(before, before.round()) and bool(
        (before != after.astype(before.dtype))[before > 0].any()
    )


def _backward_losses(comparison: Comparison, least: float) -> Iterator[PrecisionLoss]:
    """Yield the ops that pass on a gradient which is much further off, or much smaller, than they got."""
    floor = max(float(comparison.format.eps) / 2, _flips(comparison))
    scale = np.array([comparison.scale])
    for pair in comparison.backward if comparison.finite else ():
        if not pair.paired or pair.op in _KINKED or pair.kind == "view":
            continue
        received, error = pair.gradient_errors()
        given = max([floor, received, *(each.error for each in comparison.producers(pair))])
        kept_in, kept_out = (
            peak(low[:1]) / (peak(exact[:1]) or math.inf)
            for low, exact in (
                (pair.low.incoming, pair.exact.incoming),
                (pair.low.outgoing, pair.exact.outgoing),
            )
        )
        vanishes = bool(peak(pair.exact.outgoing[:1])) and kept_out * _MAGNIFIED < kept_in
        is_underflow = error > least and gradient_underflow(comparison, pair, scale) > error / 4
        if (vanishes or error > max(least, _MAGNIFIED * given)) and not is_underflow:
            own = [pair] if vanishes and pair.listable else []
            suspects = list(dict.fromkeys([*own, *_ops_to_blame(comparison, pair)]))
            yield PrecisionLoss(pair, "backward", error, suspects)

"""Following each overflow through the step, to tell those that do harm from those that an op absorbs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from amp.policy.vocabulary import having
from amp.steps.protocol import Backward
from amp.tuning.analysis.harm import harms
from amp.tuning.replay.comparison import Comparison, Pair, finite, peak
from amp.tuning.replay.trace import Record

_FILLS = having("fill")
_CARRIES = having("carries_inf")
_ABSORBS = having("absorbs_inf")
_ABSORBS_NEGATIVE = having("absorbs_negative_inf")
_SAME = 0.05  # rounding moves a result far less than this


@dataclass
class Origin:
    """An op at which values first leave the range, and the later ones that would cast them down again."""

    pair: Pair
    followers: list[Pair] = field(default_factory=list)

    @property
    def pairs(self) -> list[Pair]:
        return [self.pair, *self.followers]


def _starts_overflow(pair: Pair, bound: float, limit: float, holds: int, tainted: bool) -> bool:
    """Return whether values leave the range at this op, and do not merely arrive out of range."""
    if pair.op in _FILLS:
        return False
    if pair.magnitude > bound:
        if tainted:  # what ran says nothing here, so go by the fp32 values
            return not holds or peak(pair.exact.operands) <= bound
        return pair.overflowed or pair.low.is_gradient or pair.magnitude <= limit
    # A division by a value that underflowed, say, or a sum that the op itself overflowed.
    inherited = tainted or not finite(pair.low.operands) or not finite(pair.exact.operands)
    return pair.overflowed and pair.paired and finite(pair.exact.outputs) and not inherited


def _can_absorb(pair: Pair, bound: float) -> bool:
    """Return whether the op gives a finite result for the infinity that it is given, as `tanh` does."""
    exact = pair.exact
    if not pair.paired or peak(exact.outputs) > bound:
        return False
    if pair.op in _ABSORBS_NEGATIVE:
        return all(each.highest <= bound for each in exact.operands)
    return pair.op in _ABSORBS and (pair.op != "attention" or peak(exact.operands) <= bound)


def _matches_fp32(pair: Pair) -> bool:
    """Return whether the op's result is nearly that of fp32."""
    same_peak = math.isclose(peak(pair.low.outputs), peak(pair.exact.outputs), rel_tol=_SAME)
    return same_peak and pair.error < _SAME


def forward_origins(comparison: Comparison, headroom: float = 1.0) -> list[Origin]:
    """Return the ops where values come within `headroom` of the limit and reach the loss or a gradient."""
    bound = comparison.limit / headroom
    origins: list[Origin] = []
    # For each op, bit sets of the origins whose values it still holds, and of those that it has mixed in.
    held: list[int] = []
    mixed: list[int] = []
    touched: dict[Pair, int] = {}
    for pair in comparison.pairs:
        holds = mixes = 0
        for producer in pair.low.producers:
            holds = holds | held[producer]
            mixes = mixes | mixed[producer]
        touched[pair] = holds
        out_of_range = pair.paired and peak(pair.exact.outputs) > bound
        starts = _starts_overflow(pair, bound, comparison.limit, holds, bool(holds | mixes))
        if not starts and holds | mixes and pair.is_forced_low and pair.magnitude > bound:
            origins[(holds or mixes).bit_length() - 1].followers.append(pair)
        if holds and _can_absorb(pair, bound):
            holds, mixes = 0, mixes if mixes or _matches_fp32(pair) else holds
        elif not (out_of_range or pair.op in _CARRIES or pair.kind == "view"):
            holds, mixes = 0, mixes | holds
        if starts:
            holds |= 1 << len(origins)
            touched[pair] |= holds
            origins.append(Origin(pair))
        held.append(holds)
        mixed.append(mixes)
    if not origins:
        return []

    # With no tape to follow, whatever passes out of sight may end in the loss or a gradient.
    run, harmful = comparison.low, 0
    for position in run.trace.ends() if run.loss_position is None else [run.loss_position]:
        harmful |= held[position] | mixed[position]
    if not comparison.low.finite and not harmful:  # the trail was lost in code that no observer sees
        harmful = (1 << len(origins)) - 1
    for pair in comparison.backward if comparison.low.finite else ():
        fits = peak(pair.narrow_gradients) * comparison.scale <= comparison.limit
        if pair.overflowed_backward and finite(pair.low.incoming) and fits:
            harmful |= touched[pair]  # the loss was spared, but backward multiplied the infinity by zero
    return [origin for index, origin in enumerate(origins) if harmful >> index & 1]


def _overflow_is_harmless(comparison: Comparison, origin: Origin) -> bool:
    """Return whether the loss and the gradients came out right in spite of this infinity."""
    is_right = comparison.has_same_loss and not harms(comparison)
    decisions = [gap for part, gap in comparison.distance.parts.items() if part.kind == "decision"]
    if any(gap.error > 1 / 2 for gap in decisions):  # so few may differ by chance, but hardly beside an inf
        return False
    if comparison.exact.backward is Backward.ABSENT:
        # One number can be right by chance: collapsed activations still score about log(classes).
        products = [pair for pair in comparison.pairs if pair.low.flops]
        is_right = is_right and all(pair.error < _SAME for pair in products[-1:])
    return not finite(origin.pair.low.results) and is_right


def harmful_origins(comparison: Comparison, headroom: float = 1.0) -> list[Origin]:
    """Return the `forward_origins`, without those whose infinity left the step's results right."""
    return [
        origin
        for origin in forward_origins(comparison, headroom)
        if not _overflow_is_harmless(comparison, origin)
    ]


def backward_origin(comparison: Comparison, *, predicted: bool) -> Pair | None:
    """Return the first op whose gradient overflowed, or with `predicted` the first whose would."""
    too_large = [
        pair
        for pair in comparison.backward
        if peak(pair.narrow_gradients) * comparison.scale > comparison.limit
    ]
    if predicted:
        return next(iter(too_large), None)
    if comparison.finite:  # an infinity was absorbed, unless the device hid it
        hidden = comparison.policy.profile.saturates
        clamped = {pair for pair in too_large if peak(pair.low.incoming) >= comparison.limit}
        seen = (
            p
            for p in comparison.backward
            if p in clamped or (p.low.saturated_backward and p.overflowed_backward)
        )
        return next(seen, None) if hidden else None
    arrives: dict[Pair, bool] = {}  # whether its infinity gets as far as a parameter
    for pair in comparison.pairs:
        earlier = comparison.producers(pair)
        passes = not pair.low.outgoing or not finite(pair.low.outgoing)
        has_parameter = len(pair.low.outgoing) > len(earlier) or pair.low.is_gradient
        arrives[pair] = passes and (has_parameter or any(arrives[each] for each in earlier))
    broken = [pair for pair in comparison.backward if pair.overflowed_backward]
    return next((pair for pair in broken if arrives[pair]), next(iter(broken), None))


def is_skipped(comparison: Comparison) -> bool:
    """Return whether a scaler would skip the step."""
    return not comparison.finite or backward_origin(comparison, predicted=False) is not None


def fp32_origin(comparison: Comparison) -> tuple[Record, str] | None:
    """Return the op and phase in which the fp32 step itself went wrong."""
    run = comparison.exact
    records = run.trace.records
    if not records:
        return None
    phase = "backward" if math.isfinite(run.loss) else "forward"
    if run.backward in (Backward.TAPE, Backward.ABSENT) and run.loss_position is not None:
        record = records[run.loss_position]
        if phase == "backward":
            broken = (records[at] for at in run.trace.backward_order if not finite(records[at].outgoing))
            return next(broken, record), phase
    elif ends := [at for at in run.trace.ends() if not finite(records[at].results)]:
        record = records[ends[-1]]
    else:
        return None
    while earlier := [records[at] for at in record.producers if not finite(records[at].results)]:
        record = earlier[0]
    return record, phase

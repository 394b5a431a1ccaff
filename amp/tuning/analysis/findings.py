"""What a comparison shows to be wrong, and what cures it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from amp.policy.policy import Policy
from amp.steps.protocol import Backward
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, SHORT_NAMES
from amp.support.messages import place, printable
from amp.tuning.analysis import overflow, precision
from amp.tuning.analysis.globs import entry_for
from amp.tuning.analysis.scales import fit_scale
from amp.tuning.replay.comparison import Comparison, Pair, Site, peak

HEADROOM = 4.0
EITHER_PHASE = "forward or backward"  # of an op in a program whose passes amp cannot tell apart
Kind = Literal["fp32", "overflow", "underflow", "precision", "drift", "recipe", "uncast", "headroom"]
LEAST_SHARE = 0.1  # of matrix FLOPs in 16 bits: below it, a run says nothing about mixed precision
_ROUNDS_FP32 = "the device rounds fp32 operands too"


@dataclass(frozen=True)
class Cure:
    """What to change for a finding. Unlike the policy that `tune` returns, it has not been replayed."""

    kind: Literal["entry", "loss_scale", "bfloat16", "tune", "none"]
    text: str
    entries: tuple[str, ...] = ()  # for the custom black list
    loss_scale: float | None = None


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong at one op, or came near to it."""

    kind: Kind
    op: str
    module: str | None
    phase: str
    magnitude: float  # in the fp32 run, and without the loss scale
    source: str | None  # file:line
    batch: int
    harmful: bool  # False for a warning
    message: str
    cure: Cure

    def __str__(self) -> str:
        return f"{self.kind}, {place(self.op, self.module)}, {self.phase}: {self.message}"


def number(value: float) -> str:
    """Format a magnitude for a report."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    """Format a share or an error for a report."""
    return f"{share:.2%}" if math.isfinite(share) else "not finite"


def recipe_name(policy: Policy) -> str | None:
    return None if policy.quantisation is None else printable(policy.quantisation.name)


def can_switch_to_bfloat16(policy: Policy) -> bool:
    return policy.dtype == FLOAT16 and BFLOAT16 in policy.profile.dtypes


def _cure_by_rescaling(cause: str) -> Cure:
    """Return the advice for values that no policy can keep in range."""
    return Cure("none", f"no list entry helps, as {cause}; rescale the values in the model")


def _cure_by_entries(comparison: Comparison, pairs: Iterable[Pair], *, of_range: bool = True) -> Cure:
    """Return the cure that puts these ops on the black list, or bf16 where that is the better way."""
    pairs = list(pairs)
    has_bf16 = of_range and can_switch_to_bfloat16(comparison.policy)
    listed = tuple(dict.fromkeys(entry_for(pair.site) for pair in pairs if pair.listable))
    cost = sum(pair.low.flops for pair in set(pairs) if pair.listable) / (comparison.total_flops or 1)
    if has_bf16 and (not listed or (cost > 0.5 and len(listed) > 8)):
        return Cure("bfloat16", 'use dtype="bfloat16", which has the range of fp32')
    if not listed:
        return _cure_by_rescaling("the policy does not cast it" if pairs[0].stores_low else _ROUNDS_FP32)
    shown = ", ".join(map(repr, listed[:3]))
    more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
    alternative = ", or use bfloat16" if has_bf16 else ""
    return Cure("entry", f"add {shown}{more} to custom_black_list{alternative}", listed)


def _cure_by_scale(comparison: Comparison, pair: Pair) -> Cure:
    """Return the cure for a gradient out of range: another loss scale, with entries if it needs them."""
    fit = fit_scale([comparison], comparison.tolerance.for_one_op)
    if pair not in (*fit.too_large, *fit.too_small) and fit.scale != comparison.scale:
        found = " (a dynamic GradScaler gets there by skipping steps)" if fit.scale < comparison.scale else ""
        return Cure("loss_scale", f"use a loss scale of {fit.scale:.0f}{found}", loss_scale=fit.scale)
    cure = _cure_by_entries(comparison, [pair, *fit.too_large, *fit.too_small])
    if cure.kind != "entry":
        return cure
    text = f"no loss scale alone cures it: at a scale of {fit.scale:.0f}, {cure.text}"
    return Cure("entry", text, cure.entries, fit.scale)


class _Examination:
    """Turns one comparison into findings. Each method yields those of one kind."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.name = SHORT_NAMES[comparison.policy.dtype]
        self.limit = f"{self.name}'s limit of {number(comparison.limit)}"

    def finding(
        self, kind: Kind, pair: Pair, phase: str, magnitude: float, message: str, cure: Cure
    ) -> Finding:
        return Finding(
            kind=kind,
            op=pair.op,
            module=pair.site.module,
            phase=phase,
            magnitude=magnitude,
            source=pair.exact.source,
            batch=self.comparison.batch,
            harmful=kind != "headroom",
            message=message,
            cure=cure,
        )

    def phase(self, pair: Pair, unless_known: str = EITHER_PHASE) -> str:
        """Return the pass that an op belongs to.

        To an observer, the ops of hand-written gradients are forward ops like any other."""
        exact = self.comparison.exact
        if exact.backward is not Backward.UNSCALED:
            return "backward" if pair.low.is_gradient else "forward"
        if exact.loss_position is None or not pair.paired:
            return unless_known
        return "forward" if exact.trace.records.index(pair.exact) <= exact.loss_position else "backward"

    def with_scaling_hint(self, cure: Cure, phase: str) -> Cure:
        """Add to a cure how to let amp try loss scales, if a function's gradients take none."""
        backward = self.comparison.exact.backward
        if backward is not Backward.UNSCALED or phase == "forward":
            return cure
        return replace(cure, text=f"{cure.text}. {backward.why_unscaled}")

    def forward_overflows(self) -> Iterator[Finding]:
        comparison = self.comparison
        # If the loss is wrong, the first overflow came before it.
        presumed = EITHER_PHASE if comparison.has_same_loss else "forward"
        for origin in overflow.harmful_origins(comparison):
            pair = origin.pair
            if pair.magnitude > comparison.limit:
                what = "its result" if pair.magnitude == peak(pair.exact.outputs) else "an operand"
                message = f"{what} reaches {number(pair.magnitude)} in fp32, past {self.limit}"
                if pair.low.saturated:
                    message += "; the device saturates it, so no inf shows"
                cure = _cure_by_entries(comparison, origin.pairs)
                rounds_fp32 = comparison.policy.profile.arithmetic.get((pair.kind, FLOAT32)) == "float16"
                if rounds_fp32 and cure.kind == "entry" and peak(pair.exact.operands) > comparison.limit:
                    cure = _cure_by_rescaling(_ROUNDS_FP32)
            else:
                message = f"it gives inf or NaN, unlike in fp32, from operands rounded to {self.name}"
                cure = _cure_by_entries(
                    comparison, [pair, *precision.upstream_low_precision_ops(comparison, pair)]
                )
            magnitude = max(pair.magnitude, peak(pair.exact.outputs))
            phase = self.phase(pair, presumed)
            yield self.finding(
                "overflow", pair, phase, magnitude, message, self.with_scaling_hint(cure, phase)
            )
            presumed = EITHER_PHASE

    def backward_overflow(self, predicted: bool) -> Iterator[Finding]:
        """Yield the first gradient that overflowed, or with `predicted` the first that would."""
        comparison = self.comparison
        if (pair := overflow.backward_origin(comparison, predicted=predicted)) is None:
            return
        magnitude = peak(pair.narrow_gradients) or peak(pair.exact.outgoing)
        if magnitude * comparison.scale > comparison.limit / 2:
            message = (
                f"a gradient of {number(magnitude)} in fp32, times the scale of {comparison.scale:.10g}, "
                f"{'would pass' if predicted else 'passes'} {self.limit}"
            )
            cure = _cure_by_scale(comparison, pair)
        else:
            message = f"its gradient is inf or NaN, unlike in fp32, from operands rounded to {self.name}"
            cure = _cure_by_entries(
                comparison, [pair, *precision.upstream_low_precision_ops(comparison, pair)]
            )
        yield self.finding("overflow", pair, "backward", magnitude, message, cure)

    def underflow(self, harmful: bool) -> Iterator[Finding]:
        comparison = self.comparison
        errors = precision.underflows(comparison, comparison.tolerance.for_one_op if harmful else 0.1)
        if not (affected := list(errors)):
            return
        pair = next((each for each in affected if each.kind != "view"), affected[0])
        magnitude = min(each.peak for each in pair.narrow_gradients if each.peak)
        message = (
            f"its gradient is at most {number(magnitude)} in fp32; at a scale of {comparison.scale:.10g}, "
            f"{self.name} flushes {precision.flushed_share(comparison, pair):.0%} of its nonzero values, "
            f"for an error of {errors[pair]:.0%}"
        )
        if len(affected) > 1:
            message += f" ({len(affected)} ops are affected)"
        cure = _cure_by_scale(comparison, pair)
        yield replace(self.finding("underflow", pair, "backward", magnitude, message, cure), harmful=harmful)

    def lost_precision(self) -> Iterator[Finding]:
        for loss in precision.precision_losses(self.comparison):
            pair = loss.cause
            magnitude = precision.flushed_operand(self.comparison, pair) or peak(pair.exact.results)
            tiny = bool(magnitude < self.comparison.format.smallest_normal)
            shown = "its" if loss.magnifier is pair else f"{place(*loss.magnifier.site)} magnifies that: its"
            message = (
                f"it rounds values of up to {number(magnitude)} to {self.name}, and {shown} "
                f"{'result' if loss.phase == 'forward' else 'gradient'} is {min(loss.error, 100):.0%} off"
            )
            cure = _cure_by_entries(self.comparison, loss.cure, of_range=tiny)
            phase = self.phase(pair)
            cure = self.with_scaling_hint(cure, phase) if tiny else cure
            yield self.finding("underflow" if tiny else "precision", pair, phase, magnitude, message, cure)

    def drift(self) -> Iterator[Finding]:
        """Yield a finding for an error that no single op explains."""
        comparison = self.comparison
        if comparison.pairs:
            pair = max(comparison.pairs, key=lambda each: (each.listable, each.error))
            same, positions = comparison.distance.agreement
            harm = (
                f"the top token differs at {positions - same} of {positions} positions"
                if comparison.loses_tokens
                else f"the {comparison.exact.backward.measure} is {percent(comparison.error)}"
            )
            message = f"{harm} and no single op explains it; this one's result is the furthest from fp32"
            cure = Cure("tune", "amp.tune searches for the ops to keep in fp32")
            yield self.finding("drift", pair, self.phase(pair), peak(pair.exact.outputs), message, cure)

    def headroom(self) -> Iterator[Finding]:
        """Yield warnings for values that come near the dtype's limit."""
        comparison = self.comparison
        for origin in overflow.forward_origins(comparison, HEADROOM):
            pair = origin.pair
            if comparison.limit / HEADROOM < pair.magnitude <= comparison.limit:
                load = pair.magnitude / comparison.limit
                message = f"it reaches {number(pair.magnitude)}, {load:.0%} of {self.limit}"
                cure = _cure_by_entries(comparison, origin.pairs)
                phase = self.phase(pair)
                yield self.finding("headroom", pair, phase, pair.magnitude, message, cure)


def fp32_failure(comparison: Comparison) -> Finding:
    """Return the finding for a step that is not finite in fp32 either."""
    cure = Cure("none", "no precision setting cures it; fix the model or the data")
    site = Site("loss", None)
    source = None
    magnitude = math.inf
    phase = "backward" if math.isfinite(comparison.exact.loss) else "forward"
    if origin := overflow.fp32_origin(comparison):
        record, phase = origin
        site = Site(*record.key[:2])
        source = record.source
    result = "an output" if comparison.exact.backward is Backward.INFERENCE else "the loss"
    message = f"{result if phase == 'forward' else 'a gradient'} is inf or NaN in fp32 as well"
    return Finding("fp32", *site, phase, magnitude, source, comparison.batch, True, message, cure)


def _tested_flops(comparison: Comparison) -> int:
    """Return the matrix FLOPs that ran in the format under test."""
    if comparison.policy.recipe is not None:
        return comparison.recipe_flops
    return sum(
        pair.low.flops for pair in comparison.pairs if pair.low.decision.dtype == comparison.policy.dtype
    )


def share_is_too_small(comparison: Comparison) -> bool:
    """Return whether too little ran in the format under test for the run to show anything."""
    if not comparison.total_flops:
        return not any(pair.is_low for pair in comparison.pairs)
    return _tested_flops(comparison) < LEAST_SHARE * comparison.total_flops


def _why_uncast(comparison: Comparison) -> tuple[Site, str | None, str, str]:
    """Return the op with the most work outside 16 bits, its source line, the cause and the way out."""
    unseen = comparison.low.trace.unseen_flops
    wide = [pair for pair in comparison.pairs if pair.low.decision.dtype != comparison.policy.dtype]
    if comparison.policy.recipe is not None:
        wide = [pair for pair in comparison.pairs if pair.low.decision.recipe is None]
    if unseen.total() > sum(pair.low.flops for pair in wide):
        ((op, _),) = unseen.most_common(1)
        return Site(op, None), None, f"amp cannot see into {op}", "cast its operands where the model calls it"
    if not wide:
        return Site("step", None), None, "amp saw no op", "compute the result from the model that is passed"
    pair = max(wide, key=lambda each: each.low.flops)
    cause = pair.low.decision.reason
    way_out = "use a level and lists that run matrix products in 16 bits"
    if pair.low.decision.dtype == FLOAT64:
        cause = "float64 is never cast"
        way_out = "convert the batch and the weights to float32"
    elif comparison.policy.level == "O0":
        cause = "O0 casts nothing"
    elif pair.is_low and pair.low.decision.dtype != comparison.policy.dtype:
        cause = f"an autocast region inside the model asks for {pair.low.decision.dtype}"
        way_out = "take that region out, such as the one of Accelerate's mixed_precision, or test its dtype"
    elif pair.is_low:
        way_out = "a recipe takes only linear layers whose sizes fit it, and that are not on keep_16bit"
    elif pair.low.decision.rule == "uncast":
        way_out = "look for a block that switches casting off, or for out= and dtype= in the call"
    return pair.site, pair.exact.source, cause, way_out


def _uncast_finding(comparison: Comparison) -> Finding:
    site, source, cause, way_out = _why_uncast(comparison)
    if tested := _tested_flops(comparison):
        amount = f"only {tested / comparison.total_flops:.1%} of matrix FLOPs"
    else:
        amount = "no matrix product" if comparison.total_flops else "nothing"
    name = recipe_name(comparison.policy) or comparison.policy.dtype.name
    message = f"{amount} ran in {name}, so this run does not test mixed precision: {cause}"
    cure = Cure("none", way_out)
    return Finding("uncast", *site, "forward", 0.0, source, comparison.batch, True, message, cure)


def attribute_drift(layer: Site, findings: list[Finding], comparison: Comparison) -> list[Finding]:
    """Replace a drift finding under a recipe by one that names the layer with the largest error."""
    pair = next(each for each in comparison.pairs if each.site == layer)
    message = (
        f"under {recipe_name(comparison.policy)} the {comparison.exact.backward.measure} is "
        f"{percent(comparison.error)}, and this layer is estimated to cause the largest part"
    )
    cure = Cure("tune", f"amp.tune finds the layers for keep_16bit, such as {entry_for(layer)!r}")
    magnitude = peak(pair.exact.outputs)
    finding = _Examination(comparison).finding("recipe", pair, "forward", magnitude, message, cure)
    return [finding if each.kind == "drift" else each for each in findings]


def examine(comparison: Comparison) -> list[Finding]:
    """Return the findings of one batch, causes before their effects."""
    if not comparison.exact.finite:
        return [fp32_failure(comparison)]
    examination = _Examination(comparison)
    found = list(examination.forward_overflows())
    found += examination.backward_overflow(predicted=bool(found))
    inaccurate = not found and (not comparison.is_accurate or precision.suffers_underflow(comparison))
    if not found:
        found += examination.lost_precision()
    found += examination.underflow(harmful=inaccurate)
    if inaccurate and not found:
        found += examination.drift()
    if share_is_too_small(comparison):
        found.append(_uncast_finding(comparison))
    return [*found, *examination.headroom()]

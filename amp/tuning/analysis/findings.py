"""What a comparison shows to be wrong, and at which op."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from amp.policy.policy import Policy
from amp.steps.protocol import Backward
from amp.support.dtypes import BFLOAT16, FLOAT16, FLOAT64, SHORT_NAMES
from amp.support.messages import place, place_in_words, printable
from amp.tuning.analysis import overflow, precision
from amp.tuning.analysis.globs import family
from amp.tuning.analysis.harm import harms, is_mended, percent
from amp.tuning.analysis.precision import PrecisionLoss
from amp.tuning.replay.comparison import Comparison, Pair, Site, peak

HEADROOM = 4.0
EITHER_PHASE = "forward or backward"  # of an op in a program whose passes amp cannot tell apart
Kind = Literal[
    "fp32", "overflow", "underflow", "precision", "drift", "updates", "recipe", "uncast", "headroom"
]
LEAST_SHARE = 0.1  # of matrix FLOPs in 16 bits: below it, a run says nothing about mixed precision
_WHOLE_STEP = Site("step", None)


@dataclass(frozen=True)
class Cure:
    """What to change for a finding. Entries, a scale and bf16 are offered only once a replay has passed."""

    kind: Literal["entry", "loss_scale", "bfloat16", "master_weights", "tune", "none"]
    text: str
    entries: tuple[str, ...] = ()  # for the custom black list
    loss_scale: float | None = None


_UNSEARCHED = Cure("tune", "amp.tune searches for the ops to keep in fp32, and for a loss scale")


class Remedy(NamedTuple):
    """What a trial that passed had changed. It shows which suspects are causes."""

    listed: Collection[Site]
    widened: Collection[Site]  # all that no longer give 16 bits, such as the ops that follow those
    scale: float
    run: Comparison  # of the same case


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
    step: int = 0  # of training, before that batch

    def __str__(self) -> str:
        return f"{' '.join(filter(None, [self.kind, self.where]))}: {self.message}"

    @property
    def where(self) -> str:
        """Return the pass, the op and the module in words, or "" for a finding about the whole step."""
        is_general = self.kind in ("drift", "updates")
        return "" if is_general else f"in the {self.phase} pass, at {place_in_words(self.op, self.module)}"

    @property
    def when(self) -> str:
        """Return the batch, and how far training had come."""
        return f"batch {self.batch}" + (f" after step {self.step}" if self.step else "")


def number(value: float) -> str:
    """Format a magnitude for a report."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def recipe_name(policy: Policy) -> str | None:
    return None if policy.quantisation is None else printable(policy.quantisation.name)


def can_switch_to_bfloat16(policy: Policy) -> bool:
    return policy.dtype == FLOAT16 and BFLOAT16 in policy.profile.dtypes


def _finding(
    comparison: Comparison, kind: Kind, site: Site, phase: str, message: str, cure: Cure = _UNSEARCHED
) -> Finding:
    return Finding(kind, *site, phase, 0.0, None, comparison.batch, True, message, cure, comparison.step)


class _Examination:
    """Turns one comparison into findings. Each method yields those of one kind."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.name = SHORT_NAMES[comparison.policy.dtype]
        self.limit = f"{self.name}'s limit of {number(comparison.limit)}"

    def finding(
        self, kind: Kind, pair: Pair, phase: str, magnitude: float, message: str, harmful: bool = True
    ) -> Finding:
        found = _finding(self.comparison, kind, pair.site, phase, message)
        return replace(found, magnitude=magnitude, source=pair.exact.source, harmful=harmful)

    def phase(self, pair: Pair, unless_known: str = EITHER_PHASE) -> str:
        """Return the pass that an op belongs to.

        To an observer, the ops of hand-written gradients are forward ops like any other."""
        exact = self.comparison.exact
        if exact.backward is not Backward.UNSCALED:
            return "backward" if pair.low.is_gradient else "forward"
        if exact.loss_position is None or not pair.paired:
            return unless_known
        return "forward" if exact.trace.records.index(pair.exact) <= exact.loss_position else "backward"

    def forward_overflows(self) -> Iterator[Finding]:
        comparison = self.comparison
        # If the loss is wrong, the first overflow came before it.
        presumed = EITHER_PHASE if comparison.has_same_loss else "forward"
        for origin in overflow.harmful_origins(comparison):
            pair = origin.pair
            if pair.magnitude > comparison.limit:
                what = "its result" if pair.magnitude == peak(pair.exact.outputs) else "an operand"
                what = "its derivative, which the loss takes," if pair.low.is_derivative else what
                message = f"{what} reaches {number(pair.magnitude)} in fp32, past {self.limit}"
                if what == "its result" and pair.low.flops:  # which shows whether inputs or weights are large
                    sizes = " and ".join(number(each.peak) for each in pair.exact.operands[:2])
                    message += f", from operands of up to {sizes}"
                if pair.low.saturated:
                    message += "; the device saturates it, so no inf shows"
            else:
                message = f"it gives inf or NaN, unlike in fp32, from operands rounded to {self.name}"
            magnitude = max(pair.magnitude, peak(pair.exact.outputs))
            yield self.finding("overflow", pair, self.phase(pair, presumed), magnitude, message)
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
        else:
            message = f"its gradient is inf or NaN, unlike in fp32, from operands rounded to {self.name}"
        yield self.finding("overflow", pair, "backward", magnitude, message)

    def underflow(self, errors: dict[Pair, float], harmful: bool) -> Iterator[Finding]:
        """Yield one finding for these ops, at the first whose gradient is held in 16 bits."""
        comparison = self.comparison
        if not errors:
            return
        pair = min(errors, key=lambda each: (not each.listable, precision.only_picks(each)))
        magnitude = min(each.peak for each in pair.narrow_gradients if each.peak)
        message = (
            f"its gradient is at most {number(magnitude)} in fp32; at a scale of {comparison.scale:.10g}, "
            f"{self.name} flushes {precision.flushed_share(comparison, pair):.0%} of its nonzero values, "
            f"for an error of {errors[pair]:.0%}"
        )
        if len(errors) > 1:
            message += f" ({len(errors)} ops are affected)"
        yield self.finding("underflow", pair, "backward", magnitude, message, harmful)

    def lost_precision(self, loss: PrecisionLoss, pair: Pair, harmful: bool) -> Finding:
        """Return the finding that the rounding of `pair` is behind a loss."""
        magnitude = precision.flushed_operand(self.comparison, pair) or peak(pair.exact.results)
        tiny = bool(magnitude < self.comparison.format.smallest_normal)
        shown = "its" if loss.magnifier is pair else f"{place(*loss.magnifier.site)} magnifies that: its"
        message = (
            f"{'the model casts' if pair.op == 'cast' else 'it rounds'} values of up to {number(magnitude)} "
            f"to {self.name}, and {shown} {'result' if loss.phase == 'forward' else 'gradient'} is "
            f"{100 * min(loss.error, 9.99):.3g}% off{' its spread' if loss.is_centred else ''}"
        )
        kind: Kind = "underflow" if tiny else "precision"
        return self.finding(kind, pair, self.phase(pair), magnitude, message, harmful)

    def causes(self, remedy: Remedy | None) -> list[Finding]:
        """Return what harms a run that has no overflow. With a remedy, only what that has changed counts."""
        comparison = self.comparison
        flushed = precision.underflows(comparison, comparison.tolerance.for_one_op)
        if remedy is not None and remedy.scale <= comparison.scale:
            is_changed = any(each.site in remedy.widened for each in flushed)
            flushed = flushed if is_changed else {}
        losses = precision.precision_losses(comparison)
        found = [self.lost_precision(*each, harmful=True) for each in _borne_out(losses, remedy)]
        found = [*found, *self.underflow(flushed, harmful=True)] or [*self._by_elimination(losses, remedy)]
        harm = next((each.text for each in harms(comparison)), None)
        if not found:
            message = f"{harm or 'an op is far off'}, and no single op causes that"
            return [_finding(comparison, "drift", _WHOLE_STEP, "forward", message)]
        return [replace(each, message=f"{each.message}. So {harm}") if harm else each for each in found]

    def _by_elimination(self, losses: list[PrecisionLoss], remedy: Remedy | None) -> Iterator[Finding]:
        """Yield the one op that a remedy lists, or else a suspect that follows its ops into fp32."""
        if remedy is None or not is_mended(self.comparison, remedy.run):
            return
        listed = [pair for pair in self.comparison.pairs if pair.site in remedy.listed]
        if len({pair.site if pair.low.flops else family(pair.site) for pair in listed}) == 1:
            pair = max(listed, key=lambda each: each.centred_error)
            magnitude = peak(pair.exact.results)
            message = f"it rounds values of up to {number(magnitude)} to {self.name}, which need more digits"
            yield self.finding("precision", pair, self.phase(pair), magnitude, message)
            return
        followers = ((loss, x) for loss in losses for x in loss.suspects if x.site in remedy.widened)
        for loss, pair in itertools.islice(followers, 1):
            yield self.lost_precision(loss, pair, harmful=True)

    def headroom(self) -> Iterator[Finding]:
        """Yield warnings for values that come near the dtype's limit."""
        comparison = self.comparison
        for origin in overflow.forward_origins(comparison, HEADROOM):
            pair = origin.pair
            if comparison.limit / HEADROOM < pair.magnitude <= comparison.limit:
                load = pair.magnitude / comparison.limit
                message = f"it reaches {number(pair.magnitude)}, {load:.0%} of {self.limit}"
                yield self.finding("headroom", pair, self.phase(pair), pair.magnitude, message, harmful=False)


def _borne_out(losses: list[PrecisionLoss], remedy: Remedy | None) -> list[tuple[PrecisionLoss, Pair]]:
    """Return the losses with their causes: casts that the remedy has undone, or suspects that it lists."""
    if remedy is None:
        return [(loss, loss.suspects[0]) for loss in losses]
    found = []
    for loss in losses:
        listed = [each for each in loss.suspects if each.site in remedy.listed]
        casts = [each for each in loss.suspects if each.op == "cast" and each.site in remedy.widened]
        found += [(loss, each) for each in (listed or casts)[:1]]
    # A listed op may only be lending its dtype to a cast that turns ids or positions into others.
    return sorted(found, key=lambda each: each[0].magnifier.op != "cast")


def fp32_failure(comparison: Comparison) -> Finding:
    """Return the finding for a step that is not finite in fp32 either."""
    site, source = Site("loss", None), None
    phase = "backward" if math.isfinite(comparison.exact.loss) else "forward"
    if origin := overflow.fp32_origin(comparison):
        record, phase = origin
        site, source = Site(*record.key[:2]), record.source
    result = "an output" if comparison.exact.backward is Backward.INFERENCE else "the loss"
    message = f"{result if phase == 'forward' else 'a gradient'} is inf or NaN in fp32 as well"
    way_out = "no precision setting cures it; fix the model or the data"
    if comparison.step:
        message += f", once the copy has trained for {comparison.step} steps"
        way_out = "training diverges in fp32; pass an optimizer with a lower rate, or fewer steps"
    elif comparison.exact.needs_float64:
        message += ". It is finite in float64, as the program is written, but amp narrows float64 to fp32"
        way_out = (
            "use constants that fp32 holds, such as 1 - 1e-7 for 1 - 1e-15, or convert the values that need "
            "more with .astype(np.float64), which amp leaves alone"
        )
    finding = _finding(comparison, "fp32", site, phase, message, Cure("none", way_out))
    return replace(finding, magnitude=math.inf, source=source)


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
        return _WHOLE_STEP, None, "amp saw no op", "compute the result from the model that is passed"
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
    return replace(
        _finding(comparison, "uncast", site, "forward", message, Cure("none", way_out)), source=source
    )


def attribute_drift(layer: Site, findings: list[Finding], comparison: Comparison) -> list[Finding]:
    """Replace a drift finding under a recipe by one that names the layer with the largest error."""
    pair = next(each for each in comparison.pairs if each.site == layer)
    message = (
        f"under {recipe_name(comparison.policy)} the {comparison.exact.backward.measure} is "
        f"{percent(comparison.error)}, and this layer is estimated to cause the largest part"
    )
    cure = Cure("tune", "amp.tune finds the layers for keep_16bit")
    finding = _Examination(comparison).finding("recipe", pair, "forward", peak(pair.exact.outputs), message)
    return [replace(finding, cure=cure) if each.kind == "drift" else each for each in findings]


def examine(comparison: Comparison, remedy: Remedy | None = None) -> list[Finding]:
    """Return the findings of one batch, causes before their effects."""
    if not comparison.exact.finite:
        return [fp32_failure(comparison)]
    examination = _Examination(comparison)
    found = list(examination.forward_overflows())
    found += examination.backward_overflow(predicted=bool(found))
    if not found and not precision.is_sound(comparison):
        found = examination.causes(remedy)
    elif not found:
        gross = precision.gross_losses(comparison)
        found = [examination.lost_precision(each, each.suspects[0], harmful=False) for each in gross]
    if not any(each.kind == "underflow" for each in found):
        found += examination.underflow(precision.underflows(comparison, precision.NOTABLE_UNDERFLOW), False)
    if share_is_too_small(comparison):
        found.append(_uncast_finding(comparison))
    return [*found, *examination.headroom()]

"""What a comparison shows to be wrong, and what cures it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from amp.debugging.places import place
from amp.support.dtypes import BFLOAT16, FLOAT16, SHORT_NAMES
from amp.tuning import erosion, overflow
from amp.tuning.comparison import Comparison, Pair, Site, finite, peak
from amp.tuning.lists import entry_for
from amp.tuning.scales import fit_scale

HEADROOM = 4.0
Kind = Literal["fp32", "overflow", "underflow", "precision", "drift", "headroom"]


@dataclass(frozen=True)
class Cure:
    kind: Literal["entry", "loss_scale", "bfloat16", "tune", "none"]
    text: str
    entries: tuple[str, ...] = ()  # for the custom black list
    loss_scale: float | None = None


@dataclass(frozen=True)
class Finding:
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
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.2%}" if math.isfinite(share) else "not finite"


def is_accurate(comparison: Comparison, tolerance: float) -> bool:
    return comparison.finite and comparison.gradient_error <= tolerance


def _by_entries(comparison: Comparison, pairs: Iterable[Pair], *, of_range: bool = True) -> Cure:
    pairs = list(pairs)
    policy = comparison.policy
    has_bf16 = of_range and policy.dtype == FLOAT16 and BFLOAT16 in policy.profile.dtypes
    listed = tuple(dict.fromkeys(entry_for(pair.site) for pair in pairs if pair.listable))
    cost = sum(pair.low.flops for pair in set(pairs) if pair.listable) / (comparison.flops()[1] or 1)
    if has_bf16 and (not listed or (cost > 0.5 and len(listed) > 8)):
        return Cure("bfloat16", 'use dtype="bfloat16", which has the range of fp32')
    if not listed:
        cause = (
            "the device rounds fp32 operands too"
            if not pairs[0].stores_low
            else "the policy does not cast it"
        )
        return Cure("none", f"no list entry helps, as {cause}; rescale the values in the model")
    shown = ", ".join(map(repr, listed[:3])) + f" and {len(listed) - 3} more" * (len(listed) > 3)
    return Cure("entry", f"add {shown} to custom_black_list" + ", or use bfloat16" * has_bf16, listed)


def _by_scale(comparison: Comparison, tolerance: float, pair: Pair) -> Cure:
    fit = fit_scale([comparison], tolerance)
    if pair not in (*fit.too_large, *fit.too_small) and fit.scale != comparison.scale:
        found = " (a dynamic GradScaler gets there by skipping steps)" * (fit.scale < comparison.scale)
        return Cure("loss_scale", f"use a loss scale of {fit.scale:.0f}{found}", loss_scale=fit.scale)
    cure = _by_entries(comparison, [pair, *fit.too_large, *fit.too_small])
    if cure.kind != "entry":
        return cure
    text = f"no loss scale alone cures it: at a scale of {fit.scale:.0f}, {cure.text}"
    return Cure("entry", text, cure.entries, fit.scale)


def is_spared(comparison: Comparison, origin: overflow.Origin, tolerance: float) -> bool:
    """An infinity that left the loss and the gradients right was absorbed, by whatever op."""
    same_loss = math.isclose(comparison.low.loss, comparison.exact.loss, rel_tol=tolerance)
    return not finite(origin.pair.low.outputs) and same_loss and is_accurate(comparison, tolerance)


class _Examination:
    def __init__(self, comparison: Comparison, tolerance: float) -> None:
        self.comparison, self.tolerance = comparison, tolerance
        self.name = SHORT_NAMES[comparison.policy.dtype]
        self.limit = f"{self.name}'s limit of {number(comparison.limit)}"

    def finding(
        self,
        kind: Kind,
        pair: Pair,
        phase: str,
        magnitude: float,
        message: str,
        cure: Cure,
        harmful: bool = True,
    ) -> Finding:
        where = pair.exact.source, self.comparison.batch
        return Finding(kind, *pair.site, phase, magnitude, *where, harmful, message, cure)

    def forward_overflows(self) -> Iterator[Finding]:
        comparison = self.comparison
        for origin in overflow.forward_origins(comparison):
            pair = origin.pair
            if is_spared(comparison, origin, self.tolerance):
                continue
            if pair.magnitude > comparison.limit:
                what = "its result" if pair.magnitude == peak(pair.exact.outputs) else "an operand"
                message = f"{what} reaches {number(pair.magnitude)} in fp32, past {self.limit}"
                message += "; the device saturates it, so no inf shows" * pair.low.saturated
                cure = _by_entries(comparison, [pair, *origin.followers])
            else:
                message = f"it gives inf or NaN, unlike in fp32, from operands rounded to {self.name}"
                cure = _by_entries(comparison, [pair, *erosion.rounders(comparison, pair)])
            magnitude = max(pair.magnitude, peak(pair.exact.outputs))
            yield self.finding("overflow", pair, "forward", magnitude, message, cure)

    def backward_overflow(self, predicted: bool) -> Iterator[Finding]:
        comparison = self.comparison
        if (pair := overflow.backward_origin(comparison, predicted=predicted)) is None:
            return
        magnitude = peak(pair.narrow_gradients) or peak(pair.exact.outgoing)
        if magnitude * comparison.scale > comparison.limit / 2:
            message = (
                f"a gradient of {number(magnitude)} in fp32, times the scale of {comparison.scale:.10g}, "
                f"{'would pass' if predicted else 'passes'} {self.limit}"
            )
            cure = _by_scale(comparison, self.tolerance, pair)
        else:
            message = f"its gradient is inf or NaN, unlike in fp32, from operands rounded to {self.name}"
            cure = _by_entries(comparison, [pair, *erosion.rounders(comparison, pair)])
        yield self.finding("overflow", pair, "backward", magnitude, message, cure)

    def underflow(self, harmful: bool) -> Iterator[Finding]:
        comparison, scale = self.comparison, np.array([self.comparison.scale])
        errors = {
            pair: erosion.gradient_underflow(comparison, pair, scale)[0] for pair in comparison.backward
        }
        threshold = max(self.tolerance if harmful else 0.1, max(errors.values(), default=0) / 4)
        if not (affected := [pair for pair, error in errors.items() if error > threshold]):
            return
        pair = next((each for each in affected if each.kind != "view"), affected[0])
        magnitude = min(each.peak for each in pair.narrow_gradients if each.peak)
        message = (
            f"its gradient is at most {number(magnitude)} in fp32; at a scale of {comparison.scale:.10g}, "
            f"{self.name} flushes {erosion.flushed_share(comparison, pair):.0%} of its nonzero values, "
            f"for an error of {errors[pair]:.0%}"
        ) + f" ({len(affected)} ops are affected)" * (len(affected) > 1)
        cure = _by_scale(comparison, self.tolerance, pair)
        yield self.finding("underflow", pair, "backward", magnitude, message, cure, harmful)

    def precision(self) -> Iterator[Finding]:
        for loss in erosion.precision_losses(self.comparison, self.tolerance):
            pair, magnitude = loss.rounder, peak(loss.rounder.exact.outputs)
            tiny = bool(magnitude < self.comparison.format.smallest_normal)
            shown = "its" if loss.magnifier is pair else f"{place(*loss.magnifier.site)} magnifies that: its"
            message = (
                f"it rounds values of up to {number(magnitude)} to {self.name}, and {shown} "
                f"{'result' if loss.phase == 'forward' else 'gradient'} is {min(loss.error, 100):.0%} off"
            )
            cure = _by_entries(self.comparison, loss.cure, of_range=tiny)
            yield self.finding(
                "underflow" if tiny else "precision", pair, "forward", magnitude, message, cure
            )

    def drift(self) -> Iterator[Finding]:
        comparison = self.comparison
        if comparison.pairs:
            pair = max(comparison.pairs, key=lambda each: (each.listable, each.error))
            message = (
                f"the gradient error is {percent(comparison.gradient_error)} and no single op explains it; "
                "this one's result is the furthest from fp32"
            )
            cure = Cure("tune", "amp.tune searches for the ops to keep in fp32")
            yield self.finding("drift", pair, "forward", peak(pair.exact.outputs), message, cure)

    def headroom(self) -> Iterator[Finding]:
        comparison = self.comparison
        for origin in overflow.forward_origins(comparison, HEADROOM):
            pair = origin.pair
            if comparison.limit / HEADROOM < pair.magnitude <= comparison.limit:
                load = pair.magnitude / comparison.limit
                message = f"it reaches {number(pair.magnitude)}, {load:.0%} of {self.limit}"
                cure = _by_entries(comparison, [pair, *origin.followers])
                yield self.finding("headroom", pair, "forward", pair.magnitude, message, cure, harmful=False)


def fp32_failure(comparison: Comparison) -> Finding:
    cure = Cure("none", "no precision setting cures it; fix the model or the data")
    site, phase, source, magnitude = Site("loss", None), "forward", None, math.inf
    if origin := overflow.fp32_origin(comparison):
        record, phase = origin
        site, source = Site(*record.key[:2]), record.source
    message = f"{'the loss' if phase == 'forward' else 'a gradient'} is inf or NaN in fp32 as well"
    return Finding("fp32", *site, phase, magnitude, source, comparison.batch, True, message, cure)


def examine(comparison: Comparison, tolerance: float) -> list[Finding]:
    """The findings of one batch, causes before their effects."""
    if not comparison.exact.finite:
        return [fp32_failure(comparison)]
    examination = _Examination(comparison, tolerance)
    found = list(examination.forward_overflows())
    found += examination.backward_overflow(predicted=bool(found))
    inaccurate = not found and not is_accurate(comparison, tolerance)
    if inaccurate:
        found += examination.precision()
    found += examination.underflow(harmful=inaccurate)
    if inaccurate and not found:
        found += examination.drift()
    return [*found, *examination.headroom()]

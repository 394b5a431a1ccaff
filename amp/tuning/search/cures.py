"""Giving a report the cause and the cure that a search has shown by replaying the step."""

from __future__ import annotations

import functools
from dataclasses import replace

from amp.steps.protocol import Backward
from amp.support.dtypes import BFLOAT16, FLOAT32
from amp.support.messages import printable
from amp.tuning.analysis import overflow
from amp.tuning.analysis.findings import Cure, Remedy, can_switch_to_bfloat16, examine
from amp.tuning.analysis.harm import percent
from amp.tuning.replay.comparison import peak
from amp.tuning.report.diagnosis import Report
from amp.tuning.search.greedy import Search
from amp.tuning.search.trials import Trial

SEARCHED_KINDS = frozenset({"overflow", "underflow", "precision", "drift"})  # of the findings that it cures
_MANY_ENTRIES = 8


def try_bfloat16(search: Search) -> Trial | None:
    """Return the trial in bf16, if fp16's range may be the fault and bf16 passes."""
    base, runner = search.base, search.runner
    found = (each for comparison in search.first.comparisons for each in examine(comparison))
    is_about_range = any(each.harmful and each.kind in ("overflow", "underflow") for each in found)
    can_switch = can_switch_to_bfloat16(base) and runner.step.stored_in is None
    if not (is_about_range and can_switch and runner.count < search.max_trials):
        return None
    policy = replace(base, dtype=BFLOAT16, loss_scale=None)
    if search.target is not None:
        policy = search.target.as_run(policy, {site.op for site in search.sites})[0]
    trial = runner.run(policy, 1.0)
    return trial if trial.passes and not trial.share_is_too_small else None


def _replayed(trial: Trial) -> str:
    """Return the figures of the trial that showed a cure to work."""
    measure = trial.comparisons[0].exact.backward.measure
    share = f"{trial.share:.0%} of matrix FLOPs in 16 bits"
    return f"Replayed so, the {measure} is {percent(trial.error)}, with {share}"


def _by_search(search: Search) -> Cure:
    """Return the cure that the search's best trial ran, with every entry that it takes."""
    first, best = search.first, search.best
    black = sorted(best.policy.custom_black_list - first.policy.custom_black_list)
    white = sorted(best.policy.custom_white_list - first.policy.custom_white_list)
    dropped = sorted(first.policy.custom_white_list - best.policy.custom_white_list)
    changes = [
        action.format(printable(", ".join(map(repr, entries))))
        for action, entries in (
            ("add {} to custom_black_list", black),
            ("add {} to custom_white_list", white),
            ("take {} off custom_white_list", dropped),
        )
        if entries
    ]
    scale = best.scale if best.comparisons[0].exact.backward.takes_scale else None
    if best.scale != first.scale or not changes:
        changes.append(f"start the loss scale at {best.scale:.0f}")
    text = f"{', and '.join(changes)}. {_replayed(best)}"
    return Cure("entry" if black else "loss_scale", text, tuple(black), scale)


def _why_none(search: Search) -> Cure:
    """Return the advice for a fault that no trial has cured."""
    if search.ran_out:
        return Cure(
            "tune", "none was found in a short search; amp.tune with more max_trials searches further"
        )
    for comparison in search.best.comparisons:
        for origin in overflow.harmful_origins(comparison):
            pair = origin.pair
            rounds_fp32 = comparison.policy.profile.arithmetic.get((pair.kind, FLOAT32)) == "float16"
            if rounds_fp32 and peak(pair.exact.operands) > comparison.limit:
                cause = "the device rounds fp32 operands too"
                return Cure("none", f"no list entry helps, as {cause}; rescale the values in the model")
    way_out = "look for a 16-bit cast, tensor or weight of the model's own, or rescale its values"
    return Cure("none", f"no list entry that was replayed cures it; {way_out}")


def explain(report: Report, search: Search, in_bfloat16: Trial | None = None) -> None:
    """Give the report's harmful findings the search's cure, and keep the causes that this cure bears out."""
    first, best = search.first, search.best
    is_cured = best.is_healthy and best is not first
    cure = _by_search(search) if is_cured else _why_none(search)
    report.cured = replace(best.policy, loss_scale=best.scale) if is_cured else None
    is_costly = best.share < 1 / 2 and len(cure.entries) > _MANY_ENTRIES
    if (is_costly or not is_cured) and (trial := in_bfloat16 or try_bfloat16(search)):
        report.cured = replace(trial.policy, loss_scale=None)
        cure = Cure("bfloat16", f'use dtype="bfloat16", which has the range of fp32. {_replayed(trial)}')
    backward = first.comparisons[0].exact.backward
    if is_cured:
        widened = first.low_sites() - best.low_sites()
        remedy = functools.partial(Remedy, {*search.needed, *search.suspected}, widened, best.scale)
        runs = zip(first.comparisons, best.comparisons, strict=True)
        causes = (each for before, after in runs for each in examine(before, remedy(after)))
        if borne_out := [each for each in causes if each.harmful and each.kind in SEARCHED_KINDS]:
            guessed = SEARCHED_KINDS - {"overflow"}
            report.findings = [x for x in report.findings if not (x.harmful and x.kind in guessed)]
            report.add_findings(borne_out)
    for position, finding in enumerate(report.findings):
        if finding.harmful and finding.kind in SEARCHED_KINDS:
            is_unscaled = backward is Backward.UNSCALED and finding.phase != "forward"
            hint = f". {backward.why_unscaled}" if is_unscaled else ""
            report.findings[position] = replace(finding, cure=replace(cure, text=cure.text + hint))

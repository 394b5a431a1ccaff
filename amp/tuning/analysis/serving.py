"""A model that is cast to 16 bits and has no autocast: what breaks, and how to serve it from 16 bits."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from amp.policy import entries
from amp.policy.policy import Policy
from amp.steps.protocol import Step
from amp.support.dtypes import FLOAT16
from amp.support.messages import printable
from amp.tuning.analysis import overflow, precision
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.findings import HEADROOM, share_is_too_small
from amp.tuning.analysis.globs import Reason, merged, with_black
from amp.tuning.analysis.harm import harms, percent
from amp.tuning.replay.comparison import Comparison, Site
from amp.tuning.replay.replayer import Reference

_ROUNDS = 4
_BATCHES = 4  # on which the model is tried with no autocast


class Advice(NamedTuple):
    """The modules to keep in fp32 when serving, and a sentence on it."""

    modules: tuple[str, ...]
    text: str


class Sample:
    """The few batches to try: first those that 16 bits harm, or that reach ops which no earlier one did."""

    def __init__(self) -> None:
        self.references: list[Reference] = []
        self._sites: set[object] = set()

    def offer(self, reference: Reference, is_harmed: bool) -> None:
        sites = {record.key[:2] for record in reference.run.trace.records}
        is_telling = is_harmed or not sites <= self._sites
        self._sites |= sites
        self.references.insert(0 if is_telling else len(self.references), reference)
        del self.references[_BATCHES:]


def without_autocast(evaluator: Evaluator, reference: Reference, policy: Policy) -> tuple[Policy, Comparison]:
    """Return a policy that imitates 16-bit weights with no autocast, and the run under it.

    That is O2 with no black list, but for the products that the model itself computes in fp32."""
    evaluator = evaluator.halved
    plain = Policy(
        policy.device, evaluator.replayer.step.stored_in or policy.dtype, "O2", policy.profile.black_at_o2
    )
    comparison = evaluator.compare(reference, plain, 1.0)
    sites = {pair.site: pair.is_forced_low for pair in comparison.pairs if pair.listable}
    wide = {pair.site: Reason("") for pair in comparison.pairs if pair.low.given_fp32 and pair.listable}
    if not wide:
        return plain, comparison
    plain = with_black(plain, wide, sites)[0]
    return plain, evaluator.compare(reference, plain, 1.0)


def _is_healthy(comparison: Comparison) -> bool:
    return precision.is_sound(comparison) and not overflow.harmful_origins(comparison)


def _culprits(comparison: Comparison) -> set[str]:
    """Return the paths of the modules that overflow or lose precision."""
    origins = overflow.forward_origins(comparison, HEADROOM) if overflow.harmful_origins(comparison) else []
    pairs = [pair for origin in origins for pair in origin.pairs]
    pairs = pairs or [pair for loss in precision.precision_losses(comparison) for pair in loss.suspects]
    # An op that follows its operands may be cured along with the product that feeds it.
    pairs = [pair for pair in pairs if pair.is_forced_low] or pairs
    return {pair.site.module or "" for pair in pairs if pair.listable}


def _entries(modules: Collection[str], paths: Collection[str]) -> list[str]:
    """Return `*@` entries that match these modules and no other path."""

    def sites(chosen: Collection[str]) -> list[Site]:
        return [Site(entries.ANY_OP, path) for path in chosen]

    outside = [path for path in paths if path and not _is_inside(path, modules)]
    return list(merged(sites(sorted(modules)), sites([*modules, *outside])))


def _is_inside(path: str, modules: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{module}.") for module in modules)


def o2_setup(step: Step, policy: Policy) -> str:
    """Return the call of `decorate` that a replay under the policy imitates, or "" if it imitates none."""
    if policy.level != "O2" or step.stored_in is not None or step.is_decorated or not step.has_tape:
        return ""
    settings = f'level="O2", dtype="{policy.dtype.name}"'
    if not step.is_servable:
        return f"amp.decorate(model, optimizer, {settings})"
    kept = entries.covered_whole(policy.custom_black_list, step.paths())
    outermost = [path for path in kept if not _is_inside(path.rpartition(".")[0], kept)]
    excluded = f", excluded_layers={outermost}" if outermost else ""
    return printable(f"amp.decorate(model, {settings}, master_weight=False{excluded})")


def _what_is_wrong(comparisons: Sequence[Comparison]) -> str:
    """Return a phrase on the worst harm."""
    worst = max(comparisons, key=lambda each: (not _is_healthy(each), each.error))
    return next((each.text for each in harms(worst)), f"the output error is {percent(worst.error)}")


def advise(evaluator: Evaluator, references: Sequence[Reference], policy: Policy) -> Advice:
    """Try the model as after `.half()`. If that breaks it, find a way to serve it that a replay passes."""
    step = evaluator.replayer.step
    plain, first = without_autocast(evaluator, references[0], policy)
    comparisons = [first, *(evaluator.halved.compare(each, plain, 1.0) for each in references[1:])]
    method = "half" if plain.dtype == FLOAT16 else plain.dtype.name
    opening = "As it is loaded" if step.stored_in else f"After model.{method}()"
    opening += ", with no autocast, the model"
    if all(map(_is_healthy, comparisons)):
        error = percent(max(each.error for each in comparisons))
        return Advice((), f"{opening} works: its output error is at most {error}.")
    opening += f" goes wrong: {_what_is_wrong(comparisons)}."
    if step.stored_in is None:
        opening += (
            " A loader that keeps some modules in fp32, as from_pretrained(dtype=...) can, may not: diagnose "
            "the model as that loads it."
        )
    kept: set[str] = set()
    for count in range(_ROUNDS):
        found = kept.union(*map(_culprits, comparisons)) - {""}
        if count and found == kept:
            break
        kept = {path for path in found if not _is_inside(path, found - {path})}
        listed = _entries(kept, step.paths())
        cured = Policy(policy.device, plain.dtype, "O2", custom_black_list=listed)
        comparisons = [evaluator.compare(each, cured, 1.0) for each in references]
        if all(map(_is_healthy, comparisons)) and not any(map(share_is_too_small, comparisons)):
            setup = o2_setup(step, cured)
            black = f", custom_black_list={listed}" if listed else ""
            block = printable(f'amp.auto_cast(level="O2", dtype="{plain.dtype.name}"{black}, model=model)')
            return Advice(
                tuple(path for path in step.paths() if path in kept),
                f"{opening} To serve it from 16-bit weights, {f'call {setup} and ' if setup else ''}run it "
                f"inside {block}. Replayed so, its error is at most "
                f"{percent(max(each.error for each in comparisons))}.",
            )
    return Advice(
        (), f"{opening} Keeping a few modules in fp32 does not cure that; serve it from fp32 weights."
    )

"""A model that is loaded in 16 bits with no autocast: what breaks, and which modules to keep in fp32."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from amp.policy import entries
from amp.policy.policy import Policy
from amp.support.messages import printable
from amp.tuning.analysis import overflow, precision
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.findings import HEADROOM, can_switch_to_bfloat16, percent
from amp.tuning.analysis.globs import Reason, merged, with_black
from amp.tuning.replay.comparison import Comparison, Site
from amp.tuning.replay.replayer import Reference

_ROUNDS = 4


class Advice(NamedTuple):
    """The modules to keep in fp32 when serving, and a sentence on it."""

    modules: tuple[str, ...]
    text: str


def without_autocast(evaluator: Evaluator, reference: Reference, policy: Policy) -> tuple[Policy, Comparison]:
    """Return a policy that imitates 16-bit weights with no autocast, and the run under it.

    That is O2 with no black list, but for the products that the model itself computes in fp32."""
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
    pairs = pairs or [pair for loss in precision.precision_losses(comparison) for pair in loss.cure]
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


def advise(evaluator: Evaluator, references: Sequence[Reference], policy: Policy) -> Advice:
    """Find the modules that need fp32 when the model has no autocast, and verify them by a run."""
    plain, first = without_autocast(evaluator, references[0], policy)
    comparisons = [first, *(evaluator.compare(each, plain, 1.0) for each in references[1:])]
    opening = f"Loaded in {plain.dtype.name} with no autocast"
    error = percent(max(each.error for each in comparisons))
    if all(map(_is_healthy, comparisons)):
        return Advice((), f"{opening}, the model works: its output error is at most {error}.")
    opening += f", the model goes wrong: its output error is {error}."
    others = 'bind a tuned policy to it with amp.apply(model, "policy.toml")'
    if can_switch_to_bfloat16(plain) and any(map(overflow.harmful_origins, comparisons)):
        others = f"load it in bfloat16, or {others}"
    kept: set[str] = set()
    for _ in range(_ROUNDS):
        found = kept.union(*map(_culprits, comparisons))
        if found == kept or "" in found:
            break
        kept = {path for path in found if not _is_inside(path, found - {path})}
        listed = _entries(kept, evaluator.replayer.step.paths())
        cured = replace(plain, custom_black_list=plain.custom_black_list | set(listed))
        comparisons = [evaluator.compare(each, cured, 1.0) for each in references]
        if all(map(_is_healthy, comparisons)):
            names = printable(", ".join(entries.split(entry)[1] for entry in listed))
            return Advice(
                tuple(path for path in evaluator.replayer.step.paths() if path in kept),
                f"{opening} Keep these modules in fp32, with their results, and cast down only what enters "
                f"the next 16-bit product: {names}. The error is then at most "
                f"{percent(max(each.error for each in comparisons))}. In transformers, a model class lists "
                f"such modules in _keep_in_fp32_modules. Or {others}.",
            )
    return Advice((), f"{opening} Keeping a few modules in fp32 does not cure that; {others}.")

"""`tune`: it runs the searches, and says what they found or why they failed."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from amp.export.targets import ExportTarget, target_named
from amp.policy.policy import Policy
from amp.steps.protocol import LossFunction
from amp.support.files import PathLike
from amp.support.warnings import TuningWarning, warn
from amp.tuning.analysis.findings import LEAST_SHARE, recipe_name
from amp.tuning.analysis.harm import harms, percent
from amp.tuning.analysis.scales import first_scale
from amp.tuning.analysis.serving import Sample
from amp.tuning.arguments import Progress, positive_or_none, silent
from amp.tuning.diagnosis import (
    add_serving_advice,
    evaluator_for,
    policy_under_test,
    remark_on_hardware,
)
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.tuning import Tuning
from amp.tuning.search.cures import explain, try_bfloat16
from amp.tuning.search.greedy import Search
from amp.tuning.search.tiers import RecipeSearch
from amp.tuning.search.trials import Trial, TrialRunner
from amp.tuning.training import Training, step_count

_FEWEST_TRIALS = 4  # the policy as given, one cure, all in fp32, and the replay


def _why_untested(report: Report) -> str:
    """Return the failure message for a policy under which little was cast."""
    uncast = next(each for each in report.findings if each.kind == "uncast")
    return f"No policy was verified: {uncast.message}; {uncast.cure.text}."


def _why_it_failed(search: Search, last: Trial, after: Report) -> str:
    """Return the failure message for a search between 16 bits and fp32."""
    if search.first.share_is_too_small and search.first.comparisons[0].exact.finite:
        return _why_untested(after)
    if (culprit := after.culprit) is not None and culprit.kind == "fp32":
        return f"No policy was verified, since {after.verdict}: {culprit.message}; {culprit.cure.text}."
    if lost := [each for each in after.findings if each.kind == "updates" and each.harmful]:
        return f"No policy will do while {lost[0].message}; {lost[0].cure.text}."
    goal = f"the tolerance of {last.tolerance.value:g}"
    if last.passes:
        goal += f" with {LEAST_SHARE:.0%} or more of matrix FLOPs in 16 bits"
    opening = "No policy" if search.target is None else f"No policy that {search.target.name} can express"
    if search.ran_out:
        return f"{opening} was found that meets {goal} before the trials ran out; raise max_trials."
    cause = ""
    if after.culprit is not None:
        cause = f" {after.verdict}."
    elif last.passes and search.target is not None:
        cause = " Its lists have no scopes, so an op that needs fp32 in one module gets it in all."
    elif last.passes:
        cause = " Most of the work needs fp32."
    elif search.least_error is not None:
        cause = f" With every op in fp32 the error on this device is still {percent(search.least_error)}."
    return f"{opening} meets {goal}.{cause}"


def _with_scale(trial: Trial, policy: Policy) -> Policy:
    """Return the policy with the trial's loss scale, if it has a use for one."""
    is_needless = trial.scale == first_scale(replace(policy, loss_scale=None)) == 1
    takes_scale = trial.comparisons[0].exact.backward.takes_scale
    return replace(policy, loss_scale=trial.scale if takes_scale and not is_needless else None)


def _search_op_lists(search: Search, lower: bool, training: Training) -> Tuning:
    """Search between 16 bits and fp32, and return the result. Its trial is left in `search.best`."""
    runner, first = search.runner, search.first
    before = first.report(runner.step)
    if runner.step.is_servable:
        sample = Sample()
        for reference, comparison in zip(runner.references(), first.comparisons, strict=True):
            sample.offer(reference, bool(harms(comparison)))
        add_serving_advice(before, runner.evaluator, sample.references)
    remark_on_hardware(before, runner.evaluator)
    remarks = list(before.remarks)
    is_searched = first.is_finite_in_fp32 and not first.share_is_too_small
    if is_searched:
        search.run(lower)
    found, reasons = search.policy(search.suspected)
    last = search.best
    if found != last.policy or any(each.scale != last.scale for each in last.comparisons):
        last = search.best = runner.run(found, last.scale)
    after = last.report(search.runner.step)
    in_bfloat16 = None if last.passes and after.ok else try_bfloat16(search)
    if is_searched and not before.ok:
        explain(before, search, in_bfloat16)
    if in_bfloat16:
        figures = f"{in_bfloat16.share:.1%} of matrix FLOPs and an error of {percent(in_bfloat16.error)}"
        remarks.insert(
            0, f"bfloat16 passes, with {figures}. Tune again with dtype bfloat16 (--dtype bfloat16)."
        )
    training.add_to(before)
    training.add_to(after)
    ok = last.passes and after.ok
    failure = "" if ok else _why_it_failed(search, last, after)
    return Tuning(
        policy=_with_scale(last, found),
        loss_scale=last.scale,
        gradient_error=after.gradient_error,
        low_precision_share=last.share,
        trials=runner.count,
        ok=ok,
        reasons={**reasons, **search.whitelisted},
        before=before,
        after=after,
        least_error=search.least_error,
        failure=failure,
        target=None if search.target is None else search.target.name,
        remarks=tuple(remarks),
        passes_in_bfloat16=bool(in_bfloat16),
    )


def _why_the_recipe_failed(search: RecipeSearch, last: Trial, share: float | None) -> str:
    """Return the failure message for a search under a recipe, or "" if it succeeded."""
    name = recipe_name(search.base)
    most = search.whole.recipe_share
    if not search.layers or (share is None and search.whole.share_is_too_small):
        return _why_untested(search.whole.report(search.runner.step))
    if share is not None and most < share:
        return f"No policy runs {share:.1%} of matrix FLOPs in {name}: only {most:.1%} can take it."
    if last.overflows:
        return f"No policy was verified under {name}. {last.report(search.runner.step).verdict}."
    goal = f"the tolerance of {last.tolerance.value:g}"
    if share is not None:
        is_acceptable = last.passes or last.tolerance.is_default
        return "" if is_acceptable else f"No policy was found that meets {goal} at that share."
    if last.passes and last.recipe_share >= LEAST_SHARE:
        return ""
    return f"No policy was found that meets {goal} with {LEAST_SHARE:.0%} or more of matrix FLOPs in {name}."


def _with_recipe(plain: Tuning, search: RecipeSearch, share: float | None, training: Training) -> Tuning:
    """Choose the layers that take the recipe, and return the result."""
    last, reasons = search.run(share)
    after = last.report(search.runner.step)
    training.add_to(after)
    failure = _why_the_recipe_failed(search, last, share)
    if share is not None and not failure:  # the share was given in place of a tolerance
        after.findings = [replace(each, harmful=False) for each in after.findings]
    return replace(
        plain,
        policy=_with_scale(last, last.policy),
        loss_scale=last.scale,
        gradient_error=after.gradient_error,
        low_precision_share=last.share,
        trials=search.runner.count,
        ok=not failure and after.ok,
        reasons={**reasons, **plain.reasons},
        before=search.whole.report(search.runner.step),
        after=after,
        failure=failure,
        remarks=(),
        is_accurate=last.is_accurate,
        curve=search.curve,
    )


def _require_settings(
    policy: Policy, share: float | None, target: ExportTarget | None, max_trials: int
) -> None:
    """Raise if the policy, share, target and number of trials do not go together."""
    if share is not None and policy.recipe is None:
        raise ValueError(
            "share is that of the FLOPs in a recipe, and the policy has none; add one (--recipe)"
        )
    if policy.recipe is not None and target is not None:
        raise ValueError(f"{target.name}'s lists have no recipes; leave out the target or the recipe")
    if policy.recipe is not None and max_trials < 2 * _FEWEST_TRIALS:
        raise ValueError(f"with a recipe max_trials must be at least {2 * _FEWEST_TRIALS}, not {max_trials}")
    if target is not None:
        target.as_run(policy, ())  # refuses now what no widening helps


def tune(
    model: Any,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    *,
    policy: Policy | PathLike | None = None,
    tolerance: float | None = None,
    max_trials: int = 30,
    lower: bool = False,
    inference: bool = False,
    target: str | None = None,
    share: float | None = None,
    optimizer: Any = None,
    steps: int | None = None,
    progress: Progress = silent,
) -> Tuning:
    """Search for list entries under which every batch is healthy, as `diagnose` judges it.

    They are added to `policy`, with headroom and a loss scale, at the least cost in 16-bit matrix FLOPs.

    If the policy has a recipe, the most FLOPs that the tolerance allows take it, and the other layers go
    on `keep_16bit`. With `share`, at least that share of matrix FLOPs takes it, at the least error.

    `lower` also tries ops of the device's black list in 16 bits. With a `target`, "paddle" or "ascend",
    only policies that it can express are tried, as it will run them. If no policy will do, it warns, and
    the result's `.ok` is False. The model, in whichever mode it is, and the random state are left as they
    were. The other arguments are as for `diagnose`."""
    share = positive_or_none("share", share)
    if share is not None and share > 1:
        raise ValueError(f"share is a fraction of the matrix FLOPs, such as 0.75, not {share:g}")
    if operator.index(max_trials) < _FEWEST_TRIALS:
        raise ValueError(f"max_trials must be at least {_FEWEST_TRIALS}, not {max_trials}")
    destination: ExportTarget | None = None if target is None else target_named(target)
    evaluator = evaluator_for(model, loss_fn, batches, tolerance, inference)
    steps = step_count(steps, optimizer, len(evaluator.replayer.batches), inference)
    base = policy_under_test(evaluator, policy)
    _require_settings(base, share, destination, max_trials)
    training = Training(evaluator.replayer, optimizer, steps, progress)
    runner = TrialRunner(evaluator, base, progress)
    plain_trials = max_trials if base.recipe is None else max_trials // 2
    search = Search(runner, replace(base, recipe=None), plain_trials, destination)
    result = _search_op_lists(search, lower, training)
    if result.ok and base.recipe is not None:
        result = _with_recipe(result, RecipeSearch(runner, search.best, base, max_trials), share, training)
    if not result.ok:
        warn(result.verdict, TuningWarning)
    return result

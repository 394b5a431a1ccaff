"""`diagnose`: each batch in fp32 and under a policy, gathered into one report."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from amp.policy import devices
from amp.policy.policy import Policy
from amp.steps.factory import make_step
from amp.steps.protocol import LossFunction
from amp.support.files import PathLike
from amp.support.messages import printable
from amp.support.warnings import InputWarning, warn
from amp.tuning.analysis import layers, precision, serving
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.findings import examine
from amp.tuning.analysis.harm import harms
from amp.tuning.analysis.scales import USUAL_SCALE, first_scale
from amp.tuning.arguments import Progress, batch_list, positive_or_none, silent
from amp.tuning.replay.comparison import Comparison
from amp.tuning.replay.replayer import Reference, Replayer
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.guidance import Origin
from amp.tuning.search.cures import SEARCHED_KINDS, explain
from amp.tuning.search.greedy import Search
from amp.tuning.search.trials import Trial, TrialRunner
from amp.tuning.training import Training, step_count

_SEARCHED_CASES = 4  # of those that went wrong, on which a cure is sought first
_MOST_TRIALS = 24
_SAME_SCALE = 16.0  # a scaler's own ups and downs span this much, and change no verdict


def evaluator_for(
    model: Any, loss_fn: LossFunction, batches: Iterable[Any], tolerance: float | None, inference: bool
) -> Evaluator:
    """Check the arguments that `diagnose` and `tune` share, and return what judges their step."""
    tolerance = positive_or_none("tolerance", tolerance)
    return Evaluator(Replayer(make_step(model, loss_fn, inference=inference), batch_list(batches)), tolerance)


def policy_under_test(evaluator: Evaluator, given: Policy | PathLike | None) -> Policy:
    """Return the given policy or the default. A model served from 16-bit weights gets no autocast."""
    replayer = evaluator.replayer
    policy = replayer.resolve(given)
    if given or replayer.step.own_policy or replayer.step.stored_in is None or not replayer.step.is_servable:
        return policy
    return serving.without_autocast(evaluator, replayer.reference(0, policy), policy)[0]


def remark_on_hardware(report: Report, evaluator: Evaluator) -> None:
    """Say so if the runs were on an accelerator that does not compute as the report's device does."""
    if left_out := devices.numerics_left_out(report.policy.profile, evaluator.replayer.step.location):
        report.remarks.append(f"{left_out[0].upper()}{printable(left_out[1:])}.")


def add_serving_advice(report: Report, evaluator: Evaluator, references: Iterable[Reference]) -> None:
    """For inference, add what to do with the model when it is cast to 16 bits and has no autocast."""
    is_untested = any(each.kind == "uncast" for each in report.findings)
    if report.policy.recipe or is_untested or not evaluator.replayer.step.is_servable:
        return
    if sound := [each for each in references if each.run.finite]:
        advice = serving.advise(evaluator, sound, report.policy)
        report.keep_in_fp32 = advice.modules
        report.remarks.append(advice.text)


def _compare_at_settled_scale(
    evaluator: Evaluator, reference: Reference, policy: Policy, scale: float
) -> Comparison:
    """Return the run at the scale that a dynamic scaler would settle on, going down or up.

    It takes thousands of steps to climb, so it is given that chance only while the gradients are of use."""
    comparison = evaluator.settle(reference, policy, scale)
    least, harmed = comparison.tolerance.for_one_op, harms(comparison)
    if comparison.scale < scale or (comparison.error <= least and not harmed):
        return comparison
    if any(each.part.kind == "vanished" or each.error > 1 / 2 for each in harmed):
        return comparison
    return evaluator.grow(reference, comparison) if precision.underflows(comparison, least) else comparison


class _Diagnosis:
    """Runs the cases one at a time, and gathers them into a report."""

    def __init__(self, evaluator: Evaluator, policy: Policy, scale: float, progress: Progress) -> None:
        self.report = Report(policy, scale, math.nan, origin=Origin.of(evaluator.replayer.step, policy))
        self.scales: list[float] = []  # at which each case ran
        self._evaluator, self._progress = evaluator, progress
        self._served = serving.Sample()
        self._harmed: dict[int, tuple[float, object]] = {}  # by case: its scale, and what went wrong first

    def add(self, cases: range, *, settle: bool) -> None:
        """Judge these cases, each from the loss scale that the one before it left."""
        evaluator, report = self._evaluator, self.report
        for case in cases:
            self._progress(f"diagnosing on {report.policy.profile.name}", case, len(evaluator.replayer.cases))
            reference = evaluator.replayer.reference(case, report.policy)
            run = _compare_at_settled_scale if settle else Evaluator.compare
            comparison = run(evaluator, reference, replace(report.policy, recipe=None), report.loss_scale)
            findings, measured = examine(comparison), None
            harm = next((each for each in findings if each.harmful), None)
            if harm is not None and harm.kind in SEARCHED_KINDS:
                self._harmed[case] = comparison.scale, (harm.kind, harm.op, harm.module)
            if report.policy.recipe is not None:  # what 16 bits alone break comes first
                measure = layers.settle_and_measure if settle else layers.measure
                comparison, measured = measure(evaluator, reference, report.policy, comparison)
                findings = findings if harm else examine(comparison)
            report.add(comparison, findings, measured)
            self.scales.append(comparison.scale)
            if evaluator.replayer.step.is_servable:
                self._served.offer(reference, harm is not None)
            del reference, comparison  # before the next case's gradients are made

    def finish(self) -> None:
        """Add the advice on serving, and a cure that holds in every case."""
        add_serving_advice(self.report, self._evaluator, self._served.references)
        remark_on_hardware(self.report, self._evaluator)
        if not self._harmed:
            return
        unlike = {fault: case for case, (_, fault) in reversed(self._harmed.items())}
        ranked = dict.fromkeys([min(self._harmed), max(self._harmed), *unlike.values(), *self._harmed])
        cases = list(ranked)[:_SEARCHED_CASES]
        base = replace(self.report.policy, recipe=None)
        scale = min(self._harmed[case][0] for case in cases)
        while True:
            runner = TrialRunner(self._evaluator, base, self._progress, sorted(cases))
            search = Search(runner, base, _MOST_TRIALS, scale=scale)
            search.run(lower=False)
            others = (
                case for case in range(len(self.scales)) if case not in cases and search.best.is_healthy
            )
            if (uncured := next((x for x in others if not self._holds(search.best, x)), None)) is None:
                return explain(self.report, search)
            cases.append(uncured)

    def _holds(self, trial: Trial, case: int) -> bool:
        """Return whether a trial's policy and scale leave another case healthy, if fp32 does."""
        self._progress("replaying the cure", case, len(self.scales))
        reference = self._evaluator.replayer.reference(case, trial.policy)
        comparison = self._evaluator.compare(reference, trial.policy, trial.scale)
        return not reference.run.finite or Trial(trial.policy, [comparison]).is_healthy


def _remark_on_scale(report: Report, start: float) -> None:
    """Add advice to the report if the loss scale had to move from `start`."""
    if report.loss_scale > start:
        report.remarks.append(
            f"Gradients underflow at a loss scale of {start:.0f}, and a dynamic scaler takes thousands of "
            f"steps to climb from there. Start from GradScaler(init_loss_scaling={report.loss_scale:.0f})."
        )
    elif report.loss_scale < start and report.ok:
        report.remarks.append(
            f"A dynamic scaler skips its first steps here, until it has come down from {start:.0f} to "
            f"{report.loss_scale:.0f}. That does no harm."
        )


def diagnose(
    model: Any,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    *,
    policy: Policy | PathLike | None = None,
    loss_scale: float | None = None,
    tolerance: float | None = None,
    inference: bool = False,
    optimizer: Any = None,
    steps: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Run each batch's step in fp32 and under `policy`, and report what 16 bits break and what cures it.

    `loss_fn(model, batch)` returns the loss. Without a `loss_scale`, the step is judged where a dynamic
    scaler would settle. Each weight's gradient is judged against its own noise. A `tolerance` is a fixed
    limit for the error of all together. A cure is offered only once it has been replayed. The model's
    weights, buffers and gradients, and the random state, are left as they were.

    With `steps`, a copy is trained in fp32 by `optimizer`, or else by Adam, and judged along the way. The
    optimizer is left as it was too.

    Under a policy with a recipe, `.layers` ranks the layers by the error that it causes.

    With `inference`, the function returns any nest of outputs, or what `generate()` gives. Nothing is
    differentiated, and each output is judged: floats less their offset, and ids, masks and labels too.

    `model` may also be a nest of NumPy weights. `loss_fn` then returns the loss, which is judged in the
    gradients' place, or `(loss, gradients)`. `loss_scale` reaches hand-written gradients only through a
    third parameter named `scaler`, which is given a `GradScaler` at that scale.
    """
    loss_scale = positive_or_none("loss_scale", loss_scale)
    evaluator = evaluator_for(model, loss_fn, batches, tolerance, inference)
    replayer, settles = evaluator.replayer, loss_scale is None
    steps = step_count(steps, optimizer, len(replayer.batches), inference)
    tested = policy_under_test(evaluator, policy)
    start, first_cases = loss_scale or first_scale(tested), range(len(replayer.batches))
    diagnosis = _Diagnosis(evaluator, tested, start, progress)
    diagnosis.add(first_cases, settle=settles)
    scales = diagnosis.scales
    if max(scales) > _SAME_SCALE * min(scales):  # the first batches may underflow where it has settled
        diagnosis = _Diagnosis(evaluator, tested, min(scales), progress)
        diagnosis.add(first_cases, settle=False)
    training = Training(replayer, optimizer, steps, progress)
    diagnosis.add(range(len(first_cases), len(replayer.cases)), settle=settles)
    diagnosis.finish()
    training.add_to(report := diagnosis.report)
    if loss_scale is None and report.backward.takes_scale:
        _remark_on_scale(report, start)
    if loss_scale not in (None, report.loss_scale, USUAL_SCALE):
        warn(f"loss_scale={loss_scale:g} was not applied. {report.backward.why_unscaled}", InputWarning)
    return report

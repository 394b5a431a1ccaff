"""`diagnose`: each batch in fp32 and under a policy, gathered into one report."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from amp.policy.policy import Policy
from amp.steps.factory import make_step
from amp.steps.protocol import LossFunction
from amp.support.files import PathLike
from amp.support.warnings import InputWarning, warn
from amp.tuning.analysis import layers, serving
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.findings import examine
from amp.tuning.analysis.scales import USUAL_SCALE, first_scale
from amp.tuning.arguments import Progress, batch_list, positive_or_none, silent
from amp.tuning.replay.comparison import Comparison
from amp.tuning.replay.replayer import Reference, Replayer
from amp.tuning.report.diagnosis import Report

SERVING_BATCHES = 4  # on which the model is also tried with no autocast
_SAME_SCALE = 16.0  # a scaler's own ups and downs span this much, and change no verdict


def policy_under_test(evaluator: Evaluator, given: Policy | PathLike | None) -> Policy:
    """Return the given policy or the default. A model served from 16-bit weights gets no autocast."""
    replayer = evaluator.replayer
    policy = replayer.resolve(given)
    if given or replayer.step.own_policy or replayer.step.stored_in is None or not replayer.step.is_servable:
        return policy
    return serving.without_autocast(evaluator, replayer.reference(0, policy), policy)[0]


def add_serving_advice(report: Report, evaluator: Evaluator, references: Iterable[Reference]) -> None:
    """For inference, add what to do with the model when it is loaded in 16 bits with no autocast."""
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
    """Return the run at the scale that a dynamic scaler would settle on, going down or up."""
    comparison = evaluator.settle(reference, policy, scale)
    if comparison.scale < scale or comparison.error <= comparison.tolerance.for_one_op:
        return comparison
    underflows = any(each.kind == "underflow" and each.harmful for each in examine(comparison))
    return evaluator.grow(reference, comparison) if underflows else comparison


def _fill_report(report: Report, evaluator: Evaluator, progress: Progress, *, settle: bool) -> list[float]:
    """Fill the report, starting at its loss scale, and return the scale at which each batch ran."""
    scales = [report.loss_scale]
    served: list[Reference] = []
    batches = len(evaluator.replayer.batches)
    for batch in range(batches):
        progress(f"diagnosing on {report.policy.profile.name}", batch, batches)
        reference = evaluator.replayer.reference(batch, report.policy)
        run = _compare_at_settled_scale if settle else Evaluator.compare
        comparison = run(evaluator, reference, replace(report.policy, recipe=None), scales[-1])
        findings, measured = examine(comparison), None
        if report.policy.recipe is not None:  # what 16 bits alone break comes first
            measure = layers.settle_and_measure if settle else layers.measure
            comparison, measured = measure(evaluator, reference, report.policy, comparison)
            if not any(each.harmful for each in findings):
                findings = examine(comparison)
        report.add(comparison, findings, measured)
        scales.append(comparison.scale)
        if evaluator.replayer.step.is_servable:
            # The batches that went wrong come first.
            served.insert(len(served) if comparison.is_accurate else 0, reference)
            del served[SERVING_BATCHES:]
        del reference, comparison  # before the next batch's gradients are made
    add_serving_advice(report, evaluator, served)
    return scales[1:]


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
    progress: Progress = silent,
) -> Report:
    """Run each batch's step in fp32 and under `policy`, and report what 16 bits break and what cures it.

    `loss_fn(model, batch)` returns the loss. Without a `loss_scale`, the step is judged where a dynamic
    scaler would settle. A gradient error over `tolerance` counts as harm; the default depends on the
    dtype and on the model's own sensitivity, and does not excuse one op's gross error. The model's weights,
    buffers and gradients, and the random state, are left as they were.

    Under a policy with a recipe, `.layers` ranks the layers by the error that it causes.

    With `inference`, the function returns any nest of outputs, or what `generate()` gives. Nothing is
    differentiated, and the outputs are judged.

    `model` may also be a nest of NumPy weights. `loss_fn` then returns the loss, which is judged in the
    gradients' place, or `(loss, gradients)`. `loss_scale` reaches hand-written gradients only through a
    third parameter named `scaler`, which is given a `GradScaler` at that scale.
    """
    loss_scale = positive_or_none("loss_scale", loss_scale)
    tolerance = positive_or_none("tolerance", tolerance)
    evaluator = Evaluator(
        Replayer(make_step(model, loss_fn, inference=inference), batch_list(batches)), tolerance
    )
    tested = policy_under_test(evaluator, policy)
    start = loss_scale or first_scale(tested.dtype)
    report = Report(tested, start, math.nan)
    scales = _fill_report(report, evaluator, progress, settle=loss_scale is None)
    if max(scales) > _SAME_SCALE * min(scales):  # the first batches may underflow where it has settled
        report = Report(tested, min(scales), math.nan)
        _fill_report(report, evaluator, progress, settle=False)
    if loss_scale is None and report.backward.takes_scale:
        _remark_on_scale(report, start)
    if loss_scale not in (None, report.loss_scale, USUAL_SCALE):
        warn(f"loss_scale={loss_scale:g} was not applied. {report.backward.why_unscaled}", InputWarning)
    return report

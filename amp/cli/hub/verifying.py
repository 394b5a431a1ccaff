"""Judging a model as it was loaded against its fp32 original, by the rules of `diagnose`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch

from amp.policy.policy import Policy
from amp.steps import outputs
from amp.steps.protocol import LossFunction, Outcome, Step
from amp.support.dtypes import DType
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.harm import harms
from amp.tuning.diagnosis import evaluator_for


class Verdict(NamedTuple):
    harm: str  # the first that was found, or ""
    output_error: float = float("nan")  # of the worst batch
    top_token_agreement: float | None = None


class _AsLoaded(NamedTuple):
    """A step that runs just as it will when it is served: amp imposes no policy on it, and observes no op."""

    function: Callable[[Any], Any]
    has_tape: bool = True

    def run(self, batch: Any, **_: Any) -> Outcome:
        with torch.no_grad():
            return outputs.as_outcome(outputs.collect(self.function(batch)))


def judge(
    served: Callable[[Any], Any],
    original: tuple[Any, LossFunction, list[Any]],
    dtype: DType,
    tolerance: float | None,
) -> Verdict:
    """Compare what `served` makes of each batch with the original's outputs, within the limits of `dtype`."""
    exact = evaluator_for(*original, tolerance, True).replayer
    twin, policy = copy.copy(exact), Policy("cpu", dtype)  # whose fp32 is exact
    twin.step = cast(Step, _AsLoaded(served))
    evaluator, worst, same, positions = Evaluator(twin, tolerance), 0.0, 0, 0
    for case in range(len(exact.cases)):
        comparison = evaluator.compare(exact.reference(case, policy), policy, 1.0)
        if found := harms(comparison):
            return Verdict(found[0].text)
        agreement = comparison.distance.agreement
        worst, same, positions = (
            max(worst, comparison.error),
            same + agreement.same,
            positions + agreement.positions,
        )
    return Verdict("", worst, same / positions if positions else None)

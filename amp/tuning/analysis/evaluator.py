"""The terms on which a step is judged: its tolerance, and the loss scale that training would settle on."""

from __future__ import annotations

import functools

from amp.policy.policy import Policy
from amp.steps.jitter import Jitter
from amp.steps.protocol import Backward
from amp.support.dtypes import BFLOAT16, FLOAT16, LARGEST
from amp.tuning.analysis.harm import GRADIENT_TOLERANCE, harms
from amp.tuning.analysis.overflow import harmful_origins, is_skipped
from amp.tuning.analysis.scales import SCALES, highest_scale
from amp.tuning.replay.comparison import Comparison, Tolerance, paired
from amp.tuning.replay.distance import WHOLE, Gap, Part
from amp.tuning.replay.replayer import Reference, Replayer, Scale
from amp.tuning.replay.trace import Trace

# docs/verdicts.md has the measurements behind these.
RECIPE_GRADIENT_TOLERANCE = 0.3
OUTPUT_TOLERANCES = {FLOAT16: 0.02, BFLOAT16: 0.1}  # and of a loss that has no gradients
# The seed and size of each control run. An opposite pair shows how far the loss swings by chance.
_CONTROLS = ((0, 1), (1, 4), (1, -4))
_NEARBY = 2, 4
_FALLBACK_BACKOFF = 16.0  # when nothing that was measured explains an overflow


class Evaluator:
    """Judges runs under a policy: it picks the tolerance and the loss scale."""

    def __init__(self, replayer: Replayer, tolerance: float | None) -> None:
        self.replayer, self._tolerance = replayer, tolerance
        self._decisions: dict[Policy, dict[Part, dict[int, Gap]]] = {}  # the last key is the case

    @functools.cached_property
    def halved(self) -> Evaluator:
        """Return an evaluator that runs the model as after `.half()`, and takes this one's references."""
        return Evaluator(self.replayer.halved(), self._tolerance)

    def _pool_decisions(self, comparison: Comparison) -> None:
        """Give the comparison the decisions of all cases under its policy. One batch may have too few."""
        by_part = self._decisions.setdefault(comparison.policy, {})
        pooled = {}
        for part, gap in comparison.distance.parts.items():
            if part.kind == "decision":
                (gaps := by_part.setdefault(part, {}))[comparison.case] = gap
                count = sum(each.decisions for each in gaps.values())
                pooled[part] = Gap(sum(each.error * each.decisions for each in gaps.values()) / count, count)
        comparison.all_decisions = pooled

    def compare(self, reference: Reference, policy: Policy, scale: Scale) -> Comparison:
        """Run a case under the policy, and measure the model's sensitivity while its gradients seem harmed.

        Sensitivity excuses no output, since whoever serves the model gets that output."""
        backward, has_recipe = reference.run.backward, policy.recipe is not None
        default = OUTPUT_TOLERANCES[BFLOAT16 if has_recipe else policy.dtype]
        if backward.has_gradients:
            default = RECIPE_GRADIENT_TOLERANCE if has_recipe else GRADIENT_TOLERANCE
        comparison = self.replayer.compare(reference, policy, scale, Tolerance(default, self._tolerance))
        self._pool_decisions(comparison)
        can_be_excused = backward is not Backward.INFERENCE and comparison.exact.finite and comparison.finite
        if can_be_excused and harms(comparison):
            self._run_controls(reference, comparison)
        return comparison

    def _run_controls(self, reference: Reference, comparison: Comparison) -> None:
        """Add the runs that may excuse a comparison's harms, for as long as any could."""
        policy, replayer = comparison.policy, self.replayer

        def is_in_doubt() -> bool:
            found = harms(comparison)
            return bool(found) and not (self._tolerance and any(each.part == WHOLE for each in found))

        comparison.fp32_noise = replayer.noise(reference)
        for draw in _CONTROLS:
            if not is_in_doubt():
                return
            comparison.controls.append(replayer.control(reference, Jitter(policy.dtype, *draw)))
        if comparison.exact.backward.has_gradients and policy.recipe is None and is_in_doubt():
            comparison.repeated = replayer.repeat_nearby(
                reference, comparison, Jitter(policy.dtype, *_NEARBY)
            )

    def settle(self, reference: Reference, policy: Policy, ceiling: float) -> Comparison:
        """Return the run at the scale where a dynamic scaler, starting from `ceiling`, stops skipping.

        The fp32 gradients predict that scale, so the step seldom runs twice."""
        limit = LARGEST[policy.dtype]

        def predicted(forward: Trace) -> float:
            return min(ceiling, highest_scale(paired(forward, reference.run.trace, 1.0), limit))

        first = comparison = self.compare(reference, policy, predicted)
        if not reference.run.backward.takes_scale or not reference.run.finite:
            return comparison
        fitting = highest_scale(comparison.pairs, limit)
        if harmful_origins(comparison):  # no scale cures that, but none should be blamed beside it
            return self.compare(reference, policy, fitting) if fitting < comparison.scale else comparison
        while is_skipped(comparison) and comparison.scale > SCALES[0]:
            step = 2.0 if comparison.scale > fitting / 4 else _FALLBACK_BACKOFF
            comparison = self.compare(reference, policy, max(min(fitting, comparison.scale / step), 1.0))
        if is_skipped(comparison):  # at every scale
            return first if first.scale <= fitting else comparison
        return comparison

    def grow(self, reference: Reference, comparison: Comparison) -> Comparison:
        """Return the run at a higher scale if that cures underflow, and else the given one."""
        higher = highest_scale(comparison.pairs, comparison.limit / 2)
        if higher <= comparison.scale:
            return comparison
        grown = self.compare(reference, comparison.policy, higher)
        return grown if not is_skipped(grown) and grown.error < comparison.error / 2 else comparison

"""The terms on which a step is judged: its tolerance, and the loss scale that training would settle on."""

from __future__ import annotations

import math

from amp.policy.policy import Policy
from amp.steps.jitter import Jitter
from amp.support.dtypes import BFLOAT16, FLOAT16, LARGEST
from amp.tuning.analysis.overflow import harmful_origins, is_skipped
from amp.tuning.analysis.scales import SCALES, highest_scale
from amp.tuning.replay.comparison import Comparison, Tolerance, paired
from amp.tuning.replay.replayer import Reference, Replayer, Scale
from amp.tuning.replay.trace import Trace

# docs/diagnose.md has the measurements behind these.
GRADIENT_TOLERANCES = {FLOAT16: 0.1, BFLOAT16: 0.3}
OUTPUT_TOLERANCES = {FLOAT16: 0.02, BFLOAT16: 0.1}  # and of a loss that has no gradients
_CONTROL_RUNS = 3  # at most. One can miss the few values that sit at a kink or a near tie
_MAX_SENSITIVITY_RATIO = 30.0  # times the sensitivity: no other control run would come near
_FALLBACK_BACKOFF = 16.0  # when nothing that was measured explains an overflow


class Evaluator:
    """Judges runs under a policy: it picks the tolerance and the loss scale."""

    def __init__(self, replayer: Replayer, tolerance: float | None) -> None:
        self.replayer, self._tolerance = replayer, tolerance

    def compare(self, reference: Reference, policy: Policy, scale: Scale) -> Comparison:
        """Run a batch under the policy, and measure the model's sensitivity if the error is too large."""
        defaults = GRADIENT_TOLERANCES if reference.run.backward.has_gradients else OUTPUT_TOLERANCES
        default = defaults[policy.dtype if policy.recipe is None else BFLOAT16]
        tolerance = Tolerance(self._tolerance or default, is_default=self._tolerance is None)
        comparison = self.replayer.compare(reference, policy, scale, tolerance)
        is_in_doubt = tolerance.is_default and tolerance.value < comparison.error < math.inf
        if is_in_doubt and comparison.exact.finite:
            for draw in range(_CONTROL_RUNS):
                if comparison.error <= comparison.allowed_error:
                    break
                measured = self.replayer.sensitivity(reference, Jitter(policy.dtype, draw))
                comparison.sensitivity = max(measured, comparison.sensitivity or 0.0)
                if comparison.error - tolerance.value > _MAX_SENSITIVITY_RATIO * comparison.sensitivity:
                    break
        return comparison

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

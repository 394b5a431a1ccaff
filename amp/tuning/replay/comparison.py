"""A step under a policy beside its fp32 twin, paired op by op."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.debugging.summary import Summary
from amp.policy.policy import Policy
from amp.policy.vocabulary import OPS
from amp.steps.protocol import Backward
from amp.support.dtypes import FLOAT16, LARGEST, LOW
from amp.tuning.replay.distance import Distance
from amp.tuning.replay.trace import Record, Trace

NOT_FINITE = 1e30  # stands in for the error of values that are not finite
# A step rounds weights, activations and gradients, where the control run rounds only the weights.
_SENSITIVITIES = 4.0
_NOTICEABLE = 0.01
_CHANCE_TIES = 3  # so many near ties may flip in any batch


class Site(NamedTuple):
    """What one list entry can name."""

    op: str
    module: str | None


class Run(NamedTuple):
    """One run of a batch: its trace, and the figures that say how it ended."""

    trace: Trace
    loss: float  # NaN in inference
    loss_position: int | None  # where the forward pass ends, if that is known
    finite: bool
    backward: Backward = Backward.TAPE
    scale: float = 1.0


def peak(summaries: Sequence[Summary]) -> float:
    """Return the largest magnitude in any of the tensors."""
    return max((each.peak for each in summaries), default=0.0)


def finite(summaries: Sequence[Summary]) -> bool:
    """Return whether all of the tensors are finite."""
    return all(each.finite for each in summaries)


def sample_error(found: Sequence[Summary], exact: Sequence[Summary], scale: float = 1.0) -> float:
    """Estimate the first tensor's relative L2 error from its sample, leaving out masks' fills."""
    if not found or not exact or found[0].shape != exact[0].shape:
        return 0.0
    with np.errstate(all="ignore"):
        ours = found[0].sample.astype(np.float64) / scale
        theirs = exact[0].sample.astype(np.float64)
        if not exact[0].finite or exact[0].peak > LARGEST[FLOAT16]:
            kept = np.isfinite(theirs) & (np.abs(ours) * scale != LARGEST[found[0].dtype])
            ours, theirs = ours[kept], theirs[kept]
        gap = ours - theirs
        error = math.sqrt(float(gap @ gap) / (energy(exact[0], float(theirs @ theirs)) or math.inf))
    return error if math.isfinite(error) else NOT_FINITE


def energy(summary: Summary, sampled: float) -> float:
    """Return `sampled`, a sum of squares, raised if need be to allow for a peak that the sample missed."""
    return max(sampled, summary.peak**2 * len(summary.sample) / summary.size)


class Pair:
    """One op in both runs. An op that only the policy's run has is paired with itself."""

    def __init__(self, low: Record, exact: Record | None, scale: float) -> None:
        if exact is not None and exact.results[0].shape != low.results[0].shape:
            exact = None
        self.low = low
        self.exact = exact or low
        self.paired = exact is not None
        self._scale = scale
        self.site = Site(*low.key[:2])
        self.op = self.site.op
        self.kind = OPS[self.op].kind if self.op in OPS else None
        self.is_low = low.decision.dtype in LOW
        self.stores_low = any(each.dtype in LOW for each in low.results)
        self.rounds_operands = self.is_low or low.decision.arithmetic == "float16"
        self.is_forced_low = self.is_low and low.decision.rule in ("white", "level")
        self.listable = self.is_low and low.decision.rule != "uncast" and self.op in OPS

    @functools.cached_property
    def magnitude(self) -> float:
        """Return the largest fp32 value that the forward pass has to hold in 16 bits."""
        if not self.paired:
            return 0.0
        operands = self.exact.operands[:1] if self.kind == "norm" else self.exact.operands
        return max(peak(self.exact.outputs) * self.stores_low, peak(operands) * self.rounds_operands)

    @functools.cached_property
    def narrow_gradients(self) -> list[Summary]:
        """Return the fp32 gradients, unscaled, that the backward pass has to hold in 16 bits."""
        if not self.paired:
            return []
        rounds = self.is_low and self.kind != "norm"
        outgoing = zip(self.low.outgoing, self.exact.outgoing, strict=False)
        return [
            *(self.exact.incoming if self.stores_low or self.rounds_operands else ()),
            *(exact for low, exact in outgoing if rounds or low.dtype in LOW),
        ]

    @property
    def gradient_peak(self) -> float:
        """Return the largest fp32 gradient that backward holds in 16 bits, as far as is known yet."""
        rounded = self.exact.outgoing if self.paired and self.is_low and self.kind != "norm" else []
        return max(peak(self.narrow_gradients), peak(rounded))

    @functools.cached_property
    def error(self) -> float:
        """Return the relative error of the op's result."""
        return sample_error(self.low.outputs, self.exact.outputs)

    def gradient_errors(self) -> tuple[float, float]:
        """Return the errors of the gradient that the op receives, and of the one it passes on."""
        scale = self._scale if self.paired else 1.0
        received = sample_error(self.low.incoming, self.exact.incoming, scale)
        return received, sample_error(self.low.outgoing, self.exact.outgoing, scale)

    @property
    def overflowed(self) -> bool:
        """Return whether the forward op was seen to give an inf, a NaN or a saturated value."""
        return self.low.saturated or not finite(self.low.outputs)

    @property
    def overflowed_backward(self) -> bool:
        """Return whether a gradient of the op was inf, NaN or saturated, unlike in fp32."""
        low, exact = self.low, self.exact
        seen = low.saturated_backward or not finite(low.outgoing) or not finite(low.incoming)
        return seen and finite(exact.outgoing) and finite(exact.incoming)


def paired(low: Trace, exact: Trace, scale: float) -> list[Pair]:
    """Pair each op of the policy's run with the same op of the fp32 run."""
    twins = {record.key: record for record in exact.records}
    return [Pair(each, twins.get(each.key), scale) for each in low.records]


class Tolerance(NamedTuple):
    """The error that a step may have. One that the user gave replaces all other rules."""

    value: float
    is_default: bool

    @property
    def for_one_op(self) -> float:
        """Return the error that a single op may cause, which by default is far less than the step's."""
        return _NOTICEABLE if self.is_default else self.value


@dataclass
class Comparison:
    """One batch under a policy, `low`, beside the same batch in fp32, `exact`."""

    batch: int
    exact: Run
    low: Run
    policy: Policy
    distance: Distance  # of the gradients; where there are none, of the loss or the outputs
    tolerance: Tolerance
    device_error: float | None = None  # of the device's own fp32, where that is the reference
    sensitivity: float | None = None  # how far fp32's results move when the weights do, by one rounding

    def __post_init__(self) -> None:
        self.scale = self.low.scale
        self.error = self.distance.error
        self.pairs = paired(self.low.trace, self.exact.trace, self.scale)
        self.backward = [self.pairs[position] for position in self.low.trace.backward_order]
        self.limit = LARGEST[self.policy.dtype]
        self.format = ml_dtypes.finfo(self.policy.dtype)

    def producers(self, pair: Pair) -> list[Pair]:
        """Return the ops that made this one's operands."""
        return [self.pairs[position] for position in pair.low.producers]

    @property
    def finite(self) -> bool:
        return self.low.finite and math.isfinite(self.error)

    @property
    def allowed_error(self) -> float:
        return self.tolerance.value + _SENSITIVITIES * (self.sensitivity or 0.0)

    @property
    def loses_tokens(self) -> bool:
        """Return whether the top token differs from fp32's too often.

        Logits with a large common offset can be close to fp32's, and still in another order."""
        same, positions = self.distance.agreement
        return self.tolerance.is_default and positions - same > max(_CHANCE_TIES, positions / 3)

    @property
    def is_accurate(self) -> bool:
        return self.finite and self.error <= self.allowed_error and not self.loses_tokens

    @property
    def has_same_loss(self) -> bool:
        if self.exact.backward is Backward.INFERENCE:
            return self.is_accurate
        return math.isclose(self.low.loss, self.exact.loss, rel_tol=self.tolerance.for_one_op)

    @functools.cached_property
    def recipe_flops(self) -> int:
        return sum(pair.low.flops for pair in self.pairs if pair.low.decision.recipe is not None)

    @property
    def low_flops(self) -> int:
        """Return the FLOPs of the matrix products that ran in 16 bits or fewer."""
        return sum(pair.low.flops for pair in self.pairs if pair.is_low)

    @property
    def total_flops(self) -> int:
        return sum(pair.low.flops for pair in self.pairs) + self.low.trace.unseen_flops.total()

"""A step under a policy beside its fp32 twin, paired op by op."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.debugging.summary import Summary
from amp.policy.policy import Policy
from amp.policy.vocabulary import OPS
from amp.steps.protocol import Backward
from amp.support.dtypes import FLOAT16, LARGEST, LOW
from amp.tuning.replay.distance import Distance, Gap, Part
from amp.tuning.replay.trace import Record, Trace

NOT_FINITE = 1e30  # stands in for the error of values that are not finite
_NOTICEABLE = 0.01
_OUTLIERS = 0.1  # the share of a sample that may follow a choice which rounding turned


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
    needs_float64: bool = False  # whether it fails only because amp narrows float64 to fp32


def peak(summaries: Sequence[Summary]) -> float:
    """Return the largest magnitude in any of the tensors."""
    return max((each.peak for each in summaries), default=0.0)


def finite(summaries: Sequence[Summary]) -> bool:
    """Return whether all of the tensors are finite."""
    return all(each.finite for each in summaries)


def sample_error(
    found: Sequence[Summary],
    exact: Sequence[Summary],
    scale: float = 1.0,
    *,
    centred: bool = False,
    trimmed: bool = False,
) -> float:
    """Estimate the first tensor's relative L2 error from its sample, leaving out masks' fills.

    If `centred`, it is relative to the values' spread. If `trimmed`, the worst few errors are left out."""
    if not found or not exact or found[0].shape != exact[0].shape:
        return 0.0
    with np.errstate(all="ignore"):
        ours = found[0].sample.astype(np.float64) / scale
        theirs = exact[0].sample.astype(np.float64)
        if not exact[0].finite or exact[0].peak > LARGEST[FLOAT16]:
            kept = np.isfinite(theirs) & (np.abs(ours) * scale != LARGEST[found[0].dtype])
            ours, theirs = ours[kept], theirs[kept]
        gap = ours - theirs
        if trimmed:
            gap = np.sort(np.abs(gap))[: math.ceil((1 - _OUTLIERS) * len(gap))]
        norm = energy(exact[0], float(theirs @ theirs))
        if centred and theirs.size:
            norm = float(theirs.var()) * theirs.size + norm - float(theirs @ theirs)
        error = math.sqrt(float(gap @ gap) / (norm or math.inf))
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
        self.inherited = 0.0  # the error of a cast's operand, which is its own reference
        self._scale = scale
        self.site = Site(*low.key[:2])
        self.op = self.site.op
        self.kind = OPS[self.op].kind if self.op in OPS else None
        self.is_low = low.decision.dtype in LOW
        self.stores_low = any(each.dtype in LOW for each in low.results)
        # These are widened only afterwards: a derivative, and a product that an fp32 bias is added to.
        self.stores_low |= self.is_low and (low.is_derivative or self.op == "linear")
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
        return max(self.inherited, sample_error(self.low.outputs, self.exact.outputs))

    @functools.cached_property
    def centred_error(self) -> float:
        """Return the error of the op's result, relative to its spread."""
        return max(self.error, sample_error(self.low.outputs, self.exact.outputs, centred=True))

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
    pairs: list[Pair] = []
    for record in low.records:
        if record.op == "cast":
            pairs.append(Pair(record, replace(record, outputs=record.operands), scale))
            pairs[-1].inherited = max((pairs[at].error for at in record.producers), default=0.0)
        else:
            pairs.append(Pair(record, twins.get(record.key), scale))
    return pairs


class Tolerance(NamedTuple):
    """The error that a step's results may have."""

    default: float
    given: float | None = None  # a fixed limit for the results as a whole

    @property
    def value(self) -> float:
        return self.given or self.default

    @property
    def is_default(self) -> bool:
        return self.given is None

    @property
    def for_each_part(self) -> float:
        """Return the limit for one weight's gradient or one output. A given tolerance can only raise it."""
        return max(self.default, self.value)

    @property
    def for_one_op(self) -> float:
        """Return the least error that is worth tracing to one op."""
        return self.given or _NOTICEABLE


class Control(NamedTuple):
    """A run in fp32 whose weights were moved by noise of the size of some roundings."""

    roundings: int
    loss: float
    distance: Distance


@dataclass
class Comparison:
    """One batch under a policy, `low`, beside the same batch in fp32, `exact`."""

    case: int  # its position among the replayer's cases
    batch: int
    step: int  # of training, before it
    exact: Run
    low: Run
    policy: Policy
    distance: Distance  # of the gradients; where there are none, of the loss or the outputs
    tolerance: Tolerance
    device_error: float | None = None  # of the device's own fp32, where that is the reference
    fp32_noise: Mapping[str, float] = field(default_factory=dict)  # of each weight's gradient, if in doubt
    controls: list[Control] = field(default_factory=list)  # made only while the results are in doubt
    repeated: Distance | None = None  # with the weights of both runs moved alike, if that doubt remained
    all_decisions: Mapping[Part, Gap] = field(default_factory=dict)  # of all cases so far under this policy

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
    def has_other_choices(self) -> bool:
        """Return whether some op, such as a router's `topk`, chose other ids or flags than in fp32."""
        return self.low.trace.choices != self.exact.trace.choices

    def rounding_noise(self, weight: str) -> float:
        """Return the error that rounding in backward gives a weight's gradient: fp32's own, scaled up.

        It is large where terms cancel, as for a bias whose true gradient is zero."""
        return self.fp32_noise.get(weight, 0.0) * float(self.format.eps / np.finfo(np.float32).eps)

    @property
    def has_same_loss(self) -> bool:
        """Return whether the loss is nearly fp32's. An inference run has none to differ."""
        low, exact = self.low.loss, self.exact.loss
        return math.isnan(exact) or math.isclose(low, exact, rel_tol=self.tolerance.for_one_op)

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

"""Running each batch of a step in fp32, and again under a policy with the same random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from amp import kernels
from amp.casting.context import as_policy
from amp.frontends.events import ignore
from amp.policy import devices, entries
from amp.policy.policy import Policy, all_in_fp32
from amp.policy.vocabulary import OPS
from amp.steps.jitter import Jitter
from amp.steps.protocol import Backward, Outcome, Results, Start, Step
from amp.support.dtypes import FLOAT32, LOW
from amp.support.files import PathLike
from amp.support.messages import place, printable, unknown
from amp.support.warnings import InputWarning, warn_once
from amp.tuning.replay.comparison import Comparison, Run, Tolerance
from amp.tuning.replay.distance import distance
from amp.tuning.replay.trace import ProgramTrace, Trace

Scale = float | Callable[[Trace], float]  # a loss scale, or a function that chooses it from the ops so far
_PROBE_SCALE = 65536.0  # a power of two, so that in fp32 it changes no digit
# It leaves room for an accelerator's atomic sums, and is a tenth of the least error that counts as harm.
_REPEATS_WITHIN = 1e-3


class UnrepeatableStep(ValueError):
    """Two fp32 runs of one batch disagree, so no run can be compared with another."""


@dataclass
class Reference:
    """A batch's fp32 run."""

    batch: int
    run: Run
    outcome: Outcome
    results_are_scaled: bool  # False if the function unscales its gradients itself
    device_fp32: Policy | None = None  # what gave the results, if the device's own fp32 is not exact
    device_error: float | None = None  # how far those are from exact fp32's
    sensitivities: dict[Jitter, float] = field(default_factory=dict)


class Replayer:
    """Runs a step's batches. Each starts from the random state that the batch before it left in fp32."""

    def __init__(self, step: Step, batches: list[Any]) -> None:
        self.step = step
        self.batches = batches
        self._starts: dict[int, Start | None] = {}

    def resolve(self, policy: Policy | PathLike | None) -> Policy:
        """Return the policy with its device named, or raise if one of its scoped entries matches no path."""
        step = self.step
        policy = (step.own_policy or Policy()) if policy is None else as_policy(policy)
        paths = step.paths()
        for entry in sorted(policy.scoped_entries):
            glob = entries.split(entry)[1]
            if not entries.covers_any(glob, paths):
                nearest = unknown(step.part, glob, filter(None, paths), step.path_hint)
                raise ValueError(f"the list entry {entry!r} matches no {step.part}: {nearest}")
        device = policy.device or devices.chosen_device() or devices.profile_of_location(step.location).source
        return replace(policy, device=device)

    def _new_trace(self, *, reference: bool) -> Trace:
        return (Trace if self.step.has_tape else ProgramTrace)(reference=reference)

    def _run_in_fp32(self, batch: int, start: Start | None, scale: float = 1.0, **options: Any) -> Outcome:
        options = {"policy": None, "observer": ignore, **options}
        return self.step.run(self.batches[batch], scale=lambda: scale, start=start, exact=True, **options)

    def reference(self, batch: int, policy: Policy) -> Reference:
        """Run a batch in fp32, twice, and again in the fp32 of the policy's device if that is not exact."""
        trace = self._new_trace(reference=True)
        outcome = self._run_in_fp32(batch, self._starts.get(batch), observer=trace)
        self._starts[batch + 1] = outcome.end
        if not (trace.records or self.step.has_tape):
            raise ValueError(
                "amp saw no op in loss_fn; compute the loss from its first argument, not from global "
                "weights, and take out np.asarray and np.array, which hide the weights from amp"
            )
        _warn_if_not_fp32(trace)
        gradients = [each for each in outcome.results if each is not None and outcome.backward.has_gradients]
        finite = outcome.finite and kernels.all_finite(gradients)
        is_scaled = self._repeat(batch, outcome, trace, finite)
        backward = outcome.backward
        if backward is Backward.UNSCALED and (is_scaled or trace.scaled):
            backward = Backward.SCALED
        run = Run(trace, outcome.loss, trace.loss_position(outcome), finite, backward)
        exact = Reference(batch, run, outcome, is_scaled or backward is Backward.TAPE)
        if not finite or not fp32_arithmetic(policy, (record.op for record in trace.records)):
            return exact
        own = replace(exact, device_fp32=all_in_fp32(policy))
        own.outcome = outcome._replace(results=self.rerun(own).results)
        own.device_error = distance(own.outcome, outcome).error
        return own if math.isfinite(own.device_error) else exact

    def _repeat(self, batch: int, first: Outcome, trace: Trace, finite: bool) -> bool:
        """Run again, raise if the runs disagree, and return whether hand-written gradients come out scaled.

        A function with a scaler gets a high scale now, which shows the trace which values are gradients."""
        takes_scaler = self.step.takes_scaler
        if not (finite or takes_scaler):  # the step fails in fp32, and nothing will be compared
            return False
        scale = _PROBE_SCALE if takes_scaler else 1.0
        probe = self._new_trace(reference=True)
        second = self._run_in_fp32(batch, first.start, scale, observer=probe if takes_scaler else ignore)
        if takes_scaler:
            trace.find_gradients(probe)
        has_same_loss = not abs(second.loss - first.loss) > _REPEATS_WITHIN * abs(first.loss)
        if finite and has_same_loss and _agree(second, first, 1.0):
            return False
        if not finite or (has_same_loss and takes_scaler and _agree(second, first, scale)):
            return first.backward.has_gradients
        probe = self._new_trace(reference=True)
        third = self._run_in_fp32(batch, first.start, observer=probe)
        if takes_scaler and _agree(third, first, 1.0):
            raise UnrepeatableStep(
                "the gradients change with the loss scale by more than that factor; scale the loss's "
                "gradient once, and call scaler.unscale_(gradients) before clipping or a weight decay"
                if has_same_loss
                else "the loss changes with the loss scale; return the loss unscaled"
            )
        raise UnrepeatableStep(_why_unrepeatable(first, second, trace, probe))

    def rerun(self, reference: Reference, jitter: Jitter | None = None) -> Outcome:
        """Run a reference's batch in its fp32 again, with the weights moved by `jitter`."""
        start = reference.outcome.start
        return self._run_in_fp32(reference.batch, start, policy=reference.device_fp32, jitter=jitter)

    def compare(self, reference: Reference, policy: Policy, scale: Scale, tolerance: Tolerance) -> Comparison:
        """Run a reference's batch under the policy, and pair the two runs."""
        exact, trace = reference.run, self._new_trace(reference=False)

        def chosen_scale() -> float:
            return 1.0 if not exact.backward.takes_scale else scale(trace) if callable(scale) else scale

        batch, start = self.batches[reference.batch], reference.outcome.start
        found = self.step.run(batch, policy=policy, observer=trace, scale=chosen_scale, start=start)
        if not self.step.has_tape and exact.backward is not Backward.INFERENCE:
            if _shapes(found.results) != _shapes(reference.outcome.results):
                raise ValueError(
                    "loss_fn returned other gradients under the policy than in fp32; return them all, "
                    "also when some overflowed"
                )
            trace.separate_gradients(exact.trace.scaled)
        run = Run(trace, found.loss, trace.loss_position(found), found.finite, exact.backward, found.scale)
        apart = distance(found, reference.outcome, found.scale if reference.results_are_scaled else 1.0)
        return Comparison(reference.batch, exact, run, policy, apart, tolerance, reference.device_error)

    def sensitivity(self, reference: Reference, jitter: Jitter) -> float:
        """Return the error of an fp32 run whose weights have moved by one rounding, or 0 if it fails."""
        if jitter not in reference.sensitivities:
            error = distance(self.rerun(reference, jitter), reference.outcome).error
            reference.sensitivities[jitter] = error if math.isfinite(error) else 0.0
        return reference.sensitivities[jitter]


def _shapes(results: Results) -> list[object]:
    return [None if each is None else each.shape for each in results]


def _agree(second: Outcome, first: Outcome, factor: float) -> bool:
    has_same_shapes = _shapes(second.results) == _shapes(first.results)
    return has_same_shapes and distance(second, first, factor).error <= _REPEATS_WITHIN


def _why_unrepeatable(first: Outcome, second: Outcome, trace: Trace, other: Trace) -> str:
    """Return the message for two fp32 runs that disagree, with the first op at which they part."""
    what = "different gradients" if first.backward.has_gradients else "different outputs"
    if abs(second.loss - first.loss) > 0:
        what = f"the losses {first.loss:.6g} and {second.loss:.6g}"
    opening = f"two fp32 runs of one batch gave {what}, so no run can be compared with another"
    if (record := trace.first_difference(other)) is None:
        return (
            f"{opening}. Their ops agree, so look for noise or state in a gradient hook or after the last "
            "op, and start hand-written gradients from zero in each call"
        )
    line = f" ({printable(record.source)})" if record.source else ""
    return (
        f"{opening}. They first differ at {place(record.op, record.module)}{line}, which most likely depends "
        "on a generator that is unseeded or out of amp's reach, or on a counter, a clock or an iterator "
        "outside the model. Keep such state, and a seeded generator, in the model or the batch"
    )


def _warn_if_not_fp32(trace: Trace) -> None:
    for record in trace.records:
        is_view = record.op in OPS and OPS[record.op].kind == "view"
        if not is_view and any(each.dtype in LOW for each in record.results):
            warn_once(
                f"the fp32 reference ran {place(record.op, record.module)} in 16 bits, so it is not exact; "
                "take 16-bit casts out of the loss function and the batches",
                InputWarning,
            )
            return


def fp32_arithmetic(policy: Policy, ops: Iterable[str]) -> dict[str, str]:
    """Return, by kind of op, the formats such as TF32 in which the device multiplies fp32 operands.

    A device that takes fp16 for that has no fp32 to judge by, since its range is part of the question."""
    profile = policy.profile
    kinds = {OPS[op].kind for op in ops if op in OPS}
    found = {
        str(kind): mode
        for (kind, dtype), mode in profile.arithmetic.items()
        if dtype == FLOAT32 and kind in kinds
    }
    return {} if profile.saturates or "float16" in found.values() else found

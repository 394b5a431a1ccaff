"""Running each batch of a step in fp32, and again under a policy with the same random numbers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.casting.context import as_policy
from amp.frontends.events import ignore
from amp.policy import devices, entries
from amp.policy.policy import Policy, all_in_fp32
from amp.policy.vocabulary import OPS
from amp.steps.jitter import Jitter
from amp.steps.protocol import Backward, Outcome, Results, Start, Step
from amp.steps.training import Checkpoint
from amp.support.dtypes import FLOAT32, LOW, NDArray
from amp.support.files import PathLike
from amp.support.messages import place, printable, unknown
from amp.support.warnings import InputWarning, warn_once
from amp.tuning.replay.comparison import Comparison, Control, Run, Tolerance
from amp.tuning.replay.distance import Distance, Part, of_gradients
from amp.tuning.replay.output_distance import lone_values, of_outputs
from amp.tuning.replay.trace import ProgramTrace, Trace

Scale = float | Callable[[Trace], float]  # a loss scale, or a function that chooses it from the ops so far
_PROBE_SCALE = 65536.0  # a power of two, so that in fp32 it changes no digit
_UNEVEN_SCALE = 0.7  # which turns every rounding of a backward pass, and so shows fp32's own noise
# It leaves room for an accelerator's atomic sums, and is a tenth of the least error that counts as harm.
_REPEATS_WITHIN = 1e-3


class UnrepeatableStep(ValueError):
    """Two fp32 runs of one batch disagree, so no run can be compared with another."""


class Case(NamedTuple):
    """A batch, and the weights to run it with: the model's own, or those after some training."""

    batch: int
    checkpoint: Checkpoint | None = None

    @property
    def step(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint.step


@dataclass
class Reference:
    """A case's fp32 run."""

    case: int
    run: Run
    outcome: Outcome
    results_are_scaled: bool  # False if the function unscales its gradients itself
    device_fp32: Policy | None = None  # what gave the results, if the device's own fp32 is not exact
    device_error: float | None = None  # how far those are from exact fp32's
    fp32_noise: dict[str, float] = field(default_factory=dict)  # of each weight's gradient


class Replayer:
    """Runs a step's cases. Each starts from the random state that the case before it left in fp32."""

    def __init__(self, step: Step, batches: list[Any]) -> None:
        self.step = step
        self.batches = batches
        self.cases = [Case(batch) for batch in range(len(batches))]
        self._starts: dict[int, Start | None] = {}
        self._controls: dict[tuple[int, Jitter], Control] = {}
        self._lone_values: dict[str, dict[int, NDArray]] = {}  # by output and case

    def halved(self) -> Replayer:
        """Return a replayer that runs the model as after `.half()`, and takes this one's references."""
        twin = copy.copy(self)
        twin.step = self.step.halved()
        return twin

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

    def _run(
        self, case: int, start: Start | None, scale: Scale, trace: Trace | None, **options: Any
    ) -> Outcome:
        def between_passes() -> float:
            if trace is None:
                assert not callable(scale)
                return scale
            trace.has_loss = True
            return scale(trace) if callable(scale) else scale

        batch, checkpoint = self.cases[case]
        options |= {"observer": trace or ignore, "start": start, "checkpoint": checkpoint}
        return self.step.run(self.batches[batch], scale=between_passes, **options)

    def _run_in_fp32(
        self, case: int, start: Start | None, scale: float = 1.0, trace: Trace | None = None
    ) -> Outcome:
        return self._run(case, start, scale, trace, policy=None, exact=True)

    def _distance(self, found: Outcome, exact: Outcome, factor: float = 1.0) -> Distance:
        """Return the distance between two outcomes of a case, of which the first bears a scale's factor."""
        if exact.backward is not Backward.INFERENCE:
            return of_gradients(found, exact, factor)
        lone = {name: list(by_case.values()) for name, by_case in self._lone_values.items()}
        alike = {name: np.stack(rows) for name, rows in lone.items() if len({x.size for x in rows}) == 1}
        return of_outputs(found, exact, alike)

    def reference(self, case: int, policy: Policy) -> Reference:
        """Run a case in fp32, twice, and again in the fp32 of the policy's device if that is not exact."""
        trace = self._new_trace(reference=True)
        outcome = self._run_in_fp32(case, self._starts.get(case), trace=trace)
        self._starts[case + 1] = outcome.end
        if not (trace.records or self.step.has_tape):
            raise ValueError(
                "amp saw no op in loss_fn; compute the loss from its first argument, not from global "
                "weights, and take out np.asarray and np.array, which hide the weights from amp"
            )
        _warn_if_not_fp32(trace)
        gradients = [each for each in outcome.results if each is not None and outcome.backward.has_gradients]
        finite = outcome.finite and kernels.all_finite(gradients)
        is_scaled, noise = self._repeat(case, outcome, trace, finite)
        backward = outcome.backward
        if backward is Backward.UNSCALED and (is_scaled or trace.scaled):
            backward = Backward.SCALED
        for name, values in lone_values(outcome).items() if backward is Backward.INFERENCE else ():
            self._lone_values.setdefault(name, {})[case] = values
        needs_float64 = not finite and self.step.is_finite_in_float64(self.batches[self.cases[case].batch])
        run = Run(trace, outcome.loss, trace.loss_position(outcome), finite, backward, 1.0, needs_float64)
        exact = Reference(case, run, outcome, is_scaled or backward is Backward.TAPE, fp32_noise=noise)
        if not finite or not fp32_arithmetic(policy, (record.op for record in trace.records)):
            return exact
        own = replace(exact, device_fp32=all_in_fp32(policy))
        own.outcome = outcome._replace(results=self.rerun(own).results)
        own.device_error = self._distance(own.outcome, outcome).error
        return own if math.isfinite(own.device_error) else exact

    def _repeat(self, case: int, first: Outcome, trace: Trace, finite: bool) -> tuple[bool, dict[str, float]]:
        """Run again at another scale, and raise if the runs disagree.

        Return whether hand-written gradients come out scaled, and the noise of each gradient. For a function
        with a scaler the scale is high, which shows the trace which values are gradients."""
        takes_scaler, has_tape = self.step.takes_scaler, first.backward is Backward.TAPE
        if not (finite or takes_scaler):  # the step fails in fp32, and nothing will be compared
            return False, {}
        scale = _PROBE_SCALE if takes_scaler else _UNEVEN_SCALE if has_tape else 1.0
        probe = self._new_trace(reference=True)
        second = self._run_in_fp32(case, first.start, scale, probe if takes_scaler else None)
        if takes_scaler:
            trace.find_gradients(probe)
        has_same_loss = not abs(second.loss - first.loss) > _REPEATS_WITHIN * abs(first.loss)
        if not finite:
            return first.backward.has_gradients, {}
        for factor in ((scale,) if has_tape else dict.fromkeys((1.0, scale))) if has_same_loss else ():
            if (apart := self._agreement(second, first, factor)) is not None:
                return factor == _PROBE_SCALE and first.backward.has_gradients, _noise(first, apart)
        probe = self._new_trace(reference=True)
        third = self._run_in_fp32(case, first.start, trace=probe)
        repeats = scale != 1 and self._agreement(third, first, 1.0) is not None
        if repeats and has_tape and has_same_loss:  # a hook clips the gradients, or all of them are noise
            return False, {}
        if repeats and takes_scaler:
            raise UnrepeatableStep(
                "the gradients change with the loss scale by more than that factor; scale the loss's "
                "gradient once, and call scaler.unscale_(gradients) before clipping or a weight decay"
                if has_same_loss
                else "the loss changes with the loss scale; return the loss unscaled"
            )
        raise UnrepeatableStep(_why_unrepeatable(first, second, trace, probe))

    def _agreement(self, second: Outcome, first: Outcome, factor: float) -> Distance | None:
        """Return the distance between two fp32 runs, or None if they disagree."""
        if _shapes(second.results) != _shapes(first.results):
            return None
        apart = self._distance(second, first, factor)
        return apart if apart.error <= _REPEATS_WITHIN else None

    def rerun(self, reference: Reference, jitter: Jitter | None = None) -> Outcome:
        """Run a reference's case in its fp32 again, with the weights moved by `jitter`."""
        options = {"policy": reference.device_fp32, "exact": True, "jitter": jitter}
        return self._run(reference.case, reference.outcome.start, 1.0, None, **options)

    def compare(self, reference: Reference, policy: Policy, scale: Scale, tolerance: Tolerance) -> Comparison:
        """Run a reference's case under the policy, and pair the two runs."""
        exact, trace, case = reference.run, self._new_trace(reference=False), self.cases[reference.case]
        scale = scale if exact.backward.takes_scale else 1.0
        found = self._run(reference.case, reference.outcome.start, scale, trace, policy=policy)
        if not self.step.has_tape and exact.backward is not Backward.INFERENCE:
            if _shapes(found.results) != _shapes(reference.outcome.results):
                raise ValueError(
                    "loss_fn returned other gradients under the policy than in fp32; return them all, "
                    "also when some overflowed"
                )
            trace.separate_gradients(exact.trace.scaled)
        run = Run(trace, found.loss, trace.loss_position(found), found.finite, exact.backward, found.scale)
        apart = self._distance(found, reference.outcome, found.scale if reference.results_are_scaled else 1.0)
        where = reference.case, case.batch, case.step
        return Comparison(
            *where, exact, run, policy, apart, tolerance, reference.device_error, reference.fp32_noise
        )

    def repeat_nearby(self, reference: Reference, comparison: Comparison, jitter: Jitter) -> Distance:
        """Return a comparison's distance again, with the weights of both its runs moved by `jitter`."""
        start, scale = reference.outcome.start, comparison.scale
        found = self._run(reference.case, start, scale, None, policy=comparison.policy, jitter=jitter)
        return self._distance(
            found, self.rerun(reference, jitter), scale if reference.results_are_scaled else 1.0
        )

    def control(self, reference: Reference, jitter: Jitter) -> Control:
        """Return an fp32 run whose weights are moved by `jitter`. One that fails shows no sensitivity."""
        if (key := (reference.case, jitter)) not in self._controls:
            outcome = self.rerun(reference, jitter)
            apart = self._distance(outcome, reference.outcome)
            if not (outcome.finite and math.isfinite(apart.error)):
                outcome, apart = reference.outcome, Distance(0.0)
            self._controls[key] = Control(jitter.roundings, outcome.loss, apart)
        return self._controls[key]


def _noise(outcome: Outcome, repeated: Distance) -> dict[str, float]:
    """Return how far each weight's gradient moves with fp32's own rounding. A negligible one is all noise."""
    gaps = {name: repeated.parts.get(Part("gradient", name)) for name in outcome.names}
    if outcome.backward is not Backward.TAPE:  # nothing was measured, and a vector's terms may cancel
        return {name: math.inf if gap is None or gap.is_vector else 0.0 for name, gap in gaps.items()}
    return {name: math.inf if gap is None else gap.error for name, gap in gaps.items()}


def _shapes(results: Results) -> list[object]:
    return [None if each is None else each.shape for each in results]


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

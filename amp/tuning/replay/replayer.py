"""Running each batch of a step in fp32, and again under a policy with the same random numbers."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from amp.casting.context import as_policy
from amp.debugging.values import all_finite, kept
from amp.frontends.events import ignore
from amp.policy import devices, entries
from amp.policy.policy import Policy, all_in_fp32
from amp.policy.vocabulary import OPS
from amp.steps.jitter import Jitter
from amp.steps.protocol import Backward, Outcome, Start, Step
from amp.steps.training import Checkpoint
from amp.support.dtypes import FLOAT32, LOW, NDArray
from amp.support.files import PathLike
from amp.support.messages import place, unknown
from amp.support.warnings import InputWarning, warn_once
from amp.tuning.replay.comparison import Comparison, Control, Run, Tolerance
from amp.tuning.replay.comparison import finite as are_finite
from amp.tuning.replay.distance import Distance, of_gradients
from amp.tuning.replay.output_distance import lone_rows, of_outputs
from amp.tuning.replay.repeats import repeat, shapes
from amp.tuning.replay.trace import ProgramTrace, Trace

Scale = float | Callable[[Trace], float]  # a loss scale, or a function that chooses it from the ops so far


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


class Replayer:
    """Runs a step's cases. Each starts from the random state that the case before it left in fp32."""

    def __init__(self, step: Step, batches: list[Any]) -> None:
        self.step = step
        self.batches = batches
        self.cases = [Case(batch) for batch in range(len(batches))]
        self._starts: dict[int, Start | None] = {}
        self._controls: dict[tuple[int, Jitter], Control] = {}
        self._noise: dict[int, dict[str, float]] = {}
        self._lone_rows: dict[str, dict[int, NDArray]] = {}  # by output and case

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
        return self.with_device(policy)

    def with_device(self, policy: Policy) -> Policy:
        """Return the policy with the device named that it runs on here."""
        location = self.step.location
        device = policy.device or devices.chosen_device() or devices.profile_of_location(location).source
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
        lone = {name: list(by_case.values()) for name, by_case in self._lone_rows.items()}
        alike = {name: np.vstack(rows) for name, rows in lone.items() if len({x.shape[1] for x in rows}) == 1}
        return of_outputs(found, exact, alike)

    def reference(self, case: int, policy: Policy) -> Reference:
        """Run a case in fp32, twice, and again in the fp32 of the policy's device if that is not exact."""
        trace = self._new_trace(reference=True)
        outcome = self._run_in_fp32(case, self._starts.get(case), trace=trace)
        outcome.results[:] = map(kept, outcome.results)
        self._starts[case + 1] = outcome.end
        if not (trace.records or self.step.has_tape):
            raise ValueError(
                "amp saw no op in loss_fn; compute the loss from its first argument, not from global "
                "weights, and take out np.asarray and np.array, which hide the weights from amp"
            )
        _warn_if_not_fp32(trace)
        gradients = [each for each in outcome.results if each is not None and outcome.backward.has_gradients]
        finite = outcome.finite and all_finite(gradients)
        backward = outcome.backward
        is_inexact = finite and bool(fp32_arithmetic(policy, (record.op for record in trace.records)))
        # A tape's backward pass is repeated only once a result is in doubt, as most steps never are.
        can_wait = backward is Backward.TAPE and finite and not is_inexact
        waits = can_wait and self._repeats_forward(case, outcome)
        is_scaled = not waits and self._repeat(case, outcome, trace, finite)
        if backward is Backward.UNSCALED and (is_scaled or trace.scaled):
            backward = Backward.SCALED
        for name, values in lone_rows(outcome).items() if backward is Backward.INFERENCE else ():
            self._lone_rows.setdefault(name, {})[case] = values
        needs_float64 = not finite and self.step.is_finite_in_float64(self.batches[self.cases[case].batch])
        run = Run(trace, outcome.loss, trace.loss_position(outcome), finite, backward, 1.0, needs_float64)
        exact = Reference(case, run, outcome, is_scaled or backward is Backward.TAPE)
        if not is_inexact:
            return exact
        own = replace(exact, device_fp32=all_in_fp32(policy))
        own.outcome = outcome._replace(results=list(map(kept, self.rerun(own).results)))
        own.device_error = self._distance(own.outcome, outcome).error
        return own if math.isfinite(own.device_error) else exact

    def _repeat(self, case: int, first: Outcome, trace: Trace, finite: bool = True) -> bool:
        """Run again, note the noise of the gradients, and return whether hand-written ones are scaled."""
        run = functools.partial(self._run_in_fp32, case, first.start)
        found = repeat(run, first, trace, finite=finite, takes_scaler=self.step.takes_scaler)
        self._noise[case] = found.noise
        return found.is_scaled

    def _repeats_forward(self, case: int, first: Outcome) -> bool:
        """Return whether a second forward pass gives the very same loss."""
        batch, checkpoint = self.cases[case]
        options: Any = {"start": first.start, "checkpoint": checkpoint, "exact": True}
        second = self.step.run(self.batches[batch], policy=None, observer=ignore, scale=None, **options)
        return second.loss == first.loss

    def noise(self, reference: Reference) -> Mapping[str, float]:
        """Return how far each weight's gradient moves with fp32's own rounding, or raise if it is random."""
        if reference.case not in self._noise:
            self._repeat(reference.case, reference.outcome, reference.run.trace)
        return self._noise[reference.case]

    def rerun(self, reference: Reference, jitter: Jitter | None = None) -> Outcome:
        """Run a reference's case in its fp32 again, with the weights moved by `jitter`."""
        options = {"policy": reference.device_fp32, "exact": True, "jitter": jitter}
        return self._run(reference.case, reference.outcome.start, 1.0, None, **options)

    def compare(self, reference: Reference, policy: Policy, scale: Scale, tolerance: Tolerance) -> Comparison:
        """Run a reference's case under the policy, and pair the two runs."""
        exact, trace, case = reference.run, self._new_trace(reference=False), self.cases[reference.case]
        scale = scale if exact.backward.takes_scale else 1.0
        try:
            found = self._run(reference.case, reference.outcome.start, scale, trace, policy=policy)
        except Exception:  # as binary_cross_entropy and multinomial raise on NaN
            if _broken_calls(trace) <= _broken_calls(exact.trace):
                raise
            found = Outcome(math.nan, [], exact.backward, False, scale(trace) if callable(scale) else scale)
        if found.results and not self.step.has_tape and exact.backward is not Backward.INFERENCE:
            if shapes(found.results) != shapes(reference.outcome.results):
                raise ValueError(
                    "loss_fn returned other gradients under the policy than in fp32; return them all, "
                    "also when some overflowed"
                )
            trace.separate_gradients(exact.trace.scaled)
        run = Run(trace, found.loss, trace.loss_position(found), found.finite, exact.backward, found.scale)
        factor = found.scale if reference.results_are_scaled else 1.0
        has_ended = bool(found.results) or not reference.outcome.results
        apart = self._distance(found, reference.outcome, factor) if has_ended else Distance(math.inf)
        where = reference.case, case.batch, case.step
        return Comparison(*where, exact, run, policy, apart, tolerance, reference.device_error)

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


def _broken_calls(trace: Trace) -> set[object]:
    return {record.key for record in trace.records if not are_finite(record.results)}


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

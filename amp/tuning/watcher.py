"""`watch`: a forward pass that is looked into, and cured, only when it goes wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from amp.casting.context import as_policy
from amp.distributed import world
from amp.policy import status
from amp.policy.policy import Policy
from amp.steps.factory import make_forward_step, make_step
from amp.steps.protocol import LivePass, LossFunction, Step
from amp.steps.state import Snapshot
from amp.support.files import PathLike
from amp.support.messages import printable
from amp.support.warnings import OverflowWarning, warn
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.arguments import silent
from amp.tuning.replay.comparison import Site
from amp.tuning.replay.repeats import UnrepeatableStep
from amp.tuning.replay.replayer import Replayer
from amp.tuning.report.diagnosis import Report
from amp.tuning.search.cures import explain
from amp.tuning.search.greedy import Search
from amp.tuning.search.trials import TrialRunner

_STATE_VERSION = 1
_STATE_KEYS = frozenset({"format_version", "policy", "reasons", "step"})
_MOST_TRIALS = 10
_OUTPUT_TOLERANCE = 0.1  # a cure is for the overflow, and need not mend what rounding costs a delicate model
_MOST_REPORTS = 100  # beyond these, the older half stays and the newer half moves on
_TRUSTED_STEPS = 200  # for which saturation that was found harmless is not looked into again


class SaturationLog(status.StatusFlag):
    """A device's flag that notes in `sites` where the forward pass saturated, in place of a warning."""

    def __init__(self, sites: set[Site]) -> None:
        super().__init__()
        self.sites = sites

    def after_forward(self, overflowed: bool, op: str | None, module: str | None, device: str) -> None:
        # Once a scaler listens, the ops are hand-written gradients, and overflow is its business.
        if overflowed and not any(found_inf() for found_inf in status.listening()):
            self.sites.add(Site(op or "", module))
            self._note(overflowed)
        else:
            super().after_forward(overflowed, op, module, device)


class Addition(NamedTuple):
    """The list entries of a cure, as plain data that one rank can send to the others."""

    black: list[str]
    white: list[str]  # all that stay on that list
    reasons: dict[str, str]

    def applied_to(self, policy: Policy) -> Policy:
        white, black = frozenset(self.white).difference(self.black), frozenset(self.black)
        return replace(
            policy,
            custom_white_list=white,
            custom_black_list=(policy.custom_black_list - white) | black,
            keep_16bit=policy.keep_16bit - black,
        )


class Symptoms(NamedTuple):
    """How a pass went wrong."""

    finite: bool
    saturated: set[Site]
    has_loss: bool  # if not, it is judged by its outputs


class Faults:
    """Looks into the passes of one step that went wrong, and remembers what needs no second look."""

    def __init__(self) -> None:
        self.streak = 0  # of passes that went wrong and stayed so
        self.harmless: dict[Site, int] = {}  # with the last step for which that is trusted
        self._verdict = ""  # of the last report

    def suspects(self, saturated: set[Site], step: int) -> bool:
        return any(self.harmless.get(site, -1) < step for site in saturated)

    def examine(
        self,
        new_step: Callable[[], Step],
        batch: Any,
        policy: Policy,
        step: int,
        symptoms: Symptoms,
        *,
        cure: bool,
    ) -> tuple[Report | None, Addition | None]:
        """Replay a pass from its start.

        Return a report unless the fault is known, and a verified cure if one is wanted."""
        finite, saturated, has_loss = symptoms
        if not cure and self.streak.bit_count() > 1:
            return None, None  # a fault that lasts is looked into again only after 1, 2, 4, 8... steps
        replayer = Replayer(new_step(), [batch])
        base = replayer.with_device(policy)
        evaluator = Evaluator(replayer, None if has_loss else _OUTPUT_TOLERANCE)
        search = Search(TrialRunner(evaluator, base, silent), base, _MOST_TRIALS)
        report = search.first.report(replayer.step)
        is_known = bool(self.streak) and self._verdict == report.verdict
        if report.culprit and report.culprit.kind == "overflow" and (cure or not is_known):
            search.cure_overflows()
            explain(report, search)
        report.step = step
        report.findings = [replace(each, batch=step) for each in report.findings]
        if report.culprit is None and finite:
            self.harmless |= dict.fromkeys(saturated, step + _TRUSTED_STEPS)
            return None, None
        addition, best = None, search.best
        if cure and best is not search.first and best.is_healthy:
            reasons = search.policy(search.suspected)[1]
            addition = Addition(
                sorted(best.policy.custom_black_list - base.custom_black_list),
                sorted(best.policy.custom_white_list),
                {entry: f"step {step}: {reason}" for entry, reason in reasons.items()},
            )
        if addition is None and is_known:
            return None, None
        self._verdict = report.verdict
        return report, addition


class Watcher:
    """What `watch` returns: call it with a batch, in place of `loss_fn` and its `auto_cast`."""

    def __init__(
        self,
        model: Any,
        loss_fn: LossFunction,
        *,
        policy: Policy | PathLike | None = None,
        cure: bool = False,
    ) -> None:
        self._step = make_forward_step(model, loss_fn)
        if cure not in (True, False):
            raise TypeError(f"cure must be True or False, not {cure!r}")
        self.model = model
        self.loss_fn = loss_fn
        self.cure = cure
        self.policy = (self._step.own_policy or Policy()) if policy is None else as_policy(policy)
        self.reports: list[Report] = []
        self.reasons: dict[str, str] = {}  # of each entry that was added
        self.step = 0  # the number of calls so far
        self._faults = Faults()

    def __call__(self, batch: Any) -> Any:
        step, faults = self.step, self._faults
        self.policy = as_policy(self.policy)
        start, log = self._step.snapshot(batch), SaturationLog(set())
        first = self._step.run_live(batch, self.policy, log, start)
        self.step += 1
        is_faulty = not first.finite or faults.suspects(log.sites, step)
        report, cure = self._examine(batch, start, first, log.sites, step) if is_faulty else (None, None)
        faults.streak = faults.streak + 1 if is_faulty and cure is None else 0
        # Only in training, since one rank may evaluate alone.
        news = world.exchange(cure, self.model) if self.cure and first.trains else filter(None, [cure])
        if cures := [Addition(*each) for each in news]:
            return self._repeat(batch, start, cures, report, step)
        blames_data = report is not None and report.findings and report.findings[0].kind == "fp32"
        if self.cure and (blames_data or not first.finite):
            start.restore(random_state=False)  # NaN running statistics would outlive the skipped step
        if report is not None:
            warn(f"amp.watch, step {step}: {self._uncured_message(report)}", OverflowWarning)
        return first.returned

    def _examine(
        self, batch: Any, start: Snapshot, first: LivePass, saturated: set[Site], step: int
    ) -> tuple[Report | None, Addition | None]:
        """Replay a faulty pass, and keep any report."""
        make = make_forward_step if first.has_loss else functools.partial(make_step, inference=True)
        make_again, finite = functools.partial(make, self.model, self.loss_fn), first.finite
        try:
            with start.rewound():
                report, addition = self._faults.examine(
                    make_again,
                    batch,
                    self.policy,
                    step,
                    Symptoms(finite, saturated, first.has_loss),
                    cure=self.cure,
                )
        except UnrepeatableStep as error:  # training goes on, as it would with no watcher
            if not self._faults.streak:
                fault = "the device saturated" if finite else "the loss is inf or NaN"
                warn(f"amp.watch, step {step}: {fault}, but {error}", OverflowWarning)
            return None, None
        self.reports += filter(None, [report])
        del self.reports[_MOST_REPORTS // 2 : len(self.reports) - _MOST_REPORTS // 2]
        return report, addition

    def _repeat(
        self, batch: Any, start: Snapshot, cures: list[Addition], report: Report | None, step: int
    ) -> Any:
        """Adopt the cures and repeat the pass. Every rank does, as a data-parallel forward communicates."""
        black = {entry for cure in cures for entry in cure.black}
        dropped = {entry for cure in cures for entry in self.policy.custom_white_list.difference(cure.white)}
        white = {entry for cure in cures for entry in cure.white} - dropped
        self.policy = Addition(sorted(black), sorted(white), {}).applied_to(self.policy)
        for cure in cures:
            self.reasons |= cure.reasons
        start.restore()
        returned = self._step.run_live(batch, self.policy, SaturationLog(set()), start).returned
        cause = "another rank met an overflow" if report is None else cause_of(report)
        warn(
            f"amp.watch, step {step}: {cause}. Added {printable(', '.join(map(repr, sorted(black))))} to "
            "custom_black_list, checked that against fp32, and repeated the pass",
            OverflowWarning,
        )
        return returned

    def _uncured_message(self, report: Report) -> str:
        """Return the warning's text for a fault that the policy was not changed for."""
        culprit = report.culprit
        if culprit is None:
            return (
                "the loss is inf or NaN, and a replay of the batch shows no overflow. loss_fn may depend on "
                "a counter, a clock or an iterator outside the model. The policy was not changed"
            )
        if culprit.kind == "fp32":
            return (
                f"{cause_of(report)}. Precision is not to blame: look at this batch's data, and at the "
                "weights. The policy was not changed"
            )
        if self.cure:
            return f"{cause_of(report)}. No list entry was found to cure it, so the policy was not changed"
        return f"{cause_of(report)}. Cure: {culprit.cure.text}"

    def state_dict(self) -> dict[str, Any]:
        """Return the policy, the reasons and the step count as plain data, for any checkpoint."""
        state = {"policy": self.policy._settings(), "reasons": dict(self.reasons), "step": self.step}
        return {"format_version": _STATE_VERSION, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the policy, the reasons and the step count of `state_dict()`."""
        if not isinstance(state, Mapping) or not _STATE_KEYS.issubset(state):
            raise ValueError("this is not a watcher's state; pass what its state_dict() returned")
        if state["format_version"] != _STATE_VERSION:
            raise ValueError(
                f"the watcher's state has format {state['format_version']!r}, and this amp reads "
                f"{_STATE_VERSION}; upgrade amp"
            )
        policy = Policy(**state["policy"])
        reasons = dict(state["reasons"])
        self.step = int(state["step"])
        self.policy, self.reasons = policy, reasons
        self._faults.harmless = {}


def cause_of(report: Report) -> str:
    """Return the report's main finding as text, with its source line."""
    finding = report.culprit or next(iter(report.findings), None)
    if finding is None:
        return report.verdict
    return str(finding) + (f" (at {printable(finding.source)})" if finding.source else "")


def watch(
    model: Any, loss_fn: LossFunction, *, policy: Policy | PathLike | None = None, cure: bool = False
) -> Watcher:
    """Return a callable that runs `loss_fn(model, batch)` under its `.policy`, and looks into NaNs.

    When the loss is inf or NaN, or the device saturates, it replays the batch with the same random numbers
    and the state as it was, warns with the op, and adds a diagnosis to `.reports`. With `cure`, it adds
    the entries that are verified to help, and returns the result of a repeated pass. In a data-parallel
    job every rank must then call it for each training batch, and all take the same entries."""
    return Watcher(model, loss_fn, policy=policy, cure=cure)

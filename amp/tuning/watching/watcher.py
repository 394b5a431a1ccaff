"""`watch`: a forward pass that is looked into, and cured, only when it goes wrong."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from amp.casting.binding import policy_of
from amp.casting.context import as_policy, auto_cast
from amp.distributed import world
from amp.frontends.protocol import frontend_of
from amp.policy import active, status
from amp.policy.policy import Policy
from amp.support.files import PathLike
from amp.support.messages import printable
from amp.support.warnings import OverflowWarning, warn
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.arguments import is_module, replaying, silent
from amp.tuning.replay.comparison import Site
from amp.tuning.replay.modules import ForwardSubject
from amp.tuning.replay.state import own_generators
from amp.tuning.replay.subject import LossFunction, require_loss_function
from amp.tuning.report.diagnosis import Report
from amp.tuning.search.greedy import Search
from amp.tuning.search.trials import TrialRunner
from amp.tuning.watching.passes import SaturationLog, Snapshot, is_finite, loss_in, own_copy

_STATE_VERSION = 1
_STATE_KEYS = frozenset({"format_version", "policy", "reasons", "step"})
_MOST_TRIALS = 10
_MOST_REPORTS = 100  # beyond these, the older half stays and the newer half moves on
_TRUSTED_STEPS = 200  # for which saturation that was found harmless is not looked into again
_SURVEY_STEPS = 64  # after which the model is searched again for modules that have buffers


class _Pass(NamedTuple):
    returned: Any
    finite: bool
    trains: bool
    saturated: set[Site]


class _Cure(NamedTuple):
    """What a rank tells the others."""

    black: list[str]
    white: list[str]
    reasons: dict[str, str]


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
        self._is_module = is_module(model)
        require_loss_function(loss_fn)
        if cure not in (True, False):
            raise TypeError(f"cure must be True or False, not {cure!r}")
        if self._is_module and any(map(_is_sharded, model.modules())):
            raise ValueError(
                "watch replays a batch on one rank, which a sharded model cannot do; run it inside "
                "auto_cast, and give amp.diagnose an unsharded copy"
            )
        self.model = model
        self.loss_fn = loss_fn
        self.cure = cure
        bound = policy_of(frontend_of(model).unwrap(model)) if self._is_module else None
        self.policy = (bound or Policy()) if policy is None else as_policy(policy)
        self.reports: list[Report] = []
        self.reasons: dict[str, str] = {}  # of each entry that was added
        self.step = 0  # the number of calls so far
        self._generators = [] if self._is_module else own_generators()
        self._holders: list[Any] | None = None
        self._harmless: dict[Site, int] = {}  # with the last step for which that is trusted
        self._streak = 0  # of passes that went wrong and stayed so
        self._context: auto_cast | None = None

    def __call__(self, batch: Any) -> Any:
        start = Snapshot(self._buffer_holders(), self._generators)
        first, step = self._run(batch), self.step
        self.step += 1
        suspects = {site for site in first.saturated if self._harmless.get(site, -1) < step}
        is_faulty = not first.finite or bool(suspects)
        report, cure = self._examine(batch, start, first, step) if is_faulty else (None, None)
        self._streak = self._streak + 1 if is_faulty and cure is None else 0
        # Only in training, since one rank may evaluate alone.
        news = world.exchange(cure, self.model) if self.cure and first.trains else filter(None, [cure])
        if cures := [_Cure(*each) for each in news]:
            return self._repeat(batch, start, cures, report, step)
        blames_data = report is not None and report.findings and report.findings[0].kind == "fp32"
        if self.cure and (blames_data or not first.finite):
            start.restore_buffers()  # NaN running statistics would outlive the skipped step
        if report is not None:
            warn(f"amp.watch, step {step}: {self._bad_news(report)}", OverflowWarning)
        return first.returned

    def _buffer_holders(self) -> list[Any]:
        if self._holders is None or not self.step % _SURVEY_STEPS:
            modules = self.model.modules() if self._is_module else ()
            self._holders = [each for each in modules if each._buffers]
        return self._holders

    def _run(self, batch: Any) -> _Pass:
        if self._context is None or self._context.policy is not self.policy:
            self.policy = as_policy(self.policy)
            self._context = auto_cast(policy=self.policy, model=self.model if self._is_module else None)
        log = SaturationLog()
        with self._context:
            active.impose()
            if (region := active.current.get()) is not None:
                region.status = log
                status.latest.set(log)
            returned = self.loss_fn(self.model, own_copy(batch))
            loss = loss_in(returned)
        return _Pass(returned, is_finite(loss), getattr(loss, "requires_grad", True), log.sites)

    def _replayed_loss(self, model: Any, batch: Any) -> Any:
        returned = self.loss_fn(model, own_copy(batch))
        return loss_in(returned) if self._is_module else returned

    def _examine(
        self, batch: Any, start: Snapshot, first: _Pass, step: int
    ) -> tuple[Report | None, _Cure | None]:
        """The report, if there is news, and the verified cure, if one is wanted and found."""
        if not self.cure and self._streak.bit_count() > 1:
            return None, None  # a fault that lasts is looked into again only after 1, 2, 4, 8... steps
        with start.rewound(), replaying(self.model, self._replayed_loss, [batch], ForwardSubject) as subject:
            base = subject.resolve(self.policy)
            search = Search(TrialRunner(Evaluator(subject, None), base, silent), base, _MOST_TRIALS)
            report = search.first.report()
            if self.cure and report.culprit is not None and report.culprit.kind == "overflow":
                search.cure_overflows()
        report.step = step
        report.findings = [replace(each, batch=step) for each in report.findings]
        if report.culprit is None and first.finite:
            self._harmless |= dict.fromkeys(first.saturated, step + _TRUSTED_STEPS)
            return None, None
        cure, best = None, search.best
        if best is not search.first and not best.overflows and best.is_accurate:
            reasons = search.policy(search.suspected)[1]
            cure = _Cure(
                sorted(best.policy.custom_black_list - base.custom_black_list),
                sorted(best.policy.custom_white_list),
                {entry: f"step {step}: {reason}" for entry, reason in reasons.items()},
            )
        if cure is None and self._streak and self.reports and self.reports[-1].verdict == report.verdict:
            return None, None
        self.reports.append(report)
        del self.reports[_MOST_REPORTS // 2 : len(self.reports) - _MOST_REPORTS // 2]
        return report, cure

    def _repeat(
        self, batch: Any, start: Snapshot, cures: list[_Cure], report: Report | None, step: int
    ) -> Any:
        """Every rank takes every cure, and runs the pass again, as DDP's forward talks to the others."""
        before = self.policy
        black = {entry for cure in cures for entry in cure.black}
        dropped = {entry for cure in cures for entry in before.custom_white_list.difference(cure.white)}
        white = frozenset(entry for cure in cures for entry in cure.white) - dropped - black
        self.policy = replace(
            before,
            custom_white_list=white,
            custom_black_list=(before.custom_black_list - white) | black,
            keep_16bit=before.keep_16bit - black,
        )
        for cure in cures:
            self.reasons |= cure.reasons
        start.restore_buffers()
        start.rewind()
        returned = self._run(batch).returned
        cause = "another rank met an overflow" if report is None else _cause(report)
        warn(
            f"amp.watch, step {step}: {cause}. Added {printable(', '.join(map(repr, sorted(black))))} to "
            "custom_black_list, checked that against fp32, and repeated the pass",
            OverflowWarning,
        )
        return returned

    def _bad_news(self, report: Report) -> str:
        culprit = report.culprit
        if culprit is None:
            return (
                "the loss is inf or NaN, and a replay of the batch shows no overflow. loss_fn may keep "
                "state that is no buffer, change its batch, or draw from a generator of its own. The "
                "policy was not changed"
            )
        if culprit.kind == "fp32":
            return (
                f"{_cause(report)}. Precision is not to blame: look at this batch's data, and at the "
                "weights. The policy was not changed"
            )
        if self.cure:
            return f"{_cause(report)}. No list entry was found to cure it, so the policy was not changed"
        return f"{_cause(report)}. Cure: {culprit.cure.text}"

    def state_dict(self) -> dict[str, Any]:
        """For `amp.save`, or any other checkpoint: plain data."""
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
        self._harmless = {}


def _is_sharded(module: Any) -> bool:
    return hasattr(type(module), "unshard") or hasattr(type(module), "summon_full_params")


def _cause(report: Report) -> str:
    finding = report.culprit or next(iter(report.findings), None)
    if finding is None:
        return report.verdict
    return str(finding) + (f" (at {printable(finding.source)})" if finding.source else "")


def watch(
    model: Any, loss_fn: LossFunction, *, policy: Policy | PathLike | None = None, cure: bool = False
) -> Watcher:
    """A callable that runs `loss_fn(model, batch)` under its `.policy`, and returns what that returns.

    When the loss is inf or NaN, or the device saturates, it replays the batch with the same random numbers
    and the buffers as they were, warns with the op, and adds a diagnosis to `.reports`. With `cure`, it adds
    the entries that are verified to help, and returns the result of a repeated pass. In a data-parallel job
    every rank must then call it for each training batch, and all take the same entries.
    """
    return Watcher(model, loss_fn, policy=policy, cure=cure)

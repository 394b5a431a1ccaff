"""`tune`, and its result."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from amp.policy import Policy
from amp.support.files import PathLike, write_text
from amp.support.messages import printable, warn
from amp.tuning.alone import alone
from amp.tuning.diagnosis import Progress, positive, silent
from amp.tuning.findings import examine, percent
from amp.tuning.replay import LossFunction, Subject
from amp.tuning.report import FORMAT_VERSION, Report
from amp.tuning.search import Search
from amp.tuning.state import random_state
from amp.tuning.trials import Bench, Trial

_FEWEST_TRIALS = 4  # the policy as given, one cure, all in fp32, and the replay


@dataclass(frozen=True, repr=False)
class Tuning:
    policy: Policy
    loss_scale: float  # to start a GradScaler from
    gradient_error: float  # relative L2 over all gradients, the median over batches
    low_precision_share: float  # of matrix FLOPs
    trials: int
    ok: bool  # whether the last replay was free of overflow and within the tolerance
    reasons: dict[str, str]  # of each entry that was added
    before: Report  # of the policy as given
    after: Report  # of the last replay
    least_error: float | None = None  # with every op in fp32, if that was tried

    @property
    def verdict(self) -> str:
        figures = (
            f"{self.low_precision_share:.1%} of matrix FLOPs in {self.policy.dtype.name}, "
            f"gradient error {percent(self.gradient_error)}"
        )
        if self.ok:
            return f"Verified: {figures}"
        cause = f" {self.after.verdict}." if self.after.culprit else ""
        if not cause and self.least_error is not None:
            cause = f" With every op in fp32 the error on this device is still {percent(self.least_error)}."
        return f"No policy meets the tolerance of {self.after.tolerance:g}.{cause} The nearest: {figures}"

    @property
    def advice(self) -> str:
        return f"Start from GradScaler(init_loss_scaling={self.loss_scale:.0f})"

    def save(self, path: PathLike) -> None:
        """Write the policy file, with each entry's reason as a comment."""
        self.policy.save(path, reasons=self.reasons, header=f"{self.verdict}\n{self.advice}")

    def save_html(self, path: PathLike) -> None:
        """Write one self-contained page: the fix, then the diagnoses before and after it."""
        from amp.tuning.page import render

        write_text(path, render([self.before, self.after], self))

    def to_dict(self) -> dict[str, Any]:
        """What `amp tune --json` prints."""
        names = ("ok", "verdict", "loss_scale", "gradient_error", "low_precision_share", "trials", "reasons")
        figures = {name: getattr(self, name) for name in names}
        return {"format_version": FORMAT_VERSION, "policy": self.after.to_dict()["policy"], **figures}

    def __repr__(self) -> str:
        lines = [self.verdict, f"({self.after.setting}, {self.trials} trials)", ""]
        for entry, reason in self.reasons.items():
            colour = "black" if entry in self.policy.custom_black_list else "white"
            lines.append(f"{colour}  {printable(entry)}  # {reason}")
        return "\n".join(
            [*lines, *["The lists need no change."] * (self.ok and not self.reasons), self.advice]
        )


def _report(trial: Trial) -> Report:
    report = Report(trial.policy, trial.scale, trial.tolerance)
    for comparison in trial.comparisons:
        report.add(comparison, examine(comparison, trial.tolerance))
    return report


def tune(
    model: Any,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    *,
    policy: Policy | PathLike | None = None,
    tolerance: float = 0.01,
    max_trials: int = 30,
    lower: bool = False,
    progress: Progress = silent,
) -> Tuning:
    """Add to `policy` the entries that keep every batch free of overflow, with headroom, and the gradient
    error within `tolerance`, at the least cost in 16-bit matrix FLOPs.

    `lower` also tries ops of the device's black list in 16 bits. If no policy will do, it warns, and the
    result's `.ok` is False. The model, in whichever mode it is, and the random state are left as they were.
    """
    tolerance = positive("tolerance", tolerance)
    if operator.index(max_trials) < _FEWEST_TRIALS:
        raise ValueError(f"max_trials must be at least {_FEWEST_TRIALS}, not {max_trials}")
    with alone(model), ExitStack() as undos:
        undos.callback(random_state())
        subject = Subject(model, loss_fn, batches)
        base = subject.resolve(policy)
        bench = Bench(subject, tolerance, progress)
        search = Search(bench, base, max_trials)
        before = _report(search.best)
        if all(comparison.exact.finite for comparison in search.best.comparisons):
            search.run(lower)
        found, reasons = search.policy(search.suspected)
        last = bench.run(found, search.best.scale)
    reasons = {**reasons, **search.lowered}
    figures = last.scale, last.error, last.share, bench.count
    result = Tuning(found, *figures, last.passes, reasons, before, _report(last), search.least_error)
    if not result.ok:
        warn(result.verdict)
    return result

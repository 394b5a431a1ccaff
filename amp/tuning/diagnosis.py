"""`diagnose`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from numbers import Real
from typing import Any

from amp.policy import Policy
from amp.support.files import PathLike
from amp.tuning.alone import alone
from amp.tuning.findings import examine
from amp.tuning.replay import LossFunction, Subject
from amp.tuning.report import Report
from amp.tuning.state import random_state

# Told what is being done, how many steps of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]


def silent(activity: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    return float(value)


def diagnose(
    model: Any,
    loss_fn: LossFunction,
    batches: Iterable[Any],
    *,
    policy: Policy | PathLike | None = None,
    loss_scale: float = 65536.0,
    tolerance: float = 0.01,
    progress: Progress = silent,
) -> Report:
    """Run each batch's step in fp32 and under `policy`, and report what 16 bits break and what cures it.

    `loss_fn(model, batch)` returns the loss. A gradient error over `tolerance` counts as harm. The model's
    weights, buffers and gradients, and the random state, are left as they were.
    """
    loss_scale, tolerance = positive("loss_scale", loss_scale), positive("tolerance", tolerance)
    with alone(model), ExitStack() as undos:
        undos.callback(random_state())
        subject = Subject(model, loss_fn, batches)
        report = Report(subject.resolve(policy), loss_scale, tolerance)
        for batch in range(len(subject.batches)):
            progress(f"diagnosing on {report.policy.profile.name}", batch, len(subject.batches))
            comparison = subject.compare(subject.reference(batch), report.policy, loss_scale)
            report.add(comparison, examine(comparison, tolerance))
    return report

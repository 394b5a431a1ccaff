"""`optimizer=` and `steps=`: the weights that training reaches, and what a report says of it."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from amp.debugging.values import checksum
from amp.steps.protocol import Backward
from amp.steps.training import DEFAULT_RATE, Learner
from amp.support.dtypes import SHORT_NAMES
from amp.support.messages import printable
from amp.tuning.analysis.findings import Cure, Finding
from amp.tuning.analysis.untrained import look_untrained
from amp.tuning.analysis.updates import MOST_LOST, USUAL_UPDATE, UpdateCounter
from amp.tuning.arguments import Progress
from amp.tuning.replay.replayer import Case, Replayer
from amp.tuning.report.diagnosis import Report

MOST_STEPS = 1_000_000
_CHECKPOINTS = 8
_CHECKPOINT_BYTES = 2 << 30  # of all together; a larger model has fewer, and always the last
_BATCHES_A_CHECKPOINT = 2


def step_count(steps: Any, optimizer: Any, batches: int, inference: bool) -> int:
    """Return how many steps to train for: as given, or with only an optimizer one pass over the batches."""
    if steps is None:
        steps = 0 if optimizer is None else batches
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or not 0 <= steps <= MOST_STEPS:
        raise ValueError(f"steps must be a whole number from 0 to {MOST_STEPS:,}, not {steps!r}")
    if inference and (steps or optimizer is not None):
        raise ValueError("inference trains nothing; leave out steps and optimizer (--steps), or inference")
    return operator.index(steps)


class Training:
    """Trains in fp32, and gives the replayer cases at checkpoints along the way."""

    def __init__(self, replayer: Replayer, optimizer: Any, steps: int, progress: Progress) -> None:
        self._replayer, self._steps, self._progress = replayer, steps, progress
        self._has_optimizer = optimizer is not None
        self._updates = UpdateCounter(replayer.step.rounded_weights())
        self._first_weights = 0  # a checksum
        if steps:
            size = sum(4 * each.size for each in replayer.step.weights().values())
            count = max(1, min(_CHECKPOINTS, _CHECKPOINT_BYTES // size))
            self._due = {-(-steps * (1 + each) // count) for each in range(count)}
            replayer.step.train(replayer.batches, optimizer, self._goes_on)
        else:
            self._updates.assume_usual_updates(replayer.step.weights() if self._updates.dtypes else {})

    def _goes_on(self, step: int, learner: Learner) -> bool:
        """Note the weights after so many steps, and return whether to take another."""
        self._progress("training in fp32", step, self._steps)
        if self._updates.dtypes:
            self._updates.note(learner.weights())
        if step == 0:
            self._first_weights = _checksum(learner)
        if step not in self._due:
            return True
        if step == self._steps and _checksum(learner) == self._first_weights:
            raise ValueError(f"{step} steps moved no weight; check the optimizer's learning rate")
        checkpoint, cases, batches = (
            learner.checkpoint(step),
            self._replayer.cases,
            len(self._replayer.batches),
        )
        first = len(cases)
        cases += [
            Case((first + at) % batches, checkpoint) for at in range(min(batches, _BATCHES_A_CHECKPOINT))
        ]
        return step < self._steps and all(np.isfinite(each).all() for each in learner.weights().values())

    def add_to(self, report: Report) -> None:
        """Add what training shows, or what is unknown without it."""
        report.steps = self._steps
        if report.backward.has_gradients and (finding := self._lost_updates(report)):
            report.add_findings([finding])
        if self._steps and not self._has_optimizer:
            report.remarks.append(
                f"The copy was trained by Adam at a rate of {DEFAULT_RATE:g}. Pass optimizer= for your own."
            )
        elif not self._steps and report.ok and look_untrained(self._replayer.step.weights()):
            report.remarks.append(
                "These weights look untrained. The verdict holds for them, but training may bring larger "
                "values, or errors that need more digits. "
                + (
                    "Diagnose the trained model too."
                    if report.backward is Backward.INFERENCE
                    else "To judge the weights after 1,000 steps, pass --step 1000 with a script, "
                    "--steps 1000 with FILE.py:FUNCTION or hf:NAME, or steps=1000 in Python."
                )
            )

    def _lost_updates(self, report: Report) -> Finding | None:
        """Return a finding for the weight that loses the most, preferring matrices, if any loses too much."""
        report.lost_updates = shares = self._updates.shares()
        losing = [name for name, share in shares.items() if share > MOST_LOST]
        if not losing:
            return None
        weights = self._replayer.step.weights()
        name = max(losing, key=lambda each: (weights[each].ndim > 1, shares[each]))
        dtype = self._updates.dtypes[name]
        basis = f"over {self._steps} steps" if self._steps else f"of {USUAL_UPDATE:g}, Adam's at that rate,"
        message = (
            f"{printable(name)} is stored in {SHORT_NAMES[dtype]} with no master copy, so "
            f"{shares[name]:.0%} of its updates {basis} round to nothing"
        )
        if len(losing) > 1:
            message += f" ({len(losing)} of {len(shares)} weights lose over half)"
        if not self._steps:
            message += "; optimizer= and steps= count your own"
        cure = Cure(
            "master_weights",
            f'keep the weights in fp32: amp.decorate(model, optimizer, level="O2", dtype="{dtype.name}"), '
            "without master_weight=False",
        )
        magnitude = float(np.abs(weights[name].astype(np.float32)).max())
        # A gain or a bias that stands still seldom shows in the result.
        harmful = weights[name].ndim > 1 or all(each.ndim < 2 for each in weights.values())
        module = name.rpartition(".")[0]
        return Finding("updates", "update", module, "update", magnitude, None, 0, harmful, message, cure)


def _checksum(learner: Learner) -> int:
    return sum(map(checksum, learner.weights().values()))

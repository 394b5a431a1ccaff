"""A trial: every batch under one candidate policy, judged against fp32."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from amp.policy import Policy
from amp.tuning import overflow
from amp.tuning.comparison import Comparison, Site
from amp.tuning.diagnosis import Progress
from amp.tuning.findings import HEADROOM, is_spared, number
from amp.tuning.replay import Reference, Subject
from amp.tuning.state import random_state

_KEPT_BYTES = 2 << 30  # of fp32 gradients; those of further batches are computed again in each trial


@dataclass
class Trial:
    policy: Policy
    scale: float
    comparisons: list[Comparison]
    tolerance: float

    def __post_init__(self) -> None:
        self.error = statistics.median(each.gradient_error for each in self.comparisons)
        low, total = map(sum, zip(*(each.flops() for each in self.comparisons), strict=True))
        self.share: float = low / (total or 1)
        self.demands: dict[Site, str] = {}  # the sites whose range calls for fp32, with the reason
        self.overflows = not all(each.finite for each in self.comparisons)
        for comparison in self.comparisons:
            self._judge_range(comparison)
        self.passes = not self.overflows and not self.demands and self.error <= self.tolerance

    def _judge_range(self, comparison: Comparison) -> None:
        self.overflows |= overflow.backward_origin(comparison, predicted=False) is not None
        for origin in overflow.forward_origins(comparison, HEADROOM):
            if is_spared(comparison, origin, self.tolerance):
                continue
            self.overflows |= origin.pair.broke
            for pair in (origin.pair, *origin.followers):
                if pair.listable:
                    size, load = number(pair.magnitude), pair.magnitude / comparison.limit
                    reason = f"overflows: reaches {size}" if load > 1 else f"little headroom: reaches {size}"
                    self.demands.setdefault(pair.site, reason if load * HEADROOM > 1 else "gives inf or NaN")

    def sites(self) -> dict[Site, bool]:
        """Every site that ran in 16 bits and that an entry can name, with whether a list lowered it."""
        return {
            pair.site: pair.is_lowered for each in self.comparisons for pair in each.pairs if pair.listable
        }

    def flops(self) -> Mapping[Site, int]:
        totals: dict[Site, int] = {}
        for pair in (pair for each in self.comparisons for pair in each.pairs):
            totals[pair.site] = totals.get(pair.site, 0) + pair.low.flops
        return totals


class Bench:
    """Runs trials, and counts them."""

    def __init__(self, subject: Subject, tolerance: float, progress: Progress) -> None:
        self.subject, self.tolerance, self.count = subject, tolerance, 0
        self._progress = progress
        self._references: list[Reference] = []
        kept = 0
        for batch in range(len(subject.batches)):
            progress("fp32 reference", batch, len(subject.batches))
            reference = subject.reference(batch)
            kept += sum(each.nbytes for each in reference.gradients if each is not None)
            self._references.append(reference if kept <= _KEPT_BYTES else replace(reference, gradients=[]))

    def _each_reference(self) -> Iterator[Reference]:
        for reference in self._references:
            if reference.gradients:
                yield reference
                continue
            onward = random_state()
            reference.rewind()
            yield replace(self.subject.reference(reference.batch), run=reference.run)
            onward()

    def run(self, policy: Policy, scale: float) -> Trial:
        self.count += 1
        comparisons = []
        for reference in self._each_reference():
            self._progress(f"trial {self.count}", reference.batch, len(self._references))
            comparisons.append(self.subject.compare(reference, policy, scale))
        return Trial(policy, scale, comparisons, self.tolerance)

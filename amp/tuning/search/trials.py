"""A trial: every batch under one candidate policy, judged against fp32."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from amp.policy.policy import Policy
from amp.steps.protocol import Results, Step
from amp.tuning.analysis import layers, overflow, precision
from amp.tuning.analysis.evaluator import Evaluator
from amp.tuning.analysis.findings import HEADROOM, examine, number, share_is_too_small
from amp.tuning.analysis.globs import OVERFLOWS, Reason
from amp.tuning.analysis.layers import Layer
from amp.tuning.arguments import Progress
from amp.tuning.replay.comparison import Comparison, Site
from amp.tuning.replay.replayer import Reference
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.guidance import Origin

_KEPT_BYTES = 2 << 30  # of fp32 gradients; those of further batches are computed again in each trial


def _why_fp32(magnitude: float, limit: float) -> Reason:
    """Return the reason that a site with values of this size needs fp32."""
    if magnitude > limit:
        return Reason(OVERFLOWS, (number(magnitude),))
    if magnitude * HEADROOM > limit:
        return Reason("little headroom: reaches {}", (number(magnitude),))
    return Reason("gives inf or NaN")


@dataclass
class Trial:
    """Every case under one policy. With no overflow or harm it is healthy, and with headroom it passes."""

    policy: Policy
    comparisons: list[Comparison]
    # For each batch, if a recipe's layers were measured.
    measured: list[dict[Site, Layer]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.pairs = [pair for each in self.comparisons for pair in each.pairs]  # of all batches
        self.scale = min(each.scale for each in self.comparisons)
        self.tolerance = self.comparisons[0].tolerance
        self.error = statistics.median(each.error for each in self.comparisons)
        total = sum(each.total_flops for each in self.comparisons) or 1
        self.share = sum(each.low_flops for each in self.comparisons) / total
        self.recipe_share = sum(each.recipe_flops for each in self.comparisons) / total
        self.demands: dict[Site, Reason] = {}  # the sites whose range calls for fp32, with the reason
        self.overflows = any(map(overflow.is_skipped, self.comparisons))
        for comparison in self.comparisons:
            self._note_overflows(comparison)
        self.is_accurate = all(map(precision.is_sound, self.comparisons))
        self.is_healthy = self.is_accurate and not self.overflows
        self.passes = self.is_healthy and not self.demands
        self.share_is_too_small = any(map(share_is_too_small, self.comparisons))

    @property
    def is_finite_in_fp32(self) -> bool:
        return all(each.exact.finite for each in self.comparisons)

    def _note_overflows(self, comparison: Comparison) -> None:
        """Record which sites of one batch overflow or come near the limit."""
        self.overflows |= bool(overflow.harmful_origins(comparison))
        for origin in overflow.harmful_origins(comparison, HEADROOM):
            for pair in origin.pairs:
                if pair.listable:
                    self.demands.setdefault(pair.site, _why_fp32(pair.magnitude, comparison.limit))

    def report(self, step: Step) -> Report:
        report = Report(self.policy, self.scale, self.tolerance.value, origin=Origin.of(step, self.policy))
        for comparison, found in itertools.zip_longest(self.comparisons, self.measured):
            report.add(comparison, examine(comparison), found)
        return report

    def layers(self) -> dict[Site, Layer]:
        """Return the layers' measurements, summed over the batches."""
        totals: dict[Site, Layer] = {}
        for site, layer in (each for batch in self.measured for each in batch.items()):
            totals.setdefault(site, Layer()).add(layer)
        return totals

    def sites(self) -> dict[Site, bool]:
        """Return each 16-bit site that an entry can name, with whether a list or the level forced that."""
        return {pair.site: pair.is_forced_low for pair in self.pairs if pair.listable}

    def low_sites(self) -> set[Site]:
        """Return each site that computes in 16 bits or gives them, the model's own casts among them."""
        return {pair.site for pair in self.pairs if pair.is_low or pair.stores_low}

    def flops(self) -> Counter[Site]:
        """Return the matrix FLOPs of each site."""
        totals: Counter[Site] = Counter()
        for pair in self.pairs:
            totals[pair.site] += pair.low.flops
        return totals


def _with_results(reference: Reference, results: Results) -> Reference:
    return replace(reference, outcome=reference.outcome._replace(results=results))


class TrialRunner:
    """Runs trials, and counts them."""

    def __init__(
        self, evaluator: Evaluator, policy: Policy, progress: Progress, cases: Sequence[int] | None = None
    ) -> None:
        """Run these cases in fp32, by default all of them."""
        self.evaluator, self.count = evaluator, 0
        self.step = evaluator.replayer.step
        self._progress = progress
        self._references: list[Reference] = []
        kept, cases = 0, cases or range(len(evaluator.replayer.cases))
        for done, case in enumerate(cases):
            progress("fp32 reference", done, len(cases))
            reference = evaluator.replayer.reference(case, policy)
            kept += sum(each.nbytes for each in reference.outcome.results if each is not None)
            self._references.append(reference if kept <= _KEPT_BYTES else _with_results(reference, []))

    def references(self) -> Iterator[Reference]:
        """Yield each batch's fp32 run, repeated if its results were too large to keep."""
        for reference in self._references:
            results = reference.outcome.results or self.evaluator.replayer.rerun(reference).results
            yield _with_results(reference, results)

    def _next_trial(self) -> Iterator[Reference]:
        """Count a new trial, and yield the references while reporting progress."""
        self.count += 1
        for done, reference in enumerate(self.references()):
            self._progress(f"trial {self.count}", done, len(self._references))
            yield reference

    def measure(self, policy: Policy, plain: Trial) -> Trial:
        """Run a trial under a recipe, and measure its layers. `plain` is the trial without it."""
        trial = [
            layers.settle_and_measure(self.evaluator, reference, policy, twin)
            for reference, twin in zip(self._next_trial(), plain.comparisons, strict=True)
        ]
        return Trial(policy, [comparison for comparison, _ in trial], [measured for _, measured in trial])

    def run(self, policy: Policy, scale: float, *, settle: bool = False) -> Trial:
        """Run a trial. With `settle`, the scale comes down from batch to batch, as a scaler's would."""
        step = self.evaluator.settle if settle else self.evaluator.compare
        comparisons = []
        for reference in self._next_trial():
            comparisons.append(step(reference, policy, scale))
            scale = comparisons[-1].scale
        return Trial(policy, comparisons)

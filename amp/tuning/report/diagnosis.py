"""What `diagnose` returns: findings, and the figures behind them."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from amp.debugging.summary import Summary
from amp.policy.policy import Policy
from amp.steps.protocol import Backward
from amp.support.dtypes import SHORT_NAMES
from amp.support.files import PathLike, write_text
from amp.support.messages import printable
from amp.tuning.analysis.findings import EITHER_PHASE, Finding, attribute_drift, number, recipe_name
from amp.tuning.analysis.harm import percent
from amp.tuning.analysis.layers import Layer
from amp.tuning.replay.comparison import Comparison, Pair, Site
from amp.tuning.replay.distance import Agreement
from amp.tuning.replay.replayer import fp32_arithmetic
from amp.tuning.report.guidance import Action, Command, Origin, after_diagnosis, closing_lines, python_lines
from amp.tuning.report.rows import LAYER_COLUMNS, BatchResult, LayerRow, ModuleRange, OpRow

FORMAT_VERSION = 1
_SHOWN = 8
_NO_PROOF = "A few steps rank layers. They do not prove that training converges: only a training run does."
_KINDS = {"conv": "convolutions", "matmul": "matrix products"}
_FORMATS = {"tf32": "TF32", "hf32": "HF32"}
_HEADLINES = {"fp32": "fp32 fails too,", "precision": "Precision is lost"}
_ORDER = ("fp32", "overflow", "precision", "underflow", "updates", "drift", "recipe", "uncast", "headroom")


def _format_of(pair: Pair) -> str:
    """Return the name of the format that the op ran in."""
    decision = pair.low.decision
    if decision.recipe is not None:
        return printable(decision.recipe.name)
    return "other" if decision.dtype is None else SHORT_NAMES.get(decision.dtype, "other")


def _distinct(findings: list[Finding]) -> list[Finding]:
    """Return the findings without repeats, the harmful ones first.

    One is kept for each site and kind, or one in all where the site hardly matters."""
    distinct: dict[object, Finding] = {}
    ranked = sorted(
        findings, key=lambda each: (not each.harmful, _ORDER.index(each.kind), each.phase != "forward")
    )
    for each in ranked:
        kind = "overflow" if each.kind == "headroom" else each.kind  # an overflow needs no warning as well
        is_general = kind in ("drift", "recipe", "uncast") or (kind, each.phase) == ("underflow", "backward")
        phase = "forward" if each.phase == EITHER_PHASE else each.phase
        distinct.setdefault(kind if is_general else (kind, each.op, each.module, phase), each)
    return list(distinct.values())


@dataclass(repr=False)
class Report:
    """What `diagnose` found. Print it for the verdict, the findings and their cures."""

    policy: Policy
    loss_scale: float
    tolerance: float
    findings: list[Finding] = field(default_factory=list)  # the harmful ones first
    batches: list[BatchResult] = field(default_factory=list)
    modules: dict[str, ModuleRange] = field(default_factory=dict)
    ops: dict[tuple[str, str], OpRow] = field(default_factory=dict)  # by op and dtype
    # Of the gradients held in 16 bits, estimated from samples: how many lie in [2**key, 2**(key + 1)).
    gradient_exponents: Counter[int] = field(default_factory=Counter)
    true_zeros: int = 0
    backward: Backward = Backward.TAPE
    agreement: Agreement = field(default_factory=Agreement)
    unseen_flops: Counter[str] = field(default_factory=Counter)  # by the op that hides them
    remarks: list[str] = field(default_factory=list)
    keep_in_fp32: tuple[str, ...] = ()  # modules, for a model that is loaded in 16 bits with no autocast
    step: int | None = None  # at which a watcher met the fault
    steps: int = 0  # for which a copy was trained
    lost_updates: dict[str, float] = field(default_factory=dict)  # the share, of each 16-bit weight
    origin: Origin = field(default_factory=Origin)
    cured: Policy | None = None  # with its loss scale, under which a replay was healthy
    command: Command | None = None  # that asked for it
    _layers: dict[Site, Layer] = field(default_factory=dict, init=False)

    @property
    def culprit(self) -> Finding | None:
        """Return the first overflow that does harm."""
        return next((each for each in self.findings if each.kind in ("fp32", "overflow")), None)

    @property
    def ok(self) -> bool:
        """Return whether nothing does harm. There may still be warnings among the findings."""
        return self._first_harm is None

    @property
    def _first_batches(self) -> list[BatchResult]:
        """Return the results at the model's own weights, which the headline figures are taken over."""
        return [batch for batch in self.batches if not batch.step]

    @property
    def gradient_error(self) -> float:
        """Return the relative L2 error of all gradients, as the median over batches.

        It is inf where they are not finite, and NaN where there are none."""
        return statistics.median(batch.gradient_error for batch in self._first_batches)

    @property
    def loss_error(self) -> float:
        """Return the loss's relative error, as the median over batches; NaN in inference."""
        if self.backward is Backward.INFERENCE:
            return math.nan
        return statistics.median(batch.loss_error for batch in self._first_batches)

    @property
    def output_error(self) -> float:
        """Return the relative L2 error of all float outputs, as the median; NaN unless in inference."""
        return self.error if self.backward is Backward.INFERENCE else math.nan

    @property
    def top_token_agreement(self) -> float | None:
        """Return the share of positions at which the logits pick fp32's token, or None."""
        same, positions = self.agreement
        return same / positions if positions else None

    @property
    def error(self) -> float:
        """Return the error that the tolerance applies to: of the gradients, the loss or the outputs."""
        return statistics.median(batch.error for batch in self._first_batches)

    @property
    def total_flops(self) -> int:
        """Return the FLOPs of matrix products, in both phases and over all batches."""
        return sum(row.flops for row in self.ops.values()) + self.unseen_flops.total()

    @property
    def low_precision_flops(self) -> Counter[str]:
        """Return the matrix FLOPs that ran in 16 bits, by op."""
        flops: Counter[str] = Counter()
        for (op, dtype), row in self.ops.items():
            if row.flops and dtype in ("fp16", "bf16", self._recipe):
                flops[op] += row.flops
        return flops

    @property
    def low_precision_share(self) -> float:
        """Return the share of matrix FLOPs that ran in 16 bits or fewer."""
        return self.low_precision_flops.total() / (self.total_flops or 1)

    @property
    def _recipe(self) -> str | None:
        return recipe_name(self.policy)

    @property
    def recipe_share(self) -> float:
        """Return the share of matrix FLOPs in the recipe. They count in `low_precision_share` too."""
        flops = sum(row.flops for (_, dtype), row in self.ops.items() if dtype == self._recipe)
        return flops / (self.total_flops or 1)

    @property
    def _tested(self) -> tuple[float, str]:
        """Return the share of matrix FLOPs in the format under test, and its name."""
        name = self._recipe or SHORT_NAMES[self.policy.dtype]
        share = sum(row.flops for (_, dtype), row in self.ops.items() if dtype == name) / (
            self.total_flops or 1
        )
        return share, "16 bits" if not self._recipe and share == self.low_precision_share else name

    @property
    def layers(self) -> list[LayerRow]:
        """Return the layers that ran in the recipe, from the one that causes the most error."""
        rows, total = [], self.total_flops
        for site, layer in self._layers.items():
            error = math.sqrt(layer.blame / len(self.batches))
            result_error = math.sqrt(layer.lost / (layer.energy or math.inf))
            clipped = {role: each[1] / each[0] for role, each in layer.counts.items() if each[0]}
            flushed = {role: each[2] / each[0] for role, each in layer.counts.items() if each[0]}
            rows.append(LayerRow(*site, error, result_error, layer.flops / total, clipped, flushed))
        return sorted(rows, key=lambda row: -row.error)

    @property
    def _first_harm(self) -> Finding | None:
        return next((each for each in self.findings if each.harmful), None)

    @property
    def verdict(self) -> str:
        """Return the verdict in one line."""
        if (first := self._first_harm) is None:
            return f"No harm found; the {self.backward.measure} is {percent(self.error)}"
        if first.kind == "uncast":
            share, name = self._tested
            return f"Not tested: {share:.1%} of matrix FLOPs ran in {name}"
        if first.kind in ("drift", "recipe"):
            harmed = next((batch.harmed[0] for batch in self.batches if batch.harmed), "precision is lost")
            return f"No single op is at fault, but {harmed}"
        if first.kind == "updates":
            return f"Updates are lost: {first.message.partition(',')[0]}"
        what = _HEADLINES.get(first.kind, first.kind.title())
        return f"{what} {first.where}"

    @property
    def is_emulated(self) -> bool:
        """Return whether a CPU stood in for the device."""
        return self.origin.location == "cpu" and not self.policy.profile.describes_cpu

    @property
    def cure_entries(self) -> list[str]:
        """Return the entries that the cures name."""
        return [entry for each in self.findings for entry in each.cure.entries]

    @property
    def actions(self) -> list[Action]:
        """Return what to do next about the first harm."""
        first = self._first_harm
        paste = python_lines(self.cured, self.origin, self.backward) if self.cured else None
        return after_diagnosis(first.cure if first else None, paste, self.command)

    @property
    def subject(self) -> str:
        """Return the model, the device, and whether that was emulated."""
        source = f" from {self.command.target[-1]}" if self.command else ""
        location = "a real CPU" if self.origin.location == "cpu" else self.origin.location
        where = "emulated on a CPU" if self.is_emulated else f"run on {location}"
        return printable(f"{self.origin.name or 'A model'}{source}, for {self.policy.profile.name}, {where}")

    @property
    def setting(self) -> str:
        """Return the model, device, formats, level, loss scale and batches that were run."""
        policy, count = self.policy, len(self._first_batches)
        scaling = {
            Backward.ABSENT: "no gradients",
            Backward.INFERENCE: "inference",
            Backward.UNSCALED: "loss scale left to loss_fn",
        }.get(self.backward, f"loss scale {self.loss_scale:.10g}")
        extent = "1 batch" if count == 1 else f"{count} batches"
        if self.step is not None:
            extent = f"step {self.step}"
        elif self.steps:
            extent += f", {self.steps:,} steps of training"
        formats = " with ".join(filter(None, [policy.dtype.name, self._recipe]))
        return f"{self.subject}; {formats}, {policy.level}, {scaling}, {extent}"

    @property
    def figures(self) -> dict[str, str]:
        """Return the page's headline figures, by their labels."""
        first, shown = self.batches[0], {}
        if self.backward is not Backward.INFERENCE:
            shown = {"first loss": f"{first.loss:.6g}", "in fp32": f"{first.fp32_loss:.6g}"}
        shown[self.backward.measure] = percent(self.error)
        if self.top_token_agreement is not None:
            shown["top token agrees"] = f"{self.top_token_agreement:.1%} of {self.agreement.positions:,}"
        share, name = self._tested
        return {**shown, f"matrix FLOPs in {name}": f"{share:.1%}"}

    @property
    def notes(self) -> list[str]:
        """Return what the figures rest on, and advice that is no finding."""
        notes = [*self._note_on_reference(), *self._note_on_sensitivity(), *self._note_on_unseen()]
        notes += self.remarks
        if self._recipe and self.backward.has_gradients:
            notes.append(_NO_PROOF)
        return notes

    def _note_on_reference(self) -> Iterator[str]:
        if gaps := [batch.device_error for batch in self.batches if batch.device_error is not None]:
            kinds = fp32_arithmetic(self.policy, (op for op, _ in self.ops)).items()
            uses = " and ".join(f"{_KINDS[kind]} in {_FORMATS.get(mode, mode)}" for kind, mode in kinds)
            yield (
                f"The reference is the device's own fp32, which runs {uses}. That alone is "
                f"{percent(statistics.median(gaps))} off exact fp32."
            )

    def _note_on_sensitivity(self) -> Iterator[str]:
        excused = [batch for batch in self.batches if self.tolerance < batch.error <= batch.allowed_error]
        if excused and self.ok and self.backward is not Backward.INFERENCE:
            worst = max(excused, key=lambda batch: batch.error)
            yield (
                f"A batch's {self.backward.measure} of {percent(worst.error)} is the model's own "
                f"sensitivity: in fp32 it is {percent(worst.sensitivity or 0.0)} once the weights move by "
                f"one {SHORT_NAMES[self.policy.dtype]} rounding. A tolerance that you give is a fixed limit."
            )

    def _note_on_unseen(self) -> Iterator[str]:
        if unseen := self.unseen_flops.total():
            yield (
                f"{unseen / self.total_flops:.1%} of matrix FLOPs ran unseen, inside "
                f"{printable(', '.join(sorted(self.unseen_flops)))}. They count as not cast."
            )

    @property
    def columns(self) -> tuple[str, ...]:
        """Return the headings of `row()`."""
        work = f"FLOPs in {self._tested[1]}"
        return "device", "verdict", "fp32 value", self.backward.measure, work, "cure"

    def row(self) -> tuple[str, ...]:
        """Return this report's cells in a table that compares devices."""
        device = self.policy.profile.name
        figures = percent(self.error), f"{self._tested[0]:.1%}"
        if (first := self._first_harm) is None:
            return device, "ok", "", *figures, ""
        value = "" if first.kind == "uncast" else number(first.magnitude)
        return device, self.verdict, value, *figures, first.cure.text

    def add_findings(self, findings: list[Finding]) -> None:
        self.findings = _distinct([*self.findings, *findings])

    def add(
        self, comparison: Comparison, findings: list[Finding], layers: Mapping[Site, Layer] | None = None
    ) -> None:
        """Add one batch's results."""
        if layers:
            for site, layer in layers.items():
                self._layers.setdefault(site, Layer()).add(layer)
            findings = attribute_drift(max(layers, key=lambda site: layers[site].blame), findings, comparison)
        self.add_findings(findings)
        self.backward = comparison.exact.backward
        self.loss_scale = comparison.scale
        self.tolerance = comparison.tolerance.value
        self.batches.append(BatchResult.of(comparison))
        same, positions = comparison.distance.agreement
        self.agreement = Agreement(self.agreement.same + same, self.agreement.positions + positions)
        self.unseen_flops += comparison.low.trace.unseen_flops
        gradients = []
        for pair in comparison.pairs:
            self.ops.setdefault((pair.op, _format_of(pair)), OpRow()).add(pair)
            if pair.paired and pair.kind != "view" and (pair.stores_low or pair.rounds_operands):
                self.modules.setdefault(pair.site.module or "", ModuleRange()).add(pair)
                gradients += pair.exact.incoming
        if gradients:
            self._add_to_histogram(gradients)

    def _add_to_histogram(self, gradients: list[Summary]) -> None:
        values = np.concatenate([each.sample for each in gradients]).astype(np.float64)
        counts = [each.sample.size for each in gradients]
        weights = np.repeat([each.size / each.sample.size for each in gradients], counts)
        self.true_zeros += round(weights[values == 0].sum())
        kept = np.isfinite(values) & (values != 0)
        exponents, bins = np.unique(np.frexp(values[kept])[1] - 1, return_inverse=True)
        for exponent, count in zip(exponents.tolist(), np.bincount(bins, weights[kept]), strict=True):
            self.gradient_exponents[exponent] += round(count)

    def to_dict(self) -> dict[str, Any]:
        """Return what `amp diagnose --json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "model": self.origin.name,
            "emulated": self.is_emulated,
            "policy": self.policy._settings(),
            "loss_scale": self.loss_scale,
            "ok": self.ok,
            "verdict": self.verdict,
            "culprit": self.culprit and asdict(self.culprit),
            "backward": self.backward.value,
            "gradient_error": self.gradient_error,
            "loss_error": self.loss_error,
            "output_error": self.output_error,
            "top_token_agreement": self.top_token_agreement,
            "tolerance": self.tolerance,
            "low_precision_share": self.low_precision_share,
            "recipe_share": self.recipe_share,
            "layers": [row._asdict() for row in self.layers],
            "unseen_flops": dict(self.unseen_flops),
            "steps": self.steps,
            "lost_updates": self.lost_updates,
            "keep_in_fp32": list(self.keep_in_fp32),
            "notes": self.notes,
            "findings": [asdict(each) for each in self.findings],
            "batches": [asdict(each) for each in self.batches],
            "modules": {path: asdict(span) for path, span in self.modules.items()},
            "ops": [{"op": op, "dtype": dtype, **asdict(row)} for (op, dtype), row in self.ops.items()],
            "gradient_exponents": {str(key): count for key, count in sorted(self.gradient_exponents.items())},
            "true_zeros": self.true_zeros,
        }

    def save_html(self, path: PathLike) -> None:
        """Write one self-contained page."""
        from amp.tuning.report.page import render

        write_text(path, render([self]))

    def findings_with_cures(self) -> list[tuple[Finding, str]]:
        """Return each finding with its cure's text, which is empty where an earlier finding has the same."""
        firsts = {each.cure.text: each for each in reversed(self.findings)}
        return [(each, each.cure.text if firsts[each.cure.text] is each else "") for each in self.findings]

    def __repr__(self) -> str:
        lines = [self.verdict, f"({self.setting})"]
        for each, cure in self.findings_with_cures()[:_SHOWN]:
            lines += ["", ("" if each.harmful else "warning: ") + str(each)]
            if each.source or each.step:
                lines.append(
                    f"  at {printable(each.source)}, {each.when}" if each.source else f"  in {each.when}"
                )
            if cure or each.harmful:
                lines.append(f"  cure: {cure or 'the same as above'}")
        if len(self.findings) > _SHOWN:
            lines += ["", f"and {len(self.findings) - _SHOWN} more findings"]
        if layers := self.layers:
            rows = [LAYER_COLUMNS, *(row.cells() for row in layers[:_SHOWN])]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
            if len(layers) > _SHOWN:
                lines.append(f"and {len(layers) - _SHOWN} more layers")
        lines += ["", self.summary, *(f"\n{note}" for note in self.notes)]
        return "\n".join([*lines, *closing_lines(" ".join(lines), self.cure_entries, self.actions)])

    @property
    def summary(self) -> str:
        """Return the headline figures in one line."""
        first = self.batches[0]
        parts = [f"{self.backward.measure} {percent(self.error)}"]
        if self.backward is not Backward.INFERENCE:
            which = " (batch 0)" if self.step is None else ""
            parts.insert(0, f"loss {first.loss:.6g}, where fp32 gives {first.fp32_loss:.6g}{which}")
        if (agreement := self.top_token_agreement) is not None:
            parts.append(f"the top token agrees at {agreement:.1%} of {self.agreement.positions:,} positions")
        share, name = self._tested
        return "; ".join([*parts, f"{share:.1%} of matrix FLOPs in {name}"])

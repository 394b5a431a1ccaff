"""What `diagnose` returns: findings, and the figures behind them."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from amp.debugging.places import place
from amp.policy import Policy
from amp.support.dtypes import SHORT_NAMES
from amp.support.files import PathLike, write_text
from amp.support.messages import printable
from amp.tuning.comparison import Comparison, peak
from amp.tuning.findings import Finding, number, percent

FORMAT_VERSION = 1
COLUMNS = ("device", "verdict", "fp32 value", "gradient error", "FLOPs in 16 bits", "cure")
_SHOWN = 8
_ORDER = ("fp32", "overflow", "precision", "underflow", "drift", "headroom")


@dataclass
class BatchResult:
    fp32_loss: float
    loss: float
    gradient_error: float


@dataclass
class ModuleRange:
    """The fp32 magnitudes of what a module's ops hold in 16 bits: the median of one tensor, and the peak."""

    typical: float = math.inf
    peak: float = 0.0
    gradient_peak: float = 0.0


@dataclass
class OpRow:
    calls: int = 0
    flops: int = 0
    peak: float = 0.0


@dataclass(repr=False)
class Report:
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

    @property
    def culprit(self) -> Finding | None:
        """The first overflow that does harm."""
        return next((each for each in self.findings if each.kind in ("fp32", "overflow")), None)

    @property
    def ok(self) -> bool:
        within = all(batch.gradient_error <= self.tolerance for batch in self.batches)
        return within and not any(each.harmful for each in self.findings)

    @property
    def gradient_error(self) -> float:
        """Relative L2 over all gradients, the median over batches; inf where they are not finite."""
        return statistics.median(batch.gradient_error for batch in self.batches)

    @property
    def low_precision_share(self) -> float:
        low = sum(row.flops for (_, dtype), row in self.ops.items() if dtype in ("fp16", "bf16"))
        return low / (sum(row.flops for row in self.ops.values()) or 1)

    @property
    def verdict(self) -> str:
        first = next((each for each in self.findings if each.harmful), None)
        if first is None:
            return f"No harmful overflow; the gradient error is {percent(self.gradient_error)}"
        if first.kind == "drift":
            return f"No harmful overflow, but a batch's gradient error is over {self.tolerance:.2%}"
        what = {"fp32": "fp32 fails too", "precision": "Precision is lost"}.get(
            first.kind, first.kind.title()
        )
        return f"{what}: {place(first.op, first.module)}, {first.phase}"

    @property
    def setting(self) -> str:
        policy, count = self.policy, len(self.batches)
        return (
            f"{printable(policy.profile.name)}, {policy.dtype.name}, {policy.level}, "
            f"loss scale {self.loss_scale:.10g}, {count} batch{'es' * (count != 1)}"
        )

    def row(self) -> tuple[str, ...]:
        """Under `COLUMNS`, to compare devices."""
        first = next((each for each in self.findings if each.harmful), None)
        value, cure = (number(first.magnitude), first.cure.text) if first else ("", "")
        figures = percent(self.gradient_error), f"{self.low_precision_share:.1%}"
        return self.policy.profile.name, self.verdict if first else "ok", value, *figures, cure

    def add(self, comparison: Comparison, findings: list[Finding]) -> None:
        self.batches.append(
            BatchResult(comparison.exact.loss, comparison.low.loss, comparison.gradient_error)
        )
        distinct: dict[object, Finding] = {}
        ranked = sorted(
            [*self.findings, *findings],
            key=lambda each: (not each.harmful, _ORDER.index(each.kind), each.phase != "forward"),
        )
        for each in ranked:  # a site that overflows needs no warning of headroom as well
            kind = "overflow" if each.kind == "headroom" else each.kind
            general = kind == "drift" or each.cure.kind == "loss_scale"
            distinct.setdefault(kind + "!" if general else (kind, each.op, each.module, each.phase), each)
        self.findings = list(distinct.values())
        self._add_figures(comparison)

    def _add_figures(self, comparison: Comparison) -> None:
        gradients = []
        for pair in comparison.pairs:
            dtype = pair.low.decision.dtype
            name = "other" if dtype is None else SHORT_NAMES.get(dtype, "other")
            row = self.ops.setdefault((pair.op, name), OpRow())
            row.calls, row.flops = row.calls + 1, row.flops + pair.low.flops
            row.peak = max(row.peak, peak(pair.exact.outputs) if pair.paired else 0.0)
            if not pair.paired or pair.kind == "view" or not (pair.stores_low or pair.rounds_operands):
                continue
            gradients += pair.exact.incoming
            span = self.modules.setdefault(pair.site.module or "", ModuleRange())
            span.peak = max(span.peak, pair.magnitude)
            span.gradient_peak = max(span.gradient_peak, peak(pair.narrow_gradients))
            values = np.abs(pair.exact.outputs[0].sample)
            if (values := np.sort(values[values > 0])).size:
                span.typical = min(span.typical, float(values[values.size // 2]))
        if not gradients:
            return
        values = np.concatenate([each.sample for each in gradients]).astype(np.float64)
        counts = [each.sample.size for each in gradients]
        weights = np.repeat([each.size / each.sample.size for each in gradients], counts)
        self.true_zeros += round(weights[values == 0].sum())
        kept = np.isfinite(values) & (values != 0)
        exponents, bins = np.unique(np.frexp(values[kept])[1] - 1, return_inverse=True)
        for exponent, count in zip(exponents.tolist(), np.bincount(bins, weights[kept]), strict=True):
            self.gradient_exponents[exponent] += round(count)

    def to_dict(self) -> dict[str, Any]:
        """What `amp diagnose --json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "policy": self.policy._settings(),
            "loss_scale": self.loss_scale,
            "ok": self.ok,
            "verdict": self.verdict,
            "culprit": self.culprit and asdict(self.culprit),
            "gradient_error": self.gradient_error,
            "low_precision_share": self.low_precision_share,
            "findings": [asdict(each) for each in self.findings],
            "batches": [asdict(each) for each in self.batches],
            "modules": {path: asdict(span) for path, span in self.modules.items()},
            "ops": [{"op": op, "dtype": dtype, **asdict(row)} for (op, dtype), row in self.ops.items()],
            "gradient_exponents": {str(key): count for key, count in sorted(self.gradient_exponents.items())},
            "true_zeros": self.true_zeros,
        }

    def save_html(self, path: PathLike) -> None:
        """Write one self-contained page."""
        from amp.tuning.page import render

        write_text(path, render([self]))

    def __repr__(self) -> str:
        lines = [self.verdict, f"({self.setting})"]
        for each in self.findings[:_SHOWN]:
            lines += ["", ("" if each.harmful else "warning: ") + str(each)]
            if each.source:
                lines.append(f"  at {printable(each.source)}, batch {each.batch}")
            lines.append(f"  cure: {each.cure.text}")
        if len(self.findings) > _SHOWN:
            lines += ["", f"and {len(self.findings) - _SHOWN} more findings"]
        first = self.batches[0]
        return "\n".join(
            [
                *lines,
                "",
                f"loss {first.loss:.6g} against {first.fp32_loss:.6g} in fp32 (batch 0); gradient error "
                f"{percent(self.gradient_error)}; {self.low_precision_share:.1%} of matrix FLOPs in 16 bits",
            ]
        )

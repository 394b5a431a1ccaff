"""The pages' charts. They are plain boxes, so they fit any width and their labels stay legible."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from amp.support.dtypes import SHORT_NAMES
from amp.tuning.analysis.findings import HEADROOM, number
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.markup import Html, folded, tag
from amp.tuning.report.rows import ModuleRange

_SHOWN_MODULES = 16
_NEAR_LIMIT = 24  # a limit further than this many powers of two from every value is left off the axis


class _Axis:
    """A horizontal axis of powers of two, with the format's limits marked."""

    def __init__(self, exponents: list[float], limits: dict[str, float]) -> None:
        low, high = min(exponents), max(exponents)
        self.limits = {
            name: math.log2(value)
            for name, value in limits.items()
            if low - _NEAR_LIMIT <= math.log2(value) <= high + _NEAR_LIMIT
        }
        self.low = math.floor(min([low, *self.limits.values()])) - 2
        self.high = math.ceil(max([high, *self.limits.values()])) + 2

    def at(self, exponent: float) -> float:
        """Return an exponent's position, in percent of the width."""
        return 100 * (exponent - self.low) / (self.high - self.low)

    def box(self, start: float, stop: float, kind: str, title: str, style: str = "") -> Html:
        """Return an element that spans two exponents."""
        left = self.at(start)
        width = self.at(stop) - self.at(start)
        return tag("i", class_=kind, title=title, style=f"left:{left:.2f}%;width:{width:.2f}%;{style}")

    def lines(self) -> list[Html]:
        """Return the dashed lines at the limits."""
        return [self.box(each, each, "limit", name) for name, each in self.limits.items()]

    def labels(self) -> Html:
        step = 8 * math.ceil((self.high - self.low) / 64)
        ticks = range(self.low + 1 + -(self.low + 1) % step, self.high, step)
        return tag(
            "div",
            *(tag("span", "2", tag("sup", each), style=f"left:{self.at(each):.2f}%") for each in ticks),
            class_="axis",
        )

    def legend(self) -> str:
        named = ", ".join(f"{name} ({number(2**exponent)})" for name, exponent in self.limits.items())
        return f"Dashed: {named}." if named else "The format's limits lie far off the axis."


def _limits(report: Report) -> dict[str, float]:
    """Return the smallest and the largest value of the policy's dtype, by their labels."""
    name = SHORT_NAMES[report.policy.dtype]
    info = ml_dtypes.finfo(report.policy.dtype)
    return {f"{name}'s smallest value": float(info.smallest_subnormal), "its largest": float(info.max)}


def _range_row(path: str, span: ModuleRange, axis: _Axis, largest: float) -> Html:
    """Return one module's row of the chart of ranges."""
    kind = "bad" if span.peak > largest else "near" if span.peak * HEADROOM > largest else "fine"
    typical = min(span.typical, span.peak)
    bar = axis.box(
        math.log2(typical), math.log2(span.peak), kind, f"{number(typical)} to {number(span.peak)}"
    )
    return tag(
        "div",
        tag("code", path or "(top level)"),
        tag("div", bar, *axis.lines(), class_="track"),
        tag("span", number(span.peak), class_=f"value {kind}"),
        class_="range",
    )


def ranges(report: Report) -> list[Html]:
    """Draw a bar for each module's values, against the format's limits."""
    spans = sorted(((p, s) for p, s in report.modules.items() if s.peak > 0), key=lambda item: -item[1].peak)
    if not spans:
        return [tag("p", "No op ran in 16 bits.")]
    limits = _limits(report)
    exponents = [math.log2(min(value, span.peak)) for _, span in spans for value in (span.typical, span.peak)]
    axis = _Axis(exponents, limits)
    rows = [_range_row(path, span, axis, max(limits.values())) for path, span in spans]
    note = f"The fp32 values that each module holds in 16 bits, from typical to largest. {axis.legend()}"
    parts = [tag("p", note, class_="note"), *rows[:_SHOWN_MODULES]]
    parts.append(tag("div", tag("span"), axis.labels(), tag("span"), class_="range"))
    if rest := rows[_SHOWN_MODULES:]:
        parts.append(folded(f"{len(rest)} more, with smaller values", *rest))
    return parts


def trade_off(points: Sequence[tuple[float, float]], chosen: tuple[float, float], measure: str) -> Html:
    """Plot the error against the share of FLOPs in a recipe."""
    highest = max(error for _, error in [*points, chosen] if math.isfinite(error)) or 1.0
    unit = 10.0 ** math.floor(math.log10(highest / 4))
    top = 4 * unit * math.ceil(1.05 * highest / 4 / unit)  # so that each quarter is a round number

    def dot(share: float, error: float, kind: str) -> Html:
        where = f"left:{100 * share:.2f}%;bottom:{100 * min(error / top, 1):.2f}%"
        return tag("b", class_=kind, style=where, title=f"{share:.1%} of FLOPs: {error:.2%}")

    quarters = [step / 4 for step in range(5)]
    levels = (tag("span", f"{100 * top * each:.3g}%", style=f"bottom:{each:.0%}") for each in quarters)
    shares = (tag("span", f"{each:.0%}", style=f"left:{each:.0%}") for each in quarters)
    caption = (
        f"The {measure} against the share of FLOPs in the recipe. Each point was run; the ring is chosen."
    )
    dots = [*(dot(*point, "fine") for point in points), dot(*chosen, "good")]
    plot = tag("div", *levels, *dots, class_="scatter", role="img", aria_label=caption)
    return tag(
        "figure",
        tag("figcaption", caption, class_="note"),
        tag("div", plot, tag("div", *shares, class_="axis"), class_="framed"),
    )


def histograms(report: Report) -> list[Html]:
    """Draw the gradients' magnitudes, without the loss scale and with it."""
    if not report.backward.takes_scale:
        return [tag("p", f"No histogram. {report.backward.why_unscaled}.")]
    counts = {exponent: count for exponent, count in report.gradient_exponents.items() if count}
    if not counts:
        return [tag("p", "No nonzero gradient was held in 16 bits.")]
    limits = _limits(report)
    total = sum(counts.values())
    lowest, highest = (math.log2(each) for each in limits.values())
    shifts = {
        "Without scaling": 0.0,
        f"At a loss scale of {report.loss_scale:.10g}": math.log2(report.loss_scale),
    }
    axis = _Axis([exponent + shift for exponent in counts for shift in shifts.values()], limits)
    zeros = report.true_zeros / (total + report.true_zeros)
    note = (
        f"The activations' nonzero fp32 gradients, estimated from samples. True zeros ({zeros:.1%} of all "
        f"values) are left out. {axis.legend()}"
    )
    parts = [tag("p", note, class_="note")]
    for title, shift in shifts.items():
        bars, lost, over = [], 0, 0
        for exponent, count in sorted(counts.items()):
            start = exponent + shift
            is_lost, is_over = start + 1 <= lowest - 1, start >= highest  # half the smallest rounds to zero
            lost += count if is_lost else 0
            over += count if is_over else 0
            height = f"height:{100 * count / max(counts.values()):.1f}%"
            kind = "bad" if is_lost or is_over else "fine"
            bars.append(
                axis.box(start, start + 1, kind, f"{count / total:.2%} near {number(2**start)}", height)
            )
        caption = f"{title}: {lost / total:.1%} round to zero, {over / total:.1%} overflow"
        plot = tag("div", *bars, *axis.lines(), class_="histogram", role="img", aria_label=caption)
        parts.append(tag("figure", tag("figcaption", caption), plot, axis.labels()))
    return parts

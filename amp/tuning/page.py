"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from amp.debugging.places import place
from amp.tuning import charts
from amp.tuning.findings import Finding, number, percent
from amp.tuning.markup import Html, table, tag
from amp.tuning.report import COLUMNS, Report

if TYPE_CHECKING:
    from amp.tuning.tuner import Tuning

_OPEN_FINDINGS = 4
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def _banner(level: str, verdict: str, ok: bool, *details: Html) -> Html:
    return tag("header", tag(level, verdict), *details, class_="good" if ok else "bad")


def _finding(finding: Finding) -> Html:
    label = tag("span", finding.kind, class_="label " + ("bad" if finding.harmful else "near"))
    where = [tag("p", f"{finding.source}, batch {finding.batch}", class_="note")] if finding.source else []
    return tag(
        "li",
        tag("p", label, tag("code", place(finding.op, finding.module)), f", {finding.phase}"),
        tag("p", finding.message[0].upper() + finding.message[1:] + "."),
        tag("p", tag("b", "Cure: "), finding.cure.text),
        *where,
    )


def _findings(report: Report) -> list[Html]:
    items = [_finding(each) for each in report.findings]
    parts = [tag("h3", "Findings"), tag("ul", *items[:_OPEN_FINDINGS])] if items else []
    if rest := items[_OPEN_FINDINGS:]:
        parts.append(tag("details", tag("summary", f"{len(rest)} more"), tag("ul", *rest)))
    return parts


def _section(report: Report, level: str, prefix: str = "") -> Html:
    fix = [tag("p", tag("b", "Fix: "), each.cure.text) for each in report.findings[:1] if each.harmful]
    first = report.batches[0]
    figures = {
        "loss, batch 0": f"{first.loss:.5g}",
        "in fp32": f"{first.fp32_loss:.5g}",
        "gradient error": percent(report.gradient_error),
        "matrix FLOPs in 16 bits": f"{report.low_precision_share:.1%}",
    }
    by_cost = sorted(report.ops.items(), key=lambda item: (-item[1].flops, item[0]))
    ops = [(op, dtype, f"{row.calls:,}", number(row.peak), f"{row.flops:,}") for (op, dtype), row in by_cost]
    return tag(
        "section",
        _banner(level, prefix + report.verdict, report.ok, *fix, tag("p", report.setting, class_="note")),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())),
        *_findings(report),
        tag("h3", "Ranges by module"),
        *charts.ranges(report),
        tag("h3", "Gradients"),
        *charts.histograms(report),
        tag("h3", "Ops"),
        table(("op", "runs in", "calls", "fp32 peak", "matrix FLOPs"), ops, numeric=(2, 3, 4)),
    )


def _tuned(tuning: Tuning) -> list[Html]:
    details = (
        tag("p", tuning.advice),
        tag("p", f"{tuning.after.setting}, {tuning.trials} trials", class_="note"),
    )
    rows = [
        (tag("code", entry), "black" if entry in tuning.policy.custom_black_list else "white", reason)
        for entry, reason in tuning.reasons.items()
    ]
    return [
        _banner("h1", tuning.verdict, tuning.ok, *details),
        table(("entry", "list", "reason"), rows) if rows else tag("p", "No entry was added."),
        _section(tuning.before, "h2", "Before. "),
        _section(tuning.after, "h2", "After. "),
    ]


def render(reports: Sequence[Report], tuning: Tuning | None = None) -> str:
    if tuning is not None:
        title, parts = tuning.verdict, _tuned(tuning)
    elif len(reports) == 1:
        title, parts = reports[0].verdict, [_section(reports[0], "h1")]
    else:
        failing = sum(not report.ok for report in reports)
        title = f"The step goes wrong on {failing or 'none'} of {len(reports)} devices"
        parts = [
            _banner("h1", title, not failing),
            table(COLUMNS, [each.row() for each in reports], (2, 3, 4)),
        ]
        parts += [_section(report, "h2", f"{report.policy.profile.name}. ") for report in reports]
    style = Html(Path(__file__).with_name("page.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", f"amp: {title}"), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("main", *parts)), lang="en") + "\n"

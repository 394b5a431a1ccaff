"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from amp.tuning.analysis.findings import Finding, number
from amp.tuning.report import charts, words
from amp.tuning.report.diagnosis import Report
from amp.tuning.report.guidance import Action
from amp.tuning.report.markup import Html, folded, table, tag
from amp.tuning.report.rows import LAYER_COLUMNS

_OPEN_FINDINGS = 4
_OPEN_LAYERS = 12
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def banner(level: str, verdict: str, ok: bool, *details: Html) -> Html:
    """Return the coloured header that holds a verdict."""
    return tag("header", tag(level, verdict), *details, class_="good" if ok else "bad")


def next_steps(actions: Sequence[Action]) -> list[Html]:
    """Return what to do next, with the lines to copy."""

    def lines(action: Action) -> list[Html]:
        return [tag("pre", *(tag("code", line) for line in action.lines), tabindex=0)] if action.lines else []

    parts = [part for each in actions for part in (tag("p", each.text), *lines(each))]
    return [tag("p", tag("b", "What to do next"), class_="next"), *parts] if parts else []


def _sentence(finding: Finding) -> str:
    """Return the message as a sentence. One that starts with a weight's name keeps its case."""
    first = finding.message[0] if finding.kind == "updates" else finding.message[0].upper()
    return f"{first}{finding.message[1:]}."


def _finding(finding: Finding, cure: str) -> Html:
    """Return the list item of one finding."""
    label = tag("span", finding.kind, class_="label " + ("bad" if finding.harmful else "near"))
    where = tag("p", ", ".join(filter(None, [finding.source, finding.when])), class_="note")
    return tag(
        "li",
        tag("p", label, finding.where),
        tag("p", _sentence(finding)),
        *([tag("p", tag("b", "Cure: "), cure)] if cure else []),
        where,
    )


def _findings(report: Report) -> list[Html]:
    """Return a report's list of findings, with the later ones folded."""
    items = [_finding(*each) for each in report.findings_with_cures()]
    parts = [tag("h3", "Findings"), tag("ul", *items[:_OPEN_FINDINGS])] if items else []
    if rest := items[_OPEN_FINDINGS:]:
        parts.append(folded(f"{len(rest)} more", tag("ul", *rest)))
    return parts


def _layers(report: Report) -> list[Html]:
    """Return the table of layers under a recipe, if there are any."""
    if not (rows := [row.cells() for row in report.layers]):
        return []
    parts = [
        tag("h3", "Layers, by the error that the recipe causes"),
        table(LAYER_COLUMNS, rows[:_OPEN_LAYERS], range(1, 6)),
    ]
    if rest := rows[_OPEN_LAYERS:]:
        parts.append(folded(f"{len(rest)} more", table(LAYER_COLUMNS, rest, range(1, 6))))
    return parts


def section(report: Report, level: str, prefix: str = "", *, has_actions: bool = True) -> Html:
    """Return one report as a section of a page, under a heading of this level."""
    harms = [each for each in report.findings[:1] if each.harmful]
    details = [tag("p", report.setting, class_="note"), *(tag("p", _sentence(each)) for each in harms)]
    details += [tag("p", "At ", tag("code", each.source)) for each in harms if each.source]
    details += next_steps(report.actions if has_actions else ())
    by_cost = sorted(report.ops.items(), key=lambda item: (-item[1].flops, item[0]))
    ops = [(op, dtype, f"{row.calls:,}", number(row.peak), f"{row.flops:,}") for (op, dtype), row in by_cost]
    ops += [(op, "unseen", "", "", f"{flops:,}") for op, flops in report.unseen_flops.items()]
    return tag(
        "section",
        banner(level, prefix + report.verdict, report.ok, *details),
        tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in report.figures.items())),
        *(tag("p", note, class_="remark") for note in report.notes),
        *_findings(report),
        *_layers(report),
        tag("h3", "Ranges by module"),
        *charts.ranges(report),
        *([tag("h3", "Gradients"), *charts.histograms(report)] if report.backward.has_gradients else []),
        tag("h3", "Ops"),
        table(("op", "runs in", "calls", "fp32 peak", "matrix FLOPs"), ops, numeric=(2, 3, 4)),
    )


def render(reports: Sequence[Report]) -> str:
    """Return the HTML page of one report, or of several devices' side by side."""
    if len(reports) == 1:
        title = reports[0].verdict
        parts = [section(reports[0], "h1")]
    else:
        failing = sum(not report.ok for report in reports)
        title = f"The step goes wrong on {failing or 'none'} of {len(reports)} devices"
        parts = [
            banner("h1", title, not failing),
            table(reports[0].columns, [each.row() for each in reports], (2, 3, 4)),
        ]
        parts += [section(report, "h2", f"{report.policy.profile.name}. ") for report in reports]
    return document(title, parts, [entry for each in reports for entry in each.cure_entries])


def document(title: str, parts: Sequence[Html], named: Iterable[str]) -> str:
    """Return a whole HTML document of these parts, which ends by explaining its words and these entries."""
    meanings = words.meanings(html.unescape(re.sub(r"<[^>]*>", " ", "".join(parts))), named)
    parts = [*parts, tag("section", tag("h2", "Words in this report"), table(("word", "meaning"), meanings))]
    style = Html(Path(__file__).with_name("page.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", f"amp: {title}"), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", tag("main", *parts)), lang="en") + "\n"

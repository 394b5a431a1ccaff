"""`amp diagnose`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.text import Text

from amp.cli import options, subjects
from amp.cli.terminal import console, print_json, print_table
from amp.support.files import write_text


def show(result: object, ok: bool) -> None:
    """A report's text, with its first line in colour."""
    verdict, _, rest = str(result).partition("\n")
    console().print(Text.assemble((verdict, "bold green" if ok else "bold red"), "\n", rest), soft_wrap=True)


def diagnose(
    target: subjects.Target,
    device: Annotated[
        list[str] | None, typer.Option("--device", help="A profile or a profile file. Repeat to compare.")
    ] = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    policy: options.PolicyFile = None,
    loss_scale: Annotated[float, typer.Option(help="What the loss is multiplied by.")] = 65536.0,
    tolerance: subjects.Tolerance = 0.01,
    html: subjects.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find the op that 16 bits break, and its cure. Exits 0 if nothing does harm, 1 if something does."""
    from amp import tuning
    from amp.tuning import page, replay
    from amp.tuning.report import COLUMNS

    names: list[str | None] = [*(device or ())] or [None]
    policies = dict.fromkeys(options.build_policy(policy, name, dtype, level, white, black) for name in names)
    subjects.require_writable(html, target=target)
    with subjects.loaded(target) as (model, loss_fn, batches, progress):
        batches = replay.listed(batches)  # a generator has to serve every device
        reports = [
            tuning.diagnose(
                model,
                loss_fn,
                batches,
                policy=each,
                loss_scale=loss_scale,
                tolerance=tolerance,
                progress=progress,
            )
            for each in policies
        ]
    if html is not None:
        write_text(html, page.render(reports))
    ok = all(report.ok for report in reports)
    if as_json:
        print_json({"ok": ok, "reports": [report.to_dict() for report in reports]})
    elif len(reports) > 1:
        print_table(COLUMNS, [report.row() for report in reports])
    else:
        show(reports[0], ok)
    raise typer.Exit(0 if ok else 1)


def register(app: typer.Typer) -> None:
    app.command()(diagnose)

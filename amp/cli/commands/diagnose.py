"""`amp diagnose`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from amp.cli import hub, options, subjects
from amp.cli.terminal import console, print_json, print_result, print_table
from amp.support.files import write_text
from amp.support.messages import printable

if TYPE_CHECKING:
    from amp.tuning.report.diagnosis import Report


def _compare(reports: list[Report]) -> None:
    """Print one report for each device. Verdicts and cures follow the table, whose cells fold in mid-word."""
    rows = [report.row() for report in reports]
    device_column, _, *figure_columns, _ = reports[0].columns
    print_table((device_column, *figure_columns), [(device, *figures) for device, _, *figures, _ in rows])
    for device, verdict, *_, cure in rows:
        console().print(f"{printable(device)}  {verdict}", soft_wrap=True)
        if cure:
            console().print(f"  cure: {cure}", soft_wrap=True)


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
    recipe: options.Recipe = None,
    keep_16bit: options.Keep16Bit = None,
    loss_scale: Annotated[
        float | None, typer.Option(help="What the loss is multiplied by. By default, where a scaler settles.")
    ] = None,
    tolerance: subjects.Tolerance = None,
    steps: subjects.Steps = None,
    inference: subjects.Inference = False,
    text: subjects.Text = None,
    images: subjects.Images = None,
    audio: subjects.Audio = None,
    trust_remote_code: subjects.RemoteCode = False,
    html: subjects.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find the op that 16 bits break, and its cure. Exits 0 if nothing does harm, 1 if something does."""
    import amp
    from amp.tuning.arguments import batch_list
    from amp.tuning.report import page

    names: list[str | None] = [*(device or ())] or [None]
    given = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit)
    policies = dict.fromkeys(map(given.on, names))
    subjects.require_writable(html, target=target)
    multiple = max(map(subjects.token_multiple, policies))
    profiles = tuple(each.device for each in policies)
    request = hub.HubOptions(
        inference, tuple(text or ()), images, trust_remote_code, multiple, bool(steps), profiles, audio
    )
    reports = []
    with subjects.loaded(target, request) as ((model, loss_fn, batches, optimizer), progress):
        batches = batch_list(batches)  # a generator has to serve every device
        for each in policies:
            with subjects.chosen(each, has_settings=given.are_given) as tested:
                report = amp.diagnose(
                    model,
                    loss_fn,
                    batches,
                    policy=tested,
                    loss_scale=loss_scale,
                    tolerance=tolerance,
                    inference=inference,
                    optimizer=None if inference else optimizer,
                    steps=steps,
                    progress=progress,
                )
            reports.append(report)
    if html is not None:
        write_text(html, page.render(reports))
    ok = all(report.ok for report in reports)
    if as_json:
        print_json({"ok": ok, "reports": [report.to_dict() for report in reports]})
    elif len(reports) > 1:
        _compare(reports)
    else:
        print_result(reports[0], ok)
    raise typer.Exit(0 if ok else 1)

"""`amp diagnose`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated, Any

import typer

from amp.cli import hub, options, scripts, subjects
from amp.cli.terminal import console, print_json, print_result, print_table
from amp.support.files import write_text
from amp.support.messages import printable

if TYPE_CHECKING:
    from amp.tuning.arguments import Progress
    from amp.tuning.report.diagnosis import Report


def _compare(reports: list[Report]) -> None:
    """Print one report for each device. Verdicts and cures follow the table, whose cells fold in mid-word."""
    from amp.tuning.report import guidance

    rows = [report.row() for report in reports]
    device_column, _, *figure_columns, _ = reports[0].columns
    print_table((device_column, *figure_columns), [(device, *figures) for device, _, *figures, _ in rows])
    lines = []
    for report, (device, verdict, *_, cure) in zip(reports, rows, strict=True):
        lines += [
            f"{printable(device)}  {verdict}",
            f"  ({report.setting})",
            *[f"  cure: {cure}"] * bool(cure),
        ]
    actions = [
        action._replace(text=f"For {report.policy.profile.name}. {action.text}")
        for report in reports
        for action in report.actions
        if action.lines
    ]
    named = [entry for report in reports for entry in report.cure_entries]
    lines += guidance.closing_lines(" ".join([*figure_columns, *lines]), named, actions)
    console().print("\n".join(lines), soft_wrap=True)


def _diagnose_on_each(
    subject: subjects.Subject,
    progress: Progress,
    *,
    given: options.PolicyOptions,
    devices: list[str | None],
    **settings: Any,
) -> tuple[dict[str | None, Report], bool]:
    """Return the report for each distinct device, and whether the subject has regions of its own."""
    import amp
    from amp.tuning.arguments import batch_list

    given, reports = subject.options(given), {}
    batches = batch_list(subject.batches)  # a generator has to serve every device
    for policy, device in {given.on(each): each for each in devices}.items():
        with subjects.chosen(policy, has_settings=given.are_given) as tested:
            reports[device] = report = amp.diagnose(
                subject.model,
                subject.loss_fn,
                batches,
                policy=tested,
                inference=subject.inference,
                optimizer=None if subject.inference else subject.optimizer,
                progress=progress,
                **settings,
            )
        report.remarks += subject.remarks
    return reports, subject.dtype is not None


def diagnose(
    context: typer.Context,
    target: subjects.Target,
    arguments: scripts.Arguments = None,
    is_module: scripts.IsModule = False,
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
    step: scripts.FirstStep = None,
    inference: subjects.Inference = None,
    text: subjects.Text = None,
    images: subjects.Images = None,
    audio: subjects.Audio = None,
    trust_remote_code: subjects.RemoteCode = False,
    html: subjects.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find the op that 16 bits break, and its cure. Exits 0 if nothing does harm, 1 if something does."""
    from amp.tuning.report import page

    names: list[str | None] = [*(device or ())] or [None]
    given = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit)
    policies = list(map(given.on, names))
    subjects.require_writable(html, target=target)
    multiple = max(map(subjects.token_multiple, policies))
    profiles = tuple(each.device for each in policies)
    request = hub.HubOptions(
        bool(inference), tuple(text or ()), images, trust_remote_code, multiple, bool(steps), profiles, audio
    )
    script = scripts.Script(target, is_module, tuple(arguments or ()))
    work = functools.partial(
        _diagnose_on_each, given=given, devices=names, loss_scale=loss_scale, tolerance=tolerance, steps=steps
    )
    by_device, has_region = subjects.Source(script, request, inference, step).judge(work, given, names[0])
    for name, report in by_device.items():
        report.command = subjects.command_of(context, script, has_region, *filter(None, [name]))
    reports = list(by_device.values())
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

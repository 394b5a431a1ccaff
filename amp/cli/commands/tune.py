"""`amp tune`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from amp.cli import hub, options, scripts, subjects
from amp.cli.terminal import complain, console, print_json, print_result
from amp.support.messages import printable
from amp.support.warnings import TuningWarning

if TYPE_CHECKING:
    from amp.tuning.arguments import Progress
    from amp.tuning.report.tuning import Tuning


def _tune(
    subject: subjects.Subject,
    progress: Progress,
    *,
    given: options.PolicyOptions,
    device: str | None,
    save: Callable[..., Any] | None,
    **settings: Any,
) -> tuple[Tuning, Any, bool]:
    """Return the result, what became of saving the model, and whether the subject has regions of its own."""
    import amp

    given, step = subject.options(given), subject[:3]
    with subjects.chosen(given.on(device), has_settings=given.are_given) as start, warnings.catch_warnings():
        warnings.simplefilter("ignore", TuningWarning)  # the verdict says it
        optimizer = None if subject.inference else subject.optimizer
        result = amp.tune(
            *step,
            policy=start,
            inference=subject.inference,
            optimizer=optimizer,
            progress=progress,
            **settings,
        )
        saved = save and save(step, result, settings["tolerance"], progress)
    return replace(result, remarks=(*result.remarks, *subject.remarks)), saved, subject.dtype is not None


def tune(
    context: typer.Context,
    target: subjects.Target,
    arguments: scripts.Arguments = None,
    is_module: scripts.IsModule = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the policy to this file.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option("--save", help="For hf: with --inference, write the 16-bit model to this new folder."),
    ] = None,
    device: Annotated[list[str] | None, typer.Option("--device", help="A profile or a profile file.")] = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    policy: options.PolicyFile = None,
    recipe: options.Recipe = None,
    keep_16bit: options.Keep16Bit = None,
    tolerance: subjects.Tolerance = None,
    max_trials: Annotated[int, typer.Option(help="Stop searching after this many trials.")] = 30,
    lower: Annotated[
        bool, typer.Option("--lower", help="Also try the device's fp32 ops in 16 bits.")
    ] = False,
    share: Annotated[
        float | None, typer.Option(help="With a recipe: the least error with this share of FLOPs in it.")
    ] = None,
    framework: Annotated[
        str | None, typer.Option("--target", help="paddle or ascend: search only what that can express.")
    ] = None,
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
    """Find the op lists that make the model work in 16 bits. Exits 0 if verified, 1 if none will do."""
    from amp.export.targets import target_named

    if device and len(device) > 1:
        raise ValueError("a policy is for one device; give one --device, or compare them with `amp diagnose`")
    given = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit)
    base = given.on(device[0] if device else None)
    subjects.require_writable(output, html, target=target)
    if framework is not None:
        target_named(framework)  # before a model is loaded
    multiple = subjects.token_multiple(base)
    request = hub.HubOptions(
        bool(inference),
        tuple(text or ()),
        images,
        trust_remote_code,
        multiple,
        bool(steps),
        (base.device,),
        audio,
    )
    if save is not None:
        hub.require_savable(save, target, request, base, other_outputs=(output, html))
    script, named = scripts.Script(target, is_module, tuple(arguments or ())), device[0] if device else None
    work = functools.partial(
        _tune,
        given=given,
        device=named,
        save=None if save is None else functools.partial(hub.save, save),
        tolerance=tolerance,
        max_trials=max_trials,
        lower=lower,
        target=framework,
        share=share,
        steps=steps,
    )
    result, saved, has_region = subjects.Source(script, request, inference, step).judge(work, given, named)
    command = subjects.command_of(context, script, has_region, *device or ())
    result.before.command = result.after.command = command
    result = replace(result, file=None if output is None else str(output))
    if as_json:
        print_json(result.to_dict() | ({"ok": saved.ok, "saved": saved.to_dict()} if saved else {}))
    else:
        print_result(replace(result, is_saved=bool(saved)), result.ok)
        if saved:
            console().line()
            print_result(saved, saved.ok)
    if output is not None and result.ok:
        result.save(output)
        console(stderr=True).print(f"wrote {printable(output)}", soft_wrap=True)
    elif output is not None:
        complain("error", f"{output} was not written, since no policy was verified")
    if html is not None:
        result.save_html(html)
    raise typer.Exit(0 if (saved or result).ok else 1)

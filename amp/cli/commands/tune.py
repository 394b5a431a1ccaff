"""`amp tune`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import hub, options, subjects
from amp.cli.terminal import complain, console, print_json, print_result
from amp.support.messages import printable
from amp.support.warnings import TuningWarning


def tune(
    target: subjects.Target,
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
    inference: subjects.Inference = False,
    text: subjects.Text = None,
    images: subjects.Images = None,
    audio: subjects.Audio = None,
    trust_remote_code: subjects.RemoteCode = False,
    html: subjects.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find the op lists that make the model work in 16 bits. Exits 0 if verified, 1 if none will do."""
    import amp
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
        inference, tuple(text or ()), images, trust_remote_code, multiple, bool(steps), (base.device,), audio
    )
    if save is not None:
        hub.require_savable(save, target, request, base, other_outputs=(output, html))
    saved = None
    with (
        subjects.loaded(target, request) as ((model, loss_fn, batches, optimizer), progress),
        subjects.chosen(base, has_settings=given.are_given) as start,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", TuningWarning)  # the verdict says it
        result = amp.tune(
            model,
            loss_fn,
            batches,
            policy=start,
            tolerance=tolerance,
            max_trials=max_trials,
            lower=lower,
            inference=inference,
            target=framework,
            share=share,
            optimizer=None if inference else optimizer,
            steps=steps,
            progress=progress,
        )
        if save is not None:
            saved = hub.save(save, target, request, (model, loss_fn, batches), result, tolerance, progress)
    if as_json:
        print_json(result.to_dict() | ({"ok": saved.ok, "saved": saved.to_dict()} if saved else {}))
    else:
        print_result(result, result.ok)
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

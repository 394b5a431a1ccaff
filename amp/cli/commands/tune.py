"""`amp tune`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import options, subjects
from amp.cli.commands.diagnose import show
from amp.cli.terminal import complain, console, print_json
from amp.support.messages import printable


def tune(
    target: subjects.Target,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the policy to this file.")
    ] = None,
    device: Annotated[list[str] | None, typer.Option("--device", help="A profile or a profile file.")] = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    policy: options.PolicyFile = None,
    tolerance: subjects.Tolerance = 0.01,
    max_trials: Annotated[int, typer.Option(help="Stop searching after this many trials.")] = 30,
    lower: Annotated[
        bool, typer.Option("--lower", help="Also try the device's fp32 ops in 16 bits.")
    ] = False,
    html: subjects.Html = None,
    as_json: options.Json = False,
) -> None:
    """Find the op lists that make the model train in 16 bits. Exits 0 if verified, 1 if none will do."""
    from amp import tuning

    if device and len(device) > 1:
        raise ValueError("a policy is for one device; give one --device, or compare them with `amp diagnose`")
    base = options.build_policy(policy, device[0] if device else None, dtype, level, white, black)
    subjects.require_writable(output, html, target=target)
    with subjects.loaded(target) as (model, loss_fn, batches, progress), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No policy meets")  # the verdict says it
        result = tuning.tune(
            model,
            loss_fn,
            batches,
            policy=base,
            tolerance=tolerance,
            max_trials=max_trials,
            lower=lower,
            progress=progress,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        show(result, result.ok)
    if output is not None and result.ok:
        result.save(output)
        console(stderr=True).print(f"wrote {printable(output)}", soft_wrap=True)
    elif output is not None:
        complain("error", f"{output} was not written; raise --tolerance, or see `amp diagnose`")
    if html is not None:
        result.save_html(html)
    raise typer.Exit(0 if result.ok else 1)


def register(app: typer.Typer) -> None:
    app.command()(tune)

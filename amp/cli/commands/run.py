"""`amp run`."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import options, scripts, subjects


def _unused_name(script: str) -> Path:
    """Return a name for a cured policy, in the present folder, that no file has."""
    stem = Path(script).stem
    names = (f"{stem}.policy{f'-{count}' * (count > 1)}.toml" for count in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


def run(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python script, or a launcher such as torchrun.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed on to the script.")
    ] = None,
    is_module: scripts.IsModule = False,
    policy: options.PolicyFile = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", help="float16 or bfloat16. By default, each region's own.")
    ] = None,
    level: Annotated[
        str | None,
        typer.Option("--level", help="O0, OD, O1 or O2. By default O1, or a Paddle region's own."),
    ] = None,
    white: options.White = None,
    black: options.Black = None,
    recipe: options.Recipe = None,
    keep_16bit: options.Keep16Bit = None,
    cast_modules: Annotated[
        bool,
        typer.Option("--cast-modules", help="For a script with no region: make one of each call of a model."),
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Name the op and the line of the first value that is inf or NaN.")
    ] = False,
    cure: Annotated[
        bool, typer.Option("--cure", help="Also keep that op in fp32, repeat the call, and save the policy.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where --cure saves the policy. By default, SCRIPT.policy.toml."),
    ] = None,
) -> None:
    """Run an unedited PyTorch or Paddle script, with its own autocast regions under amp."""
    given = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit)
    found = scripts.Script(script, is_module, tuple(arguments or ()))
    command = [sys.executable, *found.for_python()]
    if output is not None and not cure:
        raise ValueError("--output is where --cure saves the policy; add --cure")
    subjects.require_writable(output, target=script)
    request = found.request(given, device)._replace(
        casts_modules=cast_modules,
        watch=watch or cure,
        cure_file=str((output or _unused_name(script)).absolute()) if cure else None,
        process=os.getpid(),
        scratch=os.path.join(tempfile.gettempdir(), f"amp-{os.urandom(8).hex()}"),
    )
    if sys.platform == "win32":  # whose exec returns to the shell at once
        raise typer.Exit(subprocess.call(command, env=request.environment()))
    sys.stderr.flush()
    os.execve(sys.executable, command, request.environment())

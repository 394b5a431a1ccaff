"""`amp export`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from amp.cli import options
from amp.cli.terminal import complain
from amp.policy import documents
from amp.support.files import write_text


def export(
    policy: Annotated[Path, typer.Argument(help="A policy file, such as `amp tune` writes.")],
    to: Annotated[
        str,
        typer.Option(
            "--to",
            help="paddle: the arguments of auto_cast. ascend: CANN's modify_mixlist. "
            "torchao: a module that converts a model. megatron: its precision file.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write this file in place of standard output.")
    ] = None,
    widen: Annotated[
        bool,
        typer.Option(
            "--widen", help="Where the target cannot express an entry, keep more ops in higher precision."
        ),
    ] = False,
    device: options.Device = None,
    ops_info: Annotated[
        list[Path] | None,
        typer.Option(
            help="For ascend: CANN's aic-<soc>-ops-info.json, with its built-in lists. "
            "Where there are several, repeat the option or name their folder."
        ),
    ] = None,
) -> None:
    """Translate a policy for Paddle, Ascend, torchao or Megatron."""
    from amp.export import to_ascend, to_megatron, to_paddle, to_torchao
    from amp.export.ascend import ops_info_files
    from amp.export.megatron import as_yaml
    from amp.export.shares import read_shares

    if to.lower() == "onnx":
        raise ValueError("ONNX needs the model: call amp.export.to_onnx(model, inputs, path, policy=...)")
    target = documents.choice("target", to, ("paddle", "ascend", "torchao", "megatron"))
    if ops_info and target != "ascend":
        raise ValueError("--ops-info describes an Ascend chip; leave it out, or use --to ascend")
    lists = ops_info_files(ops_info or [])
    chosen = options.PolicyOptions(policy).on(device)
    if target == "torchao":
        _, text, notes = to_torchao(chosen)
    elif target == "megatron":
        settings, notes = to_megatron(chosen, widen=widen)
        text = as_yaml(settings) + "\n"
    else:
        if target == "paddle":
            settings, notes = to_paddle(chosen, widen=widen, shares=read_shares(policy))
        else:
            settings, notes = to_ascend(
                chosen, widen=widen, ops_info=lists or None, shares=read_shares(policy)
            )
        text = json.dumps(settings, indent=2) + "\n"
    if output is None:
        print(text, end="")
    elif output.exists() and any(output.samefile(read) for read in (policy, *lists)):
        raise ValueError(f"{output} is an input of this command and would be lost; name another output file")
    else:
        write_text(output, text)
    for note in notes:
        complain("note", note)

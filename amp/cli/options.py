"""The options that choose a policy, which several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from amp.policy import Policy

Device = Annotated[
    str | None, typer.Option("--device", help="A profile from `amp devices`, or a profile file.")
]
Dtype = Annotated[str | None, typer.Option("--dtype", help="float16 (the default) or bfloat16.")]
Level = Annotated[str | None, typer.Option("--level", help="O0, OD, O1 (the default) or O2.")]
White = Annotated[
    list[str] | None, typer.Option("--white", help="Run in 16 bits: op or op@module. Repeat, or use commas.")
]
Black = Annotated[
    list[str] | None, typer.Option("--black", help="Keep in fp32: op or op@module. Repeat, or use commas.")
]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", help="A policy file, which the other options override.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _entries(given: list[str] | None) -> list[str]:
    return [entry for option in given or () for entry in option.split(",") if entry.strip()]


def build_policy(
    file: Path | None,
    device: str | None,
    dtype: str | None,
    level: str | None,
    white: list[str] | None,
    black: list[str] | None,
) -> Policy:
    """The file's policy, or the default one, with the options on top."""
    base = Policy() if file is None else Policy.load(file)
    added = Policy(custom_white_list=_entries(white), custom_black_list=_entries(black))
    return Policy(
        base.device if device is None else device,
        base.dtype if dtype is None else dtype,
        base.level if level is None else level,
        (base.custom_white_list - added.custom_black_list) | added.custom_white_list,
        (base.custom_black_list - added.custom_white_list) | added.custom_black_list,
        base.use_promote,
    )

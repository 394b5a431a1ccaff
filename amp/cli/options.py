"""The options that choose a policy, which several commands share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from amp.policy.policy import Policy
from amp.support.dtypes import as_float_dtype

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
Recipe = Annotated[
    str | None,
    typer.Option("--recipe", help="Quantise linear layers: a recipe from `amp devices`, or a file."),
]
Keep16Bit = Annotated[
    list[str] | None,
    typer.Option("--keep-16bit", help="Leave out of the recipe: op or op@module. Repeat, or use commas."),
]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", help="A policy file, which the other options override.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _entries(given: Sequence[str] | None) -> list[str]:
    return [entry for option in given or () for entry in option.split(",") if entry.strip()]


@dataclass(frozen=True)
class PolicyOptions:
    """What was given on the command line, apart from the device."""

    file: Path | None = None
    dtype: str | None = None
    level: str | None = None
    white: Sequence[str] | None = None
    black: Sequence[str] | None = None
    recipe: str | None = None
    keep_16bit: Sequence[str] | None = None

    @property
    def are_given(self) -> bool:
        return any(vars(self).values())

    @property
    def name_a_dtype(self) -> bool:
        return self.file is not None or self.dtype is not None

    @property
    def name_a_level(self) -> bool:
        return self.file is not None or self.level is not None

    def on(self, device: str | None) -> Policy:
        """Return the policy for the device: the file's, or the default one, with the options on top."""
        base = Policy() if self.file is None else Policy.load(self.file)
        added = Policy(
            custom_white_list=_entries(self.white),
            custom_black_list=_entries(self.black),
            keep_16bit=_entries(self.keep_16bit),
        )
        white = added.custom_white_list
        black = added.custom_black_list
        kept = added.keep_16bit
        dtype = base.dtype if self.dtype is None else as_float_dtype(self.dtype)
        policy = Policy(
            device=base.device if device is None else device,
            dtype=dtype,
            level=base.level if self.level is None else self.level,
            custom_white_list=(base.custom_white_list - black) | white,
            custom_black_list=(base.custom_black_list - white - kept) | black,
            use_promote=base.use_promote,
            recipe=base.recipe if self.recipe is None else self.recipe,
            keep_16bit=(base.keep_16bit - black) | kept,
            loss_scale=base.loss_scale if dtype == base.dtype else None,  # a scale suits one dtype's range
        )
        if kept and policy.recipe is None:
            raise ValueError("--keep-16bit leaves layers out of a recipe, and there is none; add --recipe")
        if self.recipe is not None and policy.level == "O0":
            raise ValueError("O0 casts nothing, so --recipe would do nothing; use another --level")
        return policy

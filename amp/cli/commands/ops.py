"""`amp ops`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.text import Text

from amp.cli import options
from amp.cli.terminal import console, print_json, print_table
from amp.policy import Decision, Policy, builtin_profiles, vocabulary
from amp.support.dtypes import SHORT_NAMES

_CELLS = {"white": ("white", "green"), "black": ("black", "yellow"), "kernel": ("lacks", "red")}
_LEGEND = (
    "white: on a white list, so 16 bits. black: on a black list, so fp32. lacks: the device has no 16-bit "
    "kernel, so fp32. input: on no list, so it follows its widest input. "
    "Name an op or one --device for the full reasons."
)


def _dtype_name(decision: Decision) -> str:
    return "" if decision.dtype is None else SHORT_NAMES[decision.dtype]


def _cell(decision: Decision) -> Text:
    unlisted = _dtype_name(decision) if decision.rule == "level" else "input"
    return Text(*_CELLS.get(decision.rule, (unlisted, "dim")))


def _by_heading(policies: list[Policy]) -> dict[str, Policy]:
    """An edited copy of a profile may still bear its name; then its path heads the column."""
    names = {policy.profile.source: policy.profile.name for policy in policies}
    clashing = {source for source, name in names.items() if list(names.values()).count(name) > 1}
    sources = [policy.profile.source for policy in policies]
    return {
        source if source in clashing else names[source]: policy
        for source, policy in zip(sources, policies, strict=True)
    }


def _as_json(decision: Decision) -> dict[str, str]:
    return {"dtype": str(decision.dtype), "rule": decision.rule, "reason": decision.reason}


def ops(
    names: Annotated[list[str] | None, typer.Argument(help="Show only these ops; aliases work.")] = None,
    device: Annotated[
        list[str] | None, typer.Option("--device", help="Show only this device. Repeat to compare.")
    ] = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    policy: options.PolicyFile = None,
    module: Annotated[str | None, typer.Option(help="Decide as inside the module with this path.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show the dtype of each op on each device, for 16-bit inputs."""

    def on(name: str | None) -> Policy:
        return options.build_policy(policy, name, dtype, level, white, black)

    base = on(device[0] if device else None)
    everywhere = [profile.name for profile in builtin_profiles() if base.dtype in profile.dtypes]
    policies = _by_heading([on(name) for name in device or ([base.device] if base.device else everywhere)])
    computing = sorted(name for name, info in vocabulary.OPS.items() if info.kind != "view")
    table = {
        op: {name: each.explain(op, each.dtype, module=module) for name, each in policies.items()}
        for op in [op for name in names or computing for op in vocabulary.resolve(name)]
    }
    if as_json:
        print_json({op: {name: _as_json(d) for name, d in row.items()} for op, row in table.items()})
    elif names or len(policies) == 1:
        rows = [(op, name, _dtype_name(d), d.reason) for op, row in table.items() for name, d in row.items()]
        print_table(("op", "device", "runs in", "reason"), rows)
    else:
        print_table(("op", *policies), [(op, *map(_cell, row.values())) for op, row in table.items()])
        console().print(f"{base.dtype.name} at {base.level}. {_LEGEND}")


def register(app: typer.Typer) -> None:
    app.command()(ops)

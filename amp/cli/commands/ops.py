"""`amp ops`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.text import Text

from amp.cli import options
from amp.cli.terminal import console, print_json, print_table
from amp.policy import vocabulary
from amp.policy.decision import Decision
from amp.policy.policy import Policy
from amp.policy.profile_files import builtin_profiles
from amp.support.dtypes import SHORT_NAMES
from amp.support.messages import printable

Row = dict[str, Decision]  # by device

_CELLS = {"white": ("white", "green"), "black": ("black", "yellow"), "kernel": ("lacks", "red")}
_LEGEND = (
    "white: on a white list, so 16 bits. black: on a black list, so fp32. lacks: the device has no 16-bit "
    "kernel, so fp32. input: on no list, so it follows its widest input. "
    "Name an op or one --device for the full reasons."
)


def _dtype_name(decision: Decision) -> str:
    if decision.recipe is not None:
        return decision.recipe.name
    return "" if decision.dtype is None else SHORT_NAMES[decision.dtype]


def _cell(decision: Decision) -> Text:
    if decision.recipe is not None:
        return Text(printable(decision.recipe.name), "cyan")
    unlisted = _dtype_name(decision) if decision.rule == "level" else "input"
    return Text(*_CELLS.get(decision.rule, (unlisted, "dim")))


def _by_heading(policies: list[Policy]) -> dict[str, Policy]:
    """Return the policies by their column's heading: the profile's name, or its path if two share a name."""
    by_source = {policy.profile.source: policy for policy in policies}
    names = [policy.profile.name for policy in by_source.values()]
    return {
        source if names.count(policy.profile.name) > 1 else policy.profile.name: policy
        for source, policy in by_source.items()
    }


def _as_json(decision: Decision) -> dict[str, str | None]:
    recipe = None if decision.recipe is None else decision.recipe.name
    return {"dtype": str(decision.dtype), "rule": decision.rule, "reason": decision.reason, "recipe": recipe}


def _alike(policies: dict[str, Policy], table: dict[str, Row]) -> dict[str, list[str]]:
    """Group the devices whose columns would be the same, under the best known of each group."""
    by_column: dict[tuple[str, ...], list[str]] = {}
    for name in sorted(policies, key=lambda name: not policies[name].profile.aliases):
        by_column.setdefault(tuple(_cell(row[name]).plain for row in table.values()), []).append(name)
    return {first: others for first, *others in sorted(by_column.values())}


def _print_grid(policy: Policy, columns: dict[str, list[str]], table: dict[str, Row]) -> None:
    print_table(
        ("op", *columns), [(op, *(_cell(row[name]) for name in columns)) for op, row in table.items()]
    )
    console().print(f"{policy.dtype.name} at {policy.level}. {_LEGEND}")
    for name, others in columns.items():
        if others:
            console().print(f"{name} stands for {', '.join(others)} too.")


def ops(
    names: Annotated[list[str] | None, typer.Argument(help="Show only these ops; aliases work.")] = None,
    device: Annotated[
        list[str] | None, typer.Option("--device", help="Show only this device. Repeat to compare.")
    ] = None,
    dtype: options.Dtype = None,
    level: options.Level = None,
    white: options.White = None,
    black: options.Black = None,
    recipe: options.Recipe = None,
    keep_16bit: options.Keep16Bit = None,
    policy: options.PolicyFile = None,
    module: Annotated[str | None, typer.Option(help="Decide as inside the module with this path.")] = None,
    diff: Annotated[
        bool, typer.Option("--diff", help="Show only the ops on which the devices differ.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the dtype of each op on each device, for 16-bit inputs."""
    given = options.PolicyOptions(policy, dtype, level, white, black, recipe, keep_16bit)
    base = given.on(device[0] if device else None)
    everywhere = [
        profile.name
        for profile in builtin_profiles()
        if base.dtype in profile.dtypes and (base.quantisation is None or profile.runs(base.quantisation))
    ]
    shown = device or ([base.device] if base.device else everywhere)
    policies = _by_heading([given.on(name) for name in shown])
    if diff and len(policies) < 2:
        raise ValueError("--diff compares two devices or more; repeat --device, or name none to compare all")
    computing = sorted(name for name, info in vocabulary.OPS.items() if info.kind != "view")
    table = {
        op: {name: each.explain(op, each.dtype, module=module) for name, each in policies.items()}
        for op in [op for name in names or computing for op in vocabulary.resolve(name)]
    }
    if diff:
        table = {op: row for op, row in table.items() if len({_cell(d).plain for d in row.values()}) > 1}
    if as_json:
        print_json({op: {name: _as_json(d) for name, d in row.items()} for op, row in table.items()})
    elif not table:
        console().print(f"No op differs in {base.dtype.name} at {base.level}.")
    elif names or len(policies) == 1:
        rows = [(op, name, _dtype_name(d), d.reason) for op, row in table.items() for name, d in row.items()]
        print_table(("op", "device", "runs in", "reason"), rows)
    else:
        _print_grid(base, {name: [] for name in policies} if device else _alike(policies, table), table)

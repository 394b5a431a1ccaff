"""A policy's choice of layers as a module that converts them with torchao."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Callable
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from amp.casting.context import as_policy
from amp.export.layers import notes_on_lists, recipe_in, rules_of
from amp.export.translation import joined
from amp.policy import entries
from amp.policy.policy import Policy
from amp.support.files import PathLike

_TARGET = "torchao"


class TorchaoFilter(NamedTuple):
    """The filter itself, the source of a module that holds it, and each way in which torchao will differ."""

    module_filter_fn: Callable[[Any, str], bool]
    source: str
    notes: list[str]


def _source(policy: Policy, terms: dict[str, Any]) -> str:
    template = Template(Path(__file__).with_name("torchao.template").read_text("utf-8"))
    return template.substitute(
        terms | terms["multiples"],
        rules="\n".join(f"    {tuple(rule)!a}," for rule in rules_of(policy)),
        drops_bias=terms.get("drops_bias", False),
        make=textwrap.indent(terms["make"], " " * 4),
        forward=textwrap.indent(terms["forward"], " " * 8),
    )


def _filter_in(source: str) -> Callable[[Any, str], bool]:
    """Return the source's own `module_filter_fn`. torchao is imported only when that is called."""

    @functools.cache
    def names() -> dict[str, Any]:
        found: dict[str, Any] = {"__name__": __name__}
        exec(source, found)
        return found

    return lambda module, fqn: bool(names()["module_filter_fn"](module, fqn))


def to_torchao(policy: Policy | PathLike) -> TorchaoFilter:
    """Return a module whose `convert(model)` gives torchao the `nn.Linear` layers that the policy quantises.

    Layers that torchao cannot take are left out."""
    policy = as_policy(policy)
    recipe, terms = recipe_in(policy, _TARGET)
    notes = [*filter(None, [terms.get("note")]), *notes_on_lists(policy, _TARGET)]
    if stricter := [
        f"{size} is a multiple of {terms['multiples'][size]}"
        for size in ("in_features", "out_features")
        if getattr(recipe.multiples, size) % terms["multiples"][size]
    ]:
        notes.append(
            f"torchao takes fewer layers than {recipe.name} does: a layer stays in 16 bits unless "
            + " and ".join(stricter)
        )
    if terms.get("dtype", policy.dtype.name) != policy.dtype.name:
        notes.append(
            f"torchao computes {recipe.name} from and to {terms['dtype']}, so these layers cast to that and "
            f"back to {policy.dtype.name}"
        )
    if others := [entry for entry in policy.keep_16bit if entries.split(entry)[0] == "matmul"]:
        notes.append(
            f"torchao converts nn.Linear alone, so every matmul stays in 16 bits, not just {joined(others)}"
        )
    source = _source(policy, terms)
    return TorchaoFilter(_filter_in(source), source, notes)

"""A policy's choice of layers as torchao's `module_filter_fn`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from amp.casting.context import as_policy
from amp.export.layers import is_quantised, notes_on_lists, recipe_in, rules_of
from amp.export.translation import joined
from amp.policy import entries
from amp.policy.policy import Policy
from amp.support.files import PathLike

_TARGET = "torchao"
_MODULE = '''\
"""The linear layers that torchao should quantise. `convert(model)` does it, and needs nothing of amp."""

import warnings
from fnmatch import fnmatchcase

import torch

ONLY_LINEAR = "It takes only nn.Linear layers whose sizes fit the recipe; replace GPT-2's Conv1D with those"

# A glob over module paths, and whether the layers under it are quantised. The first that matches decides.
RULES = [
{rules}
]


def _covers(glob, path):
    return fnmatchcase(path, glob) or fnmatchcase(path, glob + ".*")


def module_filter_fn(module, fqn):
    if not isinstance(module, torch.nn.Linear):
        return False
    if module.in_features % {inputs} or module.out_features % {outputs}:
        return False
    return next(quantised for glob, quantised in RULES if _covers(glob, fqn))


def convert(model, config=None):
    """In place. Pass the model itself, before anything wraps it and so changes its paths."""
{imports}

    paths = [path for path, _ in model.named_modules()]
    stale = [glob for glob, _ in RULES if not any(_covers(glob, path) for path in paths)]
    if stale:
        raise ValueError(f"no module matches {{stale}}, so the wrong layers would be quantised")
    if not any(module_filter_fn(module, path) for path, module in model.named_modules()):
        raise ValueError(f"torchao would convert no layer of this model. {{ONLY_LINEAR}}")
    if any(type(module).__name__ == "Conv1D" for module in model.modules()):
        warnings.warn(f"this model's Conv1D layers stay in 16 bits. {{ONLY_LINEAR}}", stacklevel=2)
    if config is None:
        config = {config}
    return {call} or model
'''


class TorchaoFilter(NamedTuple):
    """The filter itself, the source of a module that holds it, and each way in which torchao will differ."""

    module_filter_fn: Callable[[Any, str], bool]
    source: str
    notes: list[str]


def to_torchao(policy: Policy | PathLike) -> TorchaoFilter:
    """Return the filter that makes torchao convert just the `nn.Linear` layers that the policy quantises."""
    policy = as_policy(policy)
    recipe, terms = recipe_in(policy, _TARGET)
    rules = rules_of(policy)
    multiples = recipe.multiples

    def module_filter_fn(module: Any, fqn: str) -> bool:
        import torch

        if not isinstance(module, torch.nn.Linear):
            return False
        is_refused = (
            module.in_features % multiples.in_features or module.out_features % multiples.out_features
        )
        return not is_refused and is_quantised(rules, fqn)

    source = _MODULE.format(
        rules="\n".join(f"    {tuple(rule)!a}," for rule in rules),
        inputs=multiples.in_features,
        outputs=multiples.out_features,
        imports="\n".join(f"    {line}" for line in terms["imports"]),
        config=terms["config"],
        call=terms["call"],
    )
    notes = [*filter(None, [terms.get("note")]), *notes_on_lists(policy, _TARGET)]
    if others := [entry for entry in policy.keep_16bit if entries.split(entry)[0] == "matmul"]:
        notes.append(
            f"torchao converts nn.Linear alone, so every matmul stays in 16 bits, not just {joined(others)}"
        )
    return TorchaoFilter(module_filter_fn, source, notes)

"""Which linear layers a policy quantises, as ordered globs for torchao and Megatron."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NamedTuple

from amp.export.translation import joined
from amp.formats.recipes import Recipe
from amp.policy import entries
from amp.policy.policy import Policy
from amp.policy.recipes import builtin_recipes
from amp.policy.targets import table


class LayerRule(NamedTuple):
    """Whether the layers under a glob are quantised. The first rule that covers a layer's path decides."""

    glob: str
    quantised: bool


def recipe_in(policy: Policy, target: str) -> tuple[Recipe, dict[str, Any]]:
    """Return the policy's recipe and the target's settings for it, or raise if it has none like it.

    A recipe with the arithmetic of a built-in one counts as that one."""
    known = table(target)["recipes"]
    recipe = policy.quantisation
    if recipe is None or policy.level == "O0":
        raise ValueError(
            f"the export to {target} says which layers take a recipe, and this policy quantises nothing; "
            f"give it one of {joined(known)}, at a level other than O0"
        )
    policy.require_support(policy.profile)
    arithmetic = operator.attrgetter("products", "history", "margin")
    for name, terms in known.items():
        if arithmetic(recipe) == arithmetic(builtin_recipes()[name]):
            return recipe, terms
    raise ValueError(f"{target} has no recipe like {recipe.name}; use one of {joined(known)}")


def _entries_for(op: str, listed: frozenset[str]) -> list[str]:
    """Return the list entries that apply to the op."""
    return sorted(entry for entry in listed if entries.split(entry)[0] in (op, entries.ANY_OP))


def rules_of(policy: Policy, op: str = "linear") -> list[LayerRule]:
    """Return the rules that say where the policy quantises `op`. The last one covers every layer."""

    def quantises(white: set[str], black: set[str]) -> bool:
        bare = replace(policy, custom_white_list=white, custom_black_list=black, keep_16bit=None)  # type: ignore[arg-type]
        return bare.explain(op, policy.dtype).recipe is not None

    white, black = _entries_for(op, policy.custom_white_list), _entries_for(op, policy.custom_black_list)
    listed = sorted(
        white + black, key=lambda entry: (entries.precedence(entry), entry in black), reverse=True
    )
    choices = [(entry, False) for entry in _entries_for(op, policy.keep_16bit)]
    choices += [(entry, entry in white and quantises({op}, set())) for entry in listed]
    rules = [LayerRule(entries.split(entry)[1] or "*", is_chosen) for entry, is_chosen in choices]
    rules.append(LayerRule("*", quantises(set(), set())))
    return rules[: [rule.glob for rule in rules].index("*") + 1]


def is_quantised(rules: list[LayerRule], path: str) -> bool:
    return next(rule.quantised for rule in rules if entries.covers(rule.glob, path))


def notes_on_lists(policy: Policy, target: str) -> list[str]:
    """Return a note that the target cannot keep black ops in fp32, if the policy lists any."""
    if not policy.custom_black_list:
        return []
    return [
        f"{target} has no list of what stays in fp32, so these are only left out of the recipe: "
        f"{joined(policy.custom_black_list)}"
    ]

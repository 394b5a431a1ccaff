"""A policy's choice of layers as Megatron's `--te-precision-config-file`."""

from __future__ import annotations

import json
import re
from typing import Any

from amp.casting.context import as_policy
from amp.export.layers import LayerRule, is_quantised, notes_on_lists, recipe_in, rules_of
from amp.export.translation import Translation, joined
from amp.policy import entries
from amp.policy.policy import Policy
from amp.policy.targets import table
from amp.support.dtypes import BFLOAT16
from amp.support.files import PathLike

_TARGET = "Megatron"
# The names of the two configs.
_PLAIN = "bf16"
_QUANTISED = "quantised"
_BLOCKS = range(256)  # a policy does not say how deep its model is

Layout = dict[str, Any]


def _scope_globs(policy: Policy) -> set[str]:
    """Return the module globs in the policy's entries for products."""
    return {rule.glob for op in ("linear", "matmul") for rule in rules_of(policy, op)} - {"*"}


def _unmatched_globs(layout: Layout, globs: set[str]) -> list[str]:
    """Return the globs that match no module path of a model with this layout."""
    in_block = [*(name for fused in layout["layers"].values() for name in fused), *layout["others_in_block"]]
    paths = [layout["head"], *layout["others"]]
    paths += [f"{layout['blocks']}.{block}.{name}" for block in _BLOCKS for name in in_block]
    return [glob for glob in globs if not entries.covers_any(glob, paths)]


def _layout_of(globs: set[str]) -> Layout | None:
    """Return the Hugging Face layout that the globs refer to, or None if they use Megatron's own paths."""
    layouts: list[Layout] = table(_TARGET)["layouts"]
    if globs and all(any(name in glob for name in table(_TARGET)["own_names"]) for glob in globs):
        return None
    nearest = min(layouts, key=lambda layout: len(_unmatched_globs(layout, globs)))
    if unknown := _unmatched_globs(nearest, globs):
        raise ValueError(
            f"Megatron names its layers otherwise, and amp cannot tell which it means by {joined(unknown)}. "
            f"It knows the paths of Hugging Face's {' and '.join(each['name'] for each in layouts)}; for "
            "another model write Megatron's own, as in 'linear@decoder.layers.0.mlp.linear_fc1'"
        )
    return nearest


def _translate_rules(policy: Policy, layout: Layout, widen: bool, notes: list[str]) -> list[LayerRule]:
    """Return the policy's rules by Megatron's paths. A fused layer is quantised only if all its parts are."""
    own = rules_of(policy, layout["op"])
    rules = []
    for name, fused in layout["layers"].items():
        choices = []
        conflicts = []
        for block in _BLOCKS:
            wanted = [is_quantised(own, f"{layout['blocks']}.{block}.{each}") for each in fused]
            choices.append(all(wanted))
            if any(wanted) and not all(wanted):
                conflicts.append(str(block))
        usual = 2 * sum(choices) > len(choices)
        rules += [
            LayerRule(f"*layers.{block}.{name}", not usual) for block in _BLOCKS if choices[block] != usual
        ]
        if usual != own[-1].quantised:
            rules.append(LayerRule(f"*.{name}", usual))
        if conflicts:
            where = "every block" if len(conflicts) == len(_BLOCKS) else f"blocks {', '.join(conflicts)}"
            cause = f"Megatron runs {joined(fused)} as one {name}, and the policy splits them in {where}"
            if not widen:
                raise ValueError(
                    f"{cause}. Keep them together, or let all stay in 16 bits with --widen "
                    "(widen=True in Python)"
                )
            notes.append(f"widened: {cause}, so they all stay in 16 bits there")
    if (head_choice := is_quantised(rules_of(policy), layout["head"])) != own[-1].quantised:
        rules.append(LayerRule(f"*{table(_TARGET)['head']}", head_choice))
    return [*rules, own[-1]]


def _note_on_head(head: str, terms: dict[str, Any]) -> str:
    """Return what Megatron does with a head that the policy quantises."""
    if needs := terms.get("head_needs"):
        return f"{head} stays in 16 bits unless you add {needs}"
    return f"Megatron's output layer does not take this recipe, so {head} stays in 16 bits"


def as_yaml(settings: dict[str, Any]) -> str:
    """Return the settings as YAML in ASCII, which is JSON too unless a path has a character over U+FFFF.

    JSON escapes such a character in two halves, and PyYAML does not join them."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"\\U{code:08x}" if code > 0xFFFF else f"\\u{code:04x}"

    return re.sub(r"[^\n -~]", escape, json.dumps(settings, indent=2, ensure_ascii=False))


def to_megatron(policy: Policy | PathLike, *, widen: bool = False) -> Translation:
    """Return the content of `--te-precision-config-file`. Write it with `yaml.safe_dump`.

    Hugging Face's module paths are translated. Where Megatron fuses layers that the policy treats differently
    it raises, unless `widen` lets them all stay in 16 bits.
    """
    policy = as_policy(policy)
    recipe, terms = recipe_in(policy, _TARGET)
    if terms.get("needs_bfloat16") and policy.dtype != BFLOAT16:
        raise ValueError(
            f'Megatron trains {recipe.name} in bfloat16 only; give the policy dtype = "bfloat16"'
        )
    dtype_flags = "--bf16" if policy.dtype == BFLOAT16 else "--fp16"
    if policy.dtype != BFLOAT16 and policy.loss_scale is not None:  # Megatron's scale moves only in fp16
        dtype_flags += f" --initial-loss-scale {policy.loss_scale}"
    notes = [f"run Megatron with {dtype_flags} {terms['flags']} --te-precision-config-file FILE"]
    if (layout := _layout_of(_scope_globs(policy))) is None:
        own = rules_of(policy)
        rules = [
            LayerRule(glob, is_chosen) for base, is_chosen in own[:-1] for glob in (base, f"{base}.*")
        ] + own[-1:]
    else:
        rules = _translate_rules(policy, layout, widen, notes)
    head = table(_TARGET)["head"]
    if is_quantised(rules, head):
        notes.append(_note_on_head(layout["head"] if layout else head, terms))
    if any(re.search(r"layers\.[^.]*\d", rule.glob) for rule in rules):
        notes.append(
            "blocks are numbered as in one pipeline stage; with several, check which each rule matches"
        )
    configs = {
        name: {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": dict(config)}
        for name, config in ((_QUANTISED, terms["config"]), (_PLAIN, {}))
    }
    digits = len(str(len(rules) - 1))  # so that a writer which sorts keys keeps the order
    matchers = {
        f"rule_{number:0{digits}}": {
            "config": _QUANTISED if rule.quantised else _PLAIN,
            "type": "glob",
            "pattern": rule.glob,
            "enabled": True,
        }
        for number, rule in enumerate(rules)
    }
    return Translation({"configs": configs, "matchers": matchers}, notes + notes_on_lists(policy, _TARGET))

"""Deciding the dtype and the recipe that an op runs in."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from amp.formats.recipes import Recipe
from amp.formats.records import OpPrecision
from amp.policy import entries
from amp.policy.profile_files import Profile
from amp.policy.vocabulary import OPS, OpInfo
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, DType, widest
from amp.support.warnings import NotCastWarning, warn_once

if TYPE_CHECKING:
    from amp.policy.policy import Policy

# The ops that a linear layer is written with.
RECIPE_OPS = frozenset({"linear", "matmul"})


@dataclass(frozen=True, slots=True)
class Decision:
    """The dtype that an op runs in, and why."""

    dtype: DType | None  # None where no input is a float
    reason: str
    rule: str  # "white", "black", "promote", "level", "kernel", "float64" or "uncast"
    arithmetic: str | None = None  # how the device rounds the operands of a matrix product
    scoped: frozenset[str] = frozenset()  # every scoped entry that applies, whether or not it won
    recipe: Recipe | None = None  # how the factors are quantised; the result is still in `dtype`
    reads_masters_whole: bool = False  # a custom black entry asks for fp32, so master weights are not rounded
    dtype_reason: str = field(default="", repr=False, compare=False)  # `reason` without the recipe's part
    flushes: bool = False  # whether the device turns results and gradients that are subnormal into zero

    @property
    def precision(self) -> OpPrecision:
        """Return the formats of the operands, the result and the gradient, for a decision on floats."""
        return precision_of(self.dtype or FLOAT32, self.arithmetic)


@functools.cache
def precision_of(dtype: DType, arithmetic: str | None) -> OpPrecision:
    return OpPrecision(dtype, operand=arithmetic, gradient=arithmetic)


def uncast(dtypes: tuple[DType, ...], reason: str) -> Decision:
    """Return the decision to leave an op's inputs as they are."""
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    return Decision(widest(floats) if floats else None, reason, "uncast")


def decide(
    policy: Policy, profile: Profile, op: str, dtypes: tuple[DType, ...], paths: tuple[str, ...]
) -> Decision:
    """Return the dtype and the recipe that the op runs in, with the reason.

    `dtypes` leaves out scalars, and 0-d values beside arrays. An unknown op is on no list.

    `paths` are those of the running module, and of the modules whose weights the op reads from outside."""
    info = OPS.get(op) or OpInfo(op)
    if policy.level == "O0":
        return uncast(dtypes, "O0 casts nothing")
    floats = {dtype for dtype in (dtypes[:1] if info.kind == "norm" else dtypes) if dtype in FLOATS}

    def applies(entry: str) -> bool:
        return any(entries.matches(entry, op, path) for path in paths or [None])

    matched = [
        (entries.precedence(entry), colour == "black", entry, colour)
        for colour, listed in (("white", policy.custom_white_list), ("black", policy.custom_black_list))
        for entry in listed
        if applies(entry)
    ]
    kept = sorted(entry for entry in policy.keep_16bit if applies(entry))
    scoped = frozenset(entry for entry in (*(match[2] for match in matched), *kept) if "@" in entry)
    whole = bool(matched) and max(matched)[3] == "black"
    if not floats:
        return Decision(None, "no input is a float", "uncast")
    if info.kind == "view":
        reason = f"{op} only moves or compares values: never cast"
        return Decision(widest(floats), reason, "uncast", reads_masters_whole=whole)

    if matched:
        _, _, entry, colour = max(matched)
        rule = colour
        reason = f"{entry!r} is on the custom {colour} list"
    else:
        rule, reason = _default_rule(policy, profile, info)
    if FLOAT64 in floats:
        return Decision(
            FLOAT64, "float64 is never cast", "float64" if rule == "white" else "uncast", scoped=scoped
        )

    if rule == "promote":
        dtype = widest(floats)
    elif rule == "level":
        dtype = FLOAT32 if policy.level == "OD" else policy.dtype
    else:
        dtype = policy.dtype if rule == "white" else FLOAT32
    if dtype in LOW and (dtype not in profile.dtypes or op in profile.missing_kernels.get(dtype, ())):
        reason = f"{reason}, but {profile.name} has no {dtype.name} kernel for it"
        dtype, rule = FLOAT32, "kernel"
    elif op in profile.missing_backward_kernels.get(dtype, ()):
        reason = f"{reason}, but {profile.name} has no {dtype.name} kernel for its backward pass"
        dtype, rule = FLOAT32, "kernel"
    dtype_reason = reason
    recipe = policy.quantisation if op in RECIPE_OPS and dtype in LOW else None
    if recipe is not None and kept:
        reason = f"{reason}; {kept[0]!r} is on keep_16bit, so it stays out of {recipe.name}"
        recipe = None
    elif recipe is not None:
        reason = f"{reason}; its factors are quantised by {recipe.name}"
    elif policy.quantisation is not None and dtype in LOW and info.is_product:
        reason = f"{reason}; {policy.quantisation.name} is for linear layers only"
    arithmetic = profile.arithmetic.get((info.kind, dtype))
    flushes = dtype in profile.flushed_subnormals
    return Decision(dtype, reason, rule, arithmetic, scoped, recipe, whole, dtype_reason, flushes)


def without_recipe(decision: Decision, cause: str) -> Decision:
    """Return the decision with its recipe dropped, and `cause` in its reason."""
    return replace(decision, recipe=None, reason=f"{decision.dtype_reason or decision.reason}; {cause}")


def for_shapes(
    decision: Decision, op: str, left: Sequence[int], right: Sequence[int], *, warns: bool = False
) -> Decision:
    """Return the decision for factors of these shapes, with no recipe if the hardware would refuse them."""
    if (recipe := decision.recipe) is None:
        return decision
    if len(right) != 2 or not left or 0 in (*left, *right):
        return without_recipe(decision, f"this is no linear layer's product, so {recipe.name} does not apply")
    out_features, in_features = right if op == "linear" else reversed(right)
    sizes = math.prod(left[:-1]), in_features, out_features
    for name, size, multiple in zip(recipe.multiples._fields, sizes, recipe.multiples, strict=True):
        if size % multiple:
            cause = f"{recipe.name} needs {name} to be a multiple of {multiple}, not {size}"
            if warns:
                warn_once(
                    f"{cause}, so {op} with a weight of {tuple(right)} stays in 16 bits. Pad that size, or "
                    "put the layer on keep_16bit",
                    NotCastWarning,
                    key=f"{recipe.name} refuses {name}",
                )
            return without_recipe(decision, f"{cause}, so it stays in 16 bits")
    return decision


def _default_rule(policy: Policy, profile: Profile, info: OpInfo) -> tuple[str, str]:
    """Return the rule, and its reason, for an op that no custom list names."""
    op, level = info.name, policy.level
    if op in profile.white:
        return "white", f"{op} is on the white list of {profile.name}"
    if op in (profile.black_at_o2 if level == "O2" else profile.black):
        at_level = " at O2" if level == "O2" else ""
        return "black", f"{op} is on the black list of {profile.name}{at_level}"
    if info.default_list:
        return info.default_list, f"{op} was registered as {info.default_list}"
    if level == "OD":
        return "level", f"{op} is on no list, and OD runs such ops in float32"
    if level == "O2" and not policy.use_promote:
        return "level", f"{op} is on no list, and O2 without promotion runs such ops in {policy.dtype.name}"
    return "promote", f"{op} is on no list, so {level} promotes it to its widest float input"

"""The one cast decision."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from amp.policy import entries
from amp.policy.devices import Profile
from amp.policy.vocabulary import OPS, OpInfo
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, DType, widest

if TYPE_CHECKING:
    from amp.policy.policy import Policy


@dataclass(frozen=True, slots=True)
class Decision:
    """The dtype that an op runs in, and why."""

    dtype: DType | None  # None where no input is a float
    reason: str
    rule: str  # "white", "black", "promote", "level", "kernel", "float64" or "uncast"
    arithmetic: str | None = None  # how the device rounds the operands of a matrix product
    scoped: frozenset[str] = frozenset()  # every scoped entry that matched, whether or not it won


def uncast(dtypes: tuple[DType, ...], reason: str) -> Decision:
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    return Decision(widest(floats) if floats else None, reason, "uncast")


def decide(
    policy: Policy, profile: Profile, op: str, dtypes: tuple[DType, ...], module: str | None
) -> Decision:
    """`dtypes` leaves out scalars, and 0-d values beside arrays. An unknown op is on no list."""
    info = OPS.get(op) or OpInfo(op)
    if policy.level == "O0":
        return uncast(dtypes, "O0 casts nothing")
    floats = {dtype for dtype in (dtypes[:1] if info.kind == "norm" else dtypes) if dtype in FLOATS}
    matched = [
        (entries.precedence(entry), colour == "black", entry, colour)
        for colour, listed in (("white", policy.custom_white_list), ("black", policy.custom_black_list))
        for entry in listed
        if entries.matches(entry, op, module)
    ]
    scoped = frozenset(entry for _, _, entry, _ in matched if "@" in entry)
    if not floats:
        return Decision(None, "no input is a float", "uncast", scoped=scoped)
    if info.kind == "view":
        return Decision(
            widest(floats), f"{op} only moves or compares values: never cast", "uncast", scoped=scoped
        )

    if matched:
        _, _, entry, colour = max(matched)
        rule, reason = colour, f"{entry!r} is on the custom {colour} list"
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
    return Decision(dtype, reason, rule, profile.arithmetic.get((info.kind, dtype)), scoped)


def _default_rule(policy: Policy, profile: Profile, info: OpInfo) -> tuple[str, str]:
    op, level = info.name, policy.level
    if op in profile.white:
        return "white", f"{op} is on the white list of {profile.name}"
    if op in (profile.black_at_o2 if level == "O2" else profile.black):
        return "black", f"{op} is on the black list of {profile.name}" + " at O2" * (level == "O2")
    if info.default_list:
        return info.default_list, f"{op} was registered as {info.default_list}"
    if level == "OD":
        return "level", f"{op} is on no list, and OD runs such ops in float32"
    if level == "O2" and not policy.use_promote:
        return "level", f"{op} is on no list, and O2 without promotion runs such ops in {policy.dtype.name}"
    return "promote", f"{op} is on no list, so {level} promotes it to its widest float input"

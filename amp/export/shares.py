"""How much 16-bit work an export leaves, from the shares that `tune` notes in a policy file."""

from __future__ import annotations

import re
from collections.abc import Mapping

from amp.export.translation import Behaviour, class_of, joined
from amp.policy.policy import Policy
from amp.policy.targets import table
from amp.policy.vocabulary import OPS
from amp.support.files import PathLike, read_text

Shares = Mapping[str, float]  # of a step's matrix FLOPs, what each op runs in 16 bits
_LABEL = "Matrix FLOPs in 16 bits, by op:"


def as_comment(shares: Shares) -> str:
    """Return the line of a policy file that `read_shares` reads."""
    return f"{_LABEL} " + (", ".join(f"{op} {share:.2%}" for op, share in shares.items()) or "none")


def read_shares(policy: Policy | PathLike) -> Shares | None:
    """Return the shares that `tune` noted in a policy file, or None if there are none."""
    if isinstance(policy, Policy):
        return None
    line = re.search(rf"^#\s*{_LABEL}(.*)", read_text(policy, "policy file"), re.MULTILINE)
    found = re.findall(r"\b(\w+) (\d{1,3}\.\d+)%", line[1][:10_000]) if line else []
    return {op: float(share) / 100 for op, share in found} or None


def note_on_widening(target: str, classes: Mapping[str, Behaviour], shares: Shares | None) -> str:
    """Return a note that says how much matrix work stays in 16 bits after widening."""
    products = [op for op in table(target)["names"] if OPS[op].is_product]
    in_16_bits = [op for op in products if class_of(op, target, classes) == Behaviour.WHITE]
    advice = f"`amp tune --target {target.lower()}` searches only what {target} can express"
    if shares is not None:
        left = sum(share for op, share in shares.items() if op in in_16_bits)
        change = (
            f"{sum(shares.values()):.1%} of matrix FLOPs ran in 16 bits when tuned, and {left:.1%} will now"
        )
        prefix = "mixed precision is off: " if left < 0.0005 else ""  # what rounds to 0.0%
        return f"{prefix}{change}. {advice}"
    if not in_16_bits:
        return f"mixed precision is off: 0% of matrix FLOPs will run in 16 bits. {advice}"
    if not {"linear", "matmul"} & set(in_16_bits):
        return (
            "mixed precision is off for linear layers and matrix products: 0% of their FLOPs will run in "
            f"16 bits. Only these still do: {joined(in_16_bits)}. {advice}"
        )
    return (
        f"these products stay in 16 bits: {joined(in_16_bits)}. Their share of the work is known only "
        f"from a file that `amp tune` wrote. {advice}"
    )

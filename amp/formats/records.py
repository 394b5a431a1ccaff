"""The formats that values are stored or multiplied in, and which of them one op uses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from amp.support.dtypes import DType


@dataclass(frozen=True, slots=True)
class Format:
    """A number format: a binary float, or an integer whose `steps` span a tensor's largest magnitude."""

    name: str
    exponent_bits: int = 0
    mantissa_bits: int = 0
    steps: int = 0
    limit: float = 0.0  # the largest value, where the top exponent is not kept for inf and NaN
    # Where precision tapers: each exponent at which the mantissa changes, and its bits from there on.
    tapers: tuple[tuple[int, int], ...] = ()
    ties_away: bool = False  # from zero, and not to even

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """Return each range's least exponent and mantissa bits, rising.

        Below the first the spacing is fixed."""
        return self.tapers or ((2 - (1 << self.exponent_bits - 1), self.mantissa_bits),)

    @property
    def largest(self) -> float:
        return self.limit or (2 - 2.0**-self.mantissa_bits) * 2.0 ** ((1 << self.exponent_bits - 1) - 1)

    @property
    def highest_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1


FORMATS = {
    each.name: each
    for each in (
        Format("float32", exponent_bits=8, mantissa_bits=23),
        Format("float16", exponent_bits=5, mantissa_bits=10),
        Format("bfloat16", exponent_bits=8, mantissa_bits=7),
        Format("tf32", exponent_bits=8, mantissa_bits=10),
        Format("hf32", exponent_bits=8, mantissa_bits=11),
        Format("int16", steps=32767),
    )
}

# What a recipe may round to. Each has at most 127 magnitudes, so a value or a NaN fits in a byte.
ELEMENT_FORMATS = {
    each.name: each
    for each in (
        Format("e4m3", exponent_bits=4, mantissa_bits=3, limit=448.0),
        Format("e5m2", exponent_bits=5, mantissa_bits=2),
        Format("e3m2", exponent_bits=3, mantissa_bits=2, limit=28.0),
        Format("e2m3", exponent_bits=2, mantissa_bits=3, limit=7.5),
        Format("e2m1", exponent_bits=2, mantissa_bits=1, limit=6.0),
        Format(
            "hif8",
            limit=2.0**15,
            tapers=((-22, 0), (-15, 1), (-7, 2), (-3, 3), (4, 2), (8, 1)),
            ties_away=True,
        ),
    )
}


class OpPrecision(NamedTuple):
    """The formats that one op computes in, as its `Decision` sets them.

    Operands are rounded to `result`, and so are the result and the gradients. A matrix unit may round its
    factors further, to the formats that are named here."""

    result: DType
    operand: str | None = None  # of the op's own operands, in both passes
    gradient: str | None = None  # of the gradient that arrives in the backward pass

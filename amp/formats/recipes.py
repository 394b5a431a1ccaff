"""A recipe: how each operand of a linear layer's three products is scaled and rounded below 16 bits."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from amp.formats.records import ELEMENT_FORMATS, Format

WHOLE = 0  # a side of a group that spans its axis
BLOCK_SCALE_FORMAT = ELEMENT_FORMATS["e4m3"]  # of the two-level rule
# The rotation multiplies each run of 16 values by these signs, and then by the Hadamard matrix over 4.
HADAMARD_SIGNS = tuple(1 if sign == "+" else -1 for sign in "+++-+------+-+--")


class Scale(enum.StrEnum):
    """How a group's scale follows from its amax, the largest of its magnitudes."""

    NONE = "none"
    AMAX = "amax"  # the format's largest value over amax
    POWER_OF_TWO = "power-of-two"  # that, rounded down, so nothing is clipped
    OCP_FLOOR = "ocp-floor"  # amax takes the format's top exponent, so the largest values can be clipped
    DELAYED = "delayed"  # as AMAX, from the amaxes of earlier steps
    TWO_LEVEL = "two-level"  # an E4M3 scale for each group, under an fp32 one for the tensor


class Group(NamedTuple):
    """The values that share a scale."""

    across: int
    along: int  # the axis that the product sums over


TENSOR = Group(WHOLE, WHOLE)
ROW = Group(1, WHOLE)


class Quantiser(NamedTuple):
    """How one operand of a product is scaled and rounded."""

    element: Format
    group: Group = TENSOR
    scale: Scale = Scale.AMAX
    least_amax: float = 0.0
    stochastic: bool = False
    saturates: bool = True  # else a value that is too large becomes inf
    rotates: bool = False  # by the Hadamard matrix first, which the other factor's rotation undoes

    @property
    def reads_tensor_amax(self) -> bool:
        """Return whether the whole tensor's amax is needed.

        An unscaled cast that saturates reads it only to find the inf that it would hide."""
        if self.scale is Scale.NONE:
            return self.saturates
        return self.group == TENSOR or self.scale is Scale.TWO_LEVEL

    @property
    def is_symmetric(self) -> bool:
        """Return whether a matrix and its transpose get the same values."""
        return self.group.across == self.group.along and not self.rotates

    @property
    def fits_bfloat16(self) -> bool:
        """Return whether bf16 exactly holds each element times its group's scale, the tensor's aside."""
        return self.group == TENSOR or self.scale is not Scale.AMAX


class Product(NamedTuple):
    """The quantisers of two factors. None leaves one in 16 bits."""

    left: Quantiser | None
    right: Quantiser | None


class Multiples(NamedTuple):
    """What the hardware needs each size of a layer to be a multiple of."""

    tokens: int = 1
    in_features: int = 1
    out_features: int = 1


class Counts(NamedTuple):
    """What quantising did to an operand."""

    values: int = 0
    clipped: int = 0  # finite, and too large for the format after scaling
    flushed: int = 0  # not zero, and rounded to zero


ROLES = ("input", "weight", "gradient")
# The roles of each product's left and right factors.
PRODUCTS = {
    "forward": ("input", "weight"),
    "input_gradient": ("gradient", "weight"),
    "weight_gradient": ("gradient", "input"),
}


@dataclass(frozen=True, repr=False)
class Recipe:
    name: str
    source: str  # the name of a built-in recipe, or the absolute path of a user's file
    forward: Product
    input_gradient: Product
    weight_gradient: Product
    multiples: Multiples
    history: int  # how many amaxes a delayed scale looks back over
    margin: int  # and how many powers of two it leaves free above them
    description: str = ""
    sources: tuple[tuple[str, str], ...] = ()  # by topic

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Recipe({self.source!r})"

    @property
    def products(self) -> tuple[Product, Product, Product]:
        return self.forward, self.input_gradient, self.weight_gradient

    @property
    def quantisers(self) -> list[Quantiser]:
        return [each for product in self.products for each in product if each is not None]

    @property
    def is_delayed(self) -> bool:
        return any(each.scale is Scale.DELAYED for each in self.quantisers)

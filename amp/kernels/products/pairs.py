"""bf16 products at twice the rate, on a host that multiplies two bf16 values in each fp32 lane.

A sum may take its terms in any order, so each operand is cut in two along an axis that is summed over, and
packing puts a value of each half in one lane. The tile then sees a product of half the depth.
"""

from __future__ import annotations

from amp.kernels.native.host import LANES
from amp.kernels.native.language import NOTHING
from amp.kernels.native.tile import TILE
from amp.kernels.products.rounding import Rounding
from amp.support.dtypes import BFLOAT16, DType, NDArray

LEAST_PAIRED = 2 * LANES  # along an axis that is packed in vectors, each half must fill one


def can_pair(length: int, dtype: DType, left: Rounding, right: Rounding) -> bool:
    """Return whether an axis of this length can be paired. int16 steps do not lie on bf16's grid."""
    return TILE.pairs is not None and dtype == BFLOAT16 and length % 2 == 0 and not (left.peak or right.peak)


def with_partner(x: NDArray, axis: int, paired: bool) -> tuple[NDArray, NDArray]:
    """Return a kernel's arguments for `in_pairs`: the halves of `x`, or all of it and `NOTHING`."""
    if not paired:
        return x, NOTHING
    before, half = (slice(None),) * axis, x.shape[axis] // 2
    return x[(*before, slice(half))], x[(*before, slice(half, None))]

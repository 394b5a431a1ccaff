"""A matrix unit for 8 bits and fewer: what a recipe asks of one, and amp's kernels as such a unit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from amp import kernels
from amp.formats.recipes import Counts, Quantiser, Scale
from amp.formats.reference import reach_of, scale_of
from amp.support.dtypes import FLOAT32, DType, NDArray


class Factor(NamedTuple):
    """A matrix that is ready to be multiplied along its rows. Its arrays are a unit's own."""

    values: Any
    scales: Any = None  # of the groups, where the values do not include them
    tensor_scale: Any = 1.0  # what the product has to be divided by
    counts: Counts | None = None
    quantiser: Quantiser | None = None  # for a unit that multiplies elements and scales apart

    @property
    def T(self) -> Factor:
        return self._replace(values=self.values.T, scales=None if self.scales is None else self.scales.T)


class MatrixUnit(Protocol):
    """What quantises and multiplies matrices, along their rows. It knows the dtype that its op runs in."""

    def cast(self, x: Any) -> Any: ...

    def rotate(self, x: Any) -> Any: ...

    def amax(self, x: Any) -> Any:
        """Return the largest magnitude as a scalar, which is not finite if a value is not."""

    def quantise(self, x: Any, quantiser: Quantiser, amax: Any, to_keep: bool) -> Factor:
        """Return the matrix as a factor, with one byte for a value if it is `to_keep` for backward.

        `amax` is the tensor's, if the quantiser reads that."""

    def restore(self, kept: Factor, quantiser: Quantiser) -> Factor: ...

    def multiply(self, left: Factor, right: Factor, stored: Any, bias: Any = None) -> Any:
        """Return `left @ right.T + bias`, rounded once, and held in the dtype `stored` if that is given."""

    def bias_gradient(self, gradient: Any, stored: Any) -> Any: ...


def tensor_scale_of(amax: float | None, quantiser: Quantiser) -> float:
    """Return the scale of a whole tensor with this amax, or 1 if the quantiser reads no amax."""
    if amax is None:
        return 1.0
    is_ordinary = max(quantiser.least_amax, 1e-30) < amax < 1e38
    if is_ordinary and quantiser.scale in (Scale.AMAX, Scale.DELAYED, Scale.TWO_LEVEL):
        # The general rule takes a dozen NumPy calls, for each factor of each product.
        return float(np.float32(reach_of(quantiser)) / np.float32(amax))
    with np.errstate(all="ignore"):
        return float(scale_of(np.array(amax, FLOAT32), quantiser))


class Kernels(NamedTuple):
    """amp's CPU kernels as a matrix unit.

    Elements go through the bf16 product, which holds them exactly. The tensors' scales follow the sum."""

    dtype: DType
    draw_key: Callable[[], int]  # 64 random bits from the front end's generator
    counting: bool = False

    def cast(self, x: NDArray) -> NDArray:
        return kernels.cast(x, self.dtype)

    def rotate(self, x: NDArray) -> NDArray:
        return kernels.rotate(x)

    def amax(self, x: NDArray) -> float:
        return float(kernels.peak(x.T if x.flags.f_contiguous else x))

    def quantise(self, x: NDArray, quantiser: Quantiser, amax: float | None, to_keep: bool) -> Factor:
        scale = tensor_scale_of(amax, quantiser)
        key = self.draw_key() if quantiser.stochastic else 0
        values, scales, counts = kernels.quantise(
            x, quantiser, scale, key=key, to_bytes=to_keep, counting=self.counting
        )
        return Factor(values, scales, scale, counts)

    def restore(self, kept: Factor, quantiser: Quantiser) -> Factor:
        return Factor(kernels.from_bytes(kept.values, kept.scales, quantiser), None, kept.tensor_scale)

    def multiply(
        self, left: Factor, right: Factor, stored: DType | None, bias: NDArray | None = None
    ) -> NDArray:
        scale = 1 / (left.tensor_scale * right.tensor_scale)
        return kernels.scaled_matmul(
            left.values, right.values.T, scale, self.dtype, stored or self.dtype, bias
        )

    def bias_gradient(self, gradient: NDArray, stored: DType) -> NDArray:
        return kernels.bias_gradient(gradient, self.dtype, stored)

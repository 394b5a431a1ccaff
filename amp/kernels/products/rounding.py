"""What packing does to a factor: the cast to the op's dtype, and then the matrix unit's own rounding."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from amp.formats.records import FORMATS
from amp.kernels import settings
from amp.kernels.native.language import EXACT, HALF_GRID, grid_of
from amp.kernels.pointwise.elementwise import cast
from amp.kernels.rows import reductions
from amp.support.dtypes import FLOAT16, FLOAT32, LOW, DType, NDArray

# The name of the format that both factors are rounded to, or a name for each. None leaves a factor as it is.
Arithmetic = str | tuple[str | None, str | None] | None


class Rounding(NamedTuple):
    """How a factor is rounded: the last two arguments of `language.rounded`."""

    grid: int
    peak: float


_AS_IT_IS = Rounding(EXACT, 0.0)


def _finite_peak(x: NDArray, dtype: DType) -> float:
    """Return the largest finite magnitude. An inf or NaN passes through quantisation, and sets no scale."""
    settings.note_host_work()
    peak = float(cast(reductions.peak(x), dtype))
    if math.isfinite(peak):
        return peak
    return float(reductions.peak(np.nan_to_num(cast(cast(x, dtype), FLOAT32), posinf=0, neginf=0)))


def rounding(x: NDArray, dtype: DType, format_name: str | None) -> Rounding:
    """Return the rounding that casts `x` to `dtype`, and then to the matrix unit's format."""
    if format_name is None:
        return _AS_IT_IS if x.dtype == dtype else Rounding(grid_of(x.dtype, dtype), 0.0)
    format = FORMATS[format_name]
    grid = grid_of(x.dtype, dtype)
    if format.steps:
        return Rounding(grid, _finite_peak(x, dtype) if x.size else 0.0)
    is_held_exactly = x.dtype == FLOAT16 and format.mantissa_bits >= FORMATS["float16"].mantissa_bits
    if dtype in LOW or is_held_exactly:
        return Rounding(grid, 0.0)
    if format is FORMATS["float16"]:
        return Rounding(HALF_GRID, 0.0)
    return Rounding(FORMATS["float32"].mantissa_bits - format.mantissa_bits, 0.0)


def formats_of(arithmetic: Arithmetic) -> tuple[str | None, str | None]:
    return arithmetic if isinstance(arithmetic, tuple) else (arithmetic, arithmetic)


def roundings_of(
    left: NDArray, right: NDArray, dtype: DType, arithmetic: Arithmetic
) -> tuple[Rounding, Rounding]:
    left_format, right_format = formats_of(arithmetic)
    return rounding(left, dtype, left_format), rounding(right, dtype, right_format)

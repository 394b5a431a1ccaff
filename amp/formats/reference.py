"""Slow, plain rounding and scaling. Kernels are tested against it, and it serves where none can run."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from amp.formats.recipes import BLOCK_SCALE_FORMAT, Quantiser, Scale
from amp.formats.records import FORMATS, Format
from amp.support.dtypes import FLOATS, DType, NDArray


def round_to(values: Any, format: Format, library: Any = np) -> Any:
    """Round float64 `values` to the nearest of the format. inf and NaN stay as they are.

    `library` is NumPy or PyTorch, whichever the values belong to."""
    if format.steps:
        peak = float(library.max(library.where(library.isfinite(values), abs(values), 0.0)))
        return library.round(values * (format.steps / peak)) * (peak / format.steps) if peak else values
    nearest = on_grid(values, format, library)
    return library.where(
        abs(nearest) > format.largest, library.where(nearest < 0, -math.inf, math.inf), nearest
    )


def on_grid(values: Any, format: Format, library: Any = np, chance: Any = None) -> Any:
    """Round as if the format had no largest value. With numbers in [0, 1) as `chance`, round at random."""
    (least, mantissa), *tapers = format.ranges
    binade = library.clip(_exponent_only(values, library), 2.0**least, 2.0**127)
    spacing = binade * 2.0**-mantissa
    for start, bits in tapers:
        spacing = library.where(binade >= 2.0**start, binade * 2.0**-bits, spacing)
    if chance is None and not format.ties_away:
        return library.round(values / spacing) * spacing
    steps = abs(values) / spacing
    below = library.floor(steps)
    goes_up = steps - below >= (0.5 if chance is None else 1 - chance)
    return library.copysign(library.where(goes_up, below + 1, below) * spacing, values)


def reach_of(quantiser: Quantiser) -> float:
    """Return the value that an amax is scaled to."""
    return quantiser.element.largest * (
        BLOCK_SCALE_FORMAT.largest if quantiser.scale is Scale.TWO_LEVEL else 1
    )


def scale_of(amax: Any, quantiser: Quantiser, library: Any = np) -> Any:
    """Return what values are multiplied by before they are rounded, from an fp32 array of amaxes.

    For the two-level rule it is the tensor's scale. It is NaN where the amax is not finite."""
    format, rule = quantiser.element, quantiser.scale
    size = library.clip(amax, quantiser.least_amax, None)
    reach = reach_of(quantiser)
    if rule is Scale.OCP_FLOOR:
        size = _leading_bit(size, library)
        reach = 2.0**format.highest_exponent
    scale = library.clip(library.full_like(size, reach) / size, None, FORMATS["float32"].largest)
    if rule in (Scale.POWER_OF_TWO, Scale.OCP_FLOOR):
        scale = _leading_bit(scale, library)
    one = library.ones_like(scale)
    scale = one if rule is Scale.NONE else library.where(size == 0, one, scale)
    return library.where(library.isfinite(amax), scale, math.nan)


def _exponent_only(x: Any, library: Any) -> Any:
    """Return the power of two at or below each magnitude, or 0 for a subnormal. Apple's GPUs lack `frexp`."""
    integer, mask = (
        (library.int64, 0x7FF << 52) if x.dtype == library.float64 else (library.int32, 0xFF << 23)
    )
    return (x.view(integer) & mask).view(x.dtype)


def _leading_bit(x: Any, library: Any) -> Any:
    """Round positive fp32 values down to a power of two."""
    of_subnormal = _exponent_only(library.clip(x, None, 1.0) * 2.0**24, library) * 2.0**-24
    return library.where(x < 1, of_subnormal, _exponent_only(x, library))


def without_subnormals(values: NDArray, dtype: DType) -> NDArray:
    """Return the values with zero in place of those that are subnormal in `dtype`."""
    if values.dtype not in FLOATS:
        return values
    with np.errstate(invalid="ignore"):
        return np.where(abs(values) < ml_dtypes.finfo(dtype).smallest_normal, values.dtype.type(0), values)

"""Slow, plain rounding and scaling. Kernels are tested against it, and it serves where none can run."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp.formats.recipes import BLOCK_SCALE_FORMAT, Quantiser, Scale
from amp.formats.records import FORMATS, Format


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
    exponent = library.clip(library.frexp(values)[1] - 1, least, None)
    last_bit = exponent - mantissa
    for start, bits in tapers:
        last_bit = library.where(exponent >= start, exponent - bits, last_bit)
    spacing = library.ldexp(library.ones_like(values), last_bit)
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


def _leading_bit(x: Any, library: Any) -> Any:
    """Round positive values down to a power of two."""
    return library.where(x > 0, x / (2 * library.frexp(x)[0]), x)

"""Vector formulas for one element format: its rounding, its bytes, and the scale that each rule gives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp.formats.recipes import BLOCK_SCALE_FORMAT
from amp.formats.records import FORMATS, Format
from amp.kernels.native.lanes import INTS, Lanes

_EXPONENT = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_NAN_CODE = 127
_LARGEST_SCALE = FORMATS["float32"].largest


def _bits_of(exponent: int) -> int:
    return (exponent + 127) << 23


def _at_most(x: Lanes, limit: Any) -> Lanes:
    """Return `x` clamped from above, in one instruction. A NaN stays."""
    exceeds: Lanes = x > limit
    return exceeds.select(limit, x)


def _at_least(x: Lanes, limit: Any) -> Lanes:
    falls_short: Lanes = x < limit
    return falls_short.select(limit, x)


def _whole(x: Lanes) -> Lanes:
    return x.wrap(x.builder.fptosi(x.value, INTS))


def larger_magnitude(peak: Lanes, x: Lanes) -> Lanes:
    """Return the larger of `peak` and `abs(x)`. As integers NaN lies above inf, and so is never lost."""
    return _at_least(x.bits() & _MAGNITUDE, peak.bits()).as_floats()


def _spacing(size: Lanes, format: Format) -> Lanes:
    """Return the distance between the format's values around `size`."""
    (least, mantissa), *tapers = format.ranges
    exponent = _at_least(size.bits() & _EXPONENT, _bits_of(least))
    shift = exponent.like(mantissa << 23)
    for start, bits in tapers:
        shift = (exponent >= _bits_of(start)).select(bits << 23, shift)
    return (exponent - shift).as_floats()


def _nearest_even(size: Lanes, spacing: Lanes) -> Lanes:
    shifter = (spacing.bits() + (23 << 23)).as_floats()  # floats near it are `spacing` apart
    return (size + shifter) - shifter


def rounded_up_from(size: Lanes, fraction: Any, format: Format) -> Lanes:
    """Round a magnitude to the format's grid, going up once it is `fraction` of the way. It may overflow."""
    size = _at_most(size, 2 * format.largest)
    spacing = _spacing(size, format)
    nearest = _nearest_even(size, spacing)
    below = (nearest > size).select(nearest - spacing, nearest)
    goes_up: Lanes = size - below >= spacing * fraction
    return goes_up.select(below + spacing, below)


def rounded(size: Lanes, format: Format) -> Lanes:
    """Round a magnitude to the nearest on the format's grid. It may overflow."""
    if format.ties_away:
        return rounded_up_from(size, 0.5, format)
    size = _at_most(size, 2 * format.largest)
    return _nearest_even(size, _spacing(size, format))


def signed(size: Lanes, x: Lanes, ceiling: Lanes, format: Format) -> Lanes:
    """Return a rounded magnitude with the sign of `x`, and `ceiling` in place of overflow."""
    return (size > format.largest).select(ceiling, size).intrinsic("copysign", x)


def _spans(format: Format) -> list[tuple[int, int, int]]:
    """Return, for each range of one precision, its first fp32 bits, its count of values, and the bits cut."""
    ends = [start for start, _ in format.ranges[1:]] + [format.highest_exponent + 1]
    return [
        (_bits_of(start), (end - start) << mantissa, 23 - mantissa)
        for (start, mantissa), end in zip(format.ranges, ends, strict=True)
    ]


def encoded(element: Lanes, format: Format) -> Lanes:
    """Return an element as a signed byte: its sign and its rank. For E4M3 and E5M2 that is their encoding."""
    size = abs(element)
    least, mantissa = format.ranges[0]
    rank = _whole((size < 2.0**least).select(size, 2.0**least) * 2.0 ** (mantissa - least))
    for first, count, dropped in _spans(format):
        rank = rank + _at_most(_at_least(size.bits() - first, 0) >> dropped, count)
    rank = (size <= format.largest).select(rank, _NAN_CODE)
    return (element.bits() < 0).select(rank - 128, rank).to_floats()


def decoded(byte: Lanes, format: Format) -> Lanes:
    """Return the element for a byte from `encoded` that was loaded without a sign."""
    code = _whole(byte)
    least, mantissa = format.ranges[0]
    rank, passed = code & 127, 1 << mantissa
    bits = rank.like(_bits_of(least))
    for _, count, dropped in _spans(format):
        bits = bits + (_at_most(_at_least(rank - passed, 0), count) << dropped)
        passed += count
    size = (rank < 1 << mantissa).select(rank.to_floats() * 2.0 ** (least - mantissa), bits.as_floats())
    return ((rank == _NAN_CODE).select(math.nan, size).bits() | ((code >> 7) << 31)).as_floats()


def unless_overflowed(x: Lanes, amax: Lanes) -> Lanes:
    """Return `x`, or NaN for a group that holds inf or NaN, so that no saturating cast can hide it."""
    return (amax < math.inf).select(x, math.nan)


def amax_scale(amax: Lanes, format: Format) -> Lanes:
    return _at_most(format.largest / amax, _LARGEST_SCALE)


def power_of_two_scale(amax: Lanes, format: Format) -> Lanes:
    return (amax_scale(amax, format).bits() & _EXPONENT).as_floats()


def ocp_floor_scale(amax: Lanes, format: Format) -> Lanes:
    leading = (amax.bits() & _EXPONENT).as_floats()
    return _at_most(2.0**format.highest_exponent / leading, 2.0**127)


def block_scale(amax: Lanes, tensor_scale: Lanes, format: Format) -> Lanes:
    """Return a group's scale under the two-level rule.

    Unlike the others, it multiplies an element to read it."""
    wanted = amax * (tensor_scale * float(np.float32(1 / format.largest)))
    return _at_most(rounded(wanted, BLOCK_SCALE_FORMAT), BLOCK_SCALE_FORMAT.largest)


def two_level_scale(group_scale: Lanes, tensor_scale: Lanes) -> Lanes:
    return (group_scale == 0.0).select(0.0, _at_most(tensor_scale / group_scale, _LARGEST_SCALE))

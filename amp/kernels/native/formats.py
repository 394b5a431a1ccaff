"""Conversions between fp32 lanes and each stored format, and the roundings that devices apply."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir

from amp.formats.records import FORMATS
from amp.kernels.native import host
from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import FLOATS, INT8, INT16, INT32, INTS, Lanes, call, splat
from amp.support import dtypes

SHORTS = ir.VectorType(INT16, LANES)
BYTES = ir.VectorType(INT8, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
_DOUBLE = ir.DoubleType()
_DOUBLES = ir.VectorType(_DOUBLE, LANES)


class Float32:
    code = ord("f")
    stored = FLOATS
    largest = dtypes.LARGEST[dtypes.FLOAT32]

    def widen(self, builder: Any, stored: Any) -> Lanes:
        return Lanes(builder, stored)

    def narrow(self, x: Lanes) -> Any:
        return x.value


class Float16(Float32):
    code = ord("e")
    stored = SHORTS
    largest = dtypes.LARGEST[dtypes.FLOAT16]

    def widen(self, builder: Any, stored: Any) -> Lanes:
        if host.CONVERTS_HALF:
            return Lanes(builder, builder.fpext(builder.bitcast(stored, _HALVES), FLOATS))
        bits = Lanes(builder, builder.zext(stored, INTS))
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + (magnitude >= 0x7C00).select(bits.like(224 << 23), 112 << 23)
        unsigned = (magnitude < 0x400).select((magnitude.to_floats() * 2.0**-24).bits(), normal)
        return (unsigned | ((bits & 0x8000) << 16)).as_floats()

    def narrow(self, x: Lanes) -> Any:
        if host.CONVERTS_HALF:
            return x.builder.bitcast(x.builder.fptrunc(x.value, _HALVES), SHORTS)
        size = abs(x)
        normal = (_nearest_even(size.bits(), 13) >> 13) - (112 << 10)
        subnormal = (size + 0.5).bits() - 0x3F000000  # floats near 0.5 are 2**-24 apart, like these
        finite = (size < 2.0**-14).select(subnormal, (size >= 65520.0).select(0x7C00, normal))
        return x.builder.trunc(((x != x).select(0x7E00, finite) | ((x.bits() >> 16) & 0x8000)).value, SHORTS)


class BFloat16(Float32):
    code = ord(dtypes.BFLOAT16.char)
    stored = SHORTS
    largest = dtypes.LARGEST[dtypes.BFLOAT16]

    def widen(self, builder: Any, stored: Any) -> Lanes:
        return (Lanes(builder, builder.zext(stored, INTS)) << 16).as_floats()

    def narrow(self, x: Lanes) -> Any:
        return x.builder.trunc((x != x).select(0x7FC0, _nearest_even(x.bits(), 16) >> 16).value, SHORTS)


class Byte(Float32):
    """The format of booleans and small counts."""

    code = ord("B")
    stored = BYTES

    def widen(self, builder: Any, stored: Any) -> Lanes:
        return Lanes(builder, builder.zext(stored, INTS)).to_floats()

    def narrow(self, x: Lanes) -> Any:
        return x.builder.trunc(x.builder.fptosi(x.value, INTS), BYTES)


FLOAT32 = Float32()
FLOAT16 = Float16()
BFLOAT16 = BFloat16()
BYTE = Byte()


def _nearest_even(bits: Lanes, dropped: int) -> Lanes:
    """Return bits that are rounded to nearest, ties to even, once their lowest `dropped` are cut off."""
    return bits + (((bits >> dropped) & 1) + ((1 << dropped - 1) - 1))


def keep_mantissa(x: Lanes, dropped: Lanes) -> Lanes:
    """Round to fewer mantissa bits in fp32's range: bf16 drops 16, TF32 13 and HF32 12."""
    one = dropped.like(1)
    bits = x.bits() + (((x.bits() >> dropped) & 1) + ((one << (dropped - 1)) - 1))
    return (x != x).select(math.nan, (bits & (dropped.like(-1) << dropped)).as_floats())


def pair(first: Lanes, second: Lanes) -> Lanes:
    """Pack two values on bf16's grid into each lane, the first in its low half."""
    return ((first.bits() >> 16) | second.bits()).as_floats()


def quantise(x: Lanes, peak: Lanes) -> Lanes:
    """Round to int16 steps of the tensor's largest magnitude, ties to even.

    In fp64, since the scale can overflow fp32, and a product in fp32 can land on the wrong side of a tie."""
    builder = x.builder
    steps = _DOUBLE(FORMATS["int16"].steps)
    largest = builder.fpext(builder.extract_element(peak.value, INT32(0)), _DOUBLE)
    scaled = builder.fmul(builder.fpext(x.value, _DOUBLES), splat(builder, builder.fdiv(steps, largest)))
    whole = call(builder, f"llvm.rint.v{LANES}f64", _DOUBLES, scaled)
    return x.wrap(builder.fptrunc(builder.fmul(whole, splat(builder, builder.fdiv(largest, steps))), FLOATS))


def saturate(x: Lanes, largest: Lanes, limit: Lanes) -> tuple[Lanes, Any]:
    """Return the values clamped and NaN made 0, and whether any would have rounded to inf or was NaN."""
    clamped = (x > largest).select(largest, (x < -largest).select(-largest, (x != x).select(0.0, x)))
    return clamped, ((abs(x) >= limit) | (x != x)).any()

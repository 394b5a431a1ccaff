"""Transcendental functions on `Lanes`. The polynomials are minimax fits; docs/kernels.md gives the errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from amp.kernels.native.host import LANES
from amp.kernels.native.lanes import FLOAT, FUNCTIONS, INT32, Lanes, call
from amp.kernels.pointwise import formulas

# Adding 1.5 * 2**23 rounds to a whole number, and leaves that number in the low bits.
ROUNDER = 12582912.0
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - 0.693359375

# (e^r - 1 - r) / r^2
_EXP = (0.499999996, 0.166665772, 0.0416668537, 0.00836316213, 0.001390129)
# erf(x) / x in x^2, up to 1
_ERF = (1.12837917, -0.376126258, 0.112835851, -0.0268538119, 0.00518832756, -0.000801019252, 7.8538577e-05)
# erfc(x) e^(x^2) / t in t = 1 / (1 + 0.4 x)
_ERFC = (
    *(0.225634233, 0.226443083, 0.201887802, 0.193392344, 0.0797585954),
    *(0.0879611985, 0.0839901048, -0.14032063, 0.0412533313),
)
# 2 atanh(s) / s in s^2
_ATANH = (2.0, 0.666668169, 0.399746849, 0.299286379)


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduce(x: Lanes) -> tuple[Lanes, Lanes]:
    """Return the whole n, and e^r - 1, for x = n ln 2 + r."""
    shifted = x * math.log2(math.e) + ROUNDER
    whole = shifted - ROUNDER
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    return shifted.bits() - _ROUNDER_BITS, _polynomial(rest, _EXP) * (rest * rest) + rest


def _power_of_two(exponent: Lanes) -> Lanes:
    return ((exponent + 127) << 23).as_floats()


def _clamp(x: Lanes, low: float, high: float) -> Lanes:
    return (x < low).select(low, (x > high).select(high, x))  # a NaN passes through


def exp(x: Lanes) -> Lanes:
    exponent, fraction = _reduce(_clamp(x, -105.0, 89.0))
    half = ((exponent + 256) >> 1) - 128  # two factors reach the subnormals and infinity
    return (fraction + 1) * _power_of_two(half) * _power_of_two(exponent - half)


def exp_nonpositive(x: Lanes) -> Lanes:
    """Return e^x for x <= 0, and zero where that is subnormal.

    That is cheaper, and a masked score needs no microcode assist."""
    exponent, fraction = _reduce(x)
    return (x < -87.0).select(0.0, (fraction + 1) * _power_of_two(exponent))


def expm1(x: Lanes) -> Lanes:
    exponent, fraction = _reduce(_clamp(x, -30.0, 89.0))
    half_scale = _power_of_two(exponent - 1)
    return (abs(x) < 1e-10).select(x, (fraction * half_scale + (half_scale - 0.5)) * 2)


def tanh(x: Lanes) -> Lanes:
    shrunk = expm1(abs(x) * -2)
    return (shrunk / (shrunk + 2)).intrinsic("copysign", x)


def log(x: Lanes) -> Lanes:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).bits() + (0x3F800000 - 0x3F3504F3)  # split at the root of 2
    exponent = ((bits >> 23) - 127).to_floats() - subnormal.select(24.0, 0.0)
    mantissa = ((bits & 0x7FFFFF) + 0x3F3504F3).as_floats()
    ratio = (mantissa - 1) / (mantissa + 1)
    result = exponent * _LN2_HIGH + (ratio * _polynomial(ratio * ratio, _ATANH) + exponent * _LN2_LOW)
    special = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Lanes) -> Lanes:
    total = x + 1
    # The quotient puts back what rounding 1 + x lost.
    return ((total == 1) | (x == math.inf)).select(x, log(total) * (x / (total - 1)))


def _erfc_of_magnitude(x: Lanes) -> Lanes:
    t = 1 / (abs(x) * 0.4 + 1)
    return _polynomial(t, _ERFC) * t * exp_nonpositive(-(x * x))


def erfc(x: Lanes) -> Lanes:
    tail = _erfc_of_magnitude(x)
    return (x < 0).select(2 - tail, tail)


def erf(x: Lanes) -> Lanes:
    far = (1 - _erfc_of_magnitude(x)).intrinsic("copysign", x)
    return (abs(x) < 1).select(x * _polynomial(x * x, _ERF), far)


def _half_exp(x: Lanes) -> Lanes:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root  # finite a little beyond where e^x is


def sinh(x: Lanes) -> Lanes:
    grown = expm1(abs(x))
    return (abs(x) > 20).select(_half_exp(x), (grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(x)
    return half + 0.25 / half


def _from_libm(name: str) -> Callable[..., Lanes]:
    """Return a function that calls libm for each lane.

    These need a range reduction that is not worth vectorising for training."""

    def function(*operands: Lanes) -> Lanes:
        builder, result = operands[0].builder, operands[0].value
        for lane in map(INT32, range(LANES)):
            scalars = [builder.extract_element(operand.value, lane) for operand in operands]
            result = builder.insert_element(result, call(builder, name, FLOAT, *scalars), lane)
        return operands[0].wrap(result)

    return function


def scramble(bits: Lanes) -> Lanes:
    """Hash 32-bit integers by a bijection with full avalanche, from MurmurHash3's finaliser constants."""
    bits = (bits ^ (bits >> 16)) * (0x85EBCA6B - (1 << 32))
    bits = (bits ^ (bits >> 13)) * (0xC2B2AE35 - (1 << 32))
    return bits ^ (bits >> 16)


FUNCTIONS.update(
    {
        np.exp: exp,
        np.expm1: expm1,
        np.log: log,
        np.log1p: log1p,
        np.log2: lambda x: log(x) * math.log2(math.e),
        np.log10: lambda x: log(x) * math.log10(math.e),
        np.tanh: tanh,
        np.sinh: sinh,
        np.cosh: cosh,
        np.sin: _from_libm("sinf"),
        np.cos: _from_libm("cosf"),
        np.tan: _from_libm("tanf"),
        np.power: _from_libm("powf"),
        formulas.erf: erf,
        formulas.erfc: erfc,
        formulas.exp_nonpositive: exp_nonpositive,
    }
)

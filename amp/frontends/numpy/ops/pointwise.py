"""Elementwise ops. Their values and gradients are the rules of `amp.kernels.pointwise.formulas`."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import random
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import NumpyOp, op
from amp.frontends.numpy.ops.common import Result, array_like, named, run_primitive, shape_of
from amp.primitives.base import wide, widened
from amp.primitives.pointwise import DropoutPrimitive, Elementwise
from amp.support.dtypes import FLOATS, LARGEST, NDArray
from amp.support.messages import unknown


def apply_rule(rule: str, call: Call, *operands: Any) -> Result:
    """Compute an elementwise formula, and return the result and, if it is needed, the backward function."""
    if True not in call.needs:
        return kernels.elementwise(rule, call.dtype, *operands), None
    return run_primitive(Elementwise(rule), call, *operands)


def _elementwise_op(name: str, roles: str = "v", *, integers: bool = False) -> NumpyOp:
    return NumpyOp(name, functools.partial(apply_rule, name), roles, integers=integers)


def _unary(name: str, summary: str, *, integers: bool = False) -> Callable[[Any], Any]:
    """Return the public function of an elementwise op with one operand."""
    run = _elementwise_op(name, integers=integers).__call__  # bound once, which spares a lookup per call

    def function(x: Any) -> Any:
        if x is None:
            raise TypeError(f"{name} needs an array, a tensor or a number, and got None")
        return run(x)

    return named(function, name, summary)


def _binary(name: str, summary: str, *, integers: bool = True) -> Callable[[Any, Any], Any]:
    """Return the public function of an elementwise op with two operands."""
    run = _elementwise_op(name, integers=integers).__call__  # bound once, which spares a lookup per call

    def function(a: Any, b: Any) -> Any:
        if a is None or b is None:
            raise TypeError(f"{name} needs two arrays, tensors or numbers, and got None")
        return run(a, b)

    return named(function, name, summary)


neg = _unary("neg", "Return `-x`.", integers=True)
abs = _unary("abs", "Return the magnitude of each element.", integers=True)
square = _unary("square", "Return `x * x`.", integers=True)
relu = _unary("relu", "Return `max(x, 0)`.", integers=True)
sqrt = _unary("sqrt", "Return the square root of each element.")
rsqrt = _unary("rsqrt", "Return `1 / sqrt(x)`.")
reciprocal = _unary("reciprocal", "Return `1 / x`.")
exp = _unary("exp", "Return `e ** x`.")
expm1 = _unary("expm1", "Return `exp(x) - 1`, accurate near zero.")
log = _unary("log", "Return the natural logarithm of each element.")
log1p = _unary("log1p", "Return `log(1 + x)`, accurate near zero.")
log2 = _unary("log2", "Return the logarithm of each element to base 2.")
log10 = _unary("log10", "Return the logarithm of each element to base 10.")
erf = _unary("erf", "Return the error function of each element.")
sigmoid = _unary("sigmoid", "Return `1 / (1 + exp(-x))`.")
silu = _unary("silu", "Return `x * sigmoid(x)`.")
sin = _unary("sin", "Return the sine of each element, in radians.")
cos = _unary("cos", "Return the cosine of each element, in radians.")
tan = _unary("tan", "Return the tangent of each element, in radians.")
sinh = _unary("sinh", "Return the hyperbolic sine of each element.")
cosh = _unary("cosh", "Return the hyperbolic cosine of each element.")
tanh = _unary("tanh", "Return the hyperbolic tangent of each element.")
add = _binary("add", "Return `a + b`, with broadcasting.")
sub = _binary("sub", "Return `a - b`, with broadcasting.")
mul = _binary("mul", "Return `a * b`, element by element, with broadcasting.")
maximum = _binary("maximum", "Return the larger of each pair of elements, with broadcasting.")
minimum = _binary("minimum", "Return the smaller of each pair of elements, with broadcasting.")
div = _binary("div", "Return `a / b`, with broadcasting. Integers give fp32.", integers=False)
_leaky_relu = _elementwise_op("leaky_relu")
_softplus = _elementwise_op("softplus")
_clip = _elementwise_op("clip", integers=True)
_FAST_POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def reflected_div(x: Any, numerator: Any) -> Any:
    """Return `numerator / x`.

    As in PyTorch, a number over a tensor is a reciprocal, which the lists keep in fp32."""
    return mul(reciprocal(x), numerator) if isinstance(numerator, int | float) else div(numerator, x)


@op("pow", integers=True)
def _pow(call: Call, base: Any, exponent: Any) -> Result:
    if isinstance(exponent, int | float) and exponent in _FAST_POWERS and call.dtype in FLOATS:
        return apply_rule(_FAST_POWERS[exponent], call, base)
    return apply_rule("pow", call, base, exponent)


def pow(base: Any, exponent: Any) -> Any:
    """Return `base ** exponent`, with broadcasting."""
    return _pow(base, exponent)


@op("gelu")
def _gelu(call: Call, x: NDArray, approximate: str) -> Result:
    return apply_rule("gelu_tanh" if approximate == "tanh" else "gelu", call, x)


def gelu(x: Any, approximate: str = "none") -> Any:
    """Return `x` times the normal distribution function of `x`, or its `approximate="tanh"` form."""
    if approximate not in ("none", "tanh"):
        raise unknown("approximation", approximate, ["none", "tanh"])
    return _gelu(x, approximate=approximate)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    """Return `x` where it is positive, else `negative_slope * x`."""
    return _leaky_relu(x, float(negative_slope))


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is over `threshold`."""
    return _softplus(x, float(beta), float(threshold))


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """Limit each element to the range from `min` to `max`. None leaves that side open."""
    x = array_like(x)
    lowest = -math.inf
    highest = math.inf
    if x.dtype.kind in "iu":  # a whole bound beyond the dtype's range clips nothing
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        min = builtins.max(min, lowest) if type(min) is int else min
        max = builtins.min(max, highest) if type(max) is int else max
    return _clip(x, lowest if min is None else min, highest if max is None else max)


def _select(call: Call, a: Any, b: Any, condition: Any) -> Result:
    """Compute `where` and `masked_fill`."""

    def in_range(value: Any) -> Any:
        """Clamp a finite scalar to the dtype.

        The usual fill of -1e9 would else become -inf in fp16, and a fully masked row NaN."""
        if call.dtype not in FLOATS or np.ndim(value) or not math.isfinite(value):
            return value
        limit = LARGEST[call.dtype]
        if builtins.abs(float(value)) <= limit:
            return value
        return np.asarray(math.copysign(limit, value), wide(call.dtype))

    if np.asarray(condition).dtype != np.bool_:
        raise TypeError(
            f"the condition or mask must be boolean, not {np.asarray(condition).dtype}; compare it with 0"
        )
    return apply_rule("where", call, in_range(a), in_range(b), condition)


_where, _masked_fill = (NumpyOp(name, _select, "vvi", integers=True) for name in ("where", "masked_fill"))


def where(condition: Any, a: Any, b: Any) -> Any:
    """Return `a` where the condition holds, else `b`. A finite scalar is clamped to the result's range."""
    return _where(a, b, condition)


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """Return `value` where the mask is True. A finite value is clamped to the result's range."""
    return _masked_fill(value, x, mask)


@op("dropout")
def _dropout(call: Call, x: NDArray, p: float) -> Result:
    return run_primitive(DropoutPrimitive(p, random.next_key()), call, x)


def require_probability(p: float) -> float:
    """Return `p` as a float, or raise if it is not from 0 to 1."""
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p!r}")
    return float(p)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    """In training, zero each element with probability `p`, and divide the others by `1 - p`."""
    return _dropout(array_like(x), p=float(p)) if require_probability(p) and training else x


@op("compare", view=True)
def _compare(call: Call, *operands: Any, function: Any) -> Result:
    kernels.broadcast_shape(*map(shape_of, operands))
    # A number takes the array's dtype first, as in NumPy and PyTorch, so fp16 0.1 equals 0.1.
    with np.errstate(all="ignore"):
        matched = [
            np.asarray(x, call.dtype) if type(x) is float and call.dtype in FLOATS else x for x in operands
        ]
        return np.asarray(function(*map(widened, matched))), None


def comparison(function: Any) -> Callable[..., Any]:
    """Return an op for a NumPy function that gives booleans. It is never cast, and has no gradient."""
    return lambda *operands: _compare(*operands, function=function)


lt = named(comparison(np.less), "lt", "Return `a < b`, as booleans.")
le = named(comparison(np.less_equal), "le", "Return `a <= b`, as booleans.")
gt = named(comparison(np.greater), "gt", "Return `a > b`, as booleans.")
ge = named(comparison(np.greater_equal), "ge", "Return `a >= b`, as booleans.")
eq = named(comparison(np.equal), "eq", "Return `a == b`, as booleans.")
ne = named(comparison(np.not_equal), "ne", "Return `a != b`, as booleans.")
logical_and = named(comparison(np.bitwise_and), "logical_and", "Return `a & b`: on integers, bit by bit.")
logical_or = named(comparison(np.bitwise_or), "logical_or", "Return `a | b`: on integers, bit by bit.")
logical_not = named(comparison(np.invert), "logical_not", "Return `~x`: on integers, bit by bit.")

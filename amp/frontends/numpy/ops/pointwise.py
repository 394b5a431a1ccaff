"""Elementwise ops. Their values and gradients are the rules of `amp.kernels.formulas`."""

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
from amp.frontends.numpy.dispatch import Op, op
from amp.frontends.numpy.ops.common import Result, array_like, shape_of, wide, widened
from amp.kernels.formulas import RULES, gradient_name, parameters
from amp.support.dtypes import FLOATS, LARGEST, Array
from amp.support.messages import unknown

# For each rule and differentiable operand: its gradient's kernel, and where in (*operands, y) that
# kernel's arguments after `g` are. None stands for the incoming gradient as it is.
_GRADIENTS = {
    name: [
        (
            None
            if gradient.__code__.co_code == (lambda g: g).__code__.co_code
            else gradient_name(name, position),
            [(*parameters(rule.value), "y").index(each) for each in parameters(gradient)[1:]],
        )
        for position, gradient in enumerate(rule.gradients)
    ]
    for name, rule in RULES.items()
}


def apply_rule(rule: str, call: Call, *operands: Any) -> Result:
    result = kernels.elementwise(rule, call.dtype, *operands)
    if True not in call.needs:
        return result, None
    known = (*operands, result)
    kept: list[tuple[Any, ...]] = []
    for position, (kernel, places) in enumerate(_GRADIENTS[rule]):
        if call.needs[position]:
            arguments: Any = places and [known[place] for place in places]
            kept.append((kernel, arguments, operands[position].shape, operands[position].dtype))
        else:
            kept.append(())
    return result, lambda gradient: [_gradient(gradient, *each) if each else None for each in kept]


def _gradient(
    gradient: Array, kernel: str | None, arguments: list[Any], shape: tuple[int, ...], dtype: Any
) -> Array:
    if kernel is None:
        return gradient if shape == gradient.shape else kernels.sum_to(gradient, shape, dtype)
    full = (
        kernels.broadcast_shape(gradient.shape, *map(np.shape, arguments))
        if shape != gradient.shape
        else shape
    )
    if full == shape:
        return kernels.elementwise(kernel, dtype, gradient, *arguments)
    return kernels.sum_to(kernels.elementwise(kernel, wide(dtype), gradient, *arguments), shape, dtype)


def _from_rule(name: str, roles: str = "v", *, integers: bool = False) -> Op:
    return Op(name, functools.partial(apply_rule, name), roles, integers=integers)


def _unary(name: str, *, integers: bool = False) -> Callable[[Any], Any]:
    run = _from_rule(name, integers=integers).__call__  # bound once, which spares a lookup per call

    def function(x: Any) -> Any:
        if x is None:
            raise TypeError(f"{name} needs an array, a tensor or a number, and got None")
        return run(x)

    function.__name__ = function.__qualname__ = name
    return function


def _binary(name: str, *, integers: bool = True) -> Callable[[Any, Any], Any]:
    run = _from_rule(name, integers=integers).__call__  # bound once, which spares a lookup per call

    def function(a: Any, b: Any) -> Any:
        if a is None or b is None:
            raise TypeError(f"{name} needs two arrays, tensors or numbers, and got None")
        return run(a, b)

    function.__name__ = function.__qualname__ = name
    return function


neg, abs, square, relu = (_unary(name, integers=True) for name in ("neg", "abs", "square", "relu"))
sqrt, rsqrt, reciprocal, exp, expm1 = map(_unary, ("sqrt", "rsqrt", "reciprocal", "exp", "expm1"))
log, log1p, log2, log10, erf, sigmoid, silu = map(
    _unary, ("log", "log1p", "log2", "log10", "erf", "sigmoid", "silu")
)
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
add, sub, mul, maximum, minimum = map(_binary, ("add", "sub", "mul", "maximum", "minimum"))
div = _binary("div", integers=False)
_leaky_relu, _softplus, _clip = (
    _from_rule("leaky_relu"),
    _from_rule("softplus"),
    _from_rule("clip", integers=True),
)
_FAST_POWERS = {2: "square", 3: "cube", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def divide_into(x: Any, numerator: Any) -> Any:
    """`numerator / x`. As in PyTorch a number over a tensor is a reciprocal, which lists keep in fp32."""
    return mul(reciprocal(x), numerator) if isinstance(numerator, int | float) else div(numerator, x)


@op("pow", integers=True)
def _pow(call: Call, base: Any, exponent: Any) -> Result:
    if isinstance(exponent, int | float) and exponent in _FAST_POWERS and call.dtype in FLOATS:
        return apply_rule(_FAST_POWERS[exponent], call, base)
    return apply_rule("pow", call, base, exponent)


def pow(base: Any, exponent: Any) -> Any:
    return _pow(base, exponent)


@op("gelu")
def _gelu(call: Call, x: Array, approximate: str) -> Result:
    return apply_rule("gelu_tanh" if approximate == "tanh" else "gelu", call, x)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise unknown("approximation", approximate, ["none", "tanh"])
    return _gelu(x, approximate=approximate)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return _leaky_relu(x, float(negative_slope))


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return _softplus(x, float(beta), float(threshold))


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = array_like(x)
    lowest, highest = -math.inf, math.inf
    if x.dtype.kind in "iu":  # a whole bound beyond the dtype's range clips nothing
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        min = builtins.max(min, lowest) if type(min) is int else min
        max = builtins.min(max, highest) if type(max) is int else max
    return _clip(x, lowest if min is None else min, highest if max is None else max)


def _select(call: Call, a: Any, b: Any, condition: Any) -> Result:
    def in_range(value: Any) -> Any:
        """So that the usual fill of -1e9 does not become -inf in fp16, and a fully masked row NaN."""
        if call.dtype not in FLOATS or np.ndim(value) or not math.isfinite(value):
            return value
        limit = LARGEST[call.dtype]
        return (
            value
            if builtins.abs(float(value)) <= limit
            else np.asarray(math.copysign(limit, value), wide(call.dtype))
        )

    if np.asarray(condition).dtype != np.bool_:
        raise TypeError(
            f"the condition or mask must be boolean, not {np.asarray(condition).dtype}; compare it with 0"
        )
    return apply_rule("where", call, in_range(a), in_range(b), condition)


_where, _masked_fill = (Op(name, _select, "vvi", integers=True) for name in ("where", "masked_fill"))


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where the condition holds, else `b`. A finite scalar is clamped to the result's range."""
    return _where(a, b, condition)


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    """`value` where the mask is True. A finite value is clamped to the result's range."""
    return _masked_fill(value, x, mask)


def drop(x: Array, dtype: Any, p: float, key: int) -> Array:
    return kernels.elementwise(
        "dropout", dtype, x, kernels.keep_mask(x.shape, p, key), 1 / (1 - p) if p < 1 else 0.0
    )


@op("dropout")
def _dropout(call: Call, x: Array, p: float) -> Result:
    key, dtype = random.next_key(), x.dtype  # backward draws the mask again, so none is kept
    return drop(x, call.dtype, p, key), lambda gradient: (drop(gradient, dtype, p, key),)


def require_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must be from 0 to 1, not {p!r}")
    return float(p)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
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
    return lambda *operands: _compare(*operands, function=function)


lt, le, gt, ge, eq, ne = map(
    comparison, (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
)
logical_and, logical_or, logical_not = map(comparison, (np.bitwise_and, np.bitwise_or, np.invert))

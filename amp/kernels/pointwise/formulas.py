"""Every elementwise op and its gradients, as NumPy expressions.

They run as they are on float64 arrays. For the other dtypes each is traced once into a vector kernel.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Formula = Callable[..., Any]


def _traceable(on_arrays: Formula) -> Formula:
    """Make a function that NumPy lacks dispatch to traced operands, as NumPy's own functions do."""

    @functools.wraps(on_arrays)
    def function(x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic):
            return on_arrays(x)
        return x.__array_function__(function, (), (x,), {})

    return function


erf = _traceable(np.vectorize(math.erf, otypes=[float]))
erfc = _traceable(np.vectorize(math.erfc, otypes=[float]))
exp_nonpositive = _traceable(np.exp)


def _sigmoid(x: Any) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def _normal_cdf(x: Any) -> Any:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _gelu_slope(x: Any) -> Any:
    scaled = x * -math.sqrt(0.5)  # so that the compiler shares the exponential with erfc
    return _normal_cdf(x) + x * exp_nonpositive(-(scaled * scaled)) * (1 / math.sqrt(2 * math.pi))


def _tanh_gate(x: Any) -> Any:
    return _sigmoid((x + 0.044715 * x * x * x) * math.sqrt(8 / math.pi))


def _gelu_tanh_slope(x: Any) -> Any:
    gate = _tanh_gate(x)
    return gate + gate * (1 - gate) * x * (1 + 0.134145 * x * x) * math.sqrt(8 / math.pi)


def _sign(x: Any) -> Any:
    return np.where(x > 0, 1.0, np.where(x < 0, -1.0, 0.0))


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-abs(x)))


def _share(g: Any, wins: Any, ties: Any) -> Any:
    """Return a maximum's or a minimum's gradient: all of `g` where this operand wins, and half on a tie."""
    return np.where(wins, g, np.where(ties, 0.5 * g, 0.0))


def _smooth_l1_slope(difference: Any, beta: Any) -> Any:
    """Return the slope of the smooth L1 loss, or of the plain one for a `beta` of 0.

    A NaN fails the first comparison, and so comes through."""
    return np.where((abs(difference) >= beta) | (beta == 0), _sign(difference), difference / beta)


def _floored_log(x: Any) -> Any:
    return np.maximum(np.log(x), -100.0)  # as PyTorch's binary cross-entropy does


def unchanged(g: Any) -> Any:
    """Return the incoming gradient as it is. No kernel runs for this formula."""
    return g


class ElementwiseRule(NamedTuple):
    """An op's value, and the gradient of each differentiable operand.

    A gradient's parameters name what the tape must keep for it: `g` is the incoming gradient, `y` the
    result, and any other the operand that `value` calls so.
    """

    value: Formula
    gradients: tuple[Formula, ...] = ()
    computes: bool = True  # False if it only selects among its operands, which no device saturates


def _rule(value: Formula, *gradients: Formula, computes: bool = True) -> ElementwiseRule:
    return ElementwiseRule(value, gradients, computes)


RULES: dict[str, ElementwiseRule] = {
    "copy": _rule(lambda x: x, computes=False),
    "round": _rule(lambda x: x),
    "clamp_finite": _rule(
        lambda x, limit: np.where((abs(x) > limit) & (abs(x) < math.inf), _sign(x) * limit, x), computes=False
    ),
    "neg": _rule(lambda x: -x, lambda g: -g),
    "abs": _rule(lambda x: abs(x), lambda g, x: g * _sign(x)),
    "square": _rule(lambda x: x * x, lambda g, x: 2 * g * x),
    "cube": _rule(lambda x: x * x * x, lambda g, x: 3 * g * x * x),
    "sqrt": _rule(lambda x: np.sqrt(x), lambda g, y: 0.5 * g / y),
    "rsqrt": _rule(lambda x: 1 / np.sqrt(x), lambda g, y: -0.5 * g * y * y * y),
    "reciprocal": _rule(lambda x: 1 / x, lambda g, y: -g * y * y),
    "exp": _rule(lambda x: np.exp(x), lambda g, y: g * y),
    "expm1": _rule(lambda x: np.expm1(x), lambda g, x: g * np.exp(x)),
    "log": _rule(lambda x: np.log(x), lambda g, x: g / x),
    "log1p": _rule(lambda x: np.log1p(x), lambda g, x: g / (1 + x)),
    "log2": _rule(lambda x: np.log2(x), lambda g, x: g / (x * math.log(2))),
    "log10": _rule(lambda x: np.log10(x), lambda g, x: g / (x * math.log(10))),
    "sin": _rule(lambda x: np.sin(x), lambda g, x: g * np.cos(x)),
    "cos": _rule(lambda x: np.cos(x), lambda g, x: -g * np.sin(x)),
    "tan": _rule(lambda x: np.tan(x), lambda g, y: g * (1 + y * y)),
    "sinh": _rule(lambda x: np.sinh(x), lambda g, x: g * np.cosh(x)),
    "cosh": _rule(lambda x: np.cosh(x), lambda g, x: g * np.sinh(x)),
    "tanh": _rule(lambda x: np.tanh(x), lambda g, y: g * (1 - y * y)),
    "erf": _rule(lambda x: erf(x), lambda g, x: g * exp_nonpositive(-(x * x)) * (2 / math.sqrt(math.pi))),
    "sigmoid": _rule(lambda x: _sigmoid(x), lambda g, y: g * y * (1 - y)),
    "relu": _rule(lambda x: np.where(x < 0, 0.0, x), lambda g, y: np.where(y <= 0, 0.0, g)),
    "gelu": _rule(lambda x: x * _normal_cdf(x), lambda g, x: g * _gelu_slope(x)),
    "gelu_tanh": _rule(lambda x: x * _tanh_gate(x), lambda g, x: g * _gelu_tanh_slope(x)),
    "silu": _rule(lambda x: x * _sigmoid(x), lambda g, x: g * _sigmoid(x) * (1 + x * (1 - _sigmoid(x)))),
    "leaky_relu": _rule(
        lambda x, slope: np.where(x > 0, x, x * slope), lambda g, x, slope: np.where(x > 0, g, g * slope)
    ),
    "softplus": _rule(
        lambda x, beta, threshold: np.where(x * beta > threshold, x, _softplus(x * beta) / beta),
        lambda g, x, beta, threshold: np.where(x * beta > threshold, g, g * _sigmoid(x * beta)),
    ),
    "add": _rule(lambda a, b: a + b, unchanged, unchanged),
    "sub": _rule(lambda a, b: a - b, unchanged, lambda g: -g),
    "mul": _rule(lambda a, b: a * b, lambda g, b: g * b, lambda g, a: g * a),
    "div": _rule(lambda a, b: a / b, lambda g, b: g / b, lambda g, a, b: -g * (a / b / b)),
    "pow": _rule(
        lambda a, b: np.power(a, b),
        lambda g, a, b: np.where(b == 0, 0.0, g * b * np.power(a, b - 1)),
        lambda g, a, b: np.where((a == 0) & (b >= 0), 0.0, g * np.power(a, b) * np.log(a)),
    ),
    "maximum": _rule(
        lambda a, b: np.maximum(a, b),
        lambda g, a, b: _share(g, a > b, a == b),
        lambda g, a, b: _share(g, b > a, a == b),
    ),
    "minimum": _rule(
        lambda a, b: np.minimum(a, b),
        lambda g, a, b: _share(g, a < b, a == b),
        lambda g, a, b: _share(g, b < a, a == b),
    ),
    "clip": _rule(
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        lambda g, x, low, high: np.where((x >= low) & (x <= high), g, 0.0),
        lambda g, x, low, high: np.where((x < low) & (low < high), g, 0.0),
        lambda g, x, low, high: np.where((x > high) | (high < low), g, 0.0),
    ),
    "where": _rule(
        lambda a, b, condition: np.where(condition != 0, a, b),
        lambda g, condition: np.where(condition != 0, g, 0.0),
        lambda g, condition: np.where(condition != 0, 0.0, g),
        computes=False,
    ),
    "dropout": _rule(lambda x, keep, scale: x * (keep * scale)),
    "mse_loss": _rule(
        lambda x, t: (x - t) * (x - t), lambda g, x, t: 2 * g * (x - t), lambda g, x, t: 2 * g * (t - x)
    ),
    "l1_loss": _rule(
        lambda x, t: abs(x - t), lambda g, x, t: g * _sign(x - t), lambda g, x, t: g * _sign(t - x)
    ),
    "smooth_l1": _rule(
        lambda x, t, beta: np.where(
            abs(x - t) < beta, 0.5 * (x - t) * (x - t) / beta, abs(x - t) - 0.5 * beta
        ),
        lambda g, x, t, beta: g * _smooth_l1_slope(x - t, beta),
        lambda g, x, t, beta: g * _smooth_l1_slope(t - x, beta),
    ),
    "kl_div": _rule(
        lambda x, t: np.where(t == 0, 0.0, t * (np.log(t) - x)),
        lambda g, t: -g * t,
        lambda g, x, t: np.where(t == 0, 0.0, g * (np.log(t) + 1 - x)),
    ),
    "kl_div_log_target": _rule(
        lambda x, t: np.exp(t) * (t - x),
        lambda g, t: -g * np.exp(t),
        lambda g, x, t: g * np.exp(t) * (t - x + 1),
    ),
    "bce": _rule(
        lambda x, t: (t - 1) * _floored_log(1 - x) - t * _floored_log(x),
        lambda g, x, t: g * (x - t) / np.maximum((1 - x) * x, 1e-12),
        lambda g, x: g * (_floored_log(1 - x) - _floored_log(x)),
    ),
    "bce_with_logits": _rule(
        lambda x, t, positive: (1 - t) * _softplus(x) + positive * t * _softplus(-x),
        lambda g, x, t, positive: g * ((1 - t) * _sigmoid(x) - positive * t * _sigmoid(-x)),
        lambda g, x, positive: g * (positive * _softplus(-x) - _softplus(x)),
    ),
}


def gradient_name(rule: str, operand: int) -> str:
    return f"{rule}_gradient_{operand}"


def parameters(formula: Formula) -> tuple[str, ...]:
    return tuple(inspect.signature(formula).parameters)


# Each formula by its kernel's name, with whether it computes.
FORMULAS: dict[str, tuple[Formula, bool]] = {
    **{name: (rule.value, rule.computes) for name, rule in RULES.items()},
    **{
        gradient_name(name, operand): (gradient, rule.computes)
        for name, rule in RULES.items()
        for operand, gradient in enumerate(rule.gradients)
    },
}

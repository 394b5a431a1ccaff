"""Elementwise ops and comparisons."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.export.onnx.graph import BOOL, INT64, Value
from amp.export.onnx.lowerings.reductions import search_reduction
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.support.dtypes import FLOAT32, FLOATS, LARGEST, LOW


def _one_node(op_type: str) -> Callable[..., Value]:
    """Return a lowering that adds one node."""
    return lambda builder, *operands: builder(op_type, *operands)


_SAME_NAME = "neg abs relu sqrt reciprocal exp log erf sigmoid sin cos tan sinh cosh tanh add sub mul div pow"
for _op in _SAME_NAME.split():
    lowers(_op, native=True)(_one_node(_op.title()))

lowers("maximum", native=True)(_one_node("Max"))
lowers("minimum", native=True)(_one_node("Min"))
lowers("square", native=True)(lambda builder, x: x * x)
lowers("clip", native=True)(lambda builder, x, low, high: builder("Min", builder("Max", x, low), high))
lowers("rsqrt")(lambda builder, x: builder("Reciprocal", builder("Sqrt", x)))
lowers("log2")(lambda builder, x: builder("Log", x) / math.log(2))
lowers("log10")(lambda builder, x: builder("Log", x) / math.log(10))
lowers("silu")(lambda builder, x: x * builder("Sigmoid", x))
lowers("leaky_relu")(lambda builder, x, slope: builder("LeakyRelu", x, alpha=float(slope.constant)))
lowers("softplus")(
    lambda builder, x, beta, limit: builder(
        "Where", x * beta > limit, x, builder("Softplus", x * beta) / beta
    )
)


@lowers("expm1")
def _expm1(builder: Builder, x: Value) -> Value:
    half = builder("Tanh", x / 2)  # near 0, exp(x) - 1 would cancel to nothing
    return builder("Where", abs(x) < 0.5, 2 * half / (1 - half), builder("Exp", x) - 1)


@lowers("log1p")
def _log1p(builder: Builder, x: Value) -> Value:
    total = x + 1
    lost = builder("Where", abs(x) < 0.5, (x - (total - 1)) / total, 0)  # what the sum rounded away
    return builder("Log", total) + lost


@lowers("gelu")
def _gelu(builder: Builder, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return x * (builder("Tanh", (x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (builder("Erf", x / math.sqrt(2)) + 1) * 0.5


@lowers("where", "masked_fill", roles="vvi", native=True)
def _where(builder: Builder, a: Value, b: Value, condition: Any) -> Value:
    def in_range(x: Value) -> Value:
        """Clamp a finite scalar to the dtype, so that the usual fill of -1e9 does not become -inf."""
        if x.shape or builder.dtype not in LOW or x.dtype in LOW:
            return x
        limit = LARGEST[builder.dtype]
        return builder("Where", builder("IsInf", x), x, builder("Clip", x, -limit, limit))

    mask = condition if isinstance(condition, Value) else builder.graph.constant(condition)
    return builder("Where", mask, in_range(a), in_range(b))


@lowers("dropout")
def dropout(builder: Builder, x: Value, p: float) -> Value:
    return x * 0 if p == 1 else builder("Dropout", x, p, builder.graph.constant(True))


def _logical(op_type: str) -> Callable[..., Value]:
    """Return a lowering that casts its operands to bool and adds one node."""
    return lambda builder, *operands: builder(op_type, *(each.to(BOOL) for each in operands))


_BITWISE = {np.bitwise_and: "And", np.bitwise_or: "Or", np.invert: "Not"}
_COMPARISONS: dict[Any, Callable[..., Value]] = {
    np.less: _one_node("Less"),
    np.less_equal: _one_node("LessOrEqual"),
    np.greater: _one_node("Greater"),
    np.greater_equal: _one_node("GreaterOrEqual"),
    np.equal: _one_node("Equal"),
    np.not_equal: lambda builder, a, b: builder("Not", builder("Equal", a, b)),
    np.isnan: _one_node("IsNaN"),
    np.isinf: _one_node("IsInf"),
    np.isfinite: lambda builder, x: builder("Not", builder("Or", builder("IsNaN", x), builder("IsInf", x))),
    **{np.logical_and: _logical("And"), np.logical_or: _logical("Or"), np.logical_not: _logical("Not")},
    **{function: _logical(op_type) for function, op_type in _BITWISE.items()},
}


@lowers("compare", roles="i")
def _compare(builder: Builder, *operands: Any, function: Any, **options: Any) -> Value:
    if function not in _COMPARISONS:
        return search_reduction(builder, operands[0], function, **options)
    # A float takes the array's dtype first, as in NumPy and PyTorch, so fp16 0.1 equals 0.1.
    with np.errstate(over="ignore"):
        values = [
            each
            if isinstance(each, Value)
            else builder.graph.constant(each, builder.dtype if type(each) is float else None)
            for each in operands
        ]
    common = np.result_type(
        *(
            given if type(given) is int else FLOAT32 if value.dtype in LOW else value.dtype
            for given, value in zip(operands, values, strict=True)
        )
    )
    if function in _BITWISE and common != BOOL:
        raise NotImplementedError(
            f"{function.__name__} of integers has no lowering; compare them with 0 first"
        )
    if common not in FLOATS and common not in (BOOL, np.uint64):
        common = INT64  # a number may not fit a narrower integer type
    return _COMPARISONS[function](builder, *(each.to(common) for each in values))

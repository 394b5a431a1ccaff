"""Reductions and softmax."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from amp.export.onnx.graph import BOOL, Value
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.support.dtypes import FLOAT32, LOW

Axes = tuple[int, ...]


def _plain_reduction(kind: str, builder: Builder, x: Value, dim: Axes, keepdim: bool) -> Value:
    return x.reduce(kind, dim, keepdim)


for _op in ("sum", "mean", "prod", "max", "min"):  # ONNX promises no fp32 accumulator
    lowers(_op, native=_op in ("max", "min"))(functools.partial(_plain_reduction, _op.title()))

lowers("cumsum")(lambda builder, x, dim: builder("CumSum", x, builder.graph.constant(dim)))
lowers("softmax")(lambda builder, x, dim: builder("Softmax", x, axis=dim))
lowers("log_softmax")(lambda builder, x, dim: builder("LogSoftmax", x, axis=dim))


@lowers("var")
def _variance(builder: Builder, x: Value, dim: Axes, keepdim: bool, correction: float) -> Value:
    centred = x - x.reduce("Mean", dim)
    count = math.prod(x.shape[axis] for axis in dim)
    return (centred * centred).reduce("Sum", dim, keepdim) / max(0, count - correction)


lowers("std")(lambda builder, x, **options: builder("Sqrt", _variance(builder, x, **options)))


@lowers("norm")
def _norm(builder: Builder, x: Value, dim: Axes, keepdim: bool, p: float) -> Value:
    if p == 2:
        return builder("Sqrt", (x * x).reduce("Sum", dim, keepdim))
    if math.isinf(p):
        return abs(x).reduce("Max" if p > 0 else "Min", dim, keepdim)
    return builder("Pow", builder("Pow", abs(x), p).reduce("Sum", dim, keepdim), 1 / p)


@lowers("logsumexp")
def _logsumexp(builder: Builder, x: Value, dim: Axes, keepdim: bool) -> Value:
    peak = x.reduce("Max", dim)
    shift = builder("Where", builder("IsInf", peak), 0, peak)
    return (shift + builder("Log", builder("Exp", x - shift).reduce("Sum", dim))).reshape(builder.shape)


def search_reduction(builder: Builder, x: Value, function: Any, dim: Axes, keepdim: bool) -> Value:
    """Lower all, any, argmax or argmin, which are reductions under the op name `compare`."""
    if function in (np.all, np.any):
        return x.to(BOOL).to(FLOAT32).reduce("Min" if function is np.all else "Max", dim, keepdim)
    x = x.to(FLOAT32) if x.dtype in LOW else x
    x, axis = (x, dim[0]) if len(dim) == 1 else (x.reshape([-1]), 0)
    return builder("ArgMax" if function is np.argmax else "ArgMin", x, axis=axis).reshape(builder.shape)

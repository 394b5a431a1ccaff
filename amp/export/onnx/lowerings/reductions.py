"""Reductions and softmax."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from amp.export.onnx.graph import BOOL, Value
from amp.export.onnx.lowerings.table import Call, lowers
from amp.support.dtypes import FLOAT32, LOW

Axes = tuple[int, ...]


def _plain(kind: str, call: Call, x: Value, dim: Axes, keepdim: bool) -> Value:
    return x.reduce(kind, dim, keepdim)


for _op in ("sum", "mean", "prod", "max", "min"):  # ONNX promises no fp32 accumulator
    lowers(_op, native=_op in ("max", "min"))(functools.partial(_plain, _op.title()))

lowers("cumsum")(lambda call, x, dim: call("CumSum", x, call.graph.constant(dim)))
lowers("softmax")(lambda call, x, dim: call("Softmax", x, axis=dim))
lowers("log_softmax")(lambda call, x, dim: call("LogSoftmax", x, axis=dim))


@lowers("var")
def _variance(call: Call, x: Value, dim: Axes, keepdim: bool, correction: float) -> Value:
    centred, count = x - x.reduce("Mean", dim), math.prod(x.shape[axis] for axis in dim)
    return (centred * centred).reduce("Sum", dim, keepdim) / max(0, count - correction)


lowers("std")(lambda call, x, **options: call("Sqrt", _variance(call, x, **options)))


@lowers("norm")
def _norm(call: Call, x: Value, dim: Axes, keepdim: bool, p: float) -> Value:
    if p == 2:
        return call("Sqrt", (x * x).reduce("Sum", dim, keepdim))
    if math.isinf(p):
        return abs(x).reduce("Max" if p > 0 else "Min", dim, keepdim)
    return call("Pow", call("Pow", abs(x), p).reduce("Sum", dim, keepdim), 1 / p)


@lowers("logsumexp")
def _logsumexp(call: Call, x: Value, dim: Axes, keepdim: bool) -> Value:
    peak = x.reduce("Max", dim)
    shift = call("Where", call("IsInf", peak), 0, peak)
    return (shift + call("Log", call("Exp", x - shift).reduce("Sum", dim))).reshape(call.shape)


def search(call: Call, x: Value, function: Any, dim: Axes, keepdim: bool) -> Value:
    """The reductions that go by the name `compare`: all, any, argmax and argmin."""
    if function in (np.all, np.any):
        return x.to(BOOL).to(FLOAT32).reduce("Min" if function is np.all else "Max", dim, keepdim)
    x = x.to(FLOAT32) if x.dtype in LOW else x
    x, axis = (x, dim[0]) if len(dim) == 1 else (x.reshape([-1]), 0)
    return call("ArgMax" if function is np.argmax else "ArgMin", x, axis=axis).reshape(call.shape)

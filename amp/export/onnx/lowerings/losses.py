"""Losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from amp.export.onnx.graph import INT64, Value
from amp.export.onnx.lowerings.table import Call, lowers
from amp.support.dtypes import FLOATS


def _floored_log(call: Call, x: Value) -> Value:
    return call("Max", call("Log", x), -100)


def _smooth_l1(call: Call, x: Value, t: Value, beta: Value) -> Value:
    error = abs(x - t)
    return call("Where", error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


_TERMS: dict[str, Callable[..., Value]] = {
    "mse_loss": lambda call, x, t: call("Pow", x - t, 2),
    "l1_loss": lambda call, x, t: abs(x - t),
    "smooth_l1": _smooth_l1,
    "kl_div": lambda call, x, t: call("Where", call("Equal", t, 0), 0, t * (call("Log", t) - x)),
    "kl_div_log_target": lambda call, x, t: call("Exp", t) * (t - x),
    "bce": lambda call, x, t: (t - 1) * _floored_log(call, 1 - x) - t * _floored_log(call, x),
    "bce_with_logits": lambda call, x, t, positive: (
        (1 - t) * call("Softplus", x) + positive * t * call("Softplus", -x)
    ),
}


def _total(x: Value) -> Value:
    return x.reshape([-1]).reduce("Sum", [0], keep=False)


def _reduced(terms: Value, reduction: str, count: Any) -> Value:
    if reduction == "none":
        return terms
    return _total(terms) if reduction == "sum" else _total(terms) / count


@lowers("mse_loss", "l1_loss", "smooth_l1", "kl_div", "bce", "bce_with_logits", roles="vw")
def _pointwise(
    call: Call, x: Value, target: Value, weight: Value | None, *settings: Value, rule: str, reduction: str
) -> Value:
    terms = _TERMS[rule](call, x, target, *settings)
    count = math.prod(x.shape[:1] if reduction == "batchmean" else x.shape)
    return _reduced(terms if weight is None else terms * weight, reduction, count)


def _class_axis(x: Value) -> int:
    return min(1, len(x.shape) - 1)


def _picked(
    call: Call, logs: Value, axis: int, target: Value, weight: Value | None, ignore_index: int
) -> tuple[Value, Value, Value]:
    """Each row's loss, whether it is ignored, and its weight."""
    ignored = call("Equal", target.to(INT64), ignore_index)
    labels = call("Where", ignored, 0, target.to(INT64))
    own = call.graph.constant(1, logs.dtype) if weight is None else call("Gather", weight, labels)
    chosen = call("GatherElements", logs, call("Unsqueeze", labels, [axis]), axis=axis)
    return -call("Squeeze", chosen, [axis]) * own, ignored, call("Where", ignored, 0, own)


@lowers("nll_loss", roles="viw")
def _nll_loss(
    call: Call, x: Value, target: Value, weight: Value | None, ignore_index: int, reduction: str
) -> Value:
    terms, ignored, weights = _picked(call, x, _class_axis(x), target, weight, ignore_index)
    return _reduced(call("Where", ignored, 0, terms), reduction, _total(weights))


@lowers("cross_entropy", roles="viw")
def _cross_entropy(
    call: Call,
    x: Value,
    target: Value,
    weight: Value | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Value:
    axis = _class_axis(x)
    logs, classes = call("LogSoftmax", x, axis=axis), x.shape[axis]
    weighted = logs if weight is None else logs * weight.reshape([classes, *[1] * (len(x.shape) - 2)])
    if target.dtype in FLOATS and target.shape == x.shape:
        shares = target.to(x.dtype) * (1 - label_smoothing) + label_smoothing / classes
        terms = -call("Where", call("Equal", shares, 0), 0, shares * weighted).reduce("Sum", [axis], False)
        return _reduced(terms, reduction, math.prod(x.shape) // classes)
    terms, ignored, weights = _picked(call, logs, axis, target, weight, ignore_index)
    if label_smoothing:
        terms = terms * (1 - label_smoothing) - weighted.reduce("Mean", [axis], False) * label_smoothing
    return _reduced(call("Where", ignored, 0, terms), reduction, _total(weights))


@lowers("cosine_similarity")
def _cosine_similarity(call: Call, a: Value, b: Value, dim: int, eps: float) -> Value:
    def direction(x: Value, other: Value) -> Value:
        x = call("Expand", x, list(other.shape))
        return x / call("Max", call("Sqrt", (x * x).reduce("Sum", [dim])), eps)

    return (direction(a, b) * direction(b, a)).reduce("Sum", [dim], keep=False)

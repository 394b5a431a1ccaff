"""Losses."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from amp.export.onnx.graph import INT64, Value
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.support.dtypes import FLOATS


def _floored_log(builder: Builder, x: Value) -> Value:
    """Return `log(x)`, but at least -100, as binary cross-entropy does."""
    return builder("Max", builder("Log", x), -100)


def _smooth_l1(builder: Builder, x: Value, t: Value, beta: Value) -> Value:
    error = abs(x - t)
    return builder("Where", error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


_TERMS: dict[str, Callable[..., Value]] = {
    "mse_loss": lambda builder, x, t: builder("Pow", x - t, 2),
    "l1_loss": lambda builder, x, t: abs(x - t),
    "smooth_l1": _smooth_l1,
    "kl_div": lambda builder, x, t: builder("Where", builder("Equal", t, 0), 0, t * (builder("Log", t) - x)),
    "kl_div_log_target": lambda builder, x, t: builder("Exp", t) * (t - x),
    "bce": lambda builder, x, t: (t - 1) * _floored_log(builder, 1 - x) - t * _floored_log(builder, x),
    "bce_with_logits": lambda builder, x, t, positive: (
        (1 - t) * builder("Softplus", x) + positive * t * builder("Softplus", -x)
    ),
}


def _total(x: Value) -> Value:
    return x.reshape([-1]).reduce("Sum", [0], keep=False)


def _reduce_loss(terms: Value, reduction: str, count: Any) -> Value:
    if reduction == "none":
        return terms
    return _total(terms) if reduction == "sum" else _total(terms) / count


@lowers("mse_loss", "l1_loss", "smooth_l1", "kl_div", "bce", "bce_with_logits", roles="vt")
def _pointwise_loss(
    builder: Builder,
    x: Value,
    target: Value,
    weight: Value | None,
    *settings: Value,
    rule: str,
    reduction: str,
) -> Value:
    terms = _TERMS[rule](builder, x, target, *settings)
    count = math.prod(x.shape[:1] if reduction == "batchmean" else x.shape)
    return _reduce_loss(terms if weight is None else terms * weight, reduction, count)


def _class_axis(x: Value) -> int:
    return min(1, len(x.shape) - 1)


def _label_losses(
    builder: Builder, logs: Value, axis: int, target: Value, weight: Value | None, ignore_index: int
) -> tuple[Value, Value, Value]:
    """Return each row's loss, whether the row is ignored, and its weight."""
    ignored = builder("Equal", target.to(INT64), ignore_index)
    labels = builder("Where", ignored, 0, target.to(INT64))
    own = builder.graph.constant(1, logs.dtype) if weight is None else builder("Gather", weight, labels)
    chosen = builder("GatherElements", logs, builder("Unsqueeze", labels, [axis]), axis=axis)
    return -builder("Squeeze", chosen, [axis]) * own, ignored, builder("Where", ignored, 0, own)


@lowers("nll_loss", roles="vit")
def _nll_loss(
    builder: Builder, x: Value, target: Value, weight: Value | None, ignore_index: int, reduction: str
) -> Value:
    terms, ignored, weights = _label_losses(builder, x, _class_axis(x), target, weight, ignore_index)
    return _reduce_loss(builder("Where", ignored, 0, terms), reduction, _total(weights))


@lowers("cross_entropy", roles="vlt")
def _cross_entropy(
    builder: Builder,
    x: Value,
    target: Value,
    weight: Value | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Value:
    axis = _class_axis(x)
    logs = builder("LogSoftmax", x, axis=axis)
    classes = x.shape[axis]
    weighted = logs if weight is None else logs * weight.reshape([classes, *[1] * (len(x.shape) - 2)])
    if target.dtype in FLOATS and target.shape == x.shape:
        shares = target.to(x.dtype) * (1 - label_smoothing) + label_smoothing / classes
        terms = -builder("Where", builder("Equal", shares, 0), 0, shares * weighted).reduce(
            "Sum", [axis], False
        )
        return _reduce_loss(terms, reduction, math.prod(x.shape) // classes)
    terms, ignored, weights = _label_losses(builder, logs, axis, target, weight, ignore_index)
    if label_smoothing:
        terms = terms * (1 - label_smoothing) - weighted.reduce("Mean", [axis], False) * label_smoothing
    return _reduce_loss(builder("Where", ignored, 0, terms), reduction, _total(weights))


@lowers("cosine_similarity")
def _cosine_similarity(builder: Builder, a: Value, b: Value, dim: int, eps: float) -> Value:
    def direction(x: Value, other: Value) -> Value:
        x = builder("Expand", x, list(other.shape))
        return x / builder("Max", builder("Sqrt", (x * x).reduce("Sum", [dim])), eps)

    return (direction(a, b) * direction(b, a)).reduce("Sum", [dim], keep=False)

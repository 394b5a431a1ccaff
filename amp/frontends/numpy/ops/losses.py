"""Losses. Each is one op: its terms stay in fp32, and only the reduced result is rounded."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import Op, op
from amp.frontends.numpy.ops.common import (
    Result,
    array_like,
    axis_of,
    checked_indices,
    numpy_op,
    rounded,
    wide,
    widened,
)
from amp.frontends.numpy.ops.pointwise import apply_rule
from amp.support.dtypes import FLOATS, Array
from amp.support.messages import unknown


def _checked(reduction: str, *more: str) -> str:
    if reduction not in (choices := ("mean", "sum", "none", *more)):
        raise unknown("reduction", reduction, choices)
    return reduction


def _reduced(call: Call, terms: Any, reduction: str, count: float) -> tuple[Array, float]:
    """The loss, and what its gradient is divided by on the way back to each term."""
    if reduction == "none":
        return rounded(terms, call.dtype), 1.0
    divisor = 1.0 if reduction == "sum" else float(count)
    return kernels.elementwise(
        "div", call.dtype, kernels.reduce_all("sum", np.asarray(terms)), divisor
    ), divisor


def _pointwise_loss(name: str) -> Op:
    def define(
        call: Call, x: Array, target: Array, weight: Array | None, *settings: Any, rule: str, reduction: str
    ) -> Result:
        if x.shape != target.shape:
            raise ValueError(
                f"{name} got an input of shape {x.shape} and a target of {target.shape}; make them equal"
            )
        for factor in (weight, *settings):
            if isinstance(factor, np.ndarray) and kernels.broadcast_shape(x.shape, factor.shape) != x.shape:
                raise ValueError(f"{name} got a weight of shape {factor.shape} for an input of {x.shape}")
        if (
            rule == "bce"
            and x.size
            and (kernels.reduce_all("min", x) < 0 or kernels.reduce_all("max", x) > 1)
        ):
            raise ValueError(
                "binary_cross_entropy takes probabilities from 0 to 1; for logits use its _with_logits form"
            )
        dtype = wide(call.dtype)
        terms, backward = apply_rule(
            rule, replace(call, dtype=dtype, needs=call.needs[:2]), x, target, *settings
        )
        if weight is not None:
            terms = kernels.elementwise("mul", dtype, terms, weight)
        loss, divisor = _reduced(
            call, terms, reduction, len(x) if reduction == "batchmean" and x.ndim else x.size
        )
        shape = x.shape

        def gradients(gradient: Array) -> Any:
            assert backward is not None
            share = kernels.elementwise("div", dtype, gradient, divisor or 1.0)
            return backward(
                np.broadcast_to(
                    share if weight is None else kernels.elementwise("mul", dtype, share, weight), shape
                )
            )

        return loss, gradients

    return Op(name, define, "vww")


_mse, _l1, _smooth_l1, _kl_div, _bce, _bce_with_logits = map(
    _pointwise_loss, ("mse_loss", "l1_loss", "smooth_l1", "kl_div", "bce", "bce_with_logits")
)


def _run(
    loss: Op, x: Any, target: Any, reduction: str, *settings: Any, weight: Any = None, rule: str = ""
) -> Any:
    extra = ("batchmean",) if loss is _kl_div else ()
    return loss(
        array_like(x),
        array_like(target),
        weight,
        *settings,
        rule=rule or loss.name,
        reduction=_checked(reduction, *extra),
    )


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _run(_mse, input, target, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _run(_l1, input, target, reduction)


def smooth_l1_loss(input: Any, target: Any, reduction: str = "mean", beta: float = 1.0) -> Any:
    if beta < 0:
        raise ValueError(f"beta must be at least 0, not {beta!r}")
    return _run(_smooth_l1, input, target, reduction, float(beta))


def kl_div(input: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Any:
    return _run(_kl_div, input, target, reduction, rule="kl_div_log_target" if log_target else "")


def binary_cross_entropy(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Any:
    return _run(_bce, input, target, reduction, weight=weight)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    return _run(
        _bce_with_logits, input, target, reduction, 1.0 if pos_weight is None else pos_weight, weight=weight
    )


def _classes_last(name: str, x: Array, weight: Array | None) -> Array:
    classes = x.shape[min(1, x.ndim - 1)] if x.ndim else 0
    if not classes or (weight is not None and np.shape(weight) != (classes,)):
        raise ValueError(
            f"{name} needs an input of shape (batch, classes, ...) and one weight per class, not {x.shape} "
            f"and {getattr(weight, 'shape', None)}"
        )
    return x if x.ndim <= 2 else np.moveaxis(x, 1, -1)


def _classes_second(x: Array) -> Array:
    return x if x.ndim <= 2 else np.moveaxis(x, -1, 1)


def _labelled(
    rows: Array, target: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array, Array]:
    """Labels in range, which of them count, and each row's weight."""
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"labels of shape {target.shape} do not fit an input of shape {_classes_second(rows).shape}; "
            "the classes must be on axis 1, so flatten a sequence with .reshape(-1, classes). "
            "One-hot targets must be floats"
        )
    counts = target != ignore_index
    labels = checked_indices(np.where(counts, target, 0), rows.shape[-1], "label")
    return (
        labels,
        counts,
        np.asarray(counts * (wide(rows.dtype).type(1) if weight is None else widened(weight)[labels])),
    )


def _picked(rows: Array, labels: Array) -> Any:
    return widened(np.take_along_axis(rows, labels[..., None], -1)[..., 0])


@op("nll_loss", "viw")
def _nll_loss(
    call: Call, x: Array, target: Array, weight: Array | None, ignore_index: int, reduction: str
) -> Result:
    rows = _classes_last("nll_loss", x, weight)
    labels, counts, weights = _labelled(rows, target, weight, ignore_index)
    with np.errstate(all="ignore"):
        loss, divisor = _reduced(
            call, np.where(counts, -_picked(rows, labels) * weights, 0), reduction, weights.sum()
        )
    shape, dtype = rows.shape, x.dtype

    def backward(gradient: Array) -> tuple[Array]:
        out = np.zeros(shape, dtype)
        with np.errstate(all="ignore"):
            np.put_along_axis(
                out,
                labels[..., None],
                rounded(widened(gradient) * -weights / (divisor or 1), dtype)[..., None],
                -1,
            )
        return (_classes_second(out),)

    return loss, backward


def nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    return _nll_loss(
        input, array_like(target), weight, ignore_index=ignore_index, reduction=_checked(reduction)
    )


def _against_distribution(
    call: Call, rows: Array, shares: Array, slope: Any, reduction: str, count: float
) -> Result:
    """Cross-entropy with a weight for every class of every row. `slope` is that weight's derivative by the
    target."""
    dtype = wide(call.dtype)
    terms = -np.where(shares == 0, 0, shares * kernels.softmax(rows, dtype, True)).sum(-1)
    loss, divisor = _reduced(call, terms, reduction, count)

    def backward(gradient: Array) -> tuple[Array, Array | None]:
        logs = kernels.softmax(rows, dtype, True)
        with np.errstate(all="ignore"):
            share = np.asarray(-widened(gradient) / (divisor or 1))[..., None]
            by_x = kernels.softmax_backward(logs, (share * shares).astype(dtype), rows.dtype, True)
            return _classes_second(by_x), _classes_second(share * logs * slope) if call.needs[1] else None

    return loss, backward


@op("cross_entropy", "viw")
def _cross_entropy(
    call: Call,
    x: Array,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Result:
    rows = _classes_last("cross_entropy", x, weight)
    classes, class_weights = rows.shape[-1], 1 if weight is None else widened(weight)
    with np.errstate(all="ignore"):
        if target.dtype in FLOATS and target.shape == x.shape:
            given = (
                widened(_classes_last("cross_entropy", target, None)) * (1 - label_smoothing)
                + label_smoothing / classes
            )
            slope = class_weights * (1 - label_smoothing)
            return _against_distribution(
                call, rows, given * class_weights, slope, reduction, math.prod(rows.shape[:-1])
            )
        labels, counts, weights = _labelled(rows, target, weight, ignore_index)
        if label_smoothing:
            given = (
                np.where(np.arange(classes) == labels[..., None], 1 - label_smoothing, 0)
                + label_smoothing / classes
            )
            shares = (given * class_weights * counts[..., None]).astype(weights.dtype)
            return _against_distribution(call, rows, shares, 0, reduction, weights.sum())
        statistics = kernels.softmax_statistics(rows)
        terms = np.where(counts, (statistics[0] - _picked(rows, labels) + statistics[1]) * weights, 0)
        loss, divisor = _reduced(call, terms, reduction, weights.sum())

    def backward(gradient: Array) -> tuple[Array]:
        with np.errstate(all="ignore"):
            factors = np.asarray(widened(gradient) * (weights / (divisor or 1)))
        return (
            _classes_second(kernels.cross_entropy_backward(rows, statistics, labels, factors, rows.dtype)),
        )

    return loss, backward


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Of logits against class labels, or against probabilities of the logits' shape."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    options = {
        "ignore_index": ignore_index,
        "reduction": _checked(reduction),
        "label_smoothing": label_smoothing,
    }
    return _cross_entropy(input, array_like(target), weight, **options)


def _directions(a: Array, b: Array, dim: int, eps: float) -> list[tuple[Array, Array]]:
    lengths = [
        (x, np.maximum(np.sqrt(np.square(x).sum(dim, keepdims=True)), eps)) for x in np.broadcast_arrays(a, b)
    ]
    return [(x / length, length) for x, length in lengths]


def _cosine(a: Array, b: Array, dim: int, eps: float) -> Any:
    (first, _), (second, _) = _directions(a, b, dim, eps)
    return (first * second).sum(dim)


def _cosine_backward(gradient: Array, a: Array, b: Array, dim: int, eps: float) -> list[Any]:
    pair = _directions(a, b, dim, eps)
    cosine, g = (pair[0][0] * pair[1][0]).sum(dim, keepdims=True), np.expand_dims(gradient, dim)
    return [
        g * (other - own * cosine * (length > eps)) / length
        for (own, length), (other, _) in (pair, pair[::-1])
    ]


_cosine_similarity = numpy_op("cosine_similarity", _cosine, _cosine_backward)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    x1, x2 = array_like(x1), array_like(x2)
    full = np.broadcast_to(0, kernels.broadcast_shape(x1.shape, x2.shape))
    return _cosine_similarity(x1, x2, dim=axis_of(full, dim), eps=eps)

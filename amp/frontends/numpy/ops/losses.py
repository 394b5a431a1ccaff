"""Losses. Each is one op: its terms stay in fp32, and only the reduced result is rounded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.formats.records import OpPrecision
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import NumpyOp, op
from amp.frontends.numpy.ops.common import Result, array_like, axis_of, op_from_functions, run_primitive
from amp.frontends.numpy.tape import Saving
from amp.primitives.base import Request, rounded, wide, widened
from amp.primitives.losses import CrossEntropy, classes_last, classes_second, labelled, picked, reduced
from amp.primitives.pointwise import Elementwise
from amp.support.dtypes import FLOATS, DType, NDArray
from amp.support.messages import unknown


def _checked_reduction(reduction: str, *more: str) -> str:
    if reduction not in (choices := ("mean", "sum", "none", *more)):
        raise unknown("reduction", reduction, choices)
    return reduction


def _pointwise_loss(name: str) -> NumpyOp:
    """Return a loss op whose terms are an elementwise function of the input and the target."""

    def define(
        call: Call,
        x: NDArray,
        target: NDArray,
        weight: NDArray | None,
        *settings: Any,
        rule: str,
        reduction: str,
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
        request = Request(OpPrecision(dtype), (*call.needs[:2], False))
        terms, saved = Elementwise(rule).forward(request, x, target, *settings)
        if weight is not None:
            terms = kernels.elementwise("mul", dtype, terms, weight)
        count = len(x) if reduction == "batchmean" and x.ndim else x.size
        loss, divisor = reduced(terms, reduction, count, call.dtype)
        shape = x.shape

        def backward(kept: tuple[Any, ...], gradient: NDArray) -> Any:
            share = kernels.elementwise("div", dtype, gradient, divisor)
            if kept[0] is not None:
                share = kernels.elementwise("mul", dtype, share, kept[0])
            return Elementwise(rule).backward(request, kept[1:], np.broadcast_to(share, shape))

        return loss, Saving(backward, (weight, *saved))

    return NumpyOp(name, define, "vt")


_mse, _l1, _smooth_l1, _kl_div, _bce, _bce_with_logits = map(
    _pointwise_loss, ("mse_loss", "l1_loss", "smooth_l1", "kl_div", "bce", "bce_with_logits")
)


def _run_pointwise_loss(
    loss: NumpyOp, x: Any, target: Any, reduction: str, *settings: Any, weight: Any = None, rule: str = ""
) -> Any:
    operands = array_like(x), array_like(target), weight, *settings
    extra = ("batchmean",) if loss is _kl_div else ()
    return loss(*operands, rule=rule or loss.name, reduction=_checked_reduction(reduction, *extra))


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    """Return `(input - target) ** 2`, reduced by "mean", "sum" or "none"."""
    return _run_pointwise_loss(_mse, input, target, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    """Return `abs(input - target)`, reduced by "mean", "sum" or "none"."""
    return _run_pointwise_loss(_l1, input, target, reduction)


def smooth_l1_loss(input: Any, target: Any, reduction: str = "mean", beta: float = 1.0) -> Any:
    """Return a loss that is quadratic in differences below `beta`, and linear in larger ones."""
    if beta < 0:
        raise ValueError(f"beta must be at least 0, not {beta!r}")
    return _run_pointwise_loss(_smooth_l1, input, target, reduction, float(beta))


def kl_div(input: Any, target: Any, reduction: str = "mean", log_target: bool = False) -> Any:
    """Return `target * (log(target) - input)`, where `input` holds log-probabilities."""
    return _run_pointwise_loss(
        _kl_div, input, target, reduction, rule="kl_div_log_target" if log_target else ""
    )


def binary_cross_entropy(input: Any, target: Any, weight: Any = None, reduction: str = "mean") -> Any:
    """Return the cross-entropy of probabilities against targets from 0 to 1."""
    return _run_pointwise_loss(_bce, input, target, reduction, weight=weight)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """Return `binary_cross_entropy` of `sigmoid(input)`, computed without overflow."""
    return _run_pointwise_loss(
        _bce_with_logits, input, target, reduction, 1.0 if pos_weight is None else pos_weight, weight=weight
    )


@op("nll_loss", "vit")
def _nll_loss(
    call: Call, x: NDArray, target: NDArray, weight: NDArray | None, ignore_index: int, reduction: str
) -> Result:
    rows = classes_last("nll_loss", x, weight)
    labels, counts, weights = labelled(rows, target, weight, ignore_index)
    with np.errstate(all="ignore"):
        terms = np.where(counts, -picked(rows, labels) * weights, 0)
        loss, divisor = reduced(terms, reduction, weights.sum(), call.dtype)
    shape, dtype = rows.shape, x.dtype

    def backward(saved: Sequence[NDArray], gradient: NDArray) -> tuple[NDArray]:
        labels, weights = saved
        out = np.zeros(shape, dtype)
        with np.errstate(all="ignore"):
            slopes = rounded(widened(gradient) * -weights / divisor, dtype)
        np.put_along_axis(out, labels[..., None], slopes[..., None], -1)
        return (classes_second(out),)

    return loss, Saving(backward, (labels, weights))


def nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    """Return minus the log-probability that `input` gives each class label of `target`."""
    return _nll_loss(
        input, array_like(target), weight, ignore_index=ignore_index, reduction=_checked_reduction(reduction)
    )


def _soft_cross_entropy(
    call: Call, rows: NDArray, shares: NDArray, slope: Any, target_dtype: DType, reduction: str, count: float
) -> Result:
    """Compute cross-entropy with a weight, `shares`, for every class of every row.

    `slope` is that weight's derivative with respect to the target."""
    dtype = wide(call.dtype)
    terms = -np.where(shares == 0, 0, shares * kernels.softmax(rows, dtype, True)).sum(-1)
    loss, divisor = reduced(terms, reduction, count, call.dtype)

    def backward(saved: Sequence[Any], gradient: NDArray) -> tuple[NDArray, NDArray | None]:
        rows, shares, slope = saved
        logs = kernels.softmax(rows, dtype, True)
        with np.errstate(all="ignore"):
            share = np.asarray(-widened(gradient) / divisor)[..., None]
            by_x = kernels.softmax_backward(logs, (share * shares).astype(dtype), rows.dtype, True)
            by_target = classes_second(rounded(share * logs * slope, target_dtype)) if call.needs[1] else None
            return classes_second(by_x), by_target

    return loss, Saving(backward, (rows, shares, slope))


@op("cross_entropy", "vlt")
def _cross_entropy(
    call: Call,
    x: NDArray,
    target: NDArray,
    weight: NDArray | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Result:
    is_distribution = target.dtype in FLOATS and target.shape == x.shape
    if not (is_distribution or label_smoothing):
        return run_primitive(CrossEntropy(ignore_index, reduction), call, x, target, weight)
    rows = classes_last("cross_entropy", x, weight)
    classes = rows.shape[-1]
    class_weights = 1 if weight is None else widened(weight)
    kept, spread = 1 - label_smoothing, label_smoothing / classes
    with np.errstate(all="ignore"):
        if is_distribution:
            shares = (widened(classes_last("cross_entropy", target)) * kept + spread) * class_weights
            count = math.prod(rows.shape[:-1])
            return _soft_cross_entropy(
                call, rows, shares, class_weights * kept, target.dtype, reduction, count
            )
        labels, counts, weights = labelled(rows, target, weight, ignore_index)
        given = np.where(np.arange(classes) == labels[..., None], kept, 0) + spread
        shares = (given * class_weights * counts[..., None]).astype(weights.dtype)
        return _soft_cross_entropy(call, rows, shares, 0, x.dtype, reduction, weights.sum())


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Return the cross-entropy of logits against class labels, or against probabilities of their shape."""
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    options = {
        "ignore_index": ignore_index,
        "reduction": _checked_reduction(reduction),
        "label_smoothing": label_smoothing,
    }
    return _cross_entropy(input, array_like(target), weight, **options)


def _unit_vectors(a: NDArray, b: NDArray, dim: int, eps: float) -> list[tuple[NDArray, NDArray]]:
    """Return `a` and `b` broadcast and normalised along `dim`, each with its norm."""
    lengths = [
        (x, np.maximum(np.sqrt(np.square(x).sum(dim, keepdims=True)), eps)) for x in np.broadcast_arrays(a, b)
    ]
    return [(x / length, length) for x, length in lengths]


def _cosine(a: NDArray, b: NDArray, dim: int, eps: float) -> Any:
    (first, _), (second, _) = _unit_vectors(a, b, dim, eps)
    return (first * second).sum(dim)


def _cosine_backward(gradient: NDArray, a: NDArray, b: NDArray, dim: int, eps: float) -> list[Any]:
    pair = _unit_vectors(a, b, dim, eps)
    cosine = (pair[0][0] * pair[1][0]).sum(dim, keepdims=True)
    g = np.expand_dims(gradient, dim)
    return [
        g * (other - own * cosine * (length > eps)) / length
        for (own, length), (other, _) in (pair, pair[::-1])
    ]


_cosine_similarity = op_from_functions("cosine_similarity", _cosine, _cosine_backward)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    """Return the cosine of the angle between the vectors along `dim`. `eps` is the least norm."""
    x1, x2 = array_like(x1), array_like(x2)
    full = np.broadcast_to(0, kernels.broadcast_shape(x1.shape, x2.shape))
    return _cosine_similarity(x1, x2, dim=axis_of(full, dim), eps=eps)

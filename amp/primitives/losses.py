"""Losses over classes. The terms stay in fp32, and only the reduced result is rounded."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.primitives.base import Gradients, Request, Saved, ShapeError, checked_indices, rounded, wide, widened
from amp.support.dtypes import FLOAT32, DType, NDArray

_ONE = np.ones((), FLOAT32)


def reduced(terms: Any, reduction: str, count: float, dtype: DType) -> tuple[NDArray, float]:
    """Return the loss, and what its gradient is divided by on the way back to each term."""
    if reduction == "none":
        return rounded(terms, dtype), 1.0
    divisor = 1.0 if reduction == "sum" else float(count)
    total = kernels.reduce_all("sum", np.asarray(terms))
    return kernels.elementwise("div", dtype, total, divisor), divisor or 1.0


def classes_last(name: str, x: NDArray, weight: NDArray | None = None) -> NDArray:
    """Check the input's and the weights' shapes, and return the input with its class axis moved last."""
    classes = x.shape[min(1, x.ndim - 1)] if x.ndim else 0
    if not classes or (weight is not None and np.shape(weight) != (classes,)):
        raise ShapeError(
            f"{name} needs an input of shape (batch, classes, ...) and one weight per class, not {x.shape} "
            f"and {getattr(weight, 'shape', None)}"
        )
    return x if x.ndim <= 2 else np.moveaxis(x, 1, -1)


def classes_second(x: NDArray) -> NDArray:
    return x if x.ndim <= 2 else np.moveaxis(x, -1, 1)


def _require_label_per_row(rows: NDArray, target: NDArray) -> None:
    if target.shape != rows.shape[:-1]:
        raise ShapeError(
            f"labels of shape {target.shape} do not fit an input of shape {classes_second(rows).shape}; "
            "the classes must be on axis 1, so flatten a sequence with .reshape(-1, classes). "
            "One-hot targets must be floats"
        )


def labelled(
    rows: NDArray, target: NDArray, weight: NDArray | None, ignore_index: int
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the labels, checked to be in range, which of them count, and each row's weight."""
    _require_label_per_row(rows, target)
    counts = target != ignore_index
    labels = checked_indices(np.where(counts, target, 0), rows.shape[-1], "label")
    weights = wide(rows.dtype).type(1) if weight is None else widened(weight)[labels]
    return labels, counts, np.asarray(counts * weights)


def picked(rows: NDArray, labels: NDArray) -> Any:
    """Return each row's value at its label, in at least fp32."""
    return widened(np.take_along_axis(rows, labels[..., None], -1)[..., 0])


class CrossEntropy(NamedTuple):
    """Cross-entropy of logits against class labels.

    It saves the logits as they came, and no probabilities."""

    ignore_index: int
    reduction: str

    def forward(
        self, request: Request, x: NDArray, target: NDArray, weight: NDArray | None
    ) -> tuple[NDArray, Saved]:
        rows = classes_last("cross_entropy", x, weight)
        _require_label_per_row(rows, target)
        if target.dtype != np.int64:
            labels, counts, _ = labelled(rows, target, weight, self.ignore_index)
            target = np.where(counts, labels, self.ignore_index)
        try:
            terms, statistics = kernels.cross_entropy(rows, target.reshape(-1), weight, self.ignore_index)
        except IndexError:
            labelled(rows, target, weight, self.ignore_index)  # which names the label
            raise
        dtype = request.precision.result
        divisor = kernels.reduce_all("sum", statistics[0]) if self.reduction == "mean" else None
        total = terms if self.reduction == "none" else kernels.reduce_all("sum", terms)
        loss = rounded(total, dtype) if divisor is None else kernels.elementwise("div", dtype, total, divisor)
        return loss, (x, statistics, divisor)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        x, statistics, divisor = saved
        rows = classes_last("cross_entropy", x)
        by_rows = kernels.cross_entropy_backward(
            rows, statistics, gradient, _ONE if divisor is None else divisor
        )
        return (classes_second(by_rows),)

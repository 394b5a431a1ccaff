"""Gradient clipping."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.storage import as_array
from amp.frontends.numpy.tensor import Tensor
from amp.support.dtypes import FLOAT32, widest
from amp.support.nests import leaves

__all__ = ["clip_grad_norm_"]


def clip_grad_norm_(
    parameters: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm they had.

    Under a scaler, call `unscale_` first. Gradients with an inf or NaN are left for it to skip.
    """
    if not max_norm >= 0 or not norm_type > 0:
        raise ValueError(
            f"max_norm must be at least 0 and norm_type positive, not {max_norm!r} and {norm_type!r}"
        )
    parameters = list(leaves(parameters))
    gradients = list(
        {id(each.grad): as_array(each.grad) for each in parameters if each.grad is not None}.values()
    )
    with np.errstate(over="ignore"):
        norms = [_norm(gradient, norm_type) for gradient in gradients if gradient.size]
        total = float(np.linalg.norm([0.0, *norms], norm_type))
        result = Tensor(np.asarray(total, widest({FLOAT32, *(gradient.dtype for gradient in gradients)})))
    if not math.isfinite(total):
        if error_if_nonfinite:
            raise RuntimeError(
                f"the gradients' norm is {total}; pass error_if_nonfinite=False to let the scaler skip"
            )
    elif total + 1e-6 > max_norm:
        kernels.scale_in_place(gradients, max_norm / (total + 1e-6))
    return result


def _norm(gradient: Any, order: float) -> float:
    """Return one gradient's norm, in float64 if fp32 would overflow."""
    norm = float(np.sqrt(kernels.reduce_all("sum_of_squares", gradient))) if order == 2 else math.inf
    if math.isinf(norm):  # another order, or finite values whose squares overflow fp32
        return float(np.linalg.norm(gradient.astype(float).ravel(), order))
    return norm

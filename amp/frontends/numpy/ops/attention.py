"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import random
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Result, wide, widened
from amp.frontends.numpy.ops.pointwise import drop, require_probability
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, Array


def _additive(mask: Array | None, scores: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    if mask.dtype != np.bool_ and mask.dtype not in FLOATS:
        raise TypeError(f"attn_mask must be boolean (True attends) or a float to add, not {mask.dtype}")
    if kernels.broadcast_shape(mask.shape, scores) != scores:
        raise ValueError(f"attn_mask of shape {mask.shape} does not broadcast to the scores, {scores}")
    return mask if mask.dtype in FLOATS else np.where(mask, FLOAT32.type(0), FLOAT32.type(-np.inf))


def _four_axes(x: Array, batch: tuple[int, ...]) -> Array:
    if x.shape[:-2] != batch:
        x = np.broadcast_to(x, (*batch, *x.shape[-2:]))
    return (
        x
        if x.ndim == 4
        else kernels.reshape(x, (math.prod(batch[:-1]), math.prod(batch[-1:]), *x.shape[-2:]))
    )


def _fused(
    call: Call,
    operands: tuple[Array, ...],
    mask: Array | None,
    scores: tuple[int, ...],
    causal: bool,
    scale: float,
) -> Result:
    batch = scores[:-2]

    def run(gradient: Array | None) -> list[Array]:
        added = _additive(mask, scores)
        if added is not None:
            added = _four_axes(
                np.broadcast_to(added if added.dtype != FLOAT64 else added.astype(FLOAT32), scores), batch
            )
        q, k, v = (_four_axes(x, batch) for x in operands)
        results = kernels.attention(q, k, v, added, causal, scale, call.dtype, call.arithmetic, gradient)
        return [x.reshape(*batch, *x.shape[2:]) for x in results]

    def backward(gradient: Array) -> list[Array]:
        pairs = zip(run(_four_axes(gradient, batch)), operands, strict=True)
        return [g if g.shape == x.shape else kernels.sum_to(g, x.shape, x.dtype) for g, x in pairs]

    return run(None)[0], backward


def _unfused(
    call: Call,
    operands: tuple[Array, ...],
    mask: Array | None,
    scores: tuple[int, ...],
    causal: bool,
    scale: float,
    p: float,
) -> Result:
    """With the whole score matrix: for dropout, a mask that learns, float64 and empty shapes."""
    (q, k, v), dtype, key = operands, wide(call.dtype), random.next_key() if p else 0

    def product(a: Array, b: Array) -> Array:
        return kernels.matmul(a, b, dtype, arithmetic=call.arithmetic)

    def probabilities() -> Array:
        logits = product(q, k.mT) * scale
        if (added := _additive(mask, scores)) is not None:
            logits = logits + widened(added).astype(dtype, copy=False)
        if causal:
            logits = np.where(np.tri(*scores[-2:], dtype=np.bool_), logits, -np.inf)
        logits = np.broadcast_to(logits, scores)
        blind = np.isneginf(kernels.reduce("max", logits, (logits.ndim - 1,)))
        if not blind.any():
            return kernels.softmax(logits, dtype, False)
        return np.where(blind, 0, kernels.softmax(np.where(blind, 0, logits), dtype, False))

    def dropped(x: Array) -> Array:
        return drop(x, dtype, p, key) if p else x

    def backward(gradient: Array) -> list[Array]:
        weights = probabilities()
        slopes = kernels.softmax_backward(weights, dropped(product(gradient, v.mT)), dtype, False)
        full = [
            product(slopes, k) * scale,
            product(slopes.mT, q) * scale,
            product(dropped(weights).mT, gradient),
            slopes,
        ]
        targets = (*operands, mask) if mask is not None and call.needs[3] else operands
        return [kernels.sum_to(g, x.shape, x.dtype) for g, x in zip(full, targets, strict=False)]

    return kernels.cast(product(dropped(probabilities()), v), call.dtype), backward


@op("attention", "vvvi")
def _attention(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Result:
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention needs shapes (..., L, E), (..., S, E) and (..., S, V), not "
            f"{q.shape}, {k.shape} and {v.shape}"
        )
    scores = (*kernels.broadcast_shape(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], k.shape[-2])
    factor = 1 / math.sqrt(max(1, q.shape[-1])) if scale is None else float(scale)
    call.flops = 2 * math.prod(scores) * (q.shape[-1] + v.shape[-1])
    if dropout_p or call.needs[3] or call.dtype == FLOAT64 or not (q.size and k.size and v.size):
        return _unfused(call, (q, k, v), mask, scores, is_causal, factor, dropout_p)
    return _fused(call, (q, k, v), mask, scores, is_causal, factor)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. Scores and probabilities stay in fp32."""
    return _attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p=require_probability(dropout_p),
        is_causal=bool(is_causal),
        scale=scale,
    )

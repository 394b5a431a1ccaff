"""Scaled dot-product attention."""

from __future__ import annotations

from typing import Any

from amp.frontends.numpy import random
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Result, run_primitive
from amp.frontends.numpy.ops.pointwise import require_probability
from amp.primitives.attention import Attention
from amp.support.dtypes import NDArray


@op("attention", "vvvk")
def _attention(
    call: Call,
    q: NDArray,
    k: NDArray,
    v: NDArray,
    mask: NDArray | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Result:
    key = random.next_key() if dropout_p else 0
    attention = Attention(is_causal, None if scale is None else float(scale), dropout_p, key)
    return run_primitive(attention, call, q, k, v, mask)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    """Return `softmax(query @ key.mT * scale + attn_mask) @ value`. Scores and probabilities stay in fp32."""
    return _attention(
        query,
        key,
        value,
        attn_mask,
        dropout_p=require_probability(dropout_p),
        is_causal=bool(is_causal),
        scale=scale,
    )

"""Scaled dot-product attention. Scores and probabilities stay in fp32, and backward computes them again."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from amp import kernels
from amp.primitives.base import Gradients, Request, Saved, ShapeError, broadcast, wide, widened
from amp.primitives.pointwise import DropoutPrimitive
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, DType, NDArray

Shape = tuple[int, ...]


def _summed(gradient: NDArray, shape: Shape, dtype: DType) -> NDArray:
    fits = (gradient.shape, gradient.dtype) == (shape, dtype)
    return gradient if fits else kernels.sum_to(gradient, shape, dtype)


class Attention(NamedTuple):
    """Scaled dot-product attention. `mask` is added to the scores, or says which keys attend.

    Dropout follows `key`, or `kept_bits`: a bit a score, from each byte's lowest, and four bytes more."""

    causal: bool
    scale: float | None
    p: float = 0.0
    key: int = 0
    grouped: bool = False  # whether runs of query heads share a head of k and v
    # Of the result's axes in memory. Merging the heads of this one copies nothing.
    order: Shape = (0, 2, 1, 3)

    def scores_shape(self, q: Shape, k: Shape, v: Shape) -> Shape:
        """Check the operands' shapes, and return the shape of the scores."""
        if min(len(q), len(k), len(v)) < 2 + self.grouped or q[-1] != k[-1] or k[-2] != v[-2]:
            raise ShapeError(
                f"attention needs shapes (..., L, E), (..., S, E) and (..., S, V), not {q}, {k} and {v}"
            )
        if not self.grouped:
            return (*broadcast(q[:-2], k[:-2], v[:-2]), q[-2], k[-2])
        if q[-3] % k[-3] or q[-3] % v[-3]:
            raise ShapeError(f"{q[-3]} query heads cannot share {k[-3]} of keys and {v[-3]} of values evenly")
        return (*broadcast(q[:-3], k[:-3], v[:-3]), *q[-3:-1], k[-2])

    def _scale(self, q: NDArray) -> float:
        return 1 / math.sqrt(max(1, q.shape[-1])) if self.scale is None else self.scale

    def forward(
        self,
        request: Request,
        q: NDArray,
        k: NDArray,
        v: NDArray,
        mask: NDArray | None,
        kept_bits: NDArray | None = None,
    ) -> tuple[NDArray, Saved]:
        saved = self.saved(request, q, k, v, mask, kept_bits)
        scores = saved[-1]
        if mask is not None and mask.dtype != np.bool_ and mask.dtype not in FLOATS:
            raise TypeError(f"attn_mask must be boolean (True attends) or a float to add, not {mask.dtype}")
        if mask is not None and broadcast(mask.shape, scores) != scores:
            raise ShapeError(f"attn_mask of shape {mask.shape} does not broadcast to the scores, {scores}")
        return self._run(request, saved, None)[0], saved

    def saved(
        self,
        request: Request,
        q: NDArray,
        k: NDArray,
        v: NDArray,
        mask: NDArray | None,
        kept_bits: NDArray | None = None,
    ) -> Saved:
        return q, k, v, mask, kept_bits, self.scores_shape(q.shape, k.shape, v.shape)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        dtype = request.precision.result
        q, k, v, mask = saved[:4]
        by_q, by_k, by_v, *by_mask = self._run(request, saved, gradient)
        gradients = [
            _summed(by_q, q.shape, dtype),
            self._shared(by_k, k, dtype),
            self._shared(by_v, v, dtype),
        ]
        return [*gradients, _summed(by_mask[0], mask.shape, mask.dtype)] if request.needs[3] else gradients

    def _shared(self, gradient: NDArray, x: NDArray, dtype: DType) -> NDArray:
        """Return the gradient of `x`, summed over the query heads that share one of its heads."""
        if not self.grouped or gradient.shape == x.shape:
            return _summed(gradient, x.shape, dtype)
        by_group = gradient.reshape(*gradient.shape[:-3], x.shape[-3], -1, *gradient.shape[-2:])
        return _summed(by_group, x[..., None, :, :].shape, dtype).reshape(x.shape)

    def _run(self, request: Request, saved: Saved, gradient: NDArray | None) -> list[NDArray]:
        """Return the result, or the gradients before they are summed over what was broadcast or shared."""
        *operands, mask, kept_bits, scores = saved
        dtype, operand_format, gradient_format = request.precision
        if dtype == FLOAT64 or not all(x.size for x in operands):
            return self._in_numpy(request, saved, gradient)
        batch = scores[:-2]
        q, k, v = (
            kernels.two_batch_axes(x, (*batch[:-1], x.shape[-3]) if self.grouped else batch) for x in operands
        )
        if mask is not None:
            mask = kernels.two_batch_axes(
                np.broadcast_to(mask.astype(FLOAT32) if mask.dtype == FLOAT64 else mask, scores), batch
            )
        results = kernels.attention(
            *(q, k, v, mask, self.causal, self._scale(q), dtype, (operand_format, gradient_format)),
            None if gradient is None else kernels.two_batch_axes(gradient, batch),
            dropout=(self.p, self.key if kept_bits is None else kernels.contiguous(kept_bits)),
            order=self.order,
            sums_outside=[x.shape[:-2] != batch for x in operands],
            mask_learns=gradient is not None and request.needs[3],
        )
        return [x.reshape(*batch, *x.shape[2:]) for x in results]

    def _in_numpy(self, request: Request, saved: Saved, gradient: NDArray | None) -> list[NDArray]:
        """Compute `_run` in NumPy with the whole score matrix, for float64 and for empty shapes."""
        dtype = wide(request.precision.result)
        mask = saved[3]
        scores = saved[5]
        q, k, v = (widened(x).astype(dtype, copy=False) for x in saved[:3])
        dropout = DropoutPrimitive(self.p, self.key)
        scale = self._scale(q)
        with np.errstate(all="ignore"):
            logits = np.broadcast_to(q @ k.mT * scale, scores)
            if mask is not None:
                logits = np.where(mask, logits, -np.inf) if mask.dtype == np.bool_ else logits + widened(mask)
            if self.causal:
                logits = np.where(np.tri(*scores[-2:], dtype=np.bool_), logits, -np.inf)
            blind = np.isneginf(logits.max(-1, keepdims=True, initial=-np.inf))
            weights = np.where(
                blind, 0, kernels.softmax(np.where(blind, 0, logits).astype(dtype), dtype, False)
            )
            dropped = dropout.apply(weights, None, dtype) if self.p else weights
            if gradient is None:
                return [kernels.cast(dropped @ v, request.precision.result)]
            by_weights = widened(gradient) @ v.mT
            slopes = kernels.softmax_backward(
                weights, dropout.apply(by_weights, None, dtype) if self.p else by_weights, dtype, False
            )
            return [slopes @ k * scale, slopes.mT @ q * scale, dropped.mT @ widened(gradient), slopes]

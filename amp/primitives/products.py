"""Matrix products. Packing rounds the operands, so a weight is never cast."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from amp import kernels
from amp.primitives.base import Gradients, Request, Saved, ShapeError, Signature, broadcast, wide
from amp.support.dtypes import DType, NDArray


def _as_rows(x: NDArray) -> NDArray:
    return x if x.ndim == 2 else kernels.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _summed_product(
    a: NDArray, b: NDArray, dtype: DType, formats: tuple[str | None, str | None], target: Signature
) -> NDArray:
    """Return `a @ b`, summed over the axes that the target was broadcast along, and rounded once."""
    if broadcast(a.shape[:-2], b.shape[:-2]) == target.shape[:-2]:
        return kernels.matmul(a, b, dtype, arithmetic=formats, stored=target.dtype)
    parts = kernels.matmul(a, b, dtype, arithmetic=formats, stored=wide(target.dtype), round_result=False)
    return kernels.sum_to(parts, target.shape, dtype)


class MatMul(NamedTuple):
    """`a @ b + bias` with NumPy's broadcasting. The bias, if any, is one row."""

    def forward(
        self, request: Request, a: NDArray, b: NDArray, bias: NDArray | None = None
    ) -> tuple[NDArray, Saved]:
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ShapeError(
                f"matmul cannot multiply shapes {a.shape} and {b.shape}; the inner sizes must match"
            )
        if bias is not None and bias.shape != b.shape[1:][-1:]:
            raise ShapeError(f"a bias of shape {bias.shape} does not fit a matrix of {b.shape}")
        saved = self.saved(request, a, b, bias)
        dtype, operand_format, _ = request.precision
        out = kernels.matmul(
            self._left(a, b.ndim), self._right(b), dtype, bias=bias, arithmetic=operand_format
        )
        if b.ndim <= 2:
            return out.reshape((*a.shape[:-1], *b.shape[1:])), saved
        return out[..., 0, :] if a.ndim == 1 else out, saved

    def saved(self, request: Request, a: NDArray, b: NDArray, bias: NDArray | None = None) -> Saved:
        """Return what backward needs: each factor only if the other has a gradient, and the shapes."""
        left = a.shape if a.ndim > 1 and b.ndim > 2 else (math.prod(a.shape[:-1]), a.shape[-1])
        right = b.shape if b.ndim > 1 else (len(b), 1)
        product = (*broadcast(left[:-2], right[:-2]), left[-2], right[-1])
        factors = a if request.needs[1] else None, b if request.needs[0] else None
        matrices = Signature(left, a.dtype), Signature(right, b.dtype)
        return *factors, a.shape, b.shape, *matrices, product, getattr(bias, "dtype", None)

    @staticmethod
    def _left(a: NDArray, other_ndim: int) -> NDArray:
        """Return `a` as one tall matrix where it can be: that is faster than a batch that shares `b`."""
        return _as_rows(a) if a.ndim == 1 or other_ndim <= 2 else a

    @staticmethod
    def _right(b: NDArray) -> NDArray:
        return b[:, None] if b.ndim == 1 else b

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        a, b, a_shape, b_shape, left, right, shape, bias_dtype = saved
        dtype, operand_format, gradient_format = request.precision
        g = kernels.reshape(gradient, shape)
        by_a = by_b = None
        if request.needs[0]:
            formats = (gradient_format, operand_format)
            by_a = _summed_product(g, self._right(b).mT, dtype, formats, left).reshape(a_shape)
        if request.needs[1]:
            formats = (operand_format, gradient_format)
            by_b = _summed_product(self._left(a, len(b_shape)).mT, g, dtype, formats, right).reshape(b_shape)
        if bias_dtype is None or not request.needs[2]:
            return by_a, by_b
        return by_a, by_b, kernels.bias_gradient(g, dtype, bias_dtype)


class LinearPrimitive(NamedTuple):
    """`x @ weight.T + bias`."""

    def forward(
        self, request: Request, x: NDArray, weight: NDArray, bias: NDArray | None
    ) -> tuple[NDArray, Saved]:
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(
                f"linear got an input of shape {x.shape} for a weight of {weight.shape}; "
                "their last sizes must match"
            )
        if bias is not None and np.shape(bias) != weight.shape[:1]:
            raise ShapeError(
                f"linear got a bias of shape {np.shape(bias)}; "
                f"a weight of {weight.shape} needs {weight.shape[:1]}"
            )
        precision = request.precision
        out = kernels.matmul(
            _as_rows(x),
            weight.T,
            precision.result,
            bias=bias,
            arithmetic=precision.operand,
            result_shape=(*x.shape[:-1], len(weight)),
        )
        return out, self.saved(request, x, weight, bias)

    def saved(self, request: Request, x: NDArray, weight: NDArray, bias: NDArray | None) -> Saved:
        factors = x if request.needs[1] else None, weight if request.needs[0] else None
        return *factors, Signature.of(x), weight.dtype, getattr(bias, "dtype", None)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        x, weight, of_x, weight_dtype, bias_dtype = saved
        dtype, operand_format, gradient_format = request.precision
        g = _as_rows(gradient)
        formats = (gradient_format, operand_format)
        by_x = by_weight = by_bias = None
        if request.needs[0]:
            by_x = kernels.matmul(
                g, weight, dtype, arithmetic=formats, stored=of_x.dtype, result_shape=of_x.shape
            )
        if request.needs[1]:
            by_weight = kernels.matmul(g.T, _as_rows(x), dtype, arithmetic=formats, stored=weight_dtype)
        if request.needs[2]:
            by_bias = kernels.bias_gradient(g, dtype, bias_dtype)
        return by_x, by_weight, by_bias

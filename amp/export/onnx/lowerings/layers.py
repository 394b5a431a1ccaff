"""Matrix products, convolutions, attention and norm layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.export.onnx.graph import BOOL, Value
from amp.export.onnx.lowerings.pointwise import dropout
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.primitives.images import Axes

lowers("matmul", native=True)(lambda builder, a, b: a @ b)
lowers("einsum", native=True)(
    lambda builder, *operands, equation: builder("Einsum", *operands, equation=equation.replace(" ", ""))
)


@lowers("linear", native=True)
def _linear(builder: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if len(x.shape) == 2:
        return builder("Gemm", x, weight, bias, transB=1)
    rows = x.reshape([math.prod(x.shape[:-1]), x.shape[-1]])  # MatMul and then Add would round twice
    return builder("Gemm", rows, weight, bias, transB=1).reshape(builder.shape)


def _filter_attributes(weight: Value, stride: Axes, dilation: Axes, groups: int) -> dict[str, Any]:
    """Return the attributes that Conv and ConvTranspose share."""
    return {"kernel_shape": weight.shape[2:], "strides": stride, "dilations": dilation, "group": groups}


@lowers("conv1d", "conv2d", native=True)
def _conv(builder: Builder, *operands: Any, padding: Axes, padding_after: Axes, **options: Any) -> Value:
    return builder(
        "Conv", *operands, pads=padding + padding_after, **_filter_attributes(operands[1], **options)
    )


@lowers("conv_transpose", native=True)
def _conv_transpose(
    builder: Builder, *operands: Any, padding: Axes, padding_after: Axes, **options: Any
) -> Value:
    cropped, added = [max(0, n) for n in padding_after], [max(0, -n) for n in padding_after]
    filters = _filter_attributes(operands[1], **options)
    return builder("ConvTranspose", *operands, pads=[*padding, *cropped], output_padding=added, **filters)


@lowers("attention", roles="vvvk")
def _attention(
    builder: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: Any,
) -> Value:
    *batch, rows, columns = range(len(k.shape))
    scores = q @ builder("Transpose", k, perm=[*batch, columns, rows])
    scores = scores * (1 / math.sqrt(max(1, q.shape[-1])) if scale is None else scale)
    if mask is not None:
        scores = (
            builder("Where", mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.to(q.dtype)
        )
    if is_causal:
        scores = builder(
            "Where", builder.graph.constant(np.tri(q.shape[-2], k.shape[-2]), BOOL), scores, -math.inf
        )
    weights = builder("Softmax", scores, axis=-1)
    if mask is not None:  # a query that may attend to nothing gives zeros, not NaN
        weights = builder("Where", builder("Equal", scores.reduce("Max", [-1]), -math.inf), 0, weights)
    return (dropout(builder, weights, dropout_p) if dropout_p else weights) @ v


def _standardised(builder: Builder, x: Value, axes: Sequence[int], eps: float, centre: bool = True) -> Value:
    """Return `x` with a mean square of 1 over `axes`, and with mean 0 if `centre` is set."""
    x = x - x.reduce("Mean", axes) if centre else x
    return x / builder("Sqrt", (x * x).reduce("Mean", axes) + eps)


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]) -> Value:
    """Return `x * weight + bias`, with the weight and the bias reshaped to `shape`."""
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _channel_shape(x: Value) -> list[int]:
    return [x.shape[1], *[1] * (len(x.shape) - 2)]


@lowers("layer_norm", roles="vw")
def _layer_norm(
    builder: Builder, x: Value, weight: Value | None, bias: Value | None, shape: Axes, eps: float
) -> Value:
    weight = weight or builder.graph.constant(np.ones(shape), x.dtype)
    return builder("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))


@lowers("rms_norm", roles="vw")
def _rms_norm(
    builder: Builder, x: Value, weight: Value | None, bias: None, shape: Axes, eps: float | None
) -> Value:
    floor = float(np.finfo(x.dtype).eps) if eps is None else eps
    return _affine(_standardised(builder, x, range(-len(shape), 0), floor, centre=False), weight, bias, shape)


@lowers("group_norm", roles="vw")
def _group_norm(
    builder: Builder, x: Value, weight: Value | None, bias: Value | None, groups: int, eps: float
) -> Value:
    grouped = _standardised(builder, x.reshape([x.shape[0], groups, -1]), [2], eps)
    return _affine(grouped.reshape(x.shape), weight, bias, _channel_shape(x))


@lowers("batch_norm", roles="vw")
def _batch_norm(
    builder: Builder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    *running: Any,
    training: bool,
    eps: float,
    **_: Any,
) -> Value:
    if training:
        normal = _standardised(builder, x, [0, *range(2, len(x.shape))], eps)
        return _affine(normal, weight, bias, _channel_shape(x))
    weight = weight or builder.graph.constant(np.ones(x.shape[1]), x.dtype)
    bias = bias or builder.graph.constant(np.zeros(x.shape[1]), x.dtype)
    return builder("BatchNormalization", x, weight, bias, *running, epsilon=float(eps))

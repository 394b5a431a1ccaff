"""Pooling and interpolation: ONNX's own node where its windows are ours, else a gather of our windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.export.onnx.graph import INT64, Value
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.kernels.images import taps
from amp.kernels.images.taps import Taps

Axes = tuple[int, ...]
Spans = list[tuple[range, ...]]


def _gathered(builder: Builder, x: Value, axes: Sequence[Taps], kind: str) -> Value:
    """One spatial axis at a time. A short window repeats its first tap, with no weight."""
    for axis, each in enumerate(axes, 2):
        width = max(map(len, each.windows))
        table = np.array([[*taken, *[(taken[0][0], 0)] * (width - len(taken))] for taken in each.windows])
        picked = builder("Gather", x, builder.graph.constant(table[..., 0], INT64), axis=axis)
        if kind == "Sum" and width > 1:
            weights = table[..., 1].reshape(-1, width, *[1] * (len(axes) + 1 - axis))
            picked = picked * builder.graph.constant(weights, x.dtype)
        x = picked.reduce(kind, [axis + 1], keep=False)
    return x


def _pooled(builder: Builder, x: Value, spans: Spans, kind: str, count_padding: bool = False) -> Value:
    axes = [taps.averaging(own, n, count_padding) for own, n in zip(spans, x.shape[2:], strict=True)]
    return _gathered(builder, x, axes, kind)


def _sliding(
    builder: Builder, x: Value, op_type: str, ceil_mode: bool, window: dict[str, Axes], **extra: Any
) -> Value:
    size, stride, padding, dilation = (
        window[key] for key in ("kernel_size", "stride", "padding", "dilation")
    )
    if not ceil_mode:
        return builder(op_type, x, kernel_shape=size, strides=stride, pads=padding * 2, **extra)
    # Runtimes disagree on a last window that hangs over the edge.
    spans = [
        taps.sliding(*axis, True) for axis in zip(x.shape[2:], size, stride, padding, dilation, strict=True)
    ]
    return _pooled(
        builder, x, spans, "Max" if op_type == "MaxPool" else "Sum", bool(extra.get("count_include_pad"))
    )


@lowers("max_pool2d", native=True)
def _max_pool(builder: Builder, x: Value, ceil_mode: bool, **window: Axes) -> Value:
    return _sliding(builder, x, "MaxPool", ceil_mode, window, dilations=window["dilation"])


@lowers("avg_pool2d")
def _avg_pool(builder: Builder, x: Value, ceil_mode: bool, count_include_pad: bool, **window: Axes) -> Value:
    return _sliding(builder, x, "AveragePool", ceil_mode, window, count_include_pad=int(count_include_pad))


def _adaptive(builder: Builder, x: Value, output_size: Axes, op_type: str, kind: str) -> Value:
    sizes, remainders = zip(*map(divmod, x.shape[2:], output_size), strict=True)
    if not any(remainders):
        return builder(op_type, x, kernel_shape=sizes, strides=sizes)
    return _pooled(builder, x, list(map(taps.adaptive, x.shape[2:], output_size)), kind)


lowers("adaptive_avg_pool2d")(
    lambda builder, x, output_size: _adaptive(builder, x, output_size, "AveragePool", "Sum")
)
lowers("adaptive_max_pool2d", native=True)(
    lambda builder, x, output_size: _adaptive(builder, x, output_size, "MaxPool", "Max")
)


@lowers("interpolate")
def _interpolate(
    builder: Builder, x: Value, size: Axes, steps: Sequence[float], mode: str, align_corners: bool
) -> Value:
    axes = taps.interpolating(x.shape[2:], size, steps, mode != "nearest", align_corners)
    return _gathered(builder, x, axes, "Sum")

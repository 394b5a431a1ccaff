"""Pooling and interpolation: ONNX's own node where its windows are ours, else a gather of our windows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from amp.export.onnx.graph import INT64, Value
from amp.export.onnx.lowerings.table import Builder, lowers
from amp.kernels.images import taps
from amp.kernels.images.taps import Taps
from amp.primitives.images import Axes, Spans, sliding_spans


def _gather_windows(builder: Builder, x: Value, axes: Sequence[Taps], kind: str) -> Value:
    """Gather and reduce the windows of one spatial axis at a time.

    A short window repeats its first tap, with no weight."""
    for axis, each in enumerate(axes, 2):
        width = max(map(len, each.windows))
        table = np.array([[*taken, *[(taken[0][0], 0)] * (width - len(taken))] for taken in each.windows])
        picked = builder("Gather", x, builder.graph.constant(table[..., 0], INT64), axis=axis)
        if kind == "Sum" and width > 1:
            weights = table[..., 1].reshape(-1, width, *[1] * (len(axes) + 1 - axis))
            picked = picked * builder.graph.constant(weights, x.dtype)
        x = picked.reduce(kind, [axis + 1], keep=False)
    return x


def _pool_by_gather(
    builder: Builder, x: Value, spans: Spans, kind: str, count_padding: bool = False
) -> Value:
    axes = [taps.averaging(own, n, count_padding) for own, n in zip(spans, x.shape[2:], strict=True)]
    return _gather_windows(builder, x, axes, kind)


def _pool_attributes(window: dict[str, Axes]) -> dict[str, Axes]:
    return {"kernel_shape": window["kernel_size"], "strides": window["stride"], "pads": window["padding"] * 2}


@lowers("max_pool2d", native=True)
def _max_pool(builder: Builder, x: Value, ceil_mode: bool, **window: Axes) -> Value:
    if ceil_mode:  # runtimes disagree on a last window that hangs over the edge
        return _pool_by_gather(builder, x, sliding_spans(x.shape, **window, ceil_mode=True), "Max")
    return builder("MaxPool", x, **_pool_attributes(window), dilations=window["dilation"])


@lowers("avg_pool2d")
def _avg_pool(builder: Builder, x: Value, ceil_mode: bool, count_include_pad: bool, **window: Axes) -> Value:
    if ceil_mode:
        return _pool_by_gather(
            builder, x, sliding_spans(x.shape, **window, ceil_mode=True), "Sum", count_include_pad
        )
    return builder("AveragePool", x, **_pool_attributes(window), count_include_pad=int(count_include_pad))


def _adaptive_pool(builder: Builder, x: Value, output_size: Axes, op_type: str, kind: str) -> Value:
    """Lower an adaptive pool as ONNX's own node if its windows are all alike, and else as a gather."""
    sizes, remainders = zip(*map(divmod, x.shape[2:], output_size), strict=True)
    if not any(remainders):
        return builder(op_type, x, kernel_shape=sizes, strides=sizes)
    return _pool_by_gather(builder, x, tuple(map(taps.adaptive, x.shape[2:], output_size)), kind)


lowers("adaptive_avg_pool2d")(
    lambda builder, x, output_size: _adaptive_pool(builder, x, output_size, "AveragePool", "Sum")
)
lowers("adaptive_max_pool2d", native=True)(
    lambda builder, x, output_size: _adaptive_pool(builder, x, output_size, "MaxPool", "Max")
)


@lowers("interpolate")
def _interpolate(
    builder: Builder, x: Value, size: Axes, steps: Sequence[float], mode: str, align_corners: bool
) -> Value:
    axes = taps.interpolating(x.shape[2:], size, steps, mode != "nearest", align_corners)
    return _gather_windows(builder, x, axes, "Sum")

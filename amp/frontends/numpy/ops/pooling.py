"""Pooling and interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Result, run_primitive, shape_of, sizes
from amp.frontends.numpy.ops.convolution import Sizes
from amp.frontends.numpy.ops.shapes import squeeze, unsqueeze
from amp.kernels.images import taps
from amp.kernels.images.taps import Taps
from amp.primitives.images import Axes, MaxPool, Spans, sliding_spans, to_nchw, to_nhwc
from amp.support.dtypes import NDArray
from amp.support.messages import unknown


def _resample(call: Call, x: NDArray, rows: Taps, columns: Taps) -> Result:
    """Compute each output pixel as a weighted sum of input pixels, by the taps of each axis."""
    ndim, dtype = x.ndim, x.dtype
    out = to_nchw(kernels.resample(to_nhwc(x), rows, columns, call.dtype), ndim)
    return out, lambda g: (
        to_nchw(kernels.resample(to_nhwc(g), rows.transposed, columns.transposed, dtype), ndim),
    )


def _average_windows(call: Call, x: NDArray, spans: Spans, count_padding: bool) -> Result:
    return _resample(
        call, x, *(taps.averaging(own, n, count_padding) for own, n in zip(spans, x.shape[2:], strict=True))
    )


def _max_windows(call: Call, x: NDArray, spans: Spans) -> Result:
    return run_primitive(MaxPool(spans, channels_last=True), call, x)


@op("max_pool2d")
def _max_pool2d(call: Call, x: NDArray, **window: Any) -> Result:
    return _max_windows(call, x, sliding_spans(x.shape, **window))


@op("avg_pool2d")
def _avg_pool2d(call: Call, x: NDArray, count_include_pad: bool, **window: Any) -> Result:
    return _average_windows(call, x, sliding_spans(x.shape, **window), count_include_pad)


@op("adaptive_avg_pool2d")
def _adaptive_avg_pool2d(call: Call, x: NDArray, output_size: Axes) -> Result:
    return _average_windows(call, x, tuple(map(taps.adaptive, x.shape[2:], output_size)), False)


@op("adaptive_max_pool2d")
def _adaptive_max_pool2d(call: Call, x: NDArray, output_size: Axes) -> Result:
    return _max_windows(call, x, tuple(map(taps.adaptive, x.shape[2:], output_size)))


def _pool(run: Any, x: Any, **options: Any) -> Any:
    """Check the shape and run a pooling op, with a batch axis added if the input has none."""
    shape = shape_of(x)
    if len(shape) not in (3, 4) or 0 in shape[-2:]:
        raise ValueError(f"{run.name} needs an input of shape (batch, channels, height, width), not {shape}")
    return run(x, **options) if len(shape) == 4 else squeeze(run(unsqueeze(x, 0), **options), 0)


def _window_settings(
    kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    """Return a pooling window's settings, checked and with one number for each axis."""
    return {
        "kernel_size": sizes(kernel_size, 2, "kernel_size", 1),
        "stride": sizes(kernel_size if stride is None else stride, 2, "stride", 1),
        "padding": sizes(padding, 2, "padding", 0),
        "dilation": sizes(dilation, 2, "dilation", 1),
        "ceil_mode": bool(ceil_mode),
    }


def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Any:
    """Return the largest value in each window of (N, C, H, W). The stride defaults to the window's size."""
    return _pool(_max_pool2d, input, **_window_settings(kernel_size, stride, padding, dilation, ceil_mode))


def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """Return the mean of each window of (N, C, H, W). The stride defaults to the window's size."""
    window = _window_settings(kernel_size, stride, padding, 1, ceil_mode)
    return _pool(_avg_pool2d, input, count_include_pad=bool(count_include_pad), **window)


def _output_size(x: Any, size: int | Sequence[int | None]) -> Axes:
    """Return an adaptive pool's output size, where None keeps the input's."""
    if isinstance(size, Sequence) and len(size) == 2:
        size = [own if n is None else n for n, own in zip(size, shape_of(x)[-2:], strict=False)]
    return sizes(size, 2, "output_size", 1)  # type: ignore[arg-type]


def adaptive_avg_pool2d(input: Any, output_size: int | Sequence[int | None]) -> Any:
    """Return the means of windows that reduce (N, C, H, W) to `output_size`. None keeps a size."""
    return _pool(_adaptive_avg_pool2d, input, output_size=_output_size(input, output_size))


def adaptive_max_pool2d(input: Any, output_size: int | Sequence[int | None]) -> Any:
    """Return the maxima of windows that reduce (N, C, H, W) to `output_size`. None keeps a size."""
    return _pool(_adaptive_max_pool2d, input, output_size=_output_size(input, output_size))


@op("interpolate")
def _interpolate(
    call: Call, x: NDArray, size: Axes, steps: tuple[float, ...], mode: str, align_corners: bool
) -> Result:
    axes = taps.interpolating(x.shape[2:], size, steps, mode != "nearest", align_corners)
    one_row = taps.interpolating((1,), (1,), (1.0,), False, False)
    return _resample(call, x, *[*one_row, *axes][-2:])


def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Any:
    """Resize a signal (N, C, L) or an image (N, C, H, W): `"nearest"`, `"linear"` or `"bilinear"`."""
    lengths = shape_of(input)[2:]
    if len(lengths) not in (1, 2) or 0 in lengths:
        raise ValueError(
            f"interpolate needs an input of shape (N, C, L) or (N, C, H, W), not {shape_of(input)}"
        )
    if mode not in (modes := ("nearest", "bilinear" if len(lengths) == 2 else "linear")):
        raise unknown("mode for this input", mode, modes)
    if mode == "nearest" and align_corners is not None:
        raise ValueError("align_corners only applies to the linear modes; leave it out")
    if size is not None and scale_factor is None:
        size = sizes(size, len(lengths), "size", 1)
        steps = tuple(n / wanted for n, wanted in zip(lengths, size, strict=True))
    elif size is None and scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
        scaled = [math.floor(n * f) for n, f in zip(lengths, factors, strict=True)]
        size = sizes(scaled, len(lengths), "the scaled size", 1)
        steps = tuple(1 / factor for factor in factors)
    else:
        raise ValueError("interpolate takes either size or scale_factor")
    return _interpolate(input, size=size, steps=steps, mode=mode, align_corners=bool(align_corners))

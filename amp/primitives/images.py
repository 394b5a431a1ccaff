"""Convolution and max pooling. Operands are indexed as NCHW, and may lie in memory in any way."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from amp import kernels
from amp.kernels.images import taps
from amp.primitives.base import Gradients, Request, Saved, ShapeError, Signature
from amp.support.dtypes import NDArray

Axes = tuple[int, ...]
Spans = tuple[tuple[range, ...], ...]  # for each axis, the positions in each window


def to_nhwc(x: NDArray) -> NDArray:
    """Return a view with the channels last. A signal of shape (N, C, L) counts as an image of one row."""
    return (x if x.ndim == 4 else x[:, :, None]).transpose(0, 2, 3, 1)


def to_nchw(x: NDArray, ndim: int) -> NDArray:
    return x.transpose(0, 3, 1, 2) if ndim == 4 else x[:, 0].transpose(0, 2, 1)


def has_channels_last(x: NDArray) -> bool:
    return x.ndim > 2 and x.shape[1] > 1 and x.strides[1] == x.itemsize and not x.flags.c_contiguous


def _pair(values: Axes, default: int) -> tuple[int, int]:
    return (default, values[0]) if len(values) == 1 else (values[0], values[1])


def same_padding(window: Axes, dilation: Axes) -> tuple[Axes, Axes]:
    """Return the padding before and after each axis with which a convolution of stride 1 keeps the size."""
    totals = [gap * (size - 1) for gap, size in zip(dilation, window, strict=True)]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)


class ConvolutionPrimitive(NamedTuple):
    """A convolution, or a transposed one, along one or two axes."""

    stride: Axes
    padding: Axes
    padding_after: Axes  # for the transposed form, what is cropped after the last row and column
    dilation: Axes
    groups: int
    transposed: bool
    channels_last: bool  # the result's layout

    def _geometry(self) -> kernels.Geometry:
        return kernels.Geometry(
            _pair(self.stride, 1), _pair(self.padding, 0), _pair(self.dilation, 1), self.groups
        )

    def output_size(self, x: Axes, weight: Axes, bias: Axes | None) -> tuple[int, int]:
        """Check the operands' shapes, which may be a compiler's symbols, and return the rows and columns."""
        name = "conv_transpose" if self.transposed else f"conv{len(x) - 2}d"
        outputs = weight[0]
        inputs = weight[1] * self.groups
        if self.transposed:
            outputs, inputs = inputs, outputs
        if x[1] != inputs or weight[0] % self.groups or 0 in weight[2:]:
            raise ShapeError(
                f"{name} with a weight of shape {weight} and groups={self.groups} needs {inputs} input "
                f"channels, and got shape {x}"
            )
        if bias not in (None, (outputs,)):
            raise ShapeError(f"{name} needs a bias of shape {(outputs,)}, not {bias}")
        size = []
        settings = self.stride, self.padding, self.padding_after, self.dilation
        for length, window, step, before, after, gap in zip(x[2:], weight[2:], *settings, strict=True):
            margin = gap * (window - 1) + 1 - before - after
            size.append((length - 1) * step + margin if self.transposed else (length - margin) // step + 1)
        if min(*size, *x[2:]) < 1:
            raise ShapeError(
                f"{name} of an input of shape {x} with a weight of {weight} has no output; pad the input"
            )
        return _pair(tuple(size), 1)

    def forward(
        self, request: Request, x: NDArray, weight: NDArray, bias: NDArray | None
    ) -> tuple[NDArray, Saved]:
        size = _cached_output_size(self, x.shape, weight.shape, None if bias is None else np.shape(bias))
        dtype, operand_format, _ = request.precision
        run = kernels.convolve_transposed if self.transposed else kernels.convolve
        filters = weight if weight.ndim == 4 else weight[:, :, None]
        out = run(
            to_nhwc(x), filters, bias, size, self._geometry(), dtype, operand_format, self.channels_last
        )
        return to_nchw(out, x.ndim), self.saved(request, x, weight, bias)

    def saved(self, request: Request, x: NDArray, weight: NDArray, bias: NDArray | None) -> Saved:
        factors = x if request.needs[1] else None, weight if request.needs[0] else None
        return *factors, x.shape, has_channels_last(x), Signature.of(weight)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        x, weight, shape, channels_last, of_weight = saved
        dtype, operand_format, gradient_format = request.precision
        g = to_nhwc(gradient)
        geometry = self._geometry()
        by_x = by_weight = by_bias = None
        if request.needs[0]:
            run = kernels.convolve if self.transposed else kernels.convolve_transposed
            filters = weight if weight.ndim == 4 else weight[:, :, None]
            formats = (gradient_format, operand_format)
            by_x = to_nchw(
                run(g, filters, None, _pair(shape[2:], 1), geometry, dtype, formats, channels_last),
                len(shape),
            )
        if request.needs[1]:
            large = to_nhwc(x)
            small = g
            formats = (operand_format, gradient_format)
            if self.transposed:
                large, small, formats = small, large, (gradient_format, operand_format)
            window = _pair(of_weight.shape[2:], 1)
            by_weight = kernels.weight_gradient(
                large, small, window, geometry, dtype, formats, of_weight.dtype
            )
            by_weight = by_weight.reshape(of_weight.shape)
        if request.needs[2]:
            by_bias = kernels.sum_to(g, g.shape[3:], dtype)
        return by_x, by_weight, by_bias


_cached_output_size = functools.lru_cache(maxsize=1024)(ConvolutionPrimitive.output_size)


def sliding_spans(
    shape: Axes, kernel_size: Axes, stride: Axes, padding: Axes, dilation: Axes, ceil_mode: bool
) -> Spans:
    """Return the positions in each pooling window, for each axis."""
    if any(2 * pad > size for pad, size in zip(padding, kernel_size, strict=True)):
        raise ShapeError(f"padding {padding} must be at most half of the kernel size {kernel_size}")
    axes = zip(shape[2:], kernel_size, stride, padding, dilation, strict=True)
    spans = tuple(taps.sliding(*axis, ceil_mode) for axis in axes)
    if not all(spans):
        raise ShapeError(
            f"a window of {kernel_size} does not fit an input of shape {shape}; use a smaller one"
        )
    return spans


class MaxPool(NamedTuple):
    """Max pooling. It saves which position of each window won, usually in one byte."""

    spans: Spans
    channels_last: bool  # the result's layout

    def forward(self, request: Request, x: NDArray) -> tuple[NDArray, Saved]:
        rows = taps.numbering(self.spans[0], x.shape[2], max(map(len, self.spans[1])))
        columns = taps.numbering(self.spans[1], x.shape[3], 1)
        if not all(rows.windows) or not all(columns.windows):
            raise ShapeError(
                f"a pooling window over shape {x.shape} holds only padding; use less dilation or padding"
            )
        out, winners = kernels.max_pool(
            to_nhwc(x), rows, columns, request.precision.result, self.channels_last
        )
        saved = winners, rows, columns, x.dtype, has_channels_last(x)
        return to_nchw(out, 4), saved

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        winners, rows, columns, dtype, channels_last = saved
        by_x = kernels.max_pool_backward(
            to_nhwc(gradient), kernels.contiguous(winners), rows, columns, dtype, channels_last
        )
        return (to_nchw(by_x, 4),)

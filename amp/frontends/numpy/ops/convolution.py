"""Convolutions. The interface is NCHW, and results lie in memory with their channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import Op
from amp.frontends.numpy.ops.common import Result, array_like, sizes
from amp.frontends.numpy.ops.shapes import squeeze, unsqueeze
from amp.support.dtypes import Array

Sizes = int | Sequence[int]
Axes = tuple[int, ...]


def to_nhwc(x: Array) -> Array:
    """A signal of shape (N, C, L) counts as an image of one row."""
    return (x if x.ndim == 4 else x[:, :, None]).transpose(0, 2, 3, 1)


def to_nchw(x: Array, ndim: int) -> Array:
    return x.transpose(0, 3, 1, 2) if ndim == 4 else x[:, 0].transpose(0, 2, 1)


def _pair(values: Sequence[int], default: int) -> tuple[int, int]:
    return (default, values[0]) if len(values) == 1 else (values[0], values[1])


def _convolution(name: str, transposed: bool) -> Op:
    def define(
        call: Call,
        x: Array,
        weight: Array,
        bias: Array | None,
        stride: Axes,
        padding: Axes,
        padding_after: Axes,
        dilation: Axes,
        groups: int,
    ) -> Result:
        """For the transposed form, `padding_after` is what is cropped after the last row and column."""
        inputs, outputs = (
            (len(weight), weight.shape[1] * groups) if transposed else (weight.shape[1] * groups, len(weight))
        )
        if x.shape[1] != inputs or len(weight) % groups or 0 in weight.shape[2:]:
            raise ValueError(
                f"{name} with a weight of shape {weight.shape} and groups={groups} needs {inputs} input "
                f"channels, and got shape {x.shape}"
            )
        if bias is not None and np.shape(bias) != (outputs,):
            raise ValueError(f"{name} needs a bias of shape {(outputs,)}, not {np.shape(bias)}")
        margins = [
            d * (k - 1) + 1 - a - b
            for d, k, a, b in zip(dilation, weight.shape[2:], padding, padding_after, strict=True)
        ]
        lengths = zip(x.shape[2:], stride, margins, strict=True)
        size = [(n - 1) * s + margin if transposed else (n - margin) // s + 1 for n, s, margin in lengths]
        if min(*size, *x.shape[2:]) < 1:
            raise ValueError(
                f"{name} of an input of shape {x.shape} with a weight of {weight.shape} has "
                "no output; pad the input"
            )
        geometry = kernels.Geometry(_pair(stride, 1), _pair(padding, 0), _pair(dilation, 1), groups)
        there, back = (kernels.convolve, kernels.convolve_transposed)[:: -1 if transposed else 1]
        images, filters, ndim = (
            kernels.contiguous(to_nhwc(x)),
            weight if weight.ndim == 4 else weight[:, :, None],
            x.ndim,
        )
        out = there(images, filters, bias, _pair(size, 1), geometry, call.dtype, call.arithmetic)
        call.flops = 2 * (images if transposed else out).size * math.prod(weight.shape[1:])
        image_size, kept = _pair(images.shape[1:3], 1), images if call.needs[1] else None

        def backward(gradient: Array) -> tuple[Array | None, ...]:
            g, by_x, by_weight = kernels.contiguous(to_nhwc(gradient)), None, None
            if call.needs[0]:
                by_x = to_nchw(
                    back(g, filters, None, image_size, geometry, call.dtype, call.arithmetic), ndim
                )
            if kept is not None:
                large, small = (g, kept) if transposed else (kept, g)
                by_weight = kernels.weight_gradient(
                    large,
                    small,
                    _pair(filters.shape[2:], 1),
                    geometry,
                    call.dtype,
                    call.arithmetic,
                    weight.dtype,
                ).reshape(weight.shape)
            return by_x, by_weight, kernels.sum_to(g, (outputs,), call.dtype) if call.needs[2] else None

        return to_nchw(out, ndim), backward

    return Op(name, define, "m")


_conv1d, _conv2d, _conv_transpose = (
    _convolution("conv1d", False),
    _convolution("conv2d", False),
    _convolution("conv_transpose", True),
)


def _run(
    run: Op,
    rank: int,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    extra: Sizes = 0,
) -> Any:
    x, weight = array_like(x), array_like(weight)
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{run.name} needs an input and a weight with {rank + 2} axes, not shapes "
            f"{x.shape} and {weight.shape}"
        )
    steps, gaps = sizes(stride, rank, "stride", 1), sizes(dilation, rank, "dilation", 1)
    added = sizes(extra, rank, "output_padding", 0)
    if any(n >= max(step, gap) for n, step, gap in zip(added, steps, gaps, strict=True)):
        raise ValueError(f"output_padding {extra} must be smaller than the stride or the dilation")
    if not isinstance(padding, str):
        before = sizes(padding, rank, "padding", 0)
        after = tuple(a - b for a, b in zip(before, added, strict=True))
    elif run is not _conv_transpose and (padding == "valid" or (padding == "same" and max(steps) == 1)):
        totals = [gap * (k - 1) * (padding == "same") for gap, k in zip(gaps, weight.shape[2:], strict=True)]
        before, after = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    else:
        raise ValueError(f"padding must be numbers, 'valid', or 'same' at stride 1, not {padding!r}")
    batched = x.ndim == rank + 2
    options = {
        "stride": steps,
        "padding": before,
        "padding_after": after,
        "dilation": gaps,
        "groups": sizes(groups, 1, "groups", 1)[0],
    }
    out = run(x if batched else unsqueeze(x, 0), weight, bias, **options)
    return out if batched else squeeze(out, 0)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    return _run(_conv1d, 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    return _run(_conv2d, 2, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    return _run(_conv_transpose, 1, input, weight, bias, stride, padding, dilation, groups, output_padding)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    return _run(_conv_transpose, 2, input, weight, bias, stride, padding, dilation, groups, output_padding)

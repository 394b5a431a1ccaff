"""Convolutions. The interface is NCHW, and results lie in memory with their channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import NumpyOp
from amp.frontends.numpy.ops.common import Result, array_like, run_primitive, sizes
from amp.frontends.numpy.ops.shapes import squeeze, unsqueeze
from amp.primitives.images import ConvolutionPrimitive, same_padding
from amp.support.dtypes import NDArray

Sizes = int | Sequence[int]


def _convolution(name: str, transposed: bool) -> NumpyOp:
    """Return a convolution op."""

    def define(call: Call, x: NDArray, weight: NDArray, bias: NDArray | None, **geometry: Any) -> Result:
        convolution = ConvolutionPrimitive(**geometry, transposed=transposed, channels_last=True)
        return run_primitive(convolution, call, x, weight, bias)

    return NumpyOp(name, define, "m")


_conv1d = _convolution("conv1d", transposed=False)
_conv2d = _convolution("conv2d", transposed=False)
_conv_transpose = _convolution("conv_transpose", transposed=True)


def _convolve(
    run: NumpyOp, rank: int, x: Any, weight: Any, bias: Any, stride: Sizes, padding: Sizes | str,
    dilation: Sizes, groups: int, output_padding: Sizes = 0,
) -> Any:  # fmt: skip
    """Check the arguments and run the op, with a batch axis added if the input has none."""
    x, weight = array_like(x), array_like(weight)
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{run.name} needs an input and a weight with {rank + 2} axes, not shapes "
            f"{x.shape} and {weight.shape}"
        )
    stride = sizes(stride, rank, "stride", 1)
    dilation = sizes(dilation, rank, "dilation", 1)
    added = sizes(output_padding, rank, "output_padding", 0)
    if any(n >= max(step, gap) for n, step, gap in zip(added, stride, dilation, strict=True)):
        raise ValueError(f"output_padding {output_padding} must be smaller than the stride or the dilation")
    if not isinstance(padding, str):
        before = sizes(padding, rank, "padding", 0)
        after = tuple(a - b for a, b in zip(before, added, strict=True))
    elif padding == "valid" and run is not _conv_transpose:
        before = after = (0,) * rank
    elif padding == "same" and run is not _conv_transpose and max(stride) == 1:
        before, after = same_padding(weight.shape[2:], dilation)
    else:
        raise ValueError(f"padding must be numbers, 'valid', or 'same' at stride 1, not {padding!r}")
    (groups,) = sizes(groups, 1, "groups", 1)
    batched = x.ndim == rank + 2
    x = x if batched else unsqueeze(x, 0)
    out = run(
        x, weight, bias, stride=stride, padding=before, padding_after=after, dilation=dilation, groups=groups
    )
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
    """Cross-correlate (N, C, L) with a weight of shape (out_channels, C / groups, length)."""
    return _convolve(_conv1d, 1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    """Cross-correlate (N, C, H, W) with a weight of shape (out_channels, C / groups, height, width)."""
    return _convolve(_conv2d, 2, input, weight, bias, stride, padding, dilation, groups)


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
    """Apply the transpose of `conv1d`, with a weight of shape (C, out_channels / groups, length)."""
    return _convolve(
        _conv_transpose, 1, input, weight, bias, stride, padding, dilation, groups, output_padding
    )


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
    """Apply the transpose of `conv2d`, with a weight of shape (C, out_channels / groups, height, width)."""
    return _convolve(
        _conv_transpose, 2, input, weight, bias, stride, padding, dilation, groups, output_padding
    )

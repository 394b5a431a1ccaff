"""Convolutions. The interface is NCHW, and results lie in memory with their channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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


class _ConvolutionSettings(NamedTuple):
    """A convolution's settings as the caller wrote them."""

    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    output_padding: Sizes = 0

    def geometry(self, kernel_size: tuple[int, ...], transposed: bool) -> dict[str, Any]:
        """Return the settings checked, with one number for each spatial axis."""
        rank = len(kernel_size)
        stride = sizes(self.stride, rank, "stride", 1)
        dilation = sizes(self.dilation, rank, "dilation", 1)
        added = sizes(self.output_padding, rank, "output_padding", 0)
        if any(n >= max(step, gap) for n, step, gap in zip(added, stride, dilation, strict=True)):
            raise ValueError(
                f"output_padding {self.output_padding} must be smaller than the stride or the dilation"
            )
        if not isinstance(self.padding, str):
            before = sizes(self.padding, rank, "padding", 0)
            after = tuple(a - b for a, b in zip(before, added, strict=True))
        elif self.padding == "valid" and not transposed:
            before = after = (0,) * rank
        elif self.padding == "same" and not transposed and max(stride) == 1:
            before, after = same_padding(kernel_size, dilation)
        else:
            raise ValueError(f"padding must be numbers, 'valid', or 'same' at stride 1, not {self.padding!r}")
        return {
            "stride": stride,
            "padding": before,
            "padding_after": after,
            "dilation": dilation,
            "groups": sizes(self.groups, 1, "groups", 1)[0],
        }


def _convolve(run: NumpyOp, rank: int, x: Any, weight: Any, bias: Any, settings: _ConvolutionSettings) -> Any:
    """Check the arguments and run the op, with a batch axis added if the input has none."""
    x, weight = array_like(x), array_like(weight)
    if weight.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{run.name} needs an input and a weight with {rank + 2} axes, not shapes "
            f"{x.shape} and {weight.shape}"
        )
    geometry = settings.geometry(weight.shape[2:], transposed=run is _conv_transpose)
    batched = x.ndim == rank + 2
    out = run(x if batched else unsqueeze(x, 0), weight, bias, **geometry)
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
    return _convolve(_conv1d, 1, input, weight, bias, _ConvolutionSettings(stride, padding, dilation, groups))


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
    return _convolve(_conv2d, 2, input, weight, bias, _ConvolutionSettings(stride, padding, dilation, groups))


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
    settings = _ConvolutionSettings(stride, padding, dilation, groups, output_padding)
    return _convolve(_conv_transpose, 1, input, weight, bias, settings)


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
    settings = _ConvolutionSettings(stride, padding, dilation, groups, output_padding)
    return _convolve(_conv_transpose, 2, input, weight, bias, settings)

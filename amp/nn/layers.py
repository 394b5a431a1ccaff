"""Layers with weights, initialised as PyTorch's are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp.frontends.numpy import ops, random
from amp.frontends.numpy.ops.common import sizes
from amp.frontends.numpy.ops.convolution import Sizes
from amp.frontends.numpy.tensor import Parameter
from amp.nn.module import Module


def _weight_and_bias(shape: tuple[int, ...], outputs: int, bias: bool) -> tuple[Parameter, Parameter | None]:
    """Return a new weight and bias, drawn uniformly within 1 / sqrt(fan-in)."""
    bound = 1 / math.sqrt(max(1, math.prod(shape[1:])))
    generator = random.generator()

    def uniform(*size: int) -> Parameter:
        return Parameter((generator.random(size, np.float32) * 2 - 1) * bound)

    return uniform(*shape), uniform(outputs) if bias else None


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of shape (out_features, in_features)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.out_features, self.in_features = sizes(
            (out_features, in_features), 2, "each count of features", 0
        )
        self.weight, self.bias = _weight_and_bias((out_features, in_features), out_features, bias)

    def forward(self, x: Any) -> Any:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table of vectors, looked up by index. The row `padding_idx` starts at zero and gets no gradient."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.weight = Parameter(
            random.generator().standard_normal((num_embeddings, embedding_dim), np.float32)
        )
        if padding_idx is not None:
            self.weight.numpy()[padding_idx] = 0

    def forward(self, indices: Any) -> Any:
        return ops.embedding(indices, self.weight, self.padding_idx)


class _Convolution(Module):
    _rank: int
    _transposed = False

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Sizes | str = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
    ) -> None:  # fmt: skip
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide both {in_channels} and {out_channels} channels")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = sizes(kernel_size, self._rank, "kernel_size", 1)
        self.stride = sizes(stride, self._rank, "stride", 1)
        self.padding = padding if isinstance(padding, str) else sizes(padding, self._rank, "padding", 0)
        self.dilation = sizes(dilation, self._rank, "dilation", 1)
        self.groups = groups
        first, second = (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        self.weight, self.bias = _weight_and_bias(
            (first, second // groups, *self.kernel_size), out_channels, bias
        )

    def forward(self, x: Any) -> Any:
        function = ops.conv1d if self._rank == 1 else ops.conv2d
        return function(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """A convolution over (N, C, L)."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution over (N, C, H, W)."""

    _rank = 2


class _TransposedConvolution(_Convolution):
    _transposed = True

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1, padding: Sizes = 0,
        output_padding: Sizes = 0, groups: int = 1, bias: bool = True, dilation: Sizes = 1,
    ) -> None:  # fmt: skip
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias)
        self.output_padding = sizes(output_padding, self._rank, "output_padding", 0)

    def forward(self, x: Any) -> Any:
        function: Any = ops.conv_transpose1d if self._rank == 1 else ops.conv_transpose2d
        return function(
            x,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.output_padding,
            self.groups,
            self.dilation,
        )


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution over (N, C, L)."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution over (N, C, H, W)."""

    _rank = 2

"""Norm layers. `decorate` keeps them in fp32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.frontends.numpy import ops
from amp.frontends.numpy.ops.common import shape_of
from amp.frontends.numpy.ops.norms import as_shape
from amp.frontends.numpy.tensor import Parameter
from amp.nn.module import Module


class _Norm(Module):
    is_norm_layer = True

    def __init__(self, shape: int | Sequence[int], weight: bool, bias: bool) -> None:
        self.weight = Parameter(np.ones(shape, np.float32)) if weight else None
        self.bias = Parameter(np.zeros(shape, np.float32)) if weight and bias else None


class LayerNorm(_Norm):
    """Brings the last axes to mean 0 and variance 1, then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, bias)
        self.normalized_shape = as_shape(normalized_shape)
        self.eps = eps

    def forward(self, x: Any) -> Any:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, False)
        self.normalized_shape = as_shape(normalized_shape)
        self.eps = eps

    def forward(self, x: Any) -> Any:
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    """Brings each sample's groups of channels to mean 0 and variance 1, then scales and shifts them."""

    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"num_groups={num_groups} must divide num_channels={num_channels}")
        super().__init__(num_channels, affine, True)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.eps = eps

    def forward(self, x: Any) -> Any:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(_Norm):
    _ranks: tuple[int, ...]
    running_mean: Any = None
    running_var: Any = None
    num_batches_tracked: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, affine, True)
        self.num_features = num_features
        self.eps = eps
        self.momentum = momentum
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features, np.float32))
            self.register_buffer("running_var", np.ones(num_features, np.float32))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def forward(self, x: Any) -> Any:
        if len(shape_of(x)) not in self._ranks:
            raise ValueError(
                f"{type(self).__name__} needs {' or '.join(map(str, self._ranks))} axes, "
                f"not shape {shape_of(x)}"
            )
        from_batch = self.training or self.running_mean is None
        statistics = self.running_mean, self.running_var
        return ops.batch_norm(
            x,
            *statistics,
            self.weight,
            self.bias,
            from_batch,
            self.momentum,
            self.eps,
            num_batches_tracked=self.num_batches_tracked,
        )


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (N, C) or (N, C, L) over the batch; in `eval()`, by running statistics."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (N, C, H, W) over the batch; in `eval()`, by running statistics."""

    _ranks = (4,)

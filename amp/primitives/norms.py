"""Layer, RMS, batch and group norm. Their weights and statistics are never lowered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amp import kernels
from amp.kernels import settings
from amp.primitives.base import Gradients, Request, Saved, ShapeError, rounded, wide, widened
from amp.primitives.images import has_channels_last
from amp.support.dtypes import FLOAT32, FLOAT64, NDArray


def _require_shapes(name: str, shape: tuple[int, ...], *parameters: NDArray | None) -> None:
    for parameter in parameters:
        if parameter is not None and np.shape(parameter) != shape:
            raise ShapeError(
                f"{name} needs weights and statistics of shape {shape}, not {np.shape(parameter)}"
            )


class RowNorm(NamedTuple):
    """Layer norm over the last axes, or RMS norm without `centre`."""

    shape: tuple[int, ...]
    eps: float | None  # None for the machine epsilon of the arithmetic
    centre: bool

    def _rows(self, x: NDArray) -> NDArray:
        return kernels.reshape(x, (*x.shape[: -len(self.shape)], math.prod(self.shape)))

    def forward(
        self, request: Request, x: NDArray, weight: NDArray | None, bias: NDArray | None = None
    ) -> tuple[NDArray, Saved]:
        name = "layer_norm" if self.centre else "rms_norm"
        if not self.shape or x.shape[-len(self.shape) :] != self.shape:
            raise ShapeError(
                f"{name} over shape {self.shape} got an input of shape {x.shape}, which must end in it"
            )
        _require_shapes(name, self.shape, weight, bias)
        eps = float(np.finfo(wide(x.dtype)).eps) if self.eps is None else self.eps
        flat = [None if each is None else each.reshape(-1) for each in (weight, bias)]
        out, statistics = kernels.layer_norm(
            self._rows(x), flat[0], flat[1], request.precision.result, self.centre, eps
        )
        return out.reshape(x.shape), (x, weight, statistics)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        x, weight, statistics = saved
        flat = None if weight is None else weight.reshape(-1)
        statistics = kernels.contiguous(statistics)
        by_x, *sums = kernels.layer_norm_backward(
            self._rows(x), self._rows(gradient), flat, statistics, x.dtype, self.centre
        )
        pairs = zip(sums, request.needs[1:], strict=False)
        return [
            by_x.reshape(x.shape),
            *(rounded(each.reshape(self.shape), each.dtype) if needed else None for each, needed in pairs),
        ]


def _in_planes(x: NDArray) -> bool:
    """Return whether to use the channels-first kernel. Planes of one value would leave its lanes empty."""
    return x.dtype != FLOAT64 and x.size > len(x) * x.shape[1] and not has_channels_last(x)


def _planes(x: NDArray) -> NDArray:
    """Return `x` contiguous, with its channels first."""
    if x.ndim == 4 and not x.flags.c_contiguous:
        x = kernels.laid_out(x.transpose(0, 2, 3, 1), False).transpose(0, 3, 1, 2)
    return kernels.contiguous(x)


def _by_channel(x: NDArray, samples: int) -> NDArray:
    """Return `x` as (samples, positions, channels), which is a view if it has its channels last."""
    moved = x.transpose(0, *range(2, x.ndim), 1)
    dense = kernels.laid_out(moved, True) if x.ndim == 4 else kernels.contiguous(moved)
    return dense.reshape(samples, math.prod(moved.shape[:-1]) // max(1, samples), x.shape[1])


def _from_channels(x: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Undo `_by_channel`, giving an array of this shape."""
    return x.reshape(shape[0], *shape[2:], shape[1]).transpose(0, -1, *range(1, len(shape) - 1))


def _group_mean(values: NDArray, groups: int) -> NDArray:
    """Replace each (sample, channel) value by the mean over its group's channels."""
    size = values.shape[1] // groups if groups else 1
    return values if size == 1 else values.reshape(len(values), groups, size).mean(2).repeat(size, 1)


def _moments(x: NDArray, groups: int) -> tuple[NDArray, NDArray]:
    """Return the mean and the variance of each channel's group, for each sample."""
    # One pass about a rough mean; about zero, the variance of far-off data would cancel away in fp32.
    rough = widened(x[:, :: max(1, x.shape[1] // 8) | 1])
    centre = (rough.sum(1) / max(1, rough.shape[1])).astype(rough.dtype)
    sums, squares = kernels.channel_sums(x, None, centre)
    count = max(1, x.shape[1])
    own_mean = centre + sums / count
    mean = _group_mean(own_mean, groups)
    own_variance = np.maximum(squares - sums * sums / count, 0) / count
    return mean, _group_mean(own_variance + (own_mean - mean) ** 2, groups)


class _ChannelNorm(NamedTuple):
    """Normalises over groups of an image's channels, or with `groups` 0 over each channel of the batch.

    Statistics have the mean in two parts and then the variance on their last axis."""

    groups: int
    eps: float

    def forward(
        self,
        request: Request,
        x: NDArray,
        weight: NDArray | None,
        bias: NDArray | None,
        given: Sequence[NDArray] = (),
    ) -> tuple[NDArray, Saved]:
        """Normalise by the measured statistics, or by the mean and the variance that are `given`."""
        dtype = request.precision.result
        planar = _in_planes(x)
        statistics = None
        if given:
            statistics = self._statistics(x, widened(given[0]), widened(given[1]))
        if planar:
            out, statistics = kernels.normalise_planes(
                _planes(x), weight, bias, self.groups, self.eps, dtype, statistics
            )
            return out, (x, weight, statistics, planar, not given)
        values = _by_channel(x, len(x) if self.groups else 1)
        with np.errstate(all="ignore"):
            if statistics is None:
                statistics = self._statistics(x, *_moments(values, self.groups))
            centre, missed, _, slope = self._coefficients(values, statistics, weight)
            out = kernels.channel_affine(
                values, centre, slope, (0 if bias is None else widened(bias)) - missed * slope, dtype
            )
        return _from_channels(out, x.shape), (x, weight, statistics, planar, not given)

    @staticmethod
    def _statistics(x: NDArray, mean: NDArray, variance: NDArray) -> NDArray:
        """Pack a mean and a variance into rows of the rounded mean, what rounding lost, and the variance."""
        statistics = np.empty((*mean.shape, 3), wide(x.dtype))
        with np.errstate(all="ignore"):
            statistics[..., 0], statistics[..., 2] = mean, variance
            statistics[..., 1] = 0 if mean.dtype == statistics.dtype else mean - statistics[..., 0]
        return statistics

    def _coefficients(
        self, values: NDArray, statistics: NDArray, weight: NDArray | None
    ) -> tuple[NDArray, ...]:
        """Return the mean's two parts, the inverse deviation, and that times the weight."""
        by_sample = statistics.reshape(len(values), values.shape[2], 3)
        inverse = (by_sample[..., 2].astype(FLOAT64) + self.eps) ** -0.5
        slope = inverse if weight is None else inverse * widened(weight)
        return by_sample[..., 0], by_sample[..., 1], inverse, slope

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        x, weight, statistics, planar, measured = saved
        if planar:
            by_x, *sums = kernels.normalise_planes_backward(
                _planes(x),
                _planes(gradient),
                weight,
                statistics,
                self.groups,
                self.eps,
                measured=measured,
                needs_input=request.needs[0],
            )
            if not self.groups and settings.saturation.get() is None:  # nothing is left to add or clamp
                return by_x, *sums
            return by_x, *(kernels.sum_to(each, x.shape[1:2], FLOAT32) for each in sums)
        values, g = (_by_channel(each, len(x) if self.groups else 1) for each in (x, gradient))
        with np.errstate(all="ignore"):
            centre, missed, inverse, slope = self._coefficients(values, statistics, weight)
            totals, products = kernels.channel_sums(values, g, centre)
            products = (products - missed * totals) * inverse
            by_x = None
            if request.needs[0] and measured:
                scale = 1 if weight is None else widened(weight)
                count = values.shape[1]
                tilt = -_group_mean(products * scale, self.groups) * inverse**2 / count
                shift = -_group_mean(totals * scale, self.groups) * inverse / count - missed * tilt
                by_x = _from_channels(
                    kernels.channel_affine(values, centre, tilt, shift, x.dtype, g, slope), x.shape
                )
            elif request.needs[0]:  # the input, which may be inf, takes no part
                zero = np.zeros_like(slope)
                by_x = _from_channels(kernels.channel_affine(g, zero, slope, zero, x.dtype), x.shape)
            return by_x, rounded(products.sum(0), centre.dtype), rounded(totals.sum(0), centre.dtype)


class GroupNormPrimitive(NamedTuple):
    groups: int
    eps: float

    def forward(
        self, request: Request, x: NDArray, weight: NDArray | None, bias: NDArray | None
    ) -> tuple[NDArray, Saved]:
        if x.ndim < 2 or self.groups < 1 or x.shape[1] % self.groups:
            raise ShapeError(
                f"group_norm needs shape (batch, channels, ...) with channels divisible "
                f"by {self.groups}, not {x.shape}"
            )
        _require_shapes("group_norm", x.shape[1:2], weight, bias)
        return _ChannelNorm(*self).forward(request, x, weight, bias)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        return _ChannelNorm(*self).backward(request, saved, gradient)


class BatchNormPrimitive(NamedTuple):
    """Batch norm. In training it moves any running statistics by `momentum` towards the batch's."""

    training: bool
    momentum: float
    eps: float

    def forward(
        self, request: Request, x: NDArray, weight: NDArray | None, bias: NDArray | None,
        running_mean: NDArray | None, running_var: NDArray | None, count: NDArray | None = None,
    ) -> tuple[NDArray, Saved]:  # fmt: skip
        """Normalise `x`. `count` is the number of batches that the running statistics have taken in."""
        if x.ndim < 2:
            raise ShapeError(f"batch_norm needs an input of shape (batch, channels, ...), not {x.shape}")
        _require_shapes("batch_norm", x.shape[1:2], weight, bias, running_mean, running_var)
        running = [each for each in (running_mean, running_var) if each is not None]
        size = len(x) * math.prod(x.shape[2:])
        if len(running) == 1 or not (running or self.training):
            raise ShapeError(
                "batch_norm needs both running_mean and running_var, or training=True and neither"
            )
        if self.training and size == 1:
            raise ShapeError(
                f"batch_norm needs more than one value per channel to train, and got shape {x.shape}"
            )
        out, saved = _ChannelNorm(0, self.eps).forward(
            request, x, weight, bias, () if self.training else running
        )
        if self.training and running and x.size:
            batch = saved[2].reshape(-1, 3)
            correction = size / (size - 1)
            has_moved = kernels.blend_statistics(batch, running[0], running[1], self.momentum, correction)
            if count is not None and has_moved:
                count += 1
        return out, saved

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        return _ChannelNorm(0, self.eps).backward(request, saved, gradient)

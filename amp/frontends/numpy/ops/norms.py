"""Layer, RMS, batch and group norm. Their weights are never lowered."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import tape, writes
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import Op, op
from amp.frontends.numpy.ops.common import Result, rounded, widened
from amp.frontends.numpy.storage import as_array
from amp.support.dtypes import FLOAT64, LARGEST, Array


def _require_shapes(name: str, shape: tuple[int, ...], *parameters: Array | None) -> None:
    for parameter in parameters:
        if parameter is not None and np.shape(parameter) != shape:
            raise ValueError(
                f"{name} needs weights and statistics of shape {shape}, not {np.shape(parameter)}"
            )


def _row_norm(name: str, centre: bool) -> Op:
    def define(
        call: Call,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        shape: tuple[int, ...],
        eps: float | None,
    ) -> Result:
        if not shape or x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{name} over shape {shape} got an input of shape {x.shape}, which must end in it"
            )
        _require_shapes(name, shape, weight, bias)
        rows, original = kernels.reshape(x, (*x.shape[: -len(shape)], math.prod(shape))), x.shape
        weight, bias = (None if each is None else each.reshape(-1) for each in (weight, bias))
        floor = float(np.finfo(FLOAT64 if x.dtype == FLOAT64 else np.float32).eps) if eps is None else eps
        out, statistics = kernels.layer_norm(rows, weight, bias, call.dtype, centre, floor)

        def backward(gradient: Array) -> list[Array]:
            g = kernels.reshape(gradient, rows.shape)
            by_x, *others = kernels.layer_norm_backward(rows, g, weight, statistics, rows.dtype, centre)
            return [by_x.reshape(original), *(rounded(each.reshape(shape), each.dtype) for each in others)]

        return out.reshape(original), backward

    return Op(name, define, "vw")


_layer_norm, _rms_norm = _row_norm("layer_norm", True), _row_norm("rms_norm", False)


def as_shape(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size,)


def layer_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return _layer_norm(input, weight, bias, shape=as_shape(normalized_shape), eps=eps)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`eps` defaults to the machine epsilon of the arithmetic, which is fp32's for 16-bit inputs."""
    return _rms_norm(input, weight, None, shape=as_shape(normalized_shape), eps=eps)


def _by_channel(x: Array, samples: int) -> Array:
    """(samples, positions, channels), which is a view of what a convolution returns."""
    moved = x.transpose(0, *range(2, x.ndim), 1)
    return kernels.contiguous(moved).reshape(
        samples, math.prod(moved.shape[:-1]) // max(1, samples), x.shape[1]
    )


def _from_channels(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape[0], *shape[2:], shape[1]).transpose(0, -1, *range(1, len(shape) - 1))


def _group_mean(values: Array, groups: int) -> Array:
    """Each (sample, channel) value replaced by the mean over its group's channels."""
    size = values.shape[1] // max(1, groups)
    return values if size == 1 else values.reshape(len(values), groups, size).mean(2).repeat(size, 1)


def _moments(x: Array, groups: int) -> tuple[Array, Array]:
    # One pass about a rough mean; about zero, the variance of far-off data would cancel away in fp32.
    rough = widened(x[:, :: max(1, x.shape[1] // 8) | 1])
    centre = (rough.sum(1) / max(1, rough.shape[1])).astype(rough.dtype)
    (sums, squares), count = kernels.channel_sums(x, None, centre), max(1, x.shape[1])
    own_mean = centre + sums / count
    mean = _group_mean(own_mean, groups)
    return mean, _group_mean(
        np.maximum(squares - sums * sums / count, 0) / count + (own_mean - mean) ** 2, groups
    )


def _normalise(
    call: Call,
    shape: tuple[int, ...],
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
    groups: int,
) -> Result:
    """`groups` is 0 where the statistics are constants, and so take no share of the gradient."""
    inverse = (variance + eps) ** -0.5
    centre = mean.astype(np.result_type(np.float32, widened(x[:, :0])))  # what the kernels can subtract
    missed, slope = centre - mean, inverse * (1 if weight is None else widened(weight))
    out = kernels.channel_affine(
        x, centre, slope, missed * slope + (0 if bias is None else widened(bias)), call.dtype
    )

    def backward(gradient: Array) -> tuple[Array | None, ...]:
        g = _by_channel(gradient, len(x))
        with np.errstate(all="ignore"):
            sums, products = kernels.channel_sums(x, g, centre)
            products = (products + missed * sums) * inverse
            scale = 1 if weight is None else widened(weight)
            by_x = None
            if call.needs[0]:
                tilt = shift = np.zeros_like(slope)
                if groups:
                    tilt = -_group_mean(products * scale, groups) * inverse**2 / x.shape[1]
                    shift = -_group_mean(sums * scale, groups) * inverse / x.shape[1] + missed * tilt
                by_x = _from_channels(
                    kernels.channel_affine(x, centre, tilt, shift, x.dtype, g, slope), shape
                )
            return by_x, rounded(products.sum(0), centre.dtype), rounded(sums.sum(0), centre.dtype)

    return _from_channels(out, shape), backward


def _update_running(
    running: Sequence[Array], batch: Sequence[Array], momentum: float | None, count: Array | None
) -> None:
    rate = momentum if momentum is not None else 1 / (1 + (0 if count is None else int(count)))
    blended = [widened(old) * (1 - rate) + new * rate for old, new in zip(running, batch, strict=True)]
    # One overflowing batch would otherwise spoil every later evaluation.
    if all((np.abs(new) <= LARGEST[old.dtype]).all() for old, new in zip(running, blended, strict=True)):
        for old, new in zip(running, blended, strict=True):
            old[...] = new
            writes.record(old)
        if count is not None:
            count += 1


@op("batch_norm", "vwwi")
def _batch_norm(
    call: Call, x: Array, weight: Array | None, bias: Array | None, running_mean: Array | None,
    running_var: Array | None,
    training: bool, momentum: float | None, eps: float, count: Array | None,
) -> Result:  # fmt: skip
    if x.ndim < 2:
        raise ValueError(f"batch_norm needs an input of shape (batch, channels, ...), not {x.shape}")
    _require_shapes("batch_norm", x.shape[1:2], weight, bias, running_mean, running_var)
    running, values = [each for each in (running_mean, running_var) if each is not None], _by_channel(x, 1)
    if len(running) == 1 or not (running or training):
        raise ValueError("batch_norm needs both running_mean and running_var, or training=True and neither")
    if training and values.shape[1] == 1:
        raise ValueError(
            f"batch_norm needs more than one value per channel to train, and got shape {x.shape}"
        )
    with np.errstate(all="ignore"):
        if training:
            mean, variance = _moments(values, x.shape[1])
            if running and x.size and not tape.replaying.get():
                _update_running(
                    running, (mean[0], variance[0] * values.shape[1] / (values.shape[1] - 1)), momentum, count
                )
        else:
            mean, variance = (each[None].astype(FLOAT64) for each in running)
        return _normalise(call, x.shape, values, weight, bias, mean, variance, eps, x.shape[1] * training)


def batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False,
    momentum: float | None = 0.1, eps: float = 1e-5, *, num_batches_tracked: Any = None,
) -> Any:  # fmt: skip
    """A batch with an inf or NaN leaves the running statistics, and their count, as they were."""
    count = None if num_batches_tracked is None else as_array(num_batches_tracked)
    return _batch_norm(
        input,
        weight,
        bias,
        running_mean,
        running_var,
        training=bool(training),
        momentum=momentum,
        eps=eps,
        count=count,
    )


@op("group_norm", "vw")
def _group_norm(
    call: Call, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> Result:
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(
            "group_norm needs shape (batch, channels, ...) with channels divisible "
            f"by {groups}, not {x.shape}"
        )
    _require_shapes("group_norm", x.shape[1:2], weight, bias)
    values = _by_channel(x, len(x))
    with np.errstate(all="ignore"):
        return _normalise(call, x.shape, values, weight, bias, *_moments(values, groups), eps, groups)


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _group_norm(input, weight, bias, groups=num_groups, eps=eps)

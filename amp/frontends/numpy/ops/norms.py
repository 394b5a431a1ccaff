"""Layer, RMS, batch and group norm. Their weights are never lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.frontends.numpy import tape, writes
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import NumpyOp, op
from amp.frontends.numpy.ops.common import Result, run_primitive
from amp.frontends.numpy.storage import Storage, as_array, is_writable
from amp.primitives.norms import BatchNormPrimitive, GroupNormPrimitive, RowNorm
from amp.support.dtypes import FLOATS, NDArray


def _row_norm(name: str, centre: bool) -> NumpyOp:
    """Return an op that normalises the last axes: layer norm with `centre`, and else RMS norm."""

    def define(call: Call, *operands: NDArray | None, shape: tuple[int, ...], eps: float | None) -> Result:
        return run_primitive(RowNorm(shape, eps, centre), call, *operands)

    return NumpyOp(name, define, "vw")


_layer_norm = _row_norm("layer_norm", True)
_rms_norm = _row_norm("rms_norm", False)


def as_shape(size: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, Sequence) else (size,)


def layer_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Bring the last axes, of `normalized_shape`, to mean 0 and variance 1, then scale and shift."""
    return _layer_norm(input, weight, bias, shape=as_shape(normalized_shape), eps=eps)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """Divide the last axes, of `normalized_shape`, by their root mean square, then scale.

    `eps` defaults to the machine epsilon of the arithmetic, which is fp32's for 16-bit inputs."""
    return _rms_norm(input, weight, None, shape=as_shape(normalized_shape), eps=eps)


@op("batch_norm", "vwwi")
def _batch_norm(
    call: Call,
    *operands: NDArray | None,
    training: bool,
    momentum: float | None,
    eps: float,
    count: NDArray | None,
) -> Result:
    x, weight, bias, *running = operands
    if training and tape.replaying.get():
        running = [None, None]
    rate = 1 / (1 + (0 if count is None else int(count))) if momentum is None else momentum
    result = run_primitive(BatchNormPrimitive(training, rate, eps), call, x, weight, bias, *running, count)
    for statistic in running:
        if training and statistic is not None:
            writes.record(statistic)
    return result


def _require_updatable(statistic: Any) -> None:
    """Raise unless a running statistic can be updated in place. A copy would silently lose the update."""
    array = statistic.numpy() if isinstance(statistic, Storage) else statistic
    if not (
        isinstance(array, np.ndarray) and array.dtype in FLOATS and array.flags.aligned and is_writable(array)
    ):
        raise TypeError(
            "batch_norm updates its running statistics in place, so they must be writable float arrays "
            f"in this machine's byte order, not {getattr(array, 'dtype', type(array).__name__)}; "
            "use np.array(..., np.float32)"
        )


def batch_norm(
    input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False,
    momentum: float | None = 0.1, eps: float = 1e-5, *, num_batches_tracked: Any = None,
) -> Any:  # fmt: skip
    """Normalise each channel by the batch's statistics in training, and else by the running ones.

    A batch with an inf or NaN leaves the running statistics, and their count, as they were."""
    for statistic in (running_mean, running_var):
        if training and statistic is not None:
            _require_updatable(statistic)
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
    call: Call, x: NDArray, weight: NDArray | None, bias: NDArray | None, groups: int, eps: float
) -> Result:
    return run_primitive(GroupNormPrimitive(groups, eps), call, x, weight, bias)


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """Bring each sample's groups of channels to mean 0 and variance 1, then scale and shift."""
    return _group_norm(input, weight, bias, groups=num_groups, eps=eps)

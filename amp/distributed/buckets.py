"""Gradients packed into buckets, which are averaged over the ranks while backward still runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from amp import kernels
from amp.distributed.engine import Wait
from amp.distributed.world import Group
from amp.frontends.numpy import writes
from amp.frontends.numpy.tensor import Parameter
from amp.kernels import memory
from amp.support.dtypes import DType, NDArray


class Bucket(NamedTuple):
    dtype: DType
    parameters: list[Parameter]

    def parts(self, flat: NDArray) -> list[NDArray]:
        """Return each parameter's view of the bucket's flat array."""
        ends = itertools.accumulate(each.size for each in self.parameters)
        return [
            flat[end - each.size : end].reshape(each.shape)
            for each, end in zip(self.parameters, ends, strict=True)
        ]


def plan(parameters: Sequence[tuple[Parameter, DType]], limit: float, last_limit: float) -> list[Bucket]:
    """Return buckets in the order that backward completes them. The last is small: nothing overlaps it."""
    buckets: list[Bucket] = []
    filling: dict[DType, tuple[Bucket, float]] = {}  # with the bytes that each still takes
    for parameter, dtype in parameters:
        bucket, room = filling.get(dtype, (None, 0.0))
        if bucket is None or room <= 0:
            bucket = Bucket(dtype, [])
            room = limit if dtype in filling else last_limit
            buckets.append(bucket)
        bucket.parameters.append(parameter)
        filling[dtype] = bucket, room - parameter.size * dtype.itemsize
    return buckets[::-1]


class Reduction:
    """One backward pass's averaging. Every rank sends every bucket, in one order, whatever it computed."""

    def __init__(self, buckets: list[Bucket], group: Group, touched: set[int]) -> None:
        self._buckets = buckets
        self._group = group
        self._touched = touched  # the parameters with a new gradient since the last averaging
        self._pending = [set(map(id, bucket.parameters)) for bucket in buckets]
        self._sent: list[tuple[NDArray, Wait]] = []

    def ready(self, parameter: object) -> None:
        """Note that the parameter's gradient is complete, and send the buckets that were waiting for it."""
        for pending in self._pending:
            pending.discard(id(parameter))
        while len(self._sent) < len(self._buckets) and not self._pending[len(self._sent)]:
            self._send(self._buckets[len(self._sent)])

    def _send(self, bucket: Bucket) -> None:
        count = len(bucket.parameters)
        flat = memory.empty((sum(each.size for each in bucket.parameters) + count,), bucket.dtype)
        for parameter, part in zip(bucket.parameters, bucket.parts(flat), strict=True):
            if parameter.grad is None:
                part[...] = 0
            else:  # divided first: in fp16, 60000 + 60000 is inf
                share = parameter.grad.numpy(), float(self._group.world_size)
                kernels.elementwise("div", bucket.dtype, *share, out=part)
        # Who used which parameter rides at the end, and so costs no trip of its own.
        flat[-count:] = [id(each) in self._touched and each.grad is not None for each in bucket.parameters]
        self._sent.append((flat, self._group.engine.start_sum(flat)))

    def finish(self) -> None:
        """Send the remaining buckets, wait for all, and store the averaged gradients."""
        for bucket in self._buckets[len(self._sent) :]:
            self._send(bucket)
        self._touched.clear()
        for bucket in self._buckets:
            flat, wait = self._sent.pop(0)
            wait()
            used = flat[-len(bucket.parameters) :]
            for parameter, mean in itertools.compress(
                zip(bucket.parameters, bucket.parts(flat), strict=True), used
            ):
                if parameter.grad is None:
                    parameter.grad = kernels.copy(mean, parameter._gradient_dtype())
                else:
                    writes.record(kernels.copy_into(parameter.grad.numpy(), mean))

    def abandon(self) -> None:
        """Wait for what a failed backward pass has sent, since the engine may still be writing to it."""
        while self._sent:
            self._sent.pop(0)[1]()

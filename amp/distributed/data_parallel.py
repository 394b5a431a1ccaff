"""`DataParallel`: a replica of a model on each rank, with gradients averaged in buckets during backward."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.distributed.collectives import broadcast
from amp.distributed.engine import Wait
from amp.distributed.world import Group, get_group, peers_of
from amp.frontends.numpy import backward, tape, writes
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.frontend import FRONTEND
from amp.frontends.numpy.tensor import Parameter, Tensor
from amp.frontends.weights import UPDATES
from amp.kernels import memory
from amp.nn.module import Module
from amp.support.dtypes import FLOATS, DType, NDArray, as_float_dtype
from amp.support.files import MEGABYTE
from amp.support.nests import leaves, map_leaves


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


def plan_buckets(
    parameters: Sequence[tuple[Parameter, DType]], limit: float, last_limit: float
) -> list[Bucket]:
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


def _require_same(entries: list[str], group: Group) -> None:
    """Raise unless every rank has the same description of its model."""
    first, *others = peers_of(group).gather(entries)
    for rank, theirs in zip(group.ranks[1:], others, strict=True):
        for expected, found in itertools.zip_longest(first, theirs, fillvalue="nothing more"):
            if expected != found:
                raise ValueError(
                    f"the ranks hold different models: rank {group.ranks[0]} has {expected} where rank "
                    f"{rank} has {found}. Build, freeze and decorate the model alike on every rank"
                )


def _describe(name: str, tensor: Tensor) -> str:
    decorated = ", decorated" if hasattr(tensor, UPDATES) else ""
    return f"{name} ({tensor.dtype} of shape {tensor.shape}{decorated})"


class DataParallel(Module):
    """Gives every rank the first rank's weights and buffers, then averages gradients in each backward pass.

    Buckets hold `comm_buffer_size` MiB, and the last to leave `last_comm_buffer_size`. They travel in
    `comm_dtype`, by default each gradient's own. A parameter that only some ranks use gets the average
    with zeros from the rest; `find_unused_parameters` is needed only if a rank may use none at all.
    """

    def __init__(
        self,
        layers: Module,
        strategy: object = None,  # Paddle's, which it has deprecated
        comm_buffer_size: float = 25,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: Group | None = None,
        *,
        comm_dtype: object = None,
    ) -> None:
        if not isinstance(layers, Module):
            raise TypeError(
                f"DataParallel takes a module of amp.nn, not {type(layers).__name__}; "
                "wrap a PyTorch model in torch.nn.parallel.DistributedDataParallel, "
                "and a Paddle one in paddle.DataParallel"
            )
        if isinstance(layers, DataParallel):
            raise ValueError("this model is already in a DataParallel; wrap it once")
        if not (comm_buffer_size > 0 and last_comm_buffer_size > 0):
            raise ValueError(f"bucket sizes are MiB above 0, not {comm_buffer_size}, {last_comm_buffer_size}")
        self.module = layers
        self.training = layers.training
        self.group = group or get_group()
        self.find_unused_parameters = find_unused_parameters
        self._comm_dtype = None if comm_dtype is None else as_float_dtype(comm_dtype)
        self._limits = comm_buffer_size * MEGABYTE, last_comm_buffer_size * MEGABYTE
        self._paused = self._ran_paused = False
        self._touched: set[int] = set()
        self._named = list(layers.named_parameters())
        self._layout: list[str] | None = None
        self._buckets: list[Bucket] = []
        self._running: tuple[object, Reduction] | None = None
        self._anchor = Tensor(np.zeros((), np.float32), requires_grad=True)
        if self.group.world_size > 1:
            self._copy_first_rank()
            self._plan()
            self._hook_gradients()

    def _copy_first_rank(self) -> None:
        tensors: list[tuple[str, Tensor]] = [*self._named, *self.module.named_buffers()]
        _require_same([_describe(*each) for each in tensors], self.group)
        for _, tensor in tensors:
            writes.record(broadcast(tensor.numpy(), self.group.ranks[0], self.group))

    def _sent_dtype(self, parameter: Tensor) -> DType:
        return parameter._gradient_dtype() if self._comm_dtype is None else self._comm_dtype

    def _plan(self) -> None:
        """Lay out the buckets if the gradients have changed.

        A wrapped model may still be frozen or decorated."""
        layout = [self._sent_dtype(each) if each.requires_grad else None for _, each in self._named]
        if list(map(str, layout)) != self._layout:
            sent = [
                (*named, dtype) for named, dtype in zip(self._named, layout, strict=True) if dtype is not None
            ]
            entries = [f"a gradient in {dtype} for {name}" for name, _, dtype in sent]
            _require_same([*entries, f"bucket limits of {self._limits} bytes"], self.group)
            self._buckets = plan_buckets([(each, dtype) for _, each, dtype in sent], *self._limits)
            self._layout = list(map(str, layout))

    def _hook_gradients(self) -> None:
        reference = weakref.ref(self)  # a wrapper that is dropped leaves the model as it was

        def hook(parameter: Tensor) -> None:
            if (wrapper := reference()) is not None:
                wrapper._on_gradient(parameter)

        for tensor in (self._anchor, *(each for _, each in self._named)):
            weakref.finalize(self, FRONTEND.on_gradient(tensor, hook))

    def _on_gradient(self, parameter: Tensor) -> None:
        self._touched.add(id(parameter))
        if self._paused or self._ran_paused:
            return
        this_pass = backward._finishers.get()
        if self._running is None or self._running[0] is not this_pass:
            if self._running is not None:
                self._running[1].abandon()
            self._plan()
            self._running = this_pass, Reduction(self._buckets, self.group, self._touched)
            backward.after_backward(self._running[1].finish)
        self._running[1].ready(parameter)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.module(*args, **kwargs)
        if not tape.recording.get():
            return outputs
        self._ran_paused = self._paused
        if self.find_unused_parameters and self.group.world_size > 1:
            on_tape = any(getattr(each, "requires_grad", False) for each in leaves(outputs))
            return map_leaves(lambda each: self._anchored(each, on_tape), outputs)
        return outputs

    def _anchored(self, output: Any, only_on_tape: bool) -> Any:
        """Return the output tied to a leaf of ours, so that its backward pass always joins the averaging."""
        if not isinstance(output, Tensor | np.ndarray) or output.dtype not in FLOATS:
            return output
        tensor = output if isinstance(output, Tensor) else Tensor(output)
        if only_on_tape and not tensor.requires_grad:
            return output
        parents = [(tensor._node or tensor) if tensor.requires_grad else None, self._anchor]
        call = Call.internal("DataParallel", tensor.dtype, [tensor.requires_grad, True])
        node = tape.Node(call, lambda gradient: (gradient, np.zeros((), np.float32)), parents, tensor.dtype)
        return tensor._wrap(tensor.numpy(), node)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Let gradients pile up on each rank. The next pass outside the block averages their total."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def unwrapped(self) -> Module:
        return self.module.unwrapped()

    def __reduce__(self) -> Any:
        raise TypeError("a DataParallel belongs to its process and cannot be copied; copy its .module")

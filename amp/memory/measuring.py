"""Measuring one training step: the bytes alive at each op, and what each module's activations cost."""

from __future__ import annotations

import functools
import tracemalloc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from amp.frontends.events import Event, observe
from amp.frontends.numpy import random, tape
from amp.frontends.numpy.tensor import Tensor
from amp.kernels.memory import POOL, owner, zeros
from amp.memory.places import Place, runs
from amp.memory.planning import Block
from amp.memory.recomputing import arrays_in
from amp.nn import Module
from amp.policy.vocabulary import OPS
from amp.support.blocks import assigned
from amp.support.dtypes import NDArray

# Work is counted, not timed, so that every rank and every run gets the same plan. A core does about this
# many floating-point operations in the time that it moves one byte.
_FLOPS_PER_BYTE = 8


@dataclass
class Trace:
    """Bytes are counted from the start of the step, so they leave out weights, gradients and the batch."""

    demands: list[int] = field(default_factory=list)  # by op: the most alive in its forward or backward
    blocks: list[Block] = field(default_factory=list)
    work: float = 0.0  # of the whole forward pass
    activations: int = 0  # kept for backward when the forward pass ends
    peak: int = 0


@contextmanager
def _undisturbed(model: Module) -> Iterator[None]:
    """Put the gradients, buffers and random state back afterwards."""
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    buffers = [(buffer, buffer.numpy().copy()) for buffer in model.buffers()]
    state = random.get_state()
    for parameter, _ in gradients:  # alive all through the step, as when micro-batches accumulate
        if parameter.requires_grad:
            parameter.grad = zeros(parameter.shape, parameter._gradient_dtype())
    try:
        yield
    finally:
        random.set_state(state)
        for buffer, values in buffers:
            if buffer.numpy().tobytes() != values.tobytes():
                buffer.numpy()[...] = values
        for parameter, gradient in gradients:
            parameter.grad = gradient


class _Meter:
    """The pool counts the large buffers, and tracemalloc what NumPy and Python allocate."""

    def __enter__(self) -> _Meter:
        self._was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        self._base = 0
        self._base = self.now()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_tracing:
            tracemalloc.stop()

    def now(self) -> int:
        """The bytes alive, from which the next peak is measured."""
        tracemalloc.reset_peak()
        return POOL.reset_peak() + tracemalloc.get_traced_memory()[0] - self._base

    def peak(self) -> int:
        return POOL.peak + tracemalloc.get_traced_memory()[1] - self._base


class _Recorder:
    def __init__(self, meter: _Meter, given: list[NDArray]) -> None:
        self.meter = meter
        self.trace = Trace()
        self.works: list[float] = []
        self.positions: dict[int, int] = {}
        self.sizes: list[int] = []  # by buffer
        self.keepers: dict[int, list[int]] = {}  # by buffer: the ops that keep it
        self.calls: dict[int, list[tuple[int, int, set[int]]]] = {}  # by module: its ops and input buffers
        self._numbers: dict[int, tuple[weakref.ref[NDArray], int]] = {}
        for array in given:
            self.sizes[self._number(array)] = 0

    def _number(self, array: NDArray) -> int:
        memory = owner(array)
        if id(memory) not in self._numbers or self._numbers[id(memory)][0]() is not memory:
            self._numbers[id(memory)] = weakref.ref(memory), len(self.sizes)
            self.sizes.append(memory.nbytes)
        return self._numbers[id(memory)][1]

    def on_node(self, node: tape.Node) -> None:
        for array in tape.saved_arrays(node.backward) if node.restore is None else node.restore.saved:
            number = self._number(array)
            if number not in self.keepers:
                self.trace.activations += self.sizes[number]
            self.keepers.setdefault(number, []).append(len(self.works))

    def on_event(self, event: Event) -> None:
        peak = self.meter.peak()
        demands = self.trace.demands
        if event.phase == "forward":
            self.positions[event.call] = len(demands)
            demands.append(peak)
            moved = sum(array.nbytes for array in arrays_in((event.inputs, event.outputs)))
            self.works.append(1 + event.flops + _FLOPS_PER_BYTE * moved * (OPS[event.op].kind != "view"))
        elif (position := self.positions.get(event.call)) is not None:
            demands[position] = max(demands[position], peak)
        self.meter.now()

    def on_module(self, module: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = len(self.works)
        inputs = set(map(self._number, arrays_in((args, kwargs))))
        result = forward(*args, **kwargs)
        self.calls.setdefault(id(module), []).append((start, len(self.works), inputs))
        return result

    def block(self, place: Place, modules: list[Module]) -> Block | None:
        """None unless it saves memory. A module that is called twice cannot be recomputed in one place
        alone."""
        if any(len(self.calls.get(id(module), ())) != 1 for module in modules):
            return None
        start, _, inputs = self.calls[id(modules[0])][0]
        _, stop, _ = self.calls[id(modules[-1])][0]
        own = [each for each, ops in self.keepers.items() if start <= ops[0] and ops[-1] < stop]
        newly_kept = [each for each in inputs if self.keepers.get(each, [-1])[-1] < start]
        freed = sum(self.sizes[each] for each in own if each not in inputs)
        saving = freed - sum(self.sizes[each] for each in newly_kept)
        return Block(place, start, stop, sum(self.works[start:stop]), saving) if saving > 0 else None


def measure(model: Module, loss_fn: Callable[[Any, Any], Any], batch: Any) -> Trace:
    """Run forward and backward once, leaving the model as it was."""
    spied = {path: module for path, module in model.named_modules() if path and module.call_through is None}
    given = arrays_in((batch, list(model.parameters()), list(model.buffers())))
    with _undisturbed(model), _Meter() as meter, tape.grad_mode(True):
        recorder = _Recorder(meter, given)
        for module in spied.values():
            module.call_through = functools.partial(recorder.on_module, module)
        try:
            with assigned(tape.collector, recorder.on_node), observe(recorder.on_event):
                loss = loss_fn(model, batch)
                if not isinstance(loss, Tensor) or loss.size != 1 or not loss.requires_grad:
                    raise ValueError(f"loss_fn must return a scalar tensor with a gradient, not {loss!r:.80}")
                loss.backward()
        finally:
            for module in spied.values():
                del module.call_through
        trace = recorder.trace
        trace.peak = max([*trace.demands, meter.peak()])
    trace.work = sum(recorder.works)
    candidates = [(Place(path), [module]) for path, module in spied.items()]
    candidates += [run for path, module in model.named_modules() for run in runs(path, module)]
    trace.blocks = [block for candidate in candidates if (block := recorder.block(*candidate))]
    return trace

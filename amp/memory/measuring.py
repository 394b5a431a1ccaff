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
from amp.memory.places import ModelPart, layer_runs
from amp.memory.planning import Candidate
from amp.memory.recomputing import arrays_in
from amp.nn import Module
from amp.policy.vocabulary import OPS
from amp.support.blocks import assigned
from amp.support.dtypes import NDArray

# Work is counted, not timed, so that every rank and every run gets the same plan. A core does about this
# many floating-point operations in the time that it moves one byte.
_FLOPS_PER_BYTE = 8


@dataclass
class StepProfile:
    """The memory use and the cost of one training step.

    Bytes are counted from the start of the step, so they leave out weights, gradients and the batch."""

    demands: list[int] = field(default_factory=list)  # by op: the most alive in its forward or backward
    candidates: list[Candidate] = field(default_factory=list)
    work: float = 0.0  # of the whole forward pass
    activations: int = 0  # kept for backward when the forward pass ends
    peak: int = 0


@contextmanager
def _preserving_state(model: Module) -> Iterator[None]:
    """Give each parameter a zero gradient, and afterwards restore gradients, buffers and random state."""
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


class _MemoryMeter:
    """Measures allocated bytes: large buffers by the pool's count, and the rest by tracemalloc."""

    def __enter__(self) -> _MemoryMeter:
        self._was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        self._base = 0
        self._base = self.reset_peak()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_tracing:
            tracemalloc.stop()

    def reset_peak(self) -> int:
        """Start measuring a new peak, and return the bytes that are alive now."""
        tracemalloc.reset_peak()
        return POOL.reset_peak() + tracemalloc.get_traced_memory()[0] - self._base

    def peak(self) -> int:
        """Return the most bytes that were alive since `reset_peak`."""
        return POOL.peak + tracemalloc.get_traced_memory()[1] - self._base


class _StepRecorder:
    """Builds a `StepProfile` from the ops, tape nodes and module calls of one step."""

    def __init__(self, meter: _MemoryMeter, given: list[NDArray]) -> None:
        self.meter = meter
        self.profile = StepProfile()
        self.op_costs: list[float] = []
        self.positions: dict[int, int] = {}
        self.sizes: list[int] = []  # by buffer
        self.saving_ops: dict[int, list[int]] = {}  # by buffer: the ops that keep it
        self.calls: dict[int, list[tuple[int, int, set[int]]]] = {}  # by module: its ops and input buffers
        self._numbers: dict[int, tuple[weakref.ref[NDArray], int]] = {}
        for array in given:
            self.sizes[self._buffer_number(array)] = 0

    def _buffer_number(self, array: NDArray) -> int:
        """Return the index in `sizes` of the buffer that holds this array, adding it if it is new."""
        memory = owner(array)
        if id(memory) not in self._numbers or self._numbers[id(memory)][0]() is not memory:
            self._numbers[id(memory)] = weakref.ref(memory), len(self.sizes)
            self.sizes.append(memory.nbytes)
        return self._numbers[id(memory)][1]

    def on_node(self, node: tape.Node) -> None:
        """Record which buffers a new tape node saves for backward."""
        for array in tape.saved_arrays(node.backward) if node.restore is None else node.restore.saved:
            number = self._buffer_number(array)
            if number not in self.saving_ops:
                self.profile.activations += self.sizes[number]
            self.saving_ops.setdefault(number, []).append(len(self.op_costs))

    def on_event(self, event: Event) -> None:
        """Record an op's peak memory and, in the forward pass, its cost."""
        peak = self.meter.peak()
        demands = self.profile.demands
        if event.phase == "forward":
            self.positions[event.call] = len(demands)
            demands.append(peak)
            moved = sum(array.nbytes for array in arrays_in((event.inputs, event.outputs)))
            self.op_costs.append(1 + event.flops + _FLOPS_PER_BYTE * moved * (OPS[event.op].kind != "view"))
        elif (position := self.positions.get(event.call)) is not None:
            demands[position] = max(demands[position], peak)
        self.meter.reset_peak()

    def on_module(self, module: Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a module, and record its range of ops and its input buffers."""
        start = len(self.op_costs)
        inputs = set(map(self._buffer_number, arrays_in((args, kwargs))))
        result = forward(*args, **kwargs)
        self.calls.setdefault(id(module), []).append((start, len(self.op_costs), inputs))
        return result

    def candidate(self, place: ModelPart, modules: list[Module]) -> Candidate | None:
        """Return the cost and the saving of recomputing these modules, or None if that saves nothing.

        A module that is called twice also gives None, since it cannot be recomputed in one place alone."""
        if any(len(self.calls.get(id(module), ())) != 1 for module in modules):
            return None
        start, _, inputs = self.calls[id(modules[0])][0]
        _, stop, _ = self.calls[id(modules[-1])][0]
        own = [each for each, ops in self.saving_ops.items() if start <= ops[0] and ops[-1] < stop]
        newly_kept = [each for each in inputs if self.saving_ops.get(each, [-1])[-1] < start]
        freed = sum(self.sizes[each] for each in own if each not in inputs)
        saving = freed - sum(self.sizes[each] for each in newly_kept)
        return Candidate(place, start, stop, sum(self.op_costs[start:stop]), saving) if saving > 0 else None


def measure(model: Module, loss_fn: Callable[[Any, Any], Any], batch: Any) -> StepProfile:
    """Profile one forward and backward pass, and leave the model as it was."""
    hooked = {path: module for path, module in model.named_modules() if path and module.call_through is None}
    given = arrays_in((batch, list(model.parameters()), list(model.buffers())))
    with _preserving_state(model), _MemoryMeter() as meter, tape.grad_mode(True):
        recorder = _StepRecorder(meter, given)
        for module in hooked.values():
            module.call_through = functools.partial(recorder.on_module, module)
        try:
            with assigned(tape.collector, recorder.on_node), observe(recorder.on_event):
                loss = loss_fn(model, batch)
                if not isinstance(loss, Tensor) or loss.size != 1 or not loss.requires_grad:
                    raise ValueError(f"loss_fn must return a scalar tensor with a gradient, not {loss!r:.80}")
                loss.backward()
        finally:
            for module in hooked.values():
                del module.call_through
        profile = recorder.profile
        profile.peak = max([*profile.demands, meter.peak()])
    profile.work = sum(recorder.op_costs)
    parts = [(ModelPart(path), [module]) for path, module in hooked.items()]
    parts += [run for path, module in model.named_modules() for run in layer_runs(path, module)]
    profile.candidates = [candidate for part in parts if (candidate := recorder.candidate(*part))]
    return profile

"""Following one op into the backward pass, to saturate its gradients and to tell the observers."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from amp.frontends import events
from amp.frontends.dispatch import Reporter
from amp.frontends.events import Observer
from amp.frontends.torch import private
from amp.frontends.torch.run.fallback import TensorSaturation, flush_subnormals_
from amp.policy.status import FoundInf, StatusFlag
from amp.support.dtypes import DType

Gradients = tuple[Tensor | None, ...]


class _FoundInfHolder:
    """A scaler's flag, held by one backward pass."""

    def __init__(self, found_inf: FoundInf) -> None:
        self.found_inf = found_inf


class _Passes(threading.local):
    """The flags of the backward passes that are running on this thread."""

    def __init__(self) -> None:
        self.bindings: weakref.WeakSet[_FoundInfHolder] = weakref.WeakSet()


_passes = _Passes()


def bind_found_inf(found_inf: FoundInf, flag: StatusFlag | None) -> None:
    """Report the running pass's overflows to `found_inf`, until the pass ends or fails.

    `flag` is that of the run which gave the loss, if its device has a status register."""
    if flag is not None:
        flag.end_forward()
        private.at_end_of_backward(functools.partial(flag.end_backward, found_inf))
    binding = _FoundInfHolder(found_inf)
    bindings = _passes.bindings
    bindings.add(binding)
    private.at_end_of_backward(lambda: bindings.discard(binding))


def still_observing(observers: Sequence[Observer]) -> tuple[Observer, ...]:
    """Return those of a forward pass's observers whose blocks are still open."""
    present = events.observers.get()
    return tuple(observer for observer in observers if observer in present)


def is_recorded(operands: Sequence[Tensor]) -> bool:
    """Return True if an op on these operands goes on the tape, where hooks can follow it."""
    if torch.is_inference_mode_enabled() or private.in_function_transform():
        return False  # even if `enable_grad` has switched gradients on
    return torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)


def _edge_of(tensor: Tensor) -> tuple[Any, int]:
    """Return the node that takes a tensor's gradient, and the slot in which it does."""
    if tensor.is_leaf and tensor.layout is not torch.strided:  # PyTorch's way needs a view, which CSR lacks
        copied: Any = tensor.clone().grad_fn
        return copied.next_functions[0][0], 0
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class Boundary:
    """Where the tape ended before an op ran. The nodes recorded after that are the op's own."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        self.edges: dict[tuple[Any, int], list[int]] = {}
        for index, operand in enumerate(operands):
            if operand.requires_grad:
                self.edges.setdefault(_edge_of(operand), []).append(index)
        self.first = private.next_node_number()

    def nodes_behind(self, outputs: Sequence[Tensor]) -> list[Any]:
        """Return the nodes that the op recorded on the way to these outputs."""
        older = {node for node, _ in self.edges}
        found: list[Any] = []
        pending: list[Any] = [output.grad_fn for output in outputs]
        while pending:
            node = pending.pop()
            if node is None or node in older or node in found or hasattr(node, "variable"):
                continue
            if private.node_number(node) >= self.first:
                found.append(node)
                pending.extend(following for following, _ in node.next_functions)
        return found


class BackwardHooks:
    """Hooks on an op's nodes, which clamp and report its gradients.

    It holds neither nodes nor forward tensors, so the tape is freed as usual."""

    def __init__(
        self,
        reporter: Reporter,
        operands: int,
        results: int,
        observers: tuple[Observer, ...],
        saturation: TensorSaturation | None,
        flushed: DType | None = None,  # the dtype whose subnormals the device stores as zero
    ) -> None:
        self._flushed = flushed
        self._reporter = reporter
        self._counts = results, operands
        self._observers = observers
        self._saturation = saturation
        self._nodes = 0
        self._reset()

    def _reset(self) -> None:
        self._incoming: list[Tensor | None] = [None] * self._counts[0]
        self._outgoing: list[Tensor | None] = [None] * self._counts[1]
        self._finished = 0
        if self._saturation is not None:
            self._saturation.happened = False

    def register(self, boundary: Boundary, outputs: Sequence[Tensor]) -> None:
        """Hook each node that the op has recorded since the boundary."""
        nodes = boundary.nodes_behind(outputs)
        self._nodes = len(nodes)
        for node in nodes:
            if results := [(at, each.output_nr) for at, each in enumerate(outputs) if each.grad_fn is node]:
                node.register_prehook(functools.partial(self._before, results))
            operands = [boundary.edges.get(edge, ()) for edge in node.next_functions]
            node.register_hook(functools.partial(self._after, operands))

    def _stored(self, grads: Gradients) -> Gradients:
        """Return the gradients as the device would store them, and flag any overflow."""
        if (dtype := self._flushed) is not None:
            grads = tuple(None if grad is None else flush_subnormals_(grad.clone(), dtype) for grad in grads)
        saturation = self._saturation
        if saturation is None:
            return grads
        grads = tuple(None if grad is None else saturation.clamp(grad) for grad in grads)
        self._reporter.flag_backward(saturation.happened, [each.found_inf for each in _passes.bindings])
        return grads

    def _before(self, results: list[tuple[int, int]], grads: Gradients) -> Gradients:
        """Collect the gradients of the op's results, before a node runs."""
        grads = self._stored(grads)  # autograd has summed the shares of the result's users
        for index, slot in results:
            self._incoming[index] = grads[slot]
        return grads

    def _after(self, operands: Sequence[Sequence[int]], grads: Gradients, _: Gradients) -> Gradients:
        """Collect the gradients of the op's operands, and report once its last node has run."""
        grads = self._stored(grads)
        for indices, grad in zip(operands, grads, strict=True):
            if indices and grad is not None and self._observers:
                index = next((each for each in indices if self._outgoing[each] is None), indices[0])
                share = self._outgoing[index]
                self._outgoing[index] = grad if share is None else share + grad
        self._finished += 1
        if self._finished == self._nodes:
            self._report()
        elif self._finished == 1:
            private.at_end_of_backward(self._report)  # this pass may not need the op's other nodes
        return grads

    def _report(self) -> None:
        """Send the backward event, if any of the op's nodes has run since the last one."""
        if not self._finished:
            return
        saturated = self._saturation is not None and self._saturation.happened
        incoming, outgoing = tuple(self._incoming), tuple(self._outgoing)
        self._reset()
        if observers := still_observing(self._observers):
            self._reporter.backward(incoming, outgoing, saturated, observers)

"""The backward pass. It frees what each node kept as soon as that node has run."""

from __future__ import annotations

import contextvars
import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from amp import kernels
from amp.formats.reference import without_subnormals
from amp.frontends import events
from amp.frontends.numpy import writes
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.tape import Node, Patch, saved_arrays
from amp.kernels import memory, settings
from amp.kernels.memory import owner
from amp.kernels.settings import Saturation
from amp.policy.status import FoundInf
from amp.support.dtypes import DType, NDArray

_finishers: ContextVar[list[Callable[[], None]]] = ContextVar("amp_finishers")


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` once the backward pass now running has ended. This is for gradient hooks."""
    _finishers.get().append(callback)


def _require_runnable(node: Node) -> None:
    """Raise if what the node saved has been freed or changed."""
    if node.backward is None and node.restore is None:
        raise RuntimeError(
            f"backward has already run through {node.call.op} and freed what it kept; "
            "run the forward pass again, or pass retain_graph=True to the first backward()"
        )
    if node.clock != writes.clock:
        require_unchanged(saved_arrays(node.backward), node.clock, node.call.op)


def require_unchanged(saved: Sequence[NDArray], time: int, user: str) -> None:
    """Raise if any of the arrays was changed in place after `time`."""
    if any(writes.changed_since(array, time) for array in saved):
        raise RuntimeError(
            f"a tensor that {user} kept for backward was changed in place afterwards; "
            "call backward() before the change, or change a clone()"
        )


def _count_uses(root: Any) -> Counter[int]:
    """Return how many gradients each node and leaf waits for, by id.

    A graph that cannot run is refused here, before any node has run."""
    uses = Counter({id(root): 1})
    unvisited = [root] if type(root) is Node else []
    while unvisited:
        node = unvisited.pop()
        _require_runnable(node)
        for parent in node.parents:
            if parent is not None:
                uses[id(parent)] += 1
                if uses[id(parent)] == 1 and type(parent) is Node:
                    unvisited.append(parent)
    return uses


class _BackwardPass:
    """One backward pass: the gradients summed so far, and the nodes that have all of theirs."""

    def __init__(self, root: Any, retain_graph: bool) -> None:
        self.uses = _count_uses(root)
        self.retain_graph = retain_graph
        self.sums: dict[int, tuple[NDArray, bool]] = {}  # with whether nothing else shares the array
        self.ready: list[tuple[int, Node]] = []
        self.found_infs: list[FoundInf] = []

    def _add_patch(self, target: Any, patch: Patch) -> None:
        """Add a gradient that covers one slice to the target's sum, in place."""
        total, unshared = self.sums.get(id(target)) or (memory.zeros(patch.shape, target.dtype), True)
        total = total if unshared else kernels.copy(total)
        part = total[patch.key]
        kernels.elementwise("add", target.dtype, part, patch.values, out=part)
        self.sums[id(target)] = total, True

    def deliver(self, target: Any, gradient: NDArray | Patch | None, unshared: bool) -> None:
        """Add one gradient to the sum of a node or a leaf, and pass the sum on once it is complete."""
        key = id(target)
        if isinstance(gradient, Patch):
            self._add_patch(target, gradient)
        elif gradient is not None:
            if key in self.sums:
                gradient = kernels.elementwise("add", target.dtype, self.sums[key][0], gradient)
                unshared = True
            self.sums[key] = gradient, unshared
        self.uses[key] -= 1
        if self.uses[key]:
            return
        if type(target) is Node:
            # The latest node runs first, so that sums always have one order.
            heapq.heappush(self.ready, (-target.call.number, target))
        elif key in self.sums:
            target._accumulate(*self.sums.pop(key))

    def run(self, node: Node) -> None:
        """Compute a node's gradients, and deliver them to its parents."""
        if node.found_inf is not None:
            self.found_infs.append(node.found_inf())
        gradient = self.sums.pop(id(node), (None,))[0]
        if gradient is None:
            for parent in node.parents:
                if parent is not None:
                    self.deliver(parent, None, False)
            return
        if node.retained is not None and (tensor := node.retained()) is not None:
            tensor._accumulate(gradient, False)
        if node.backward is None and node.restore is not None:
            node.restore.run()
        call = node.call
        if call.saturates and call.reporter is not None:
            with Saturation() as saturation:
                results = self._gradients(node, gradient)
                self._deliver_to_parents(node, gradient, results, saturation)
            call.reporter.flag_backward(saturation.happened, self.found_infs)
        else:
            self._deliver_to_parents(node, gradient, self._gradients(node, gradient), None)

    def _gradients(self, node: Node, gradient: NDArray) -> list[Any]:
        """Call a node's backward function, and return a gradient or None for each parent."""
        assert node.backward is not None
        results = [
            np.asarray(each) if isinstance(each, np.generic) else each for each in node.backward(gradient)
        ]
        if node.call.decision.flushes:
            results = [_flushed(each, node.call.dtype) for each in results]
        if not self.retain_graph:
            node.backward = node.restore = None
        results += [None] * (len(node.parents) - len(results))
        for place, (parent, result) in enumerate(zip(node.parents, results, strict=True)):
            if parent is None:
                results[place] = None
            elif type(result) is np.ndarray:
                results[place] = kernels.cast(result, parent.dtype)
        return results

    def _deliver_to_parents(
        self, node: Node, gradient: NDArray, results: list[Any], saturation: Saturation | None
    ) -> None:
        """Report a node's gradients to the observers, and add each to its parent's sum."""
        arrays = tuple(each.values if type(each) is Patch else each for each in results)
        if node.call.observed and events.observers.get():
            saturated = saturation is not None and saturation.happened
            contextvars.copy_context().run(_report, node.call, gradient, arrays, saturated)
        for parent, result, array in zip(node.parents, results, arrays, strict=True):
            if parent is not None:
                is_leaf = type(parent) is not Node and array is not None
                self.deliver(parent, result, is_leaf and _is_unshared(array, (gradient, *arrays)))


def _flushed(gradient: Any, dtype: DType) -> Any:
    """Return a gradient as a device stores it that turns subnormals into zero."""
    return without_subnormals(gradient, dtype) if isinstance(gradient, np.ndarray) else gradient


def _report(call: Call, gradient: NDArray, results: tuple[Any, ...], saturated: bool) -> None:
    """Send the backward event to the observers. It must run in a copy of the context."""
    settings.saturation.set(None)  # what the observers compute does not run on the device
    (call.reporter or call.new_reporter()).backward((gradient,), results, saturated, events.observers.get())


def _is_unshared(array: NDArray, neighbours: Sequence[NDArray | None]) -> bool:
    """Return whether a leaf can keep the array as its gradient, with no copy."""
    buffer = owner(array)
    whole = array.flags.carray and array.size == buffer.size
    return whole and sum(each is not None and owner(each) is buffer for each in neighbours) == 1


def backward(root: Any, gradient: NDArray, retain_graph: bool) -> None:
    """Propagate `gradient` from a node, or give it to a leaf."""
    run = _BackwardPass(root, retain_graph)
    finishers: list[Callable[[], None]] = []
    token = _finishers.set(finishers)
    try:
        run.deliver(root, gradient, False)
        while run.ready:
            run.run(heapq.heappop(run.ready)[1])
        for finish in finishers:
            finish()
    finally:
        _finishers.reset(token)

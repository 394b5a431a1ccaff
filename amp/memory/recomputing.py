"""`recompute`: keep a function's inputs in place of its activations, and run it again in backward.

The tape keeps its nodes and drops only what they hold. The second run hands that back, node for node, so
gradients are summed in the same order and come out bit for bit the same.
"""

from __future__ import annotations

import contextvars
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from amp.frontends import events
from amp.frontends.numpy import random, tape, writes
from amp.frontends.numpy.backward import require_unchanged
from amp.frontends.numpy.storage import Storage
from amp.frontends.numpy.tape import Node
from amp.frontends.protocol import find_frontend
from amp.primitives import histories
from amp.support.blocks import assigned
from amp.support.dtypes import NDArray
from amp.support.nests import children

Result = TypeVar("Result")
_inside_recompute: contextvars.ContextVar[bool] = contextvars.ContextVar("amp_recomputed", default=False)


def arrays_in(nest: Any) -> list[NDArray]:
    """Return the arrays of a nest of arrays and tensors.

    Unlike `nests.leaves`, this never consumes an iterator that the function is about to read."""
    if isinstance(nest, Storage | np.ndarray):
        return [nest.numpy() if isinstance(nest, Storage) else nest]
    return [array for item in children(nest).values() for array in arrays_in(item)]


def require_numpy_frontend(value: Any, feature: str) -> None:
    """Raise if the value is a tensor or a module of another front end."""
    if (frontend := find_frontend(value)) is not None and frontend.name != "numpy":
        raise TypeError(
            f"{feature} works on amp.nn models; use torch.utils.checkpoint or "
            "paddle.distributed.fleet.utils.recompute, which recompute under the forward's policy"
        )


def _raise_diverged() -> NoReturn:
    raise RuntimeError(
        "the function given to recompute ran other ops the second time, or gave other values. It must depend "
        "only on its weights, amp's random state and its arguments, which must not be refilled before "
        "backward, and the model must stay in the same mode. Draw NumPy's random numbers outside it"
    )


def _checksum(arrays: list[NDArray]) -> list[int]:
    return [zlib.crc32(each.ravel("K").view(np.uint8).data) for each in arrays]


class _RecomputedCall:
    """One call of `recompute`, with what is needed to repeat it exactly."""

    def __init__(self, run: Callable[[], Any], inputs: list[NDArray]) -> None:
        self._inputs = inputs
        self._checksum: list[int] = []
        self._amaxes = histories.snapshot()
        self._run = run
        self._context = contextvars.copy_context()  # the policy and the module path
        self._clock = writes.clock
        self._keys: list[int] = []
        self._nodes: list[tuple[weakref.ref[Node], tuple[Any, ...]]] = []

    def run_first(self) -> Any:
        """Run the function, and drop what its tape nodes save for backward."""
        kept = list(self._inputs)  # weights are appended as the ops use them
        draw, outer = random.source.get(), tape.collector.get()

        def record_key() -> int:
            self._keys.append(draw())
            return self._keys[-1]

        def restore() -> None:
            require_unchanged(kept, self._clock, "recompute")
            self._restore()

        def drop_saved(node: Node) -> None:
            self._nodes.append((weakref.ref(node), _signature(node)))
            kept.extend(parent.numpy() for parent in node.parents if isinstance(parent, Storage))
            node.backward, node.restore = None, tape.Restore(restore, kept)
            if outer is not None:
                outer(node)

        with (
            assigned(random.source, record_key),
            assigned(tape.collector, drop_saved),
            assigned(_inside_recompute, True),
        ):
            result = self._run()
        self._checksum = _checksum([*self._inputs, *arrays_in(result)])
        return result

    def _run_again(self) -> list[Node]:
        """Repeat the call with the first run's random keys, and return the new tape nodes."""
        keys = self._keys[::-1]
        nodes = list[Node]()
        random.source.set(lambda: keys.pop() if keys else _raise_diverged())
        tape.collector.set(nodes.append)
        tape.replaying.set(True)
        events.observers.set(())
        _inside_recompute.set(True)
        histories.replayed.set(self._amaxes)
        result = self._run()
        if _checksum([*self._inputs, *arrays_in(result)]) != self._checksum:
            _raise_diverged()
        return nodes

    def _restore(self) -> None:
        """Repeat the call, and give the first run's nodes their backward functions back."""
        new_nodes = self._context.copy().run(self._run_again)
        if [_signature(new_node) for new_node in new_nodes] != [signature for _, signature in self._nodes]:
            _raise_diverged()
        for new_node in new_nodes:
            if new_node.clock != writes.clock:
                require_unchanged(tape.saved_arrays(new_node.backward), new_node.clock, new_node.call.op)
        for (reference, _), new_node in zip(self._nodes, new_nodes, strict=True):
            if (node := reference()) is not None and node.restore is not None:
                node.backward, node.clock, node.restore = new_node.backward, new_node.clock, None


def _signature(node: Node) -> tuple[Any, ...]:
    """Return what must be equal in the tape nodes of the two runs."""
    return (
        node.call.op,
        node.dtype,
        [each.shape for each in tape.saved_arrays(node.backward)],
        node.call.needs,
    )


def recompute(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `function(*args, **kwargs)` and keep none of its activations. Backward runs it again.

    The second run has the first one's policy, module path and dropout masks. It leaves running statistics
    alone, and observers do not see it. Inside another `recompute` this is a plain call.
    """
    for value in (function, *args):
        require_numpy_frontend(value, "amp.recompute")
    if _inside_recompute.get() or not tape.recording.get():
        return function(*args, **kwargs)
    result: Result = _RecomputedCall(lambda: function(*args, **kwargs), arrays_in((args, kwargs))).run_first()
    return result

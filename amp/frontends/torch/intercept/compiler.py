"""The patches of Dynamo that a block needs. This file is imported only once Dynamo is."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from amp.frontends.torch.compiled import dynamo
from amp.frontends.torch.compiled.planning import must_run_eagerly
from amp.frontends.torch.features import COMPILER
from amp.frontends.torch.intercept.mode import Interceptor, interceptor
from amp.policy import active
from amp.support.blocks import Undos
from amp.support.patches import SharedPatches, patch

_callback_by_stance = getattr(*dynamo.CALLBACK)
_function_of_mode = getattr(*dynamo.FUNCTION_OF_MODE)
_without_modes: Any = getattr(*dynamo.GRAPH_WITHOUT_MODES, None)


def _callback_unless_eager(callback: Any) -> Any:
    """Return Dynamo's callback for a compiled function that is starting, or None if it must run eagerly.

    PyTorch's `force_eager` stance would hold for all threads, and for the higher-order ops that need Dynamo.
    And after a graph break, Dynamo would never compile the code again."""
    if callback and not dynamo.compiles_one_higher_order_op():
        if must_run_eagerly(active.current.get()):
            dynamo.excuse_fullgraph()
            return None
        if COMPILER.missing and interceptor() is not None:  # here, Dynamo does not wrap the error
            COMPILER.require()
    return _callback_by_stance(callback)


@contextmanager
def _graph_without_modes() -> Iterator[None]:
    """Keep amp's mode on for a higher-order op that eager code has called: its graph has no casts."""
    mode = interceptor() if dynamo.compiles_one_higher_order_op() else None
    with _without_modes(), mode or nullcontext():
        yield


def _traceable_function(trace: Any, owner: Any) -> Any:
    """Return the `__torch_function__` for Dynamo to trace. That of amp's mode is machine code."""
    if isinstance(getattr(owner, "value", None), Interceptor):
        return dynamo.traced_attribute(trace, owner, Interceptor.trace.__name__)
    return _function_of_mode(trace, owner)


def _install(undos: Undos) -> None:
    patch(undos, *dynamo.FUNCTION_OF_MODE, _traceable_function)
    patch(undos, *dynamo.CALLBACK, _callback_unless_eager)
    if _without_modes is not None:
        patch(undos, *dynamo.GRAPH_WITHOUT_MODES, _graph_without_modes)
    for each in dynamo.PATCHES:
        patch(undos, *each)


patches = SharedPatches(_install)

"""In-place ops. The policy never casts them, and the result keeps the tensor's dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events
from amp.frontends.numpy import ops, tape, writes
from amp.frontends.numpy.ops.common import named
from amp.frontends.numpy.ops.indexing import index_put, plain_key
from amp.frontends.numpy.storage import Storage, as_array, is_writable, locate
from amp.frontends.values import inherit
from amp.policy import active
from amp.support.dtypes import FLOATS


def _needs_recording(target: Storage, other: Any) -> bool:
    """Return whether the write must go on the tape. Raise if it would make a gradient wrong."""
    if not tape.recording.get() or not (target.requires_grad or getattr(other, "requires_grad", False)):
        return False
    if target.requires_grad and target.is_leaf:
        raise RuntimeError("a leaf that requires a gradient can only be changed in place under amp.no_grad()")
    if any(alias() is not None and alias() is not target for alias in target._aliases or ()):
        raise RuntimeError(
            "this tensor shares memory with a view, whose gradient an in-place change would falsify; "
            "write x = x + y in place of x += y, or clone() it first"
        )
    return True


def _overwrite_with_result(target: Any, other: Any, compute: Callable[[Any], Any]) -> Any:
    """Store `compute(target)` in the target, which takes over the result's tape node."""
    is_recorded = _needs_recording(target, other)
    with active.resumed(None):
        # The op may keep its operand for backward.
        result = compute(ops.clone(target) if is_recorded else target)
        if result.shape != target.shape or (result.dtype in FLOATS and target.dtype not in FLOATS):
            raise ValueError(
                f"{result.dtype} of shape {result.shape} does not fit in {target.dtype} of {target.shape}"
            )
        result = ops.cast(result, target.dtype)
    _write(target, ..., result.numpy())
    if is_recorded:
        target._node, target._requires_grad = result._node, True
    return target


def _write(target: Storage, key: Any, values: Any) -> None:
    """Store values in `target[key]` with no gradient, and note the write for the tape's version check."""
    if not is_writable(target.numpy()):
        raise ValueError(
            "this tensor is read-only or broadcast, so it cannot be changed in place; clone() it"
        )
    target._array[key] = kernels.cast(values, target.dtype)
    writes.record(target._array)
    if events.observers.get():
        inherit(locate(target._array[key]), [locate(values)])


def in_place_method(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return the in-place form of a binary op, such as `add_`."""

    def update(target: Any, other: Any) -> Any:
        return _overwrite_with_result(
            target, other, lambda current: function(current, current if other is target else other)
        )

    name = function.__name__
    return named(update, f"{name}_", f"Apply `{name}` in place, keeping the dtype, and return the tensor.")


def set_item(target: Any, key: Any, values: Any) -> None:
    """Run `target[key] = values`."""
    if _needs_recording(target, values):
        _overwrite_with_result(target, values, lambda current: index_put(current, values, key=plain_key(key)))
    else:
        _write(target, plain_key(key), np.asarray(values) if isinstance(values, float) else as_array(values))


def assign(target: Any, values: Any) -> Any:
    """Write `values` over every element, with broadcasting, and return the tensor."""
    set_item(target, ..., values)
    return target


def replace_data(target: Storage, values: Any) -> None:
    """Give the tensor new memory with a copy of `values`, in its own dtype and shape.

    This is `target.data = values`. As in PyTorch, an earlier `.data` keeps the old values."""
    old = target.numpy()
    new = as_array(values)
    if new.shape != old.shape:
        raise ValueError(f".data must keep its shape {old.shape}, and got {new.shape}; make a new tensor")
    if new is not old:
        target._array = np.empty(old.shape, old.dtype)
        _write(target, ..., new)


def fill_with_zeros(target: Any) -> Any:
    """Set every element to zero, and return the tensor."""
    return assign(target, 0)

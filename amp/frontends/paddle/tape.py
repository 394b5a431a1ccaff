"""Nodes of amp's own on Paddle's tape.

A `PyLayer` would crash the process in a second backward pass, and a hook on a `grad_fn` leaks what it
returns. So each node is made of links: `transpose`s that move nothing, on whose results hooks put the true
gradients in. A hook must keep its gradient's dtype.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from amp.frontends.paddle.tensors import RAW, dtype_of, store, tensor_of
from amp.policy.status import FoundInf
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, DType

Backward = Callable[[Tensor], Sequence[Any]]
_alias_of = Tensor._new_shared_tensor  # as it was before amp wrapped it


@dataclass
class Pass:
    """One backward pass."""

    retains: bool = True  # whether the tape will be used again
    differentiates: bool = False  # whether its gradients go on the tape themselves
    found_infs: list[FoundInf] = field(default_factory=list)  # of the scalers whose losses it started from
    error: BaseException | None = None  # from a hook. Paddle would turn it into an OSError


_pass: ContextVar[Pass | None] = ContextVar("amp_paddle_pass", default=None)
_leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # that amp's ops have read
saved_tensor_hooks: list[Callable[[Any], Any]] = []  # the two in force, which hold for the whole process


def current_pass() -> Pass:
    return _pass.get() or Pass()


def is_running() -> bool:
    """Return whether the caller is inside a backward pass."""
    return _pass.get() is not None


def _as_pass(run: Callable[..., Any], is_partial: bool) -> Callable[..., Any]:
    """Wrap an entry of the engine. A pass inside another, as in a recomputation, has its scalers."""

    def in_pass(*args: Any) -> Any:
        retains, differentiates = args[3:5] if is_partial else (args[2], False)
        this = Pass(retains, differentiates, current_pass().found_infs)
        with assigned(_pass, this), paddle.set_grad_enabled(paddle.is_grad_enabled()):
            try:
                return run(*args)
            except OSError as error:
                raise this.error or error from None

    return in_pass


@functools.cache
def install() -> None:
    """Follow backward passes and saved-tensor hooks from now on, since a node may be used at any time."""
    eager = core.eager
    eager.run_backward = _as_pass(eager.run_backward, is_partial=False)
    eager.run_partial_grad = _as_pass(eager.run_partial_grad, is_partial=True)

    def noting(change: Callable[..., None], *hooks: Any) -> None:
        change(*hooks)
        saved_tensor_hooks[:] = hooks

    for name in ("register_saved_tensors_hooks", "reset_saved_tensors_hooks"):
        setattr(eager, name, functools.partial(noting, getattr(eager, name)))


def in_hook(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function from a hook of the running pass."""
    this = current_pass()
    try:
        if not this.differentiates:
            return function(*args)
        with paddle.set_grad_enabled(True):
            return function(*args)
    except BaseException as error:
        this.error = error
        raise


def is_recorded(tensor: Tensor | None) -> bool:
    """Return whether an op on the tensor goes on the tape."""
    return tensor is not None and not tensor.stop_gradient and paddle.is_grad_enabled()


def _link(earlier: Tensor, value: Tensor, replace: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return `value` as the successor of `earlier` on the tape. `replace` changes its gradient."""
    alias = _alias_of(earlier)  # which has the same place on the tape
    store(alias, value)
    linked = RAW.transpose(alias, list(range(value.ndim)))
    if replace is not None:
        linked._register_grad_hook(functools.partial(in_hook, replace))
    return linked


@functools.cache
def _stand_in(dtype: DType, ndim: int = 1) -> Tensor:
    return tensor_of(np.zeros((1,) * ndim, dtype))


def node(operands: Sequence[Any], result: Tensor, backward: Backward) -> Tensor:
    """Put a result on the tape. `backward` returns each recorded operand's gradient, in its dtype.

    One link takes the result's gradient, and one for each operand gives its own. Stand-ins pass between."""
    recorded = {position: each for position, each in enumerate(operands) if is_recorded(each)}
    if not recorded:
        return result
    (position, first), *others = recorded.items()
    if not others and first.dtype is result.dtype:
        return _link(
            _link(first, _stand_in(dtype_of(first), first.ndim), lambda x: backward(x)[position]), result
        )
    found: dict[int, Tensor] = {}
    stand_in, positions = _stand_in(dtype_of(result)), list(recorded)

    def run(gradient: Tensor) -> Tensor:
        gradients = backward(gradient)
        found.update({each: gradients[each] for each in positions})
        return stand_in

    givers = [
        _link(each, _stand_in(dtype_of(each), each.ndim), functools.partial(found.pop, position))
        for position, each in recorded.items()
    ]
    joined = RAW.add_n([_link(each, _stand_in(FLOAT32)) for each in givers]) if others else givers[0]
    return _link(_link(joined, stand_in, run), result)


def _node_of(tensor: Tensor) -> Any:
    """Return `tensor.grad_fn`. Each read of that leaks a reference, which would keep the whole tape."""
    if (found := tensor.grad_fn) is not None:
        before = sys.getrefcount(found)
        if tensor.grad_fn is found and sys.getrefcount(found) > before:
            for _ in range(2):
                ctypes.pythonapi.Py_DecRef(ctypes.py_object(found))
    return found


def note_leaves(leaves: list[Tensor]) -> None:
    """Remember the leaves that an op reads, since Paddle's tape does not lead back to tensors."""
    for each in leaves:
        _leaves[id(each)] = each


def leaves_of(loss: Tensor) -> list[Tensor]:
    """Return those of the noted leaves that a backward pass from the loss reaches."""
    reached, pending = set(), [_node_of(loss)]
    while pending:
        if (each := pending.pop()) is not None and each.node_ptr() not in reached:
            reached.add(each.node_ptr())
            pending += each.next_functions
    return [each for each in list(_leaves.values()) if (own := _node_of(each)) and own.node_ptr() in reached]

"""Nodes of amp's own on Paddle's tape.

A `PyLayer` would crash the process in a second backward pass. So each node is made of `transpose`s that
move nothing, and hooks on those put the true gradients in. A hook must keep its gradient's dtype.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from amp.frontends.paddle.tensors import PADDLE_FLOATS, RAW, store
from amp.policy.status import FoundInf
from amp.support.blocks import assigned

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


def _link(earlier: Tensor, value: Tensor, gradient_for: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Return `value` as the successor of `earlier` on the tape."""
    alias = _alias_of(earlier)  # which has the same place on the tape
    store(alias, value)
    linked = RAW.transpose(alias, list(range(value.ndim)))
    if gradient_for is not None:
        linked.grad_fn._register_post_hook(lambda gradients, _: (in_hook(gradient_for, gradients[0]),))
    return linked


_STAND_INS = {id(each): RAW.full([1], 0.0, each, paddle.CPUPlace()) for each in PADDLE_FLOATS.values()}


def node(operands: Sequence[Any], result: Tensor, backward: Backward) -> Tensor:
    """Put a result on the tape. `backward` returns each recorded operand's gradient, in its dtype."""
    recorded = {position: each for position, each in enumerate(operands) if is_recorded(each)}
    if not recorded:
        return result
    (position, first), *others = recorded.items()
    if not others and first.dtype is result.dtype:
        return _link(first, result, lambda gradient: backward(gradient)[position])
    found: dict[int, Tensor] = {}
    stand_in, positions = _STAND_INS[id(result.dtype)], list(recorded)

    def run(gradient: Tensor) -> Tensor:
        gradients = backward(gradient)
        found.update({each: gradients[each] for each in positions})
        return stand_in

    inlets = [
        _link(each, _STAND_INS[id(each.dtype)], functools.partial(found.pop, position))
        for position, each in recorded.items()
    ]
    if others:
        inlets = [RAW.add_n([_link(each, _STAND_INS[id(paddle.float32)]) for each in inlets])]
    return _link(inlets[0], result, run)


def note_leaves(leaves: list[Tensor]) -> None:
    """Remember the leaves that an op reads, since Paddle's tape does not lead back to tensors."""
    for each in leaves:
        _leaves[id(each)] = each


def leaves_of(loss: Tensor) -> list[Tensor]:
    """Return those of the noted leaves that a backward pass from the loss reaches."""
    reached, pending = set(), [loss.grad_fn]
    while pending:
        if (each := pending.pop()) is not None and each.node_ptr() not in reached:
            reached.add(each.node_ptr())
            pending += each.next_functions
    return [each for each in list(_leaves.values()) if each.grad_fn and each.grad_fn.node_ptr() in reached]

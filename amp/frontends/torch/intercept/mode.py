"""The `TorchFunctionMode` through which a thread's PyTorch calls reach the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeGuard

import torch
from torch.overrides import TorchFunctionMode

from amp.frontends import events
from amp.frontends.events import Observer
from amp.frontends.torch import native, private
from amp.frontends.torch.intercept import comparable, flags, foreign, shortcuts
from amp.frontends.torch.intercept.dispatch import (
    dispatch,
    report_narrowing,
    run_observed,
    wake_at_mixed_product,
)
from amp.frontends.torch.intercept.shortcuts import optimizer_step
from amp.frontends.torch.plan.catalog import Role, TorchOp, describe
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.run import statistics, weight_casts
from amp.frontends.torch.run.fallback import composite_arguments
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.policy import active
from amp.policy.active import Region
from amp.support.blocks import Block, Undos

_AS_IT_IS = nullcontext()


class Interceptor(TorchFunctionMode):
    """Sees each call of a PyTorch function. Its `__torch_function__` is native, and takes the shortcuts.

    It holds no policy: a thread's asyncio tasks share it, and each finds its own in its context."""

    def __init__(self) -> None:
        self.users: set[object] = set()

    def trace(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Stand in for `__torch_function__` while Dynamo traces."""
        from amp.frontends.torch.compiled.calls import trace_call

        return trace_call(self, func, types, args, kwargs or {})

    def run(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Run a call that has no shortcut."""
        kwargs = kwargs or {}
        op = describe(func)
        if op is None or any(map(shortcuts.has_own_ops, types)):
            return _run_foreign(func, args, kwargs, active.current.get(), events.observers.get())
        if op.role is Role.COMPOSITE:
            with self:
                return private.redispatch_function(func, types, *composite_arguments(args, kwargs))
        with comparable.drawing_alike(op, args, kwargs) if comparable.draws_alike.get() else _AS_IT_IS:
            return self._run_op(op, func, types, args, kwargs)

    def _run_op(
        self, op: TorchOp, func: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        region, observers = active.current.get(), events.observers.get()
        if region is not None and region.waiting is not None:
            wake_at_mixed_product(Invocation(op, func, args, kwargs), region)
        if region is None or region.policy is None or _is_optimizer_arithmetic():
            with _native_autocast(region):
                is_observed = observers and not _is_optimizer_arithmetic()
                if is_observed and (call := Invocation(op, func, args, kwargs)).operands:
                    return run_observed(call, region)
                return func(*args, **kwargs)
        if region.shortcuts is None:
            shortcuts.attach(region)
            return self.__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        result = dispatch(func, args, kwargs, region)
        if observers and op.role is Role.CAST and args and events.follows_casts(observers):
            report_narrowing(args[0], result, region)
        return result


Interceptor.__torch_function__ = native.make_lookup(  # type: ignore[method-assign]
    Interceptor, "run", shortcuts.NOT_OPS, (active.current, "shortcuts"), shortcuts.DEFAULTS
)
private.only_inlined(Interceptor.run)


def _is_optimizer_arithmetic() -> bool:
    """Return True inside an optimizer's step, but not in its closure, which records gradients."""
    return optimizer_step.get() is not None and not torch.is_grad_enabled()


def _native_autocast(region: Region | None) -> Any:
    """Return a context that sets PyTorch's autocast for a call that amp does not decide.

    It is off where its flags were not set for the running code."""
    if _is_optimizer_arithmetic() and region is not None:
        return private.without_native_autocast()
    if region is None or region.policy is None:
        return private.without_native_autocast() if flags.are_set_by_amp_alone() else nullcontext()
    default = TORCH_FLOATS[region.policy.dtype]
    if (own_flags := flags.changed_by_model(default)) is None or flags.HAS_ACCELERATOR:
        return nullcontext()
    asked = flags.dtype_asked(own_flags, "cpu", default)  # a region for "cuda" holds in a preview
    if asked is None or asked is torch.float32:
        return private.without_native_autocast()
    return Block(flags.overwrite, ((True, asked),) * len(own_flags))


def _is_left_to_autocast(region: Region | None, func: Callable[..., Any]) -> TypeGuard[Region]:
    """Return True for another library's op that runs under the flags which the block has set."""
    if region is None or region.policy is None or describe(func) or not foreign.is_registered_op(func):
        return False
    return flags.changed_by_model(TORCH_FLOATS[region.policy.dtype]) is None


def _run_foreign(
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    region: Region | None,
    observers: tuple[Observer, ...],
) -> Any:
    """Run a call that is no op of amp's. Note its products, and the start and end of an optimizer's step."""
    if describe(func) is None and foreign.only_inspects_or_creates(func):
        shortcuts.NOT_OPS.add(func)
        return func(*args, **kwargs)
    if region is not None and region.is_idle and foreign.may_multiply(func):
        region.saw_op = True  # PyTorch's autocast casts it
    if getattr(func, "__name__", "").startswith("_fused_"):  # an optimizer's kernel moves no version counter
        weight_casts.forget_all()
    elif _is_left_to_autocast(region, func):
        shortcuts.Place(func, args, kwargs, region).leave_to_pytorch()
    with _native_autocast(region):
        if func in foreign.BACKWARD_PASSES:
            statistics.end_pass()
            # An accelerator's backward would run on another thread, whose context has no observers.
            with torch.autograd.set_multithreading_enabled(False) if observers else nullcontext():
                if region is not None and region.policy is not None:
                    return foreign.run_backward(func, args, kwargs)
                return func(*args, **kwargs)
        if observers and not _is_optimizer_arithmetic() and (describe(func) or foreign.may_multiply(func)):
            return foreign.run_counting_products(func, args, kwargs, region, observers)
        result = func(*args, **kwargs)
    if func is private.OPEN_PROFILER_RANGE:
        if args[0].startswith("Optimizer.step") and optimizer_step.get() is None:
            optimizer_step.set(result)
    elif func is private.CLOSE_PROFILER_RANGE and args[0] is optimizer_step.get():
        optimizer_step.set(None)
    return result


def _modes() -> list[Any]:
    """Return this thread's function modes, outermost first."""
    return [private.function_mode_at(index) for index in range(private.function_mode_count())]


def interceptor() -> Interceptor | None:
    """Return the interceptor on this thread's mode stack, if there is one."""
    return next((each for each in _modes() if isinstance(each, Interceptor)), None)


def intercept(undos: Undos) -> None:
    """Put one interceptor on this thread's mode stack, until its last user leaves."""
    present = interceptor()
    mode = present or Interceptor()
    user = object()
    undos.append(functools.partial(_leave, mode, user))
    undos.assign(optimizer_step, optimizer_step.get())  # an interrupt can keep a step's range open
    mode.users.add(user)
    if present is None:
        with without_spectator():
            private.push_function_mode(mode)


class Spectator(TorchFunctionMode):
    """A mode that stays above the interceptor, and so sees calls as the program wrote them."""


def push(undos: Undos, mode: TorchFunctionMode) -> None:
    """Put a mode on top of this thread's stack, until `undos` is run."""
    undos.append(functools.partial(_remove, mode))
    private.push_function_mode(mode)


def spectator() -> Spectator | None:
    return next((each for each in _modes() if isinstance(each, Spectator)), None)


def without_spectator() -> AbstractContextManager[None]:
    """Return a block with this thread's spectator off the stack. After it, that is on top again."""
    return _AS_IT_IS if (found := spectator()) is None else Block(_lift, found)


def _lift(undos: Undos, mode: TorchFunctionMode) -> None:
    undos.append(lambda: mode in _modes() or private.push_function_mode(mode))
    _remove(mode)


def _leave(mode: Interceptor, user: object) -> None:
    """Drop one user of the mode, and take the mode off the stack if that was the last."""
    mode.users.discard(user)
    if not mode.users:
        _remove(mode)


def _remove(mode: TorchFunctionMode) -> None:
    if mode not in (modes := _modes()):
        return
    above = modes[modes.index(mode) + 1 :]  # blocks may end out of order
    for _ in range(len(above) + 1):
        private.pop_function_mode()
    for other in above:
        private.push_function_mode(other)

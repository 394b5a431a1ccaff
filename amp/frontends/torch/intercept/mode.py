"""The `TorchFunctionMode` through which a thread's PyTorch calls reach the dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from amp.frontends import events
from amp.frontends.events import Observer
from amp.frontends.paths import paths_of_op, running
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags, foreign
from amp.frontends.torch.intercept.dispatch import dispatch, run_observed, wake_at_mixed_product
from amp.frontends.torch.plan.catalog import Role, TorchOp, describe
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import is_exporting, is_weight_update, plans_of, signature_of
from amp.frontends.torch.run.executor import execute
from amp.frontends.torch.run.fallback import composite_arguments
from amp.frontends.torch.tensors import LOW, TORCH_FLOATS
from amp.frontends.weights import is_master
from amp.policy import active
from amp.policy.active import Region
from amp.support.blocks import Block, Undos

_COMPOSITE = Role.COMPOSITE
_VIEW = Role.VIEW
# The profiler range around a running `Optimizer.step`: unlike a step hook, it also ends on an error.
_optimizer_step: ContextVar[object] = ContextVar("amp_optimizer_step", default=None)


class Interceptor(TorchFunctionMode):
    """Sees each call of a PyTorch function, and runs it by a remembered plan or through the dispatcher.

    It holds no policy: a thread's asyncio tasks share it, and each finds its own in its context."""

    def __init__(self) -> None:
        self.users: set[object] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            from amp.frontends.torch.compiled.calls import trace_call

            return trace_call(self, func, types, args, kwargs)
        op = describe(func)
        region = active.current.get()
        observers = events.observers.get()
        if op is None or (types and _has_own_ops(types)):
            return _run_foreign(func, args, kwargs, region, observers)
        if op.role is _COMPOSITE:
            with self:
                return private.redispatch_function(func, types, *composite_arguments(args, kwargs))
        if region is not None and region.waiting is not None:
            wake_at_mixed_product(Invocation(op, func, args, kwargs), region)
        if region is None or region.policy is None or _is_optimizer_arithmetic():
            with _native_autocast(region):
                is_observed = observers and not _is_optimizer_arithmetic()
                if is_observed and (call := Invocation(op, func, args, kwargs)).operands:
                    return run_observed(call, region)
                return func(*args, **kwargs)
        own_flags = flags.changed_by_model(TORCH_FLOATS[region.policy.dtype])
        if own_flags is not None and not observers and flags.are_all_off(own_flags):
            return func(*args, **kwargs)  # as they are while a compiled graph runs
        with private.without_native_autocast():
            if own_flags is not None or observers or is_exporting():
                return dispatch(Invocation(op, func, args, kwargs), region, own_flags)
            caster = region.caster()
            if op.role is _VIEW and _is_plain_view(op, args):
                return func(*args, **kwargs)
            # Without a named device, an accelerator's tensors follow another profile than this caster's.
            setting = [func, region.profile is None, is_weight_update(running.get(), region), *kwargs]
            sources: list[Tensor] = []
            values = (*args, *kwargs.values()) if kwargs else args
            signature = signature_of(setting, values, op.kind is not None, sources)
            if caster.scoped and signature is not None:
                signature = signature, paths_of_op(running.get(), region, sources)
            if (known := plans_of(caster).get(signature)) is None:
                return dispatch(Invocation(op, func, args, kwargs), region, None, signature)
            plan, matched = known
            if matched:
                region.matched |= matched
            return func(*args, **kwargs) if plan is None else execute(plan, func, args, kwargs)


private.only_inlined(Interceptor.__torch_function__)


def _is_plain_view(op: TorchOp, args: Any) -> bool:
    """Return True if an op that only moves values needs no plan, as is nearly always so."""
    if not args or not isinstance(source := args[0], Tensor) or "one_dtype" in op.facts:
        return False
    if source.dtype in LOW:
        return "repeat_values" not in op.facts or not source.requires_grad
    return not is_master(private.owner_of(source))


def _has_own_ops(types: Any) -> bool:
    """Return True if an operand's class implements the op itself, so that its parts are not ours to cast."""
    others = (kind for kind in types if not kind.__module__.startswith("torch.nested"))
    return any(not issubclass(kind, Tensor) or private.runs_its_own_ops(kind) for kind in others)


def _is_optimizer_arithmetic() -> bool:
    """Return True inside an optimizer's step, but not in its closure, which records gradients."""
    return _optimizer_step.get() is not None and not torch.is_grad_enabled()


def _native_autocast(region: Region | None) -> Any:
    """Return a context that sets PyTorch's autocast for a call that amp does not decide.

    It is off where its flags were not set for the running code."""
    if _is_optimizer_arithmetic() and region is not None:
        return private.without_native_autocast()
    if region is None or region.policy is None:
        return private.without_native_autocast() if flags.are_set_by_amp_alone() else nullcontext()
    default = TORCH_FLOATS[region.policy.dtype]
    if (own_flags := flags.changed_by_model(default)) is None or torch.accelerator.is_available():
        return nullcontext()
    asked = flags.dtype_asked(own_flags, "cpu", default)  # a region for "cuda" holds in a preview
    if asked is None or asked is torch.float32:
        return private.without_native_autocast()
    return Block(flags.overwrite, ((True, asked),) * len(own_flags))


def _run_foreign(
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    region: Region | None,
    observers: tuple[Observer, ...],
) -> Any:
    """Run a call that is no op of amp's. Note its products, and the start and end of an optimizer's step."""
    if func.__name__ == "__get__":  # an attribute, such as `.shape`
        return func(*args, **kwargs)
    if region is not None and region.is_idle and foreign.may_multiply(func):
        region.saw_op = True  # PyTorch's autocast casts it
    with _native_autocast(region):
        if func in foreign.BACKWARD_PASSES:
            # An accelerator's backward would run on another thread, whose context has no observers.
            with torch.autograd.set_multithreading_enabled(False) if observers else nullcontext():
                if region is not None and region.policy is not None:
                    return foreign.run_backward(func, args, kwargs)
                return func(*args, **kwargs)
        if observers and not _is_optimizer_arithmetic() and (describe(func) or foreign.may_multiply(func)):
            return foreign.run_counting_products(func, args, kwargs, region, observers)
        result = func(*args, **kwargs)
    if func is private.OPEN_PROFILER_RANGE:
        if args[0].startswith("Optimizer.step") and _optimizer_step.get() is None:
            _optimizer_step.set(result)
    elif func is private.CLOSE_PROFILER_RANGE and args[0] is _optimizer_step.get():
        _optimizer_step.set(None)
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
    undos.assign(_optimizer_step, _optimizer_step.get())  # an interrupt can keep a step's range open
    mode.users.add(user)
    if present is None:
        private.push_function_mode(mode)


def _leave(mode: Interceptor, user: object) -> None:
    """Drop one user of the mode, and take the mode off the stack if that was the last."""
    mode.users.discard(user)
    if mode.users or mode not in (modes := _modes()):
        return
    above = modes[modes.index(mode) + 1 :]  # blocks may end out of order
    for _ in range(len(above) + 1):
        private.pop_function_mode()
    for other in above:
        private.push_function_mode(other)

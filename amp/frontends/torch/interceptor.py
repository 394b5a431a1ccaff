"""The `TorchFunctionMode` through which a thread's PyTorch calls reach the dispatcher."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, redispatch_function

from amp.frontends.events import Observer, observers
from amp.frontends.paths import current_path
from amp.frontends.protocol import Undo
from amp.frontends.torch import sentinel
from amp.frontends.torch.calls import Call
from amp.frontends.torch.catalog import Op, Role, describe
from amp.frontends.torch.dispatch import dispatch
from amp.frontends.torch.shortcuts import form_of, remember, shortcuts_of
from amp.policy import active
from amp.policy.active import Region
from amp.support.messages import warn_once

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_COMPILED = (
    "amp chooses each op's dtype at run time, so ops inside amp.auto_cast or amp's observers run eagerly; "
    "drop fullgraph=True, or call the compiled function outside the block"
)
_COMPOSITE, _VIEW = Role.COMPOSITE, Role.VIEW
_compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_without_native_autocast = torch._C._DisableAutocast
_OPEN_RANGE = torch.ops.profiler._record_function_enter_new
_CLOSE_RANGE = torch.ops.profiler._record_function_exit._RecordFunction
# The profiler range around a running `Optimizer.step`: unlike a step hook, it also ends on an error.
_optimizer_step: ContextVar[object] = ContextVar("amp_optimizer_step", default=None)


def never_compiled(function: Function) -> Function:
    """A traced graph would freeze one policy, and replay it under any other."""
    return cast(Function, torch.compiler.disable(function, reason=_NOT_COMPILED))  # type: ignore[no-untyped-call]


class Interceptor(TorchFunctionMode):
    """It holds no policy: a thread's asyncio tasks share it, and each finds its own in its context."""

    def __init__(self) -> None:
        self.users = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if is_dynamo_compiling() or _compiler_callback():
            return _outside_compiler(self, func, types, args, kwargs)
        kwargs = kwargs or {}
        op, region, audience = describe(func), active.current.get(), observers.get()
        if op is not None and op.role is _COMPOSITE:
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if region is None and not sentinel.is_only_ours():
            return _route(op, func, args, kwargs, None, False, audience)
        casts = region is not None and region.policy is not None and not sentinel.is_lowered()
        with _without_native_autocast():
            if region is None or op is None or not casts or audience or _optimizer_step.get() is not None:
                return _route(op, func, args, kwargs, region, casts, audience)
            caster = region.caster()
            if op.role is _VIEW and not caster.scoped:
                return func(*args, **kwargs)
            # Without a named device, an accelerator's tensors follow another profile than this caster's.
            setting = [func, region.profile is None, caster.scoped and current_path(region), *kwargs]
            form = form_of(setting, (*args, *kwargs.values()) if kwargs else args, op.kind is not None)
            if (known := shortcuts_of(caster).get(form)) is None:
                return _route(op, func, args, kwargs, region, casts, audience, form)
            route, matched = known
            if matched:
                region.matched |= matched
            return route(*args, **kwargs)


@never_compiled
def _outside_compiler(mode: Interceptor, *call: Any) -> Any:
    warn_once("torch.compile gives no speed-up inside auto_cast: each op runs eagerly, under the policy")
    return mode.__torch_function__(*call)


def _route(
    op: Op | None,
    func: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    region: Region | None,
    casts: bool,
    audience: tuple[Observer, ...],
    form: Hashable = None,
) -> Any:
    if op is None:
        result = func(*args, **kwargs)
        if func is _OPEN_RANGE and args[0].startswith("Optimizer.step") and _optimizer_step.get() is None:
            _optimizer_step.set(result)
        elif func is _CLOSE_RANGE and args[0] is _optimizer_step.get():
            _optimizer_step.set(None)
        return result
    # An optimizer's own arithmetic is no part of the model; its closure, which records gradients, is.
    if not (casts or audience) or (_optimizer_step.get() is not None and not torch.is_grad_enabled()):
        return func(*args, **kwargs)
    call = Call(op, func, args, kwargs)
    if call.operands:
        return dispatch(call, region, casts, audience, form)
    if form is not None and region is not None:
        remember(region.caster(), form, func, frozenset())
    return func(*args, **kwargs)


def _modes() -> list[Any]:
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def intercept() -> Undo:
    """Put one interceptor on this thread's mode stack, until its last user leaves."""
    thread = threading.get_ident()
    mode = next((each for each in _modes() if isinstance(each, Interceptor)), None)
    if mode is None:
        mode = Interceptor()
        torch._C._push_on_torch_function_stack(mode)
    mode.users += 1

    def leave() -> None:
        mode.users -= 1
        if mode.users or threading.get_ident() != thread or mode not in (modes := _modes()):
            return
        above = modes[modes.index(mode) + 1 :]  # blocks may end out of order
        for _ in range(len(above) + 1):
            torch._C._pop_torch_function_stack()
        for other in above:
            torch._C._push_on_torch_function_stack(other)

    return leave

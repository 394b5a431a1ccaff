"""What is installed in PyTorch while a thread needs it: module hooks, and checkpoints that keep a policy."""

from __future__ import annotations

import functools
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.utils.checkpoint
from torch.compiler import is_dynamo_compiling

from amp.frontends.events import observers
from amp.frontends.paths import Frame, running
from amp.frontends.torch import private
from amp.frontends.torch.compiled.planning import callback_unless_eager
from amp.frontends.torch.intercept import flags, functions, preview
from amp.frontends.torch.intercept.backward import still_observing
from amp.frontends.torch.intercept.mode import intercept, interceptor
from amp.frontends.torch.run.recipes import forget_histories_on_loading
from amp.frontends.torch.run.zero_copy import as_in_forward, read_switch
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.frontends.torch.training.ddp import prepare_for_ddp
from amp.frontends.torch.training.modules import refresh
from amp.policy import active
from amp.policy.active import Region
from amp.primitives import histories
from amp.support.blocks import Block, Undos
from amp.support.warnings import NotCastWarning, warn_once

_MISSING = object()
_HOOK_KEY = -1  # PyTorch counts its own up from 0


def attach(undos: Undos) -> None:
    read_switch()
    region = active.current.get()
    _shared.acquire(undos)
    intercept(undos)
    if region is not None:
        flags.hold(undos, region.low_dtype and TORCH_FLOATS[region.low_dtype])
        if region.policy is not None and region.is_idle and isinstance(region.model, torch.nn.Module):
            refresh(region.model.modules())
        # The compiler would trace backward under the flags, and lower what the policy kept in fp32.
        _replace(undos, *private.BACKWARD_AUTOCAST, "off")
    undos.assign(running, running.get())  # PyTorch calls no hook for a module left by KeyboardInterrupt


def _replace(undos: Undos, owner: Any, attribute: str, value: Any) -> None:
    found = getattr(owner, attribute, _MISSING)

    def put_back() -> None:
        if found is not _MISSING:
            setattr(owner, attribute, found)
        elif hasattr(owner, attribute):
            delattr(owner, attribute)

    undos.append(put_back)
    setattr(owner, attribute, value)


def capture(*, observed: bool) -> Callable[[], Block]:
    """A context that puts today's region, module and autocast flags back in force, in a backward pass."""
    region = active.current.get()
    frame = running.get()
    autocast = flags.read()
    amaxes = histories.snapshot()
    audience = observers.get() if observed else ()
    if region is None and flags.is_only_ours():  # the flags are another task's
        region = Region(None, None)
        autocast = tuple((False, dtype) for _, dtype in autocast)

    def resume(undos: Undos) -> None:
        undos.assign(active.current, region)
        attach(undos)
        flags.overwrite(undos, autocast)
        undos.assign(histories.replayed, amaxes)
        undos.assign(observers, still_observing(audience))
        running.set(frame)

    return functools.partial(Block, resume)


def _enter_module(module: torch.nn.Module, _: object) -> None:
    if is_dynamo_compiling():  # which keeps a stack of its own
        return
    region = active.current.get()
    if (region is None and not observers.get()) or private.is_exporters_wrapper(module):
        return
    if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1 and region and region.policy:
        warn_once(
            "torch.nn.DataParallel runs its replicas on threads that auto_cast does not reach, so they "
            "follow PyTorch's own autocast lists; use DistributedDataParallel",
            NotCastWarning,
        )
    if isinstance(module, torch.jit.ScriptModule) and region and region.policy:
        warn_once(
            "auto_cast cannot see inside a TorchScript module, which follows PyTorch's own autocast lists",
            NotCastWarning,
        )
    prepare_for_ddp(module)
    if region and region.policy:
        refresh(module.modules() if running.get() is None and region.model is None else [module])
        if region.policy.recipe is not None:
            forget_histories_on_loading(module)
    running.set(Frame(private.real_module(module), running.get(), not torch.is_grad_enabled()))


def _leave_module(module: torch.nn.Module, *_: object) -> None:
    if is_dynamo_compiling():
        return
    frame = running.get()
    if frame is not None and frame.module is private.real_module(module):
        running.set(frame.caller)


for _function in (attach, Undos.run, _enter_module, _leave_module):
    private.only_inlined(_function)

# PyTorch warns that a compiled module's wrapper fires global hooks once more, which ours expect.
_HOOKS_WARNING = ("ignore", re.compile(r"Using `torch.compile\(module\)` when"), UserWarning, None, 0)


def _forget_filter(filters: Any) -> None:
    with suppress(ValueError):
        filters.remove(_HOOKS_WARNING)


def _install(undos: Undos) -> None:
    for hooks, hook in (
        (private.HOOKS_BEFORE_FORWARD, _enter_module),
        (private.HOOKS_AFTER_FORWARD, _leave_module),
        (private.HOOKS_ALSO_ON_ERROR, True),
    ):
        undos.append(functools.partial(hooks.pop, _HOOK_KEY, None))
        hooks[_HOOK_KEY] = hook
    # `warnings.filterwarnings` would make every warning that is shown once appear again on each step.
    undos.append(functools.partial(_forget_filter, warnings.filters))
    warnings.filters.insert(0, _HOOKS_WARNING)  # type: ignore[attr-defined]
    for replacement in _REPLACEMENTS:
        _replace(undos, *replacement)


def _resuming(function: Callable[..., Any], *, observed: bool) -> Callable[..., Any]:
    if not private.function_mode_count():  # the checkpoint of a thread that does not use amp
        return function
    resume = capture(observed=observed)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with resume():
            return function(*args, **kwargs)

    return recompute


_reentrant: Any = torch.utils.checkpoint.CheckpointFunction
_new_frame = getattr(*private.CHECKPOINT_FRAME)


class CheckpointFunction(_reentrant):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        recompute = _resuming(function, observed=True)  # backward runs through the recomputed ops
        outputs = _reentrant.forward(ctx, function, *args)
        ctx.run_function = recompute
        return outputs


def _checkpoint_frame(function: Callable[..., Any], *settings: Any) -> Any:
    """What a checkpoint without reentry keeps for its recomputation."""
    resumed = _resuming(function, observed=False)
    was_watched = private.is_watched()

    recompute = functools.partial(as_in_forward, was_watched, resumed)
    return _new_frame(function if resumed is function else recompute, *settings)


_without_modes: Any = getattr(*private.GRAPH_WITHOUT_MODES, None)


@contextmanager
def _graph_without_modes() -> Iterator[None]:
    """A higher-order op that is called eagerly is compiled with no casts, and gets them as its graph runs."""
    mode = interceptor() if private.compiles_one_higher_order_op() else None
    with _without_modes(), mode or nullcontext():
        yield


# PyTorch has no hook for a recomputation, but `checkpoint` looks the first two up on every call.
_REPLACEMENTS = [
    (torch.utils.checkpoint, "CheckpointFunction", CheckpointFunction),
    (*private.CHECKPOINT_FRAME, _checkpoint_frame),
    (*private.COMPILER_CALLBACK, callback_unless_eager),
    *preview.REPLACEMENTS,
    *functions.replacements(functools.partial(capture, observed=False), lambda undos: _shared.acquire(undos)),
]
if _without_modes is not None:
    _REPLACEMENTS.append((*private.GRAPH_WITHOUT_MODES, _graph_without_modes))


class _Shared:
    """Keeps track of the users of what the whole process shares."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._undos = Undos()
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # the collector may close a paused generator's block at any moment

    def acquire(self, undos: Undos) -> None:
        user = object()
        undos.append(functools.partial(self._release, user))
        with self._lock:
            self._users.add(user)
            if not self._undos:
                _install(self._undos)

    def _release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undos.run()


_shared: _Shared = _Shared()

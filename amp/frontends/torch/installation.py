"""What is installed in PyTorch while a thread needs it: module hooks, and checkpoints that keep a policy."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint
from torch.nn.modules import module as module_hooks

from amp.frontends.events import observers
from amp.frontends.paths import Frame, running
from amp.frontends.protocol import Undo
from amp.frontends.torch import sentinel
from amp.frontends.torch.backward import still_observing
from amp.frontends.torch.interceptor import intercept, never_compiled
from amp.frontends.torch.masters import prepare_for_ddp
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.policy import active
from amp.policy.active import Region
from amp.support.messages import warn_once

_checkpoint: Any = torch.utils.checkpoint


@never_compiled
def attach() -> Undo:
    region, frame = active.current.get(), running.get()
    undos = ExitStack()
    undos.callback(_shared.acquire())
    undos.callback(intercept())
    if region is not None and region.policy is not None:
        undos.callback(sentinel.hold(TORCH_FLOATS[region.policy.dtype]))
    undos.callback(running.set, frame)  # PyTorch calls no hook for a module left by KeyboardInterrupt
    return functools.partial(_detach, undos)


@never_compiled
def _detach(undos: ExitStack) -> None:
    undos.close()


def capture(*, observed: bool) -> Callable[[], Any]:
    """A context that puts today's region, module and autocast flags back in force, in a backward pass."""
    region, frame, flags = active.current.get(), running.get(), sentinel.read()
    audience = observers.get() if observed else ()
    if region is None and sentinel.is_only_ours():
        region = Region(None, None)  # the flags that are replayed must stay without effect

    @contextmanager
    def resume() -> Iterator[None]:
        with active.resumed(region), ExitStack() as undos:
            undos.callback(attach())
            undos.enter_context(sentinel.restored(flags))
            undos.callback(observers.reset, observers.set(still_observing(audience)))
            running.set(frame)
            yield

    return resume


def _resuming(function: Callable[..., Any], *, observed: bool) -> Callable[..., Any]:
    if not torch._C._len_torch_function_stack():  # the checkpoint of a thread that does not use amp
        return function
    resume = capture(observed=observed)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with resume():
            return function(*args, **kwargs)

    return recompute


@never_compiled
def _enter_module(module: torch.nn.Module, _: object) -> None:
    region = active.current.get()
    if region is None and not observers.get():
        return
    if isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1 and region and region.policy:
        raise RuntimeError(
            "torch.nn.DataParallel runs its replicas on threads that auto_cast does not reach; "
            "use DistributedDataParallel"
        )
    if isinstance(module, torch.jit.ScriptModule) and region and region.policy:
        warn_once(
            "auto_cast cannot see inside a TorchScript module, which follows PyTorch's own autocast lists"
        )
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        prepare_for_ddp(module)
    running.set(Frame(module, running.get()))


@never_compiled
def _leave_module(module: torch.nn.Module, *_: object) -> None:
    frame = running.get()
    if frame is not None and frame.module is module:
        running.set(frame.caller)


def _install(undos: ExitStack) -> None:
    undos.enter_context(module_hooks.register_module_forward_pre_hook(_enter_module))
    undos.enter_context(module_hooks.register_module_forward_hook(_leave_module, always_call=True))
    # PyTorch has no hook for a recomputation, but `checkpoint` looks these two up on every call.
    for name, replacement in _CHECKPOINT_REPLACEMENTS.items():
        undos.callback(setattr, _checkpoint, name, getattr(_checkpoint, name))
        setattr(_checkpoint, name, replacement)


_reentrant = _checkpoint.CheckpointFunction
_without_reentry = _checkpoint._checkpoint_without_reentrant_generator


class CheckpointFunction(_reentrant):  # type: ignore[misc, valid-type]
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        recompute = _resuming(function, observed=True)  # backward runs through the recomputed ops
        outputs = _reentrant.forward(ctx, function, *args)
        ctx.run_function = recompute
        return outputs


def _checkpoint_without_reentry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _without_reentry(_resuming(function, observed=False), *args, **kwargs)


_CHECKPOINT_REPLACEMENTS = {
    "CheckpointFunction": CheckpointFunction,
    "_checkpoint_without_reentrant_generator": _checkpoint_without_reentry,
}


class _Shared:
    """Counts the users of what the whole process shares."""

    def __init__(self) -> None:
        self._users = 0
        self._undos = ExitStack()
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # the collector may close a paused generator's block at any moment

    def acquire(self) -> Undo:
        with self._lock:
            self._users += 1
            if self._users == 1:
                _install(self._undos)
        return self._release

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undos.close()


_shared = _Shared()

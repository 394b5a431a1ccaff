"""What is installed in PyTorch while a thread needs it: the mode, and checkpoints that keep a policy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.overrides import TorchFunctionMode

from amp.frontends import events
from amp.frontends.paths import ORIGINAL, running
from amp.frontends.torch import private
from amp.frontends.torch.features import CHECKPOINTS, INTERCEPTION
from amp.frontends.torch.intercept import autocast, flags, modules, shortcuts
from amp.frontends.torch.intercept.backward import still_observing
from amp.frontends.torch.intercept.mode import intercept, interceptor
from amp.frontends.torch.run import statistics, weight_casts
from amp.frontends.torch.run.zero_copy import read_switch, recompute_on_same_kernels
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.frontends.torch.training import checks
from amp.frontends.torch.training.modules import has_marks, update_marks
from amp.policy import active
from amp.policy.active import Region
from amp.primitives import histories
from amp.support.blocks import Block, Undos
from amp.support.imports import ImportHook
from amp.support.patches import Patch, SharedPatches, patch

_SHARES_SETTINGS = private.threads_share_compiler_settings()


class _Refusal(TorchFunctionMode):
    """Refuses every call of PyTorch, on a release whose ops amp cannot intercept. NumPy code still runs."""

    def __torch_function__(self, *_: Any, **__: Any) -> Any:
        INTERCEPTION.require()


def attach(undos: Undos) -> None:
    """Intercept this thread's PyTorch calls until `undos` is run."""
    if INTERCEPTION.missing:
        refusal: Any = _Refusal()
        refusal.__enter__()
        undos.append(functools.partial(refusal.__exit__, None, None, None))
        return
    read_switch()
    region = active.current.get()
    _shared.acquire(undos)
    if modules.are_followed(region):
        modules.hooks.acquire(undos)
    intercept(undos)
    if region is not None:
        flags.hold(undos, region.low_dtype and TORCH_FLOATS[region.low_dtype])
        if region.low_dtype is not None:
            weight_casts.keep_until(undos)
            statistics.guard_until(undos)
            checks.start_run(undos, region.status, region.profile)
        if region.policy and region.is_idle and has_marks() and isinstance(region.model, torch.nn.Module):
            update_marks(region.model.modules())
        if _SHARES_SETTINGS:
            _shared_setting.acquire(undos)
        else:
            _compile_backward_uncast(undos)
    undos.assign(running, running.get())  # PyTorch calls no hook for a module left by KeyboardInterrupt


def _compile_backward_uncast(undos: Undos) -> None:
    """Keep the compiler from tracing backward under the flags, which would lower what was kept in fp32."""
    patch(undos, *private.BACKWARD_AUTOCAST, "off")


def capture(*, observed: bool) -> Callable[[], Block]:
    """Return a maker of blocks that put the present region, module and flags back in force, in backward."""
    region = active.current.get()
    frame = running.get()
    own_flags = flags.read()
    amaxes = histories.snapshot()
    observers = events.observers.get() if observed else ()
    if region is None and flags.are_set_by_amp_alone():  # the flags are another task's
        region = Region(None, None)
        own_flags = tuple((False, dtype) for _, dtype in own_flags)

    def resume(undos: Undos) -> None:
        undos.assign(active.current, region)
        undos.assign(events.observers, still_observing(observers))
        attach(undos)
        flags.overwrite(undos, own_flags)
        undos.assign(histories.replayed, amaxes)
        running.set(frame)

    return functools.partial(Block, resume)


def keep_patches(undos: Undos) -> None:
    """Keep the patches that all threads share until `undos` is run, with or without a block."""
    _shared.acquire(undos)


def notice_marks() -> None:
    """Make the blocks that are open look for master weights, if some have been marked inside one."""
    if has_marks() and interceptor() is not None:
        if not modules.hooks.are_installed:
            _shared.extend(modules.hooks.acquire)
        shortcuts.find_masters_from_now()


for _function in (attach, Undos.run):
    private.only_inlined(_function)


def _install(undos: Undos) -> None:
    """Install the patches that all threads share."""
    for each in _PATCHES:
        patch(undos, *each)
    if "torch._dynamo" in sys.modules:
        _patch_compiler(undos)
    else:
        _on_compiler_import.install(undos)


def _patch_compiler(undos: Undos) -> None:
    """Patch Dynamo, which has been imported by now, until `undos` is run."""
    from amp.frontends.torch.intercept import compiler

    compiler.patches.acquire(undos)


def _resuming(function: Callable[..., Any], *, observed: bool) -> Callable[..., Any]:
    """Wrap a function that runs later or on another thread, so that it runs under the present policy."""
    if not private.function_mode_count():  # this thread does not use amp
        return function
    resume = capture(observed=observed)

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with resume():
            return function(*args, **kwargs)

    return recompute


_reentrant: Any = torch.utils.checkpoint.CheckpointFunction
_new_frame = getattr(*private.CHECKPOINT_FRAME)


class CheckpointFunction(_reentrant):  # type: ignore[misc]
    """PyTorch's reentrant checkpoint, which recomputes under the policy of its forward pass."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        recompute = _resuming(function, observed=True)  # backward runs through the recomputed ops
        outputs = _reentrant.forward(ctx, function, *args)
        ctx.run_function = recompute
        if recompute is not function and ctx.device_autocast_kwargs:
            # `recompute` sets the flags itself, and PyTorch 2.9 would warn of a device that is absent.
            ctx.device_autocast_kwargs["enabled"] = False
        return outputs


def _checkpoint_frame(function: Callable[..., Any], *settings: Any) -> Any:
    """Return the record of a checkpoint without reentry, made to recompute under the present policy."""
    resumed = _resuming(function, observed=False)
    needed_pytorch_ops = private.needs_pytorch_ops()

    recompute = functools.partial(recompute_on_same_kernels, needed_pytorch_ops, resumed)
    return _new_frame(function if resumed is function else recompute, *settings)


_data_parallel: Any = sys.modules[torch.nn.DataParallel.__module__]
_replicate, _parallel_apply = _data_parallel.replicate, _data_parallel.parallel_apply


def _replicate_with_paths(model: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    """Return a model's replicas, whose parts have the paths of the originals."""
    replicas = _replicate(model, *arguments, **options)
    for replica in replicas:
        for part, original in zip(replica.modules(), model.modules(), strict=False):
            vars(part)[ORIGINAL] = original
    return replicas


def _apply_under_policy(replicas: Any, *arguments: Any) -> Any:
    """Run each replica on its own thread, under the policy of this one."""
    return _parallel_apply([_resuming(replica, observed=True) for replica in replicas], *arguments)


_enter_hooks = torch.autograd.graph.saved_tensors_hooks.__enter__


def _refuse_checkpoint(hooks: torch.autograd.graph.saved_tensors_hooks) -> None:
    """Raise as a checkpoint without reentry starts, on a release where its recomputation is out of reach."""
    if type(hooks).__module__ == "torch.utils.checkpoint" and interceptor() is not None:
        CHECKPOINTS.require()
    _enter_hooks(hooks)


_shared = SharedPatches(_install)
_shared_setting = SharedPatches(_compile_backward_uncast)
_on_compiler_import = ImportHook("torch._dynamo", lambda: _shared.extend(_patch_compiler))
# PyTorch has no hook for a recomputation, but `checkpoint` looks the first two up on every call.
_PATCHES: list[Patch] = [
    (torch.utils.checkpoint, "CheckpointFunction", CheckpointFunction),
    (*private.CHECKPOINT_FRAME, _checkpoint_frame),
    (_data_parallel, "replicate", _replicate_with_paths),
    (_data_parallel, "parallel_apply", _apply_under_policy),
    *modules.PATCHES,
    *autocast.patches(functools.partial(capture, observed=False), _shared.acquire),
]
if CHECKPOINTS.missing:
    _PATCHES.append((torch.autograd.graph.saved_tensors_hooks, "__enter__", _refuse_checkpoint))

"""Following calls of modules, for paths and for the marks of master weights.

Global hooks slow every call of a module, so they stand only while a block needs them.
"""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from amp.frontends import events
from amp.frontends.paths import ORIGINAL, Frame, module_listener, report_result, running
from amp.frontends.torch import private
from amp.frontends.torch.run.recipes import forget_histories_on_loading
from amp.frontends.torch.training.ddp import prepare_for_ddp
from amp.frontends.torch.training.modules import has_marks, update_marks
from amp.policy import active
from amp.policy.active import Region
from amp.support.blocks import Undos
from amp.support.patches import Patch, SharedPatches
from amp.support.warnings import NotCastWarning, warn_once

_HOOK_KEY = -1  # PyTorch counts its own up from 0
# PyTorch warns that a compiled module's wrapper fires global hooks once more, which ours expect.
_HOOKS_WARNING = ("ignore", re.compile(r"Using `torch.compile\(module\)` when"), UserWarning, None, 0)


def are_followed(region: Region | None) -> bool:
    """Return True if something in force must know which module is running."""
    if region is None or events.observers.get() or module_listener.get() or has_marks():
        return True
    policy = region.policy or region.waiting
    saturates = region.profile is not None and region.profile.saturates  # its warning names the module
    return policy is not None and bool(policy.scoped_entries or policy.recipe or saturates)


def _original(module: nn.Module) -> nn.Module:
    """Return the module that a replica or an exporter's proxy stands for, and any other as it is."""
    return private.real_module(vars(module).get(ORIGINAL, module))


def _enter_module(module: nn.Module, _: object) -> None:
    """Push a module onto the stack of running ones, and prepare its weights. It runs before each forward."""
    if is_dynamo_compiling():  # which keeps a stack of its own
        return
    region = active.current.get()
    if (region is None and not events.observers.get()) or private.is_exporters_wrapper(module):
        return
    if region and region.policy:
        update_marks(module.modules() if running.get() is None and region.model is None else [module])
        if (recipe := region.policy.quantisation) and recipe.is_delayed:
            forget_histories_on_loading(module)
    running.set(Frame(_original(module), running.get(), not torch.is_grad_enabled()))


def _leave_module(module: nn.Module, _: object, result: Any) -> None:
    """Pop a module off the stack of running ones. It runs after each forward."""
    if is_dynamo_compiling():
        return
    frame = running.get()
    if frame is not None and frame.module is _original(module):
        running.set(frame.caller)
        report_result(frame, result)


def _remove_warning_filter(filters: Any) -> None:
    with suppress(ValueError):
        filters.remove(_HOOKS_WARNING)


def _install_hooks(undos: Undos) -> None:
    for table, hook in (
        (private.HOOKS_BEFORE_FORWARD, _enter_module),
        (private.HOOKS_AFTER_FORWARD, _leave_module),
        (private.HOOKS_ALSO_ON_ERROR, True),
    ):
        undos.append(functools.partial(table.pop, _HOOK_KEY, None))
        table[_HOOK_KEY] = hook
    # `warnings.filterwarnings` would make every warning that is shown once appear again on each step.
    undos.append(functools.partial(_remove_warning_filter, warnings.filters))
    warnings.filters.insert(0, _HOOKS_WARNING)  # type: ignore[attr-defined]


hooks = SharedPatches(_install_hooks)


def _warn_of_script(_: nn.Module) -> None:
    warn_once(
        "auto_cast cannot see inside a TorchScript module, which follows PyTorch's own autocast lists",
        NotCastWarning,
    )


def _before_calls(kind: type, notice: Callable[[Any], None], *, if_casting: bool) -> Patch:
    """Return a patch that runs `notice` before each call of a module of one class, with no global hook."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (
            not is_dynamo_compiling()
            and (region := active.current.get())
            and (region.policy or not if_casting)
        ):
            notice(module)
        return private.call_module(module, *args, **kwargs)

    private.only_inlined(notice)
    private.only_inlined(call, with_callees=False)
    return kind, private.CALL_OF_MODULE, call


PATCHES = [
    _before_calls(torch.jit.ScriptModule, _warn_of_script, if_casting=True),
    _before_calls(nn.parallel.DistributedDataParallel, prepare_for_ddp, if_casting=False),
]
for _function in (_enter_module, _leave_module):
    private.only_inlined(_function)

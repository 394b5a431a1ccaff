"""Putting amp between a program and Paddle, which has no hook for its ops.

The built-ins stay wrapped for good, since a block's 16-bit results outlive it and a CPU has few kernels for
them. Outside a block a wrapper only widens. The other patches go with the last block.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from amp.frontends import events, paths
from amp.frontends.paddle import catalog, dispatch, ranks, tape, tracer, training
from amp.frontends.paddle.optimizers import taking_masters
from amp.frontends.paths import Frame
from amp.frontends.weights import masters_override
from amp.policy import active
from amp.primitives import histories
from amp.support.blocks import Block, Undos
from amp.support.patches import SharedPatches, patch
from amp.support.warnings import NotCastWarning, warn_once

_AUTO_CAST = sys.modules["paddle.amp.auto_cast"]
_RECOMPUTE = sys.modules["paddle.distributed.fleet.recompute.recompute"]


def rebind(replacements: dict[int, Any], assign: Callable[[Any, str, Any], None] = setattr) -> None:
    """Replace objects, given by their ids, under every name that a module or `Tensor` has for them."""
    modules = [each for name, each in list(sys.modules.items()) if "libpaddle" not in name]
    for owner in (paddle.Tensor, *(each for each in modules if type(each) is types.ModuleType)):
        for name, value in list(vars(owner).items()):
            if id(value) in replacements:
                assign(owner, name, replacements[id(value)])


@functools.cache
def wrap_builtins() -> dict[Callable[..., Any], catalog.Builtin]:
    """Intercept Paddle's ops from now on. Returns the built-ins by the functions that stand in for them."""
    tape.install()
    wrapped = {dispatch.intercept(each): each for each in catalog.builtins()}
    ops = {id(inspect.unwrap(each.function)): wrapper for wrapper, each in wrapped.items()}
    rebind(ops | {id(each): dispatch.keeping_source(each) for each in catalog.COPIES})
    data, optimizer = vars(paddle.Tensor)["data"], paddle.optimizer.Optimizer
    paddle.Tensor.data = property(dispatch.keeping_source(data.__get__), data.__set__)
    optimizer._apply_optimize = training.in_fp32(optimizer._apply_optimize)
    optimizer.set_state_dict = optimizer.load_state_dict = taking_masters(optimizer.set_state_dict)
    return wrapped


def _following_layers(call: Callable[..., Any]) -> Callable[..., Any]:
    def enter(undos: Undos, layer: nn.Layer) -> None:
        region = active.current.get()
        wakes = region is not None and region.waiting is not None
        if region is not None:
            region.wake()
        training.widen_trained_masters(layer)
        if wakes:
            tracer.follow(Undos())  # the block's own undo ends this
        undos.assign(paths.running, Frame(layer, paths.running.get(), not paddle.is_grad_enabled()))
        if region is not None and region.policy is not None and region.policy.scoped_entries:
            tracer.follow(undos)

    @functools.wraps(call)
    def call_layer(layer: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
        if active.current.get() is None and not (events.observers.get() or paths.module_listener.get()):
            return call(layer, *args, **kwargs)
        with Block(enter, layer):
            result = call(layer, *args, **kwargs)
            paths.report_result(paths.running.get(), result)  # type: ignore[arg-type]
        return result

    return call_layer


def _inside_blocks(guard: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Paddle's own `amp_guard`. Inside amp's block, a model's region only switches amp off or on."""

    def switch(undos: Undos, is_on: bool) -> None:
        undos.assign(tracer.switched_off, None if is_on else active.current.get())
        tracer.follow(undos)

    @functools.wraps(guard)
    def own_region(
        enable: bool = True, custom_white_list: Any = None, custom_black_list: Any = None, level: str = "O1",
        *args: Any, **kwargs: Any,
    ) -> Any:  # fmt: skip
        if active.current.get() is None:
            return guard(enable, custom_white_list, custom_black_list, level, *args, **kwargs)
        if not enable and level.upper() == "O0" and paths.running.get() is None:
            warn_once(
                "a trainer whose own mixed precision is off has switched amp off too. Switch that on, as "
                "with amp_configs in paddle.Model.prepare, and start the script with `amp run`",
                NotCastWarning,
            )
        return Block(switch, bool(enable) and level.upper() != "O0")

    return own_region


def _resuming(recompute: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a form of `recompute`, so that backward runs the function as forward did."""

    def start(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        variables = active.current, paths.running, tracer.switched_off, masters_override
        captured: list[Any] = [(each, each.get()) for each in variables]
        captured.append((histories.replayed, histories.snapshot()))

        def resume(undos: Undos) -> None:
            for variable, value in captured:
                undos.assign(variable, value)
            if (frame := paths.running.get()) is not None:  # the first run is off the tape, yet no update
                undos.assign(paths.running, Frame(frame.module, frame.caller, True))
            attach(undos)

        return recompute(Block(resume)(function), *args, **kwargs)

    return start


def _install(undos: Undos) -> None:
    patch(undos, nn.Layer, "__call__", _following_layers(nn.Layer.__call__))
    guard = _inside_blocks(_AUTO_CAST.amp_guard)
    for owner in (_AUTO_CAST, paddle.amp):
        patch(undos, owner, "amp_guard", guard)
    reentrant = _RECOMPUTE.RecomputeFunction
    patch(undos, reentrant, "apply", staticmethod(_resuming(reentrant.apply)))
    patch(
        undos, _RECOMPUTE, "_recompute_without_reentrant", _resuming(_RECOMPUTE._recompute_without_reentrant)
    )


_patches = SharedPatches(_install)


def attach(undos: Undos) -> None:
    """Intercept Paddle until `undos` is run. An accelerator's ops are wrapped only if something needs it."""
    has_masters = training.has_marked() or masters_override.get()
    if tracer.location() == "cpu" or events.observers.get() or has_masters:
        wrap_builtins()
    ranks.follow_wrappers()
    _patches.acquire(undos)
    tracer.follow(undos)

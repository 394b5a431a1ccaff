"""Hooks on PyTorch's optimizers, for weights that are stored in 16 bits. Masters need none in a step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from amp.frontends.events import no_interception
from amp.frontends.masters import forget_masters, restore_masters, split_masters
from amp.frontends.protocol import parameters_of
from amp.frontends.torch.tensors import LOW, widened
from amp.frontends.torch.training import shards, stochastic, storage
from amp.frontends.weights import UPDATES
from amp.support.blocks import Undos

_step_hooks: Any = WeakIdKeyDictionary()
_undos: Any = WeakIdKeyDictionary()  # by optimizer: what ends its step, or its loading
_exact: Any = WeakIdKeyDictionary()  # by fp16 shard: its value before rounding, as it cannot be widened


@functools.cache
def _uncompiled(hook: Callable[..., Any]) -> Any:
    """Return the hook in a form that `torch.compile` leaves alone. As a decorator it would import Dynamo."""
    return torch.compiler.disable(hook)  # type: ignore[no-untyped-call]


def innermost(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yield the optimizers that a wrapper holds, or else the optimizer itself."""
    held = (each for each in vars(optimizer).values() if each is not optimizer)
    inner = [each for each in held if isinstance(each, Optimizer)]
    yield from (found for each in inner for found in innermost(each)) if inner else [optimizer]


def _narrow_parameters(optimizer: Optimizer, updates: str) -> list[Tensor]:
    """Return the optimizer's 16-bit parameters whose `UPDATES` mark is `updates`."""
    narrow = (each for each in parameters_of(optimizer) if each.dtype in LOW)
    return [each for each in narrow if getattr(each, UPDATES, None) == updates]


def widen_state(optimizer: Optimizer) -> None:
    """Widen the state of parameters that have become fp32. Other 16-bit state is the optimizer's choice."""
    for parameter in parameters_of(optimizer):
        if parameter.dtype is torch.float32 and vars(parameter).pop(storage.WIDENED, False):
            state = optimizer.state.get(parameter, {})
            state.update({key: widened(each) for key, each in state.items() if isinstance(each, Tensor)})


def prepare(optimizer: Optimizer) -> None:
    """Make the optimizer load any state without a loss.

    PyTorch would drop stored masters, and round the state to each weight's dtype."""
    for each in innermost(optimizer):
        widen_state(each)
        if each not in _undos and getattr(type(each).step, "hooked", False):
            _undos[each] = Undos()
            each.register_load_state_dict_pre_hook(_before_loading)
            each.register_load_state_dict_post_hook(_uncompiled(_end))


@no_interception
def _before_loading(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Restore any masters that a state dict holds, widen the weights, and return the rest of the dict."""
    rest, masters = split_masters(state_dict)
    if masters:
        restore_masters(masters, parameters_of(optimizer))
        optimizer.register_step_pre_hook(lambda stepping, *_: forget_masters(parameters_of(stepping)))
    _widen_weights(optimizer)
    return rest


@no_interception
def _widen_weights(optimizer: Optimizer) -> None:
    """Store weights that have no master in fp32 until `_end`, so that their state is fp32 too."""

    def narrow(parameter: Tensor, undo: Callable[[], None]) -> None:
        """Round a widened weight back into its own 16-bit memory."""
        if parameter.dtype is torch.float32:
            exact = parameter.detach()
            undo()
            parameter.detach().copy_(exact)
            if shards.is_sharded(parameter):
                _exact[parameter] = exact

    for parameter in _narrow_parameters(optimizer, "nearest"):
        grad, values = parameter.grad, parameter.detach().float()
        if (kept := _exact.pop(parameter, None)) is not None:
            values = kept.where(kept.to(parameter.dtype).float() == values, values)
        undo = storage.substitute(parameter, values)
        _undos[optimizer].append(functools.partial(narrow, parameter, undo))
        parameter.grad, vars(parameter)[storage.WIDENED] = None if grad is None else widened(grad), True
    widen_state(optimizer)


def _hook_optimizer(optimizer: Optimizer, *_: object) -> None:
    """Hook an optimizer that has 16-bit weights, as its step starts.

    Our two hooks go nearest to the step, so that the user's see the real gradients and the new weights."""
    if optimizer not in _step_hooks:
        has_work = any(_narrow_parameters(optimizer, updates) for updates in ("nearest", "stochastic"))
        if not has_work or next(innermost(optimizer)) is not optimizer:
            return
        prepare(optimizer)
        before = optimizer.register_step_pre_hook(_uncompiled(_begin))
        _step_hooks[optimizer] = before, optimizer.register_step_post_hook(_uncompiled(_end))
    for handle, last in zip(_step_hooks[optimizer], (True, False), strict=True):
        handle.hooks_dict_ref().move_to_end(handle.id, last=last)


def _begin(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Update the stochastically rounded weights, and widen the other 16-bit ones for the step.

    Return the arguments of `step`, with a closure that finds the weights in 16 bits."""
    closure: Any = args[1] if args[1:] else kwargs.get("closure")
    end = _uncompiled(_end)

    def evaluate() -> Any:
        end(optimizer)
        loss = closure()
        _widen_weights(optimizer)
        return loss

    if rounded_at_random := _narrow_parameters(optimizer, "stochastic"):
        with torch.enable_grad():
            loss = closure and closure()
        no_interception(stochastic.step)(optimizer)
        for each in rounded_at_random:  # the optimizer's own code passes over a weight with no gradient
            _undos[optimizer].append(functools.partial(_restore_gradient, each, each.grad))
            each.grad = None
    _widen_weights(optimizer)
    if not callable(closure):
        return None
    return (optimizer, (lambda: loss) if rounded_at_random else evaluate), {}


def _restore_gradient(parameter: Tensor, grad: Tensor | None) -> None:
    parameter.grad = grad if parameter.grad is None else parameter.grad


@no_interception
def _end(optimizer: Optimizer, *_: object) -> None:
    """Round the widened weights back to 16 bits, and restore any gradients that were hidden."""
    _undos[optimizer].run()


@functools.cache
def install_step_hook() -> None:
    """Install the global step hook that finds optimizers with 16-bit weights. It leaves others alone."""
    register_optimizer_step_pre_hook(_uncompiled(_hook_optimizer))

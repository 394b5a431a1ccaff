"""Every PyTorch optimizer that meets a lowered parameter keeps fp32 state and updates the master.

No optimizer has to be named to amp: once a parameter is lowered, hooks on all of them look for such
parameters, and do nothing to an optimizer that has none.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from amp.frontends.masters import IN_STATE, IN_TABLE, require_masters_fit, split_masters
from amp.frontends.protocol import parameters_of
from amp.frontends.torch.tensors import LOW, widened
from amp.frontends.torch.training import masters, stochastic
from amp.frontends.torch.training.shards import is_sharded
from amp.frontends.torch.training.twin import STEP, Twin
from amp.frontends.torch.training.unseen import unseen
from amp.support.messages import warn_once

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# Modules with masters. FSDP2, `assign=True` and resized embeddings give them new parameters, which have none.
decorated_modules: Any = WeakIdKeyDictionary()
_hooks: Any = WeakIdKeyDictionary()  # of each optimizer that has stepped a lowered parameter
_seen: Any = WeakIdKeyDictionary()  # for each optimizer, the ids of its 16-bit parameters when last checked


def _inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    return [
        each for each in vars(optimizer).values() if isinstance(each, Optimizer) and each is not optimizer
    ]


def require_served(optimizer: Optimizer, updates: str) -> None:
    """PyTorch puts its hooks around `step` in `Optimizer.__init__`. A wrapper needs none of its own."""
    if inner := _inner_optimizers(optimizer):
        for each in inner:
            require_served(each, updates)
    elif updates == "stochastic":
        stochastic.require_served(optimizer)
    elif not getattr(type(optimizer).step, "hooked", False):
        raise TypeError(
            f"{type(optimizer).__name__} has not called Optimizer.__init__, so it cannot be given master "
            "weights; call super().__init__(params, defaults) in its constructor, or use level O1"
        )


def claim(parameters: list[Tensor]) -> None:
    """Give masters to those of the 16-bit parameters that are new in a decorated module."""
    strays = {id(each) for each in parameters if each.dtype in LOW and masters.updates_of(each) is None}
    for module, decoration in list(decorated_modules.items()) if strays else ():
        for parameter in module.parameters():
            if id(parameter) in strays:
                masters.set_updates(parameter, decoration.updates)


def widen_gradients(narrow: list[Tensor]) -> None:
    """For the scaler. An fp16 weight that was never decorated gets its master here, before any step."""
    claim(narrow)
    for parameter in narrow:
        if parameter.dtype is torch.float16 and masters.updates_of(parameter) is None:
            warn_once(
                "these fp16 weights get fp32 master copies, because an optimizer's state underflows in fp16 "
                "and its step can then write inf. Ask for them with amp.decorate(model, level='O2'), or "
                "decline them there with master_weight=False"
            )
            masters.set_updates(parameter, "master")
        if masters.updates_of(parameter):
            install()
            if not masters.is_stochastic(parameter):  # which is there to save memory, and has fp32's range
                masters.widen_gradient(parameter)


def lowered_in(optimizer: Optimizer) -> list[Tensor]:
    """The lowered parameters that this optimizer itself updates, with their state made fp32."""
    narrow = [each for each in parameters_of(optimizer) if each.dtype in LOW]
    is_zero = hasattr(optimizer, "consolidate_state_dict")  # ZeRO only broadcasts its inner one's work
    if not narrow or is_zero:
        return []
    delegated = {id(each) for inner in _inner_optimizers(optimizer) for each in parameters_of(inner)}
    narrow = [each for each in narrow if id(each) not in delegated]
    if _seen.get(optimizer) != _fingerprint(narrow):
        claim(narrow)
        for parameter in _in_float32(narrow):
            state = optimizer.state.get(parameter, {})
            state.update({key: widened(value) for key, value in state.items() if isinstance(value, Tensor)})
        _seen[optimizer] = _fingerprint(narrow)
    return list(filter(masters.updates_of, narrow))


def _in_float32(parameters: list[Tensor]) -> list[Tensor]:
    """Those that the optimizer's own code updates, with fp32 values and state."""
    return [each for each in parameters if masters.updates_of(each) and not masters.is_stochastic(each)]


def _fingerprint(parameters: list[Tensor]) -> list[tuple[int, str | None]]:
    return [(id(each), masters.updates_of(each)) for each in parameters]


class _Step:
    def __init__(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.stochastic = list(filter(masters.is_stochastic, parameters))
        if self.stochastic:
            stochastic.require_served(optimizer)
        self._pairs = [(each, masters.run_ahead(each)) for each in _in_float32(parameters)]
        # The optimizer's own code passes over a tensor that has no gradient.
        self.twin = Twin(optimizer, [*self._pairs, *((each, torch.empty(0)) for each in self.stochastic)])
        self._lend_gradients()

    def _lend_gradients(self) -> None:
        for parameter, exact in self._pairs:
            exact.grad = None if parameter.grad is None else widened(parameter.grad)

    @unseen
    def finish(self) -> None:
        self.twin.write_back()
        for parameter, exact in self._pairs:
            masters.catch_up(parameter, exact)
            exact.grad = None

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """A closure runs the model, which must have the weights of this moment."""
        self.finish()
        loss = closure()
        self._resume()
        return loss

    @unseen
    def _resume(self) -> None:
        self.twin.read_settings()
        for parameter in filter(masters.has_master, (each for each, _ in self._pairs)):
            masters.run_ahead(parameter)
        self._lend_gradients()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _adopt(optimizer: Optimizer, *_: object) -> None:
    """Our two hooks go nearest to the step, so that the user's see the real gradients and the new weights."""
    if optimizer not in _hooks:
        if not lowered_in(optimizer):
            return
        _hooks[optimizer] = optimizer.register_step_pre_hook(_begin), optimizer.register_step_post_hook(_end)
    for handle, last in zip(_hooks[optimizer], (True, False), strict=True):
        handle.hooks_dict_ref().move_to_end(handle.id, last=last)


@torch.compiler.disable  # type: ignore[untyped-decorator]
@unseen
def _begin(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """PyTorch calls `step` with the arguments that a hook returns, and the first of them is `self`."""
    optimizer, *rest = args
    trained = [each for each in lowered_in(optimizer) if each.requires_grad or each.grad is not None]
    if not trained:
        return None
    step = _Step(optimizer, trained)
    if rest and callable(rest[0]):
        rest[0] = functools.partial(step.evaluate, rest[0])
    elif kwargs.get("closure") is not None:
        kwargs = {**kwargs, "closure": functools.partial(step.evaluate, kwargs["closure"])}
    vars(step.twin.optimizer)[STEP] = step
    return (step.twin.optimizer, *rest), kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(optimizer: Optimizer, args: tuple[Any, ...], _: dict[str, Any]) -> None:
    # A subclass's step may call its parent's, whose hooks then see the twin in both places.
    if args[0] is not optimizer and (step := vars(args[0]).pop(STEP, None)) is not None:
        step.finish()
        if step.stochastic:
            unseen(stochastic.step)(step.twin.real)


@unseen
def _state_dict(plain: Callable[[Optimizer], dict[str, Any]], optimizer: Optimizer) -> dict[str, Any]:
    state_dict = plain(optimizer)
    parameters = parameters_of(optimizer)
    if any(map(masters.updates_of, parameters)):
        state_dict[IN_TABLE] = {}
    for position, parameter in enumerate(parameters):
        if masters.has_master(parameter):
            exact = masters.exact_values(parameter)
            if is_sharded(parameter):  # torch.distributed.checkpoint keeps each parameter's state only
                state_dict["state"][position] = {**state_dict["state"].get(position, {}), IN_STATE: exact}
            else:
                state_dict[IN_TABLE][position] = exact
    return state_dict


@unseen
def _load_state_dict(plain: Callable[..., None], optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    if not (lowered := _in_float32(lowered_in(optimizer))):
        plain(optimizer, state_dict)
        return
    parameters = parameters_of(optimizer)
    rest, saved = split_masters(state_dict)
    require_masters_fit(saved, parameters)
    # PyTorch casts the loaded state to the dtype of its parameter. These take no memory.
    stand_ins = [
        torch.empty((), dtype=torch.float32, device=each.device).expand(each.shape) for each in lowered
    ]
    twin = Twin(optimizer, list(zip(lowered, stand_ins, strict=True)))
    plain(twin.optimizer, rest)
    twin.write_back()
    for position, values in saved.items():
        masters.set_master(parameters[position], values)


@unseen
def _deep_copy(plain: Callable[..., Tensor], parameter: Tensor, memo: dict[int, Any]) -> Tensor:
    """PyTorch's own copies a parameter's values only."""
    if id(parameter) in memo or masters.updates_of(parameter) is None:
        return plain(parameter, memo)
    description = copy.deepcopy(masters.describe(parameter), memo)
    duplicate = plain(parameter, memo)
    masters.restore(duplicate, description)
    return duplicate


def _extend(owner: type, name: str, extension: Callable[..., Any]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def extended(*args: Any, **kwargs: Any) -> Any:
        return extension(plain, *args, **kwargs)

    setattr(owner, name, extended)


@functools.cache
def install() -> None:
    """PyTorch has a hook for the steps of all optimizers, but none for the other three methods."""
    register_optimizer_step_pre_hook(_adopt)
    _extend(Optimizer, "state_dict", _state_dict)
    _extend(Optimizer, "load_state_dict", _load_state_dict)
    _extend(nn.Parameter, "__deepcopy__", _deep_copy)

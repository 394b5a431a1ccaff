"""What a decorated module does with its masters: it loads into them, saves them, and copies them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp.frontends.masters import require_ties_kept, warn_of_overflow
from amp.frontends.torch.tensors import NUMPY_FLOATS
from amp.frontends.torch.training import masters, optimizers
from amp.frontends.torch.training.shards import is_fsdp, local
from amp.frontends.torch.training.unseen import unseen
from amp.support.messages import warn

_uniform: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _own_lowered(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(recurse=False)
    return {name: parameter for name, parameter in named if masters.updates_of(parameter)}


def _same(first: Any, second: Any) -> bool:
    if first is second or first.is_meta or second.is_meta or first.shape != second.shape:
        return True  # PyTorch's own check reports a shape
    first, second = local(first), local(second).to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


class Decoration:
    """A module's hook before `load_state_dict`. A copy or a pickle of the module takes it along, also into
    another process, and it then gives the new parameters what PyTorch has dropped."""

    def __init__(self, module: nn.Module, is_root: bool, updates: str) -> None:
        self._module = weakref.ref(module)
        self.is_root = is_root
        self.updates = updates  # for a parameter that the module gets later
        optimizers.decorated_modules[module] = self
        optimizers.install()

    @unseen
    def __getstate__(self) -> dict[str, Any]:
        module = self._module()
        lowered = _own_lowered(module).values() if module is not None else ()
        described = [(each, masters.describe(each)) for each in lowered]
        return {"module": module, "is_root": self.is_root, "updates": self.updates, "parameters": described}

    @unseen
    def __setstate__(self, state: dict[str, Any]) -> None:
        Decoration.__init__(self, state["module"], state["is_root"], state["updates"])
        for parameter, description in state["parameters"]:
            masters.restore(parameter, description)

    @unseen
    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        if self.is_root:
            named = module.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
            require_ties_kept(named, state, _same)
        for name, parameter in _own_lowered(module).items():
            _load_master(parameter, prefix + name, state.get(prefix + name))


def _load_master(parameter: Tensor, name: str, values: Any) -> None:
    """PyTorch is about to round `values` into the parameter."""
    if not isinstance(values, Tensor) or values.shape != parameter.shape or values.is_meta:
        return
    if values.dtype != parameter.dtype and type(values.detach()) is type(parameter.detach()):
        if not local(values).to(dtype=parameter.dtype).isfinite().all():
            warn_of_overflow([name], NUMPY_FLOATS[parameter.dtype].name)
        masters.set_master(parameter, values)


def decorate(model: nn.Module, updates: str, undos: ExitStack) -> None:
    for module in model.modules():
        if (earlier := optimizers.decorated_modules.get(module)) is not None:
            undos.callback(setattr, earlier, "updates", earlier.updates)
            earlier.updates = updates
        elif module is model or _own_lowered(module):
            undos.callback(optimizers.decorated_modules.pop, module, None)
            decoration = Decoration(module, module is model, updates)
            undos.callback(module.register_load_state_dict_pre_hook(decoration).remove)  # type: ignore[no-untyped-call]


def refuse_shards_of_mixed_dtypes(module: nn.Module) -> None:
    """Before a forward pass, in which FSDP2 would only assert that dtypes are uniform."""
    if is_fsdp(module) and module in optimizers.decorated_modules and module not in _uniform:
        for unit in filter(is_fsdp, module.modules()):
            inner = (each for each in unit.modules() if each is not unit and is_fsdp(each))
            theirs = {id(parameter) for each in inner for parameter in each.parameters()}
            own = (each for each in unit.parameters() if each.requires_grad and id(each) not in theirs)
            if len({each.dtype for each in own}) > 1:
                raise ValueError(
                    "FSDP2 cannot shard the fp32 norm layers and the 16-bit weights that decorate has made "
                    "together. Leave decorate out, and pass mp_policy=MixedPrecisionPolicy(param_dtype=...) "
                    "to fully_shard, whose fp32 shards are then the master weights"
                )
        _uniform.add(module)


@unseen
def _cast_entries(
    dtype: torch.dtype, module: nn.Module, entries: dict[str, Any], prefix: str, _: object
) -> None:
    parameters = dict(module.named_parameters(prefix.removesuffix("."), remove_duplicate=False))
    for key, value in entries.items():
        if key.startswith(prefix) and isinstance(value, Tensor) and value.is_floating_point():
            if key in parameters and masters.has_master(parameters[key]):
                value = masters.exact_values(parameters[key]).detach()
            entries[key] = value.to(dtype=dtype)


def save_as(model: nn.Module, dtype: torch.dtype) -> Callable[[], None]:
    hook = functools.partial(_cast_entries, dtype)
    remove: Callable[[], None] = model.register_state_dict_post_hook(hook).remove  # type: ignore[no-untyped-call]
    return remove


@contextmanager
def showing_masters(models: Sequence[nn.Module], parameters: Sequence[Tensor]) -> Iterator[None]:
    """The modules hold fp32 stand-ins for a while. The parameters themselves keep their dtype, since
    DistributedDataParallel would never average the gradient of one that had changed it."""
    stand_ins = {id(each): _stand_in(each) for each in parameters}
    places = [
        (module, name, parameter)
        for model in models
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if id(parameter) in stand_ins
    ]
    try:
        for module, name, parameter in places:
            setattr(module, name, stand_ins[id(parameter)])
        yield
    finally:
        for module, name, parameter in places:
            if getattr(module, name, None) is stand_ins[id(parameter)]:  # else the block has replaced it
                setattr(module, name, parameter)
        for each in parameters:
            _take_back(each, stand_ins[id(each)])
    if any(each.grad is not None for each in stand_ins.values()):
        warn("gradients computed inside master_weights() are dropped at its end; train outside the block")


@unseen
def _stand_in(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(masters.exact_values(parameter), parameter.requires_grad)


@unseen
def _take_back(parameter: Tensor, stand_in: Tensor) -> None:
    if stand_in.shape != parameter.shape or stand_in.device != parameter.device:
        parameter.data = stand_in.detach().to(dtype=parameter.dtype)
    if parameter.requires_grad != stand_in.requires_grad:
        parameter.requires_grad_(stand_in.requires_grad)
    masters.store(parameter, stand_in.detach().float())

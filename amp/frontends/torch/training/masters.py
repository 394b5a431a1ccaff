"""A 16-bit parameter's fp32 master copy. It is an attribute of the parameter, and goes wherever that goes.

The attributes are plain tensors and strings, so `torch.load(weights_only=True)` still opens a parameter.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training.shards import is_sharded, local

_UPDATES = "amp_updates"  # "master"; or, with none, how they are rounded: "stochastic" or "nearest"
_MASTER = "amp_master"
_AHEAD = "amp_master_ahead"  # the parameter's version when an optimizer began to write to the master
_ATTRIBUTES = (_UPDATES, _MASTER, _AHEAD)


def updates_of(parameter: Tensor) -> str | None:
    """How updates reach a lowered parameter; None for any other."""
    return vars(parameter).get(_UPDATES) if parameter.dtype in LOW else None


def set_updates(parameter: Tensor, updates: str) -> None:
    """A parameter that is 16-bit already is its own exact value, so its master is made on first use."""
    vars(parameter)[_UPDATES] = updates


def is_stochastic(parameter: Tensor) -> bool:
    return updates_of(parameter) == "stochastic" and parameter.dtype is torch.bfloat16


def has_master(parameter: Tensor) -> bool:
    return updates_of(parameter) == "master" and _MASTER in vars(parameter)


def _float32_copy(values: Tensor, device: torch.device) -> Tensor:
    """Optimizers must be able to write to it, though evaluation, in inference mode, may have made it."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        return values.detach().to(device, torch.float32, copy=True)


def exact_values(parameter: Tensor) -> Tensor:
    """The master itself if there is one, or else an fp32 copy.

    Where the parameter is no longer the master's rounding, it was loaded or edited, and wins. The exception
    is a step that was cut short: then the master is ahead, and the parameter catches up."""
    attributes = vars(parameter)
    master: Tensor | None = attributes.get(_MASTER) if has_master(parameter) else None
    if master is None or master.shape != parameter.shape or master.is_meta:
        return _float32_copy(parameter, parameter.device)
    if master.device != parameter.device:
        master = attributes[_MASTER] = _float32_copy(master, parameter.device)
    if _AHEAD in attributes and attributes[_AHEAD] == private.version_of(parameter):
        catch_up(parameter, master)
    else:
        attributes.pop(_AHEAD, None)
        exact, stored = local(master), local(parameter)
        torch.where(exact.to(dtype=stored.dtype) == stored, exact, stored, out=exact)
    return master


def set_master(parameter: Tensor, values: Tensor) -> None:
    """Keep a copy of `values`. It counts wherever the parameter is, or is then loaded as, its rounding."""
    if updates_of(parameter) == "master":
        master = _float32_copy(values, parameter.device)
        vars(parameter).pop(_AHEAD, None)
        vars(parameter)[_MASTER] = master


def run_ahead(parameter: Tensor) -> Tensor:
    """The fp32 values for an optimizer to write to. `catch_up` then rounds them into the parameter."""
    exact = exact_values(parameter)
    if updates_of(parameter) == "master":
        vars(parameter).update({_MASTER: exact, _AHEAD: private.version_of(parameter)})
    return exact


def catch_up(parameter: Tensor, exact: Tensor) -> None:
    local(parameter).copy_(local(exact))
    vars(parameter).pop(_AHEAD, None)


def store(parameter: Tensor, exact: Tensor) -> None:
    """Make `exact` the parameter's value. One that stays the same is not written: backward would notice."""
    if updates_of(parameter) == "master":
        vars(parameter)[_MASTER] = _float32_copy(exact, exact.device) if exact.is_inference() else exact
    vars(parameter).pop(_AHEAD, None)
    if not exact.is_meta and not torch.equal(local(exact).to(dtype=parameter.dtype), local(parameter)):
        catch_up(parameter, exact)


def lower_parameters(
    parameters: Sequence[Tensor], dtype: torch.dtype, updates: str, master_grad: bool
) -> None:
    for parameter in parameters:
        grad, parameter.grad = parameter.grad, None
        if parameter.dtype != dtype or has_master(parameter):
            exact = exact_values(parameter)
            parameter.data = exact.to(dtype=dtype)
            vars(parameter).pop(_MASTER, None)
            if updates == "master":
                vars(parameter)[_MASTER] = exact
        set_updates(parameter, updates)
        if master_grad or parameter.grad_dtype != dtype:
            parameter.grad_dtype = torch.float32 if master_grad else dtype
        if grad is not None:
            parameter.grad = grad.to(dtype=parameter.grad_dtype)


def _attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if name in _ATTRIBUTES}


def remember_storage(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """A function that undoes any later `lower_parameters`."""
    for tensor in filter(has_master, tensors):
        exact_values(tensor)  # ends a step that was cut short
    saved = [(each, each.data, each.grad, each.grad_dtype, _attributes(each)) for each in tensors]

    def restore() -> None:
        for tensor, data, grad, grad_dtype, attributes in saved:
            tensor.grad = None
            if not is_sharded(tensor):  # which is never lowered
                tensor.data = data
            if tensor.grad_dtype != grad_dtype or tensor.grad_dtype != tensor.dtype:
                tensor.grad_dtype = grad_dtype
            for name in _ATTRIBUTES:
                vars(tensor).pop(name, None)
            vars(tensor).update(attributes)
            if grad is not None:
                _set_gradient(tensor, grad)

    return restore


def share_master(parameter: Tensor, stand_in: Tensor) -> None:
    if has_master(parameter):
        exact_values(parameter)
    vars(stand_in).pop(_AHEAD, None)
    vars(stand_in).update(_attributes(parameter))


def describe(parameter: Tensor) -> dict[str, Any]:
    """What a copy of a lowered parameter needs and PyTorch drops, for `restore`."""
    master = exact_values(parameter) if has_master(parameter) else None
    return {"updates": updates_of(parameter), "master": master, "grad_dtype": parameter.grad_dtype}


def restore(parameter: Tensor, description: dict[str, Any]) -> None:
    set_updates(parameter, description["updates"])
    if parameter.grad is None and parameter.grad_dtype != description["grad_dtype"]:
        parameter.grad_dtype = description["grad_dtype"]
    if description["master"] is not None:
        store(parameter, description["master"].to(parameter.device))


def _set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """PyTorch checks a gradient's dtype on assignment only."""
    values = gradient.data
    if parameter.grad_dtype not in (None, gradient.dtype):
        gradient.data = values.to(dtype=parameter.grad_dtype)
    parameter.grad = gradient
    if gradient.dtype != values.dtype:
        gradient.data = values


def widen_gradient(parameter: Tensor) -> None:
    """Unscaling would flush the small values of an fp16 gradient."""
    if parameter.grad is None or parameter.grad.dtype not in LOW:
        return
    if is_sharded(parameter):  # a DTensor's `.data` cannot change its dtype
        parameter.grad_dtype = None
        parameter.grad = parameter.grad.float()
        return
    if parameter.requires_grad:
        _narrow_before_next_backward(parameter)
    # PyTorch checks a gradient's dtype on assignment only. The old one may be DDP's bucket view.
    parameter.grad = grad = parameter.grad.detach()
    grad.data = grad.float()


def _narrow_before_next_backward(parameter: Tensor) -> None:
    """A gradient that was zeroed and kept must be 16-bit again for DDP's buckets."""
    reference = weakref.ref(parameter)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def narrow(_: Tensor) -> None:
        if (owner := reference()) is not None and owner.grad is not None:
            owner.grad.data = owner.grad.to(dtype=owner.grad_dtype)
        handle.remove()

    handle = parameter.register_hook(narrow)  # type: ignore[no-untyped-call]

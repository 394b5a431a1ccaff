"""Changing how a parameter is stored, while it stays the same object."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.features import WIDE_GRADIENTS
from amp.frontends.torch.training import shards

WIDENED = "amp_widened"  # on a parameter, until its optimizer's state is fp32 too


def convert(tensors: Iterable[Tensor], dtype: torch.dtype) -> None:
    """Store the tensors in `dtype` for good. Those that share memory still do."""
    by_memory: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.dtype is not dtype:
            address = tensor.layout is torch.strided and tensor.untyped_storage().data_ptr()
            by_memory.setdefault((address or id(tensor), tensor.dtype), []).append(tensor)
    with torch.inference_mode(False):  # or an optimizer could not write to them
        for group in by_memory.values():
            whole = group[0].new_empty(0).set_(group[0].untyped_storage()).to(dtype) if group[1:] else None
            for each in group:
                layout = each.shape, each.stride(), each.storage_offset()
                each.data = each.detach().to(dtype) if whole is None else whole.as_strided(*layout)
                vars(each)[WIDENED] = True
                set_grad_dtype(each, dtype)


def grad_dtype(parameter: Tensor) -> torch.dtype | None:
    """Return the dtype that PyTorch gives the parameter's gradient. In 2.9 that is always its own."""
    return getattr(parameter, "grad_dtype", parameter.dtype)


def set_grad_dtype(parameter: Tensor, dtype: torch.dtype) -> None:
    """Store the parameter's gradient in `dtype`, now and from now on."""
    grad = parameter.grad
    if grad_dtype(parameter) is not dtype:  # once it is set, it no longer follows the parameter's
        WIDE_GRADIENTS.require()
        parameter.grad, parameter.grad_dtype = None, dtype
    parameter.grad = None if grad is None else grad.to(dtype)


def substitute(tensor: Tensor, values: Tensor) -> Callable[[], None]:
    """Give the tensor the memory and dtype of `values`, and return a function that undoes that.

    Unlike `.data = values`, this leaves alone what the tape and DistributedDataParallel hold of it."""
    torch.clear_autocast_cache()  # whose weak references would forbid the swap
    stand_in = values.detach().requires_grad_(tensor.requires_grad)
    private.swap_contents(tensor, stand_in)
    return lambda: private.swap_contents(tensor, stand_in)


def widen_gradient(parameter: Tensor) -> None:
    """Store an fp16 weight's gradient in fp32 until the next backward pass.

    PyTorch checks a gradient's dtype on assignment only."""
    assert parameter.grad is not None
    if shards.is_sharded(parameter):  # on which `.data` does not reach the values
        WIDE_GRADIENTS.require()
        parameter.grad_dtype = None
        parameter.grad = parameter.grad.float()
        return
    parameter.grad = grad = parameter.grad.detach()  # the old one may be a view of DDP's bucket
    grad.data = grad.float()
    reference = weakref.ref(parameter)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def narrow(_: Tensor) -> None:
        """Make a gradient that was zeroed and kept 16-bit again, as DDP's buckets need."""
        if (owner := reference()) is not None and owner.grad is not None:
            owner.grad.data = owner.grad.to(dtype=grad_dtype(owner))
        handle.remove()

    if parameter.requires_grad:
        handle = parameter.register_hook(narrow)  # type: ignore[no-untyped-call]

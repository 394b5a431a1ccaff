"""Lowered parameters under PyTorch's DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp.frontends.torch import private
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training import masters
from amp.support.messages import warn_once

_prepared: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def prepare_for_ddp(model: DistributedDataParallel) -> None:
    """Once for each wrapper. It has sent rank 0's parameters to all, but not the masters that they round."""
    if model in _prepared:
        return
    _prepared.add(model)
    _fit_gradients_to_buckets(model)
    for parameter in filter(masters.has_master, private.ddp_parameters(model)):
        model.process_group.broadcast(masters.exact_values(parameter), 0).wait()


def _fit_gradients_to_buckets(model: nn.Module) -> None:
    """DistributedDataParallel takes only gradients of their parameter's dtype."""
    for parameter in model.parameters():
        if parameter.dtype in LOW and parameter.grad_dtype is torch.float32:
            grad, parameter.grad = parameter.grad, None
            parameter.grad_dtype = parameter.dtype
            parameter.grad = None if grad is None else grad.to(dtype=parameter.dtype)
            warn_once(
                "under PyTorch's DistributedDataParallel, master_grad cannot keep gradients in fp32: they "
                "are accumulated and averaged in 16 bits, and widened before unscaling"
            )


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def wrappers_of(parameters: Sequence[Tensor], model: nn.Module) -> list[DistributedDataParallel]:
    """Those in the model that average the gradient of one of these parameters."""
    given = set(map(id, parameters))
    return [
        each for each in wrappers_in(model) if not given.isdisjoint(map(id, private.ddp_parameters(each)))
    ]


def require_rebuildable(wrapper: DistributedDataParallel) -> None:
    if wrapper.process_group is not torch.distributed.group.WORLD or private.ddp_comm_hooks(wrapper):
        raise ValueError(
            "this DistributedDataParallel has a process group or a communication hook of its own, so its "
            "buckets cannot be rebuilt for 16-bit weights; call decorate before you wrap the model"
        )


def rebuild(wrapper: Any) -> None:
    """Its buckets have the dtypes that the parameters had. Unpickling is PyTorch's way to make new ones."""
    wrapper.__setstate__(wrapper.__getstate__())
    _prepared.discard(wrapper)

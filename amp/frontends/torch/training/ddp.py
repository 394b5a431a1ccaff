"""Parameters that change their dtype, or are stored in 16 bits, under PyTorch's DistributedDataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp.frontends.torch import private
from amp.frontends.torch.tensors import LOW
from amp.frontends.torch.training import storage
from amp.support.warnings import WeightsWarning, warn_once

_prepared: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def prepare_for_ddp(model: nn.Module) -> None:
    """Give a DistributedDataParallel's gradients their parameters' dtypes, as it takes no others."""
    if not isinstance(model, DistributedDataParallel) or model in _prepared:
        return
    _prepared.add(model)
    for parameter in model.parameters():
        if parameter.dtype in LOW and storage.grad_dtype(parameter) is torch.float32:
            storage.set_grad_dtype(parameter, parameter.dtype)
            warn_once(
                "under PyTorch's DistributedDataParallel, master_grad cannot keep gradients in fp32: they "
                "are accumulated and averaged in 16 bits, and widened before unscaling",
                WeightsWarning,
            )


def wrappers_of(parameters: Sequence[Tensor], models: Sequence[nn.Module] | None) -> list[Any]:
    """Return the DistributedDataParallel wrappers that average the gradient of one of the parameters.

    It looks in the models, and among all wrappers that a block has run. It raises if one could not follow
    a change of the parameters' dtype."""
    given = set(map(id, parameters))
    held = (each for model in models or () for each in model.modules())
    known = dict.fromkeys([*_prepared, *(each for each in held if isinstance(each, DistributedDataParallel))])
    found = [each for each in known if not given.isdisjoint(map(id, private.ddp_parameters(each)))]
    dist = torch.distributed
    may_be_hidden = models is None and not found and dist.is_initialized() and dist.get_world_size() > 1
    if may_be_hidden or any(
        each.process_group is not dist.group.WORLD or private.ddp_comm_hooks(each) for each in found
    ):
        raise ValueError(
            "these weights must change their dtype, and DistributedDataParallel would then stop averaging "
            "their gradients; call amp.decorate(model, level='O2') before you wrap the model"
        )
    return found


def convert(parameters: Sequence[Tensor], dtype: torch.dtype, models: Sequence[nn.Module] | None) -> None:
    """Store the parameters in `dtype`, and rebuild their DDP buckets, which PyTorch does on unpickling."""
    wrappers = wrappers_of(parameters, models)
    storage.convert(parameters, dtype)
    for wrapper in wrappers:
        wrapper.__setstate__(wrapper.__getstate__())
        _prepared.discard(wrapper)

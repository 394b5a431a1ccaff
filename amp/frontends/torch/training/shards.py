"""DTensors, which FSDP2 and tensor parallelism make: each rank holds a part, and a mesh joins the ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amp.frontends.events import no_interception
from amp.support.dtypes import NDArray
from amp.support.peers import Peers


def is_sharded(tensor: object) -> bool:
    """Return whether the tensor is a DTensor, be it sharded or replicated."""
    return hasattr(type(tensor), "device_mesh")  # importing DTensor itself takes most of a second


def is_fsdp(module: object) -> bool:
    """Return whether FSDP manages the module. Between forward and backward it may show whole parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of the tensor, on the same memory and off the tape."""
    plain: Any = tensor.detach() if tensor.requires_grad else tensor
    part: Tensor = plain.to_local() if is_sharded(tensor) else plain
    return part


@no_interception
def shard_peers(tensors: Iterable[Tensor]) -> list[Peers]:
    """Return the groups of ranks that hold a shard or a replica of one of the tensors: one per mesh axis."""
    sharded: list[Any] = list(filter(is_sharded, tensors))
    return [
        _peers(group, mesh.device_type)
        for mesh in dict.fromkeys(tensor.device_mesh for tensor in sharded)
        if mesh.get_coordinate() is not None
        for group in mesh.get_all_groups()
    ]


@no_interception
def job_peers(tensors: Iterable[Any]) -> Peers | None:
    """Return the default process group as `Peers`, or None if there is none. The tensors pick the device."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if "gloo" in dist.get_backend():
        return _peers(dist.group.WORLD, "cpu")
    devices = (each.device for each in tensors if isinstance(each, Tensor) and not each.is_cpu)
    return _peers(dist.group.WORLD, next(devices, None) or torch.accelerator.current_accelerator() or "cpu")


def _peers(group: Any, device: Any) -> Peers:
    @no_interception
    def add_up(array: NDArray) -> None:
        counts = torch.from_numpy(array).to(device)
        group.allreduce([counts]).wait()
        array[...] = counts.cpu().numpy()

    return Peers(group.rank(), group.size(), add_up)

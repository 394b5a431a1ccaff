"""DTensors, which FSDP2 and tensor parallelism make: each rank holds a part, and a mesh joins the ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(type(tensor), "device_mesh")  # importing DTensor itself takes most of a second


def is_fsdp(module: object) -> bool:
    """Between a forward pass and its backward, such a module may show whole parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, on the same memory and off the tape."""
    plain: Any = tensor.detach() if tensor.requires_grad else tensor
    part: Tensor = plain.to_local() if is_sharded(tensor) else plain
    return part


def any_rank(flags: list[bool], tensors: Iterable[Tensor]) -> list[bool]:
    """The flags, ORed over every rank that holds a part or a replica of one of the tensors."""
    sharded: list[Any] = list(filter(is_sharded, tensors))
    for mesh in dict.fromkeys(tensor.device_mesh for tensor in sharded):
        if mesh.get_coordinate() is not None:
            for group in mesh.get_all_groups():
                flags = any_in_group(flags, group, mesh.device_type)
    return flags


def any_in_group(flags: list[bool], group: Any, device: Any) -> list[bool]:
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    group.allreduce([counts]).wait()  # the functions of torch.distributed would show up in auto_cast as ops
    return [bool(count) for count in counts.tolist()]

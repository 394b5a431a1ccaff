"""Running a call on one rank alone. Its collectives act as if all ranks held the same values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.support.blocks import Block, Undos
from amp.support.patches import patch


def _reduce(size: int, tensors: list[Tensor], options: Any = None) -> None:
    if options is None or getattr(options, "reduceOp", options) == torch.distributed.ReduceOp.SUM:
        for each in tensors:
            each.copy_(each * size)


def _gather(_: int, gathered: list[list[Tensor]], tensors: list[Tensor], *__: Any) -> None:
    for copies, tensor in zip(gathered, tensors, strict=False):  # only its root gathers, in `gather`
        for each in copies:
            each.copy_(tensor.flatten()[torch.arange(each.numel()) % tensor.numel()].view(each.shape))


def _gather_flat(size: int, gathered: Tensor, tensor: Tensor, *_: Any) -> None:
    gathered.view(size, -1).copy_(tensor.flatten())


# By the methods of a process group. None changes nothing.
_COLLECTIVES: dict[str, Callable[..., None] | None] = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "reduce"), _reduce),
    **dict.fromkeys(("allgather", "gather"), _gather),
    **dict.fromkeys(("_allgather_base", "all_gather_single"), _gather_flat),
    **dict.fromkeys(("barrier", "broadcast")),
}


def _stand_in(effect: Callable[..., None] | None) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **_: Any) -> Any:
        if effect is not None:
            with torch.no_grad(), private.without_function_modes():
                effect(group.size(), *args)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(args[0] if args else None)
        return private.work_of(done)

    return collective


def _begin(undos: Undos) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        group = torch.distributed.ProcessGroup
        for name in filter(vars(group).__contains__, _COLLECTIVES):
            patch(undos, group, name, _stand_in(_COLLECTIVES[name]))


def alone() -> Block:
    """Return a block in which this process talks to no other rank."""
    return Block(_begin)

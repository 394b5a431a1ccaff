"""Running a call on one rank alone. Its collectives act as if all ranks held the same values."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from amp.frontends.events import no_interception
from amp.support.blocks import Block, Undos
from amp.support.patches import patch

_DONE = types.SimpleNamespace(wait=lambda *_: True, is_completed=lambda: True)


def _reduce(size: int, tensor: Tensor, *options: Any) -> None:
    if any(isinstance(each, core.ReduceOp) and each == core.ReduceOp.SUM for each in options):
        tensor.copy_(tensor * size, True)


def _gather(_: int, gathered: list[Tensor], tensor: Tensor, *__: Any) -> None:
    for each in gathered:
        each.copy_(tensor, True)


def _gather_flat(size: int, gathered: Tensor, tensor: Tensor, *_: Any) -> None:
    gathered.copy_(paddle.stack([tensor] * size).reshape(gathered.shape), True)


# By the methods of a process group. None changes nothing.
_COLLECTIVES: dict[str, Callable[..., None] | None] = {
    **dict.fromkeys(("all_reduce", "reduce"), _reduce),
    "all_gather": _gather,
    "all_gather_into_tensor": _gather_flat,
    "gather": lambda size, tensor, gathered, *_: _gather(size, gathered, tensor),
    **dict.fromkeys(("barrier", "broadcast")),
}


def _stand_in(effect: Callable[..., None] | None) -> Callable[..., Any]:
    @no_interception
    def collective(group: Any, *args: Any, **_: Any) -> Any:
        if effect is not None:
            with paddle.no_grad():
                effect(group.size(), *args)
        return _DONE

    return collective


def _begin(undos: Undos) -> None:
    for name, effect in _COLLECTIVES.items():
        for form in filter(vars(core.ProcessGroup).__contains__, (name, f"{name}_on_calc_stream")):
            patch(undos, core.ProcessGroup, form, _stand_in(effect))


def alone() -> Block:
    """Return a block in which this process talks to no other rank."""
    return Block(_begin)

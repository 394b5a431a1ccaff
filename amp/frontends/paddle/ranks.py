"""The ranks of `paddle.DataParallel`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import paddle

from amp.frontends.paddle import tensors
from amp.support.dtypes import NDArray
from amp.support.peers import Peers

# By its id, the wrapper that averages each parameter's gradient over several ranks.
_wrappers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _note_replicas(wrapper: Any) -> None:
    """Remember the parameters of a `DataParallel` that is about to reduce, or raise if it would go wrong."""
    if wrapper._strategy.nranks > 1 and _wrappers.get(id(wrapper)) is not wrapper:
        trained = [each for each in wrapper.parameters() if not each.stop_gradient]
        if any(each.dtype is paddle.float16 and each.place.is_cpu_place() for each in trained):
            raise ValueError(
                "Paddle's Gloo adds fp16 gradients up wrongly, so DataParallel cannot train weights that are "
                "stored in float16 on a CPU. Give them master weights before wrapping, or use bfloat16"
            )
        _wrappers.update(dict.fromkeys(map(id, (wrapper, *trained)), wrapper))


@functools.cache
def follow_wrappers() -> None:
    """Note each `DataParallel` as it looks through its outputs, from now on.

    That comes after the model has run, so it is seen even if the first block is inside the model."""
    find = paddle.DataParallel._find_tensor

    def noting(wrapper: Any, outputs: Any) -> Any:
        _note_replicas(wrapper)
        return find(wrapper, outputs)

    paddle.DataParallel._find_tensor = noting


def _add_up(group: Any, array: NDArray) -> None:
    tensor = paddle.to_tensor(array)
    paddle.distributed.all_reduce(tensor, group=group)
    array[...] = tensors.to_numpy(tensor)


def _peers(group: Any) -> Peers:
    distributed = paddle.distributed
    rank, size = distributed.get_rank(group), distributed.get_world_size(group)
    return Peers(rank, size, functools.partial(_add_up, group))


def replica_peers(parameters: Iterable[Any]) -> Peers | None:
    wrapper = next((_wrappers[id(each)] for each in parameters if id(each) in _wrappers), None)
    return None if wrapper is None else _peers(wrapper.group)


def job_peers(_: Iterable[Any]) -> Peers | None:
    has_job = paddle.distributed.is_initialized() and paddle.distributed.get_world_size() > 1
    return _peers(None) if has_job else None

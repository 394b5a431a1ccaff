"""Gloo, NCCL and HCCL through torch.distributed. Arrays always go over Gloo, shared and not copied."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from amp.distributed import store
from amp.distributed.engine import Engine, Wait
from amp.distributed.environment import ParallelEnv
from amp.frontends.torch.tensors import from_numpy
from amp.support.dtypes import NDArray

dist = store.torch_distributed()
_DEVICE_TYPES = {"nccl": "cuda", "hccl": "npu"}


class TorchEngine:
    def __init__(self, group: Any, timeout: float, owns_world: bool = False) -> None:
        self._group = group
        self._timeout = timeout
        self._owns_world = owns_world

    def _finish(self, work: Any) -> None:
        """Wait for a collective, and say whether a failure was a timeout or a lost rank."""
        try:
            work.wait()
        except RuntimeError as error:
            if "timed out" in str(error).lower():
                raise TimeoutError(
                    f"rank {dist.get_rank()} waited {self._timeout:g} s for another rank, which hangs or "
                    "makes other collective calls. If it is only slow, raise init_parallel_env's timeout"
                ) from error
            raise ConnectionError(
                f"rank {dist.get_rank()} lost another rank; that rank's log has the cause"
            ) from error

    # The group's own methods: the functions of torch.distributed would show up in auto_cast as ops.
    def start_sum(self, array: NDArray) -> Wait:
        work = self._group.allreduce([from_numpy(array)])
        return lambda: self._finish(work)

    def broadcast(self, raw: NDArray, source: int) -> None:
        self._finish(self._group.broadcast(from_numpy(raw), source))

    def all_gather(self, raw: NDArray, rows: NDArray) -> None:
        self._finish(self._group.allgather([[from_numpy(row) for row in rows]], [from_numpy(raw)]))

    def subgroup(self, ranks: Sequence[int]) -> Engine | None:
        group = _gloo_group(ranks, self._timeout)
        return TorchEngine(group, self._timeout) if dist.get_rank() in ranks else None

    def close(self) -> None:
        self._group = None
        if self._owns_world and dist.is_initialized():
            dist.destroy_process_group()


def _gloo_group(ranks: Sequence[int] | None, timeout: float) -> Any:
    return dist.new_group(None if ranks is None else list(ranks), timedelta(seconds=timeout), "gloo")


def device_count(backend: str) -> int:
    """Return how many devices this machine offers the backend."""
    if backend == "nccl":
        return torch.cuda.device_count() if dist.is_nccl_available() else 0
    try:
        return int(importlib.import_module("torch_npu").npu.device_count())
    except ImportError:
        return 0


def require_backend(backend: str) -> None:
    if backend in _DEVICE_TYPES and not device_count(backend):
        needs = {
            "nccl": "an NVIDIA GPU and a CUDA build of torch (see pytorch.org)",
            "hccl": "an Ascend NPU, Huawei's CANN toolkit and pip install torch_npu",
        }
        raise ValueError(f"the {backend} backend needs {needs[backend]}; on a CPU, use gloo")


def start(backend: str, place: ParallelEnv, timeout: float) -> tuple[Engine, str, int, int]:
    """Return the engine, the backend's name, the rank and the world size. A running group is adopted."""
    adopted = dist.is_initialized()
    if not adopted:
        if backend == "auto":
            backend = "nccl" if device_count("nccl") >= place.local_size else "gloo"
        _init_process_group(backend, place, timeout)
    # A group of our own, so that overflow flags never interleave with DistributedDataParallel's buckets.
    engine = TorchEngine(_gloo_group(None, timeout), timeout, owns_world=not adopted)
    return engine, str(dist.get_backend()), dist.get_rank(), dist.get_world_size()


def _init_process_group(backend: str, place: ParallelEnv, timeout: float) -> None:
    require_backend(backend)
    if backend in _DEVICE_TYPES:
        torch.get_device_module(_DEVICE_TYPES[backend]).set_device(place.device_id)
    master = store.LOOPBACK if place.world_size == 1 else place.master
    for name, value in store.interface_variables(master).items():
        os.environ.setdefault(name, value)
    if place.world_size == 1:
        meeting = dist.HashStore()
    elif place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        meeting = store.host(master, timeout)[0]
    else:
        meeting = store.connect(master, timeout)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store across restarts
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"amp/{attempt}", meeting),
        rank=place.rank,
        world_size=place.world_size,
        timeout=timedelta(seconds=timeout),
    )

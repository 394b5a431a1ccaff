"""Gloo, NCCL and HCCL through torch.distributed. Arrays always go over Gloo, shared and not copied."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from amp.distributed import hardware, store
from amp.distributed.engine import Engine, Wait
from amp.distributed.environment import Address, ParallelEnv
from amp.frontends.torch.tensors import from_numpy
from amp.support.dtypes import NDArray

dist = store.torch_distributed()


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
        if self._owns_world:
            _destroy_world()


def _destroying_waits() -> bool:
    """Return whether destroying the process group waits for the other ranks, as on NCCL and HCCL."""
    return bool(dist.get_backend() in hardware.KIND_OF_BACKEND and dist.get_world_size() > 1)


def _destroy_world() -> None:
    """Destroy the process group, unless this rank is failing: the others may be waiting for it."""
    failing = sys.exception() is not None or hasattr(sys, "last_value")
    if dist.is_initialized() and not (failing and _destroying_waits()):
        dist.destroy_process_group()


def _leave_at_exit() -> None:
    """End a failed rank at once, so that its launcher stops the rest. The group's destructor can wait too."""
    _destroy_world()
    if dist.is_initialized():
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


def _gloo_group(ranks: Sequence[int] | None, timeout: float) -> Any:
    return dist.new_group(None if ranks is None else list(ranks), timedelta(seconds=timeout), "gloo")


def start(backend: str, place: ParallelEnv, timeout: float) -> tuple[Engine, str, int, int]:
    """Return the engine, the backend's name, the rank and the world size. A running group is adopted."""
    if adopted := dist.is_initialized():
        _choose_interface(dist.group.WORLD.get_group_store(), dist.get_rank(), dist.get_world_size(), place)
    else:
        _init_process_group(backend, place, timeout)
    # A group of our own, so that overflow flags never interleave with DistributedDataParallel's buckets.
    engine = TorchEngine(_gloo_group(None, timeout), timeout, owns_world=not adopted)
    return engine, str(dist.get_backend()), dist.get_rank(), dist.get_world_size()


def _gather(meeting: Any, topic: str, rank: int, size: int, own: Any) -> list[Any]:
    """Return every rank's JSON value, through the store."""
    keys = [f"amp/{topic}/{each}" for each in range(size)]
    meeting.set(keys[rank], json.dumps(own))
    meeting.wait(keys)
    return [json.loads(each) for each in meeting.multi_get(keys)]


def _choose_interface(meeting: Any, rank: int, size: int, place: ParallelEnv) -> None:
    own = None
    with contextlib.suppress(ValueError):  # an adopted group may have met without any variable
        master = store.LOOPBACK if size == 1 else place.master
        own = store.resolve(master.host), master.port
    if all(masters := _gather(meeting, "master", rank, size, own)):
        for name, value in store.interface_variables(*(Address(*each) for each in masters)).items():
            os.environ.setdefault(name, value)


def _choose_backend(meeting: Any, place: ParallelEnv) -> str:
    """Return NCCL if each rank has a GPU of its own. Counts cannot tell: Slurm may show each task one."""
    own = None
    if hardware.best_backend("gpu") == "nccl":
        own = f"{socket.gethostname()} {hardware.module('gpu').get_device_properties(place.device_id).uuid}"
    gpus = _gather(meeting, "gpu", place.rank, place.world_size, own)
    return "nccl" if all(gpus) and len(set(gpus)) == len(gpus) else "gloo"


def _meet(place: ParallelEnv, timeout: float) -> Any:
    """Return the job's store."""
    if place.world_size == 1:  # Windows has no HashStore
        return dist.HashStore() if hasattr(dist, "HashStore") else store.host(store.LOOPBACK, timeout)[0]
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return store.host(place.master, timeout)[0]
    return store.connect(place.master, timeout)


def _init_process_group(backend: str, place: ParallelEnv, timeout: float) -> None:
    hardware.require_backend(backend)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun keeps its store across restarts
    meeting = dist.PrefixStore(f"amp/{attempt}", _meet(place, timeout))
    _choose_interface(meeting, place.rank, place.world_size, place)
    if backend == "auto":
        backend = _choose_backend(meeting, place)
    if kind := hardware.KIND_OF_BACKEND.get(backend):
        hardware.module(kind).set_device(place.device_id)
    dist.init_process_group(
        backend,
        store=meeting,
        rank=place.rank,
        world_size=place.world_size,
        timeout=timedelta(seconds=timeout),
    )
    if _destroying_waits():
        atexit.register(_leave_at_exit)

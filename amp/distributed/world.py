"""The job that this process has joined, and its groups."""

from __future__ import annotations

import atexit
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from amp.distributed import environment, mpi_engine, store
from amp.distributed.engine import Alone, Engine
from amp.distributed.environment import ParallelEnv
from amp.scaling import ranks as job_ranks
from amp.support.dtypes import NDArray
from amp.support.peers import Peers


@dataclass(frozen=True, eq=False)
class Group:
    """Some ranks of the job. `rank` is this process's position among them, or -1."""

    id: int  # Paddle's ring id: 0 for the world, then in order of creation
    ranks: tuple[int, ...]
    rank: int
    backend: str
    _engine: Engine | None = field(repr=False)

    @property
    def world_size(self) -> int:
        """Return the number of ranks in the group."""
        return len(self.ranks)

    def is_member(self) -> bool:
        """Return whether this process is one of the group's ranks."""
        return self.rank >= 0

    @property
    def engine(self) -> Engine:
        """Return the backend that carries the group's collectives. Only a member has one."""
        if self._engine is None:
            raise ValueError(
                f"rank {get_rank()} is not in the group {list(self.ranks)}; test group.is_member() first"
            )
        return self._engine


_ALONE = Group(0, (0,), 0, "none", Alone())
_groups: list[Group] = []


def gather_arrays(array: NDArray, group: Group) -> NDArray:
    """Return every rank's array, stacked."""
    raw = np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    rows = np.empty((group.world_size, raw.size), np.uint8)
    if raw.size:
        group.engine.all_gather(raw, rows)
    return rows.reshape(-1).view(array.dtype).reshape(group.world_size, *array.shape)


def peers_of(group: Group) -> Peers:
    return Peers(group.rank, group.world_size, lambda counts: group.engine.start_sum(counts)())


def exchange(news: Any, model: Any) -> list[Any]:
    """Return every rank's `news`, which is JSON data, leaving out each None. Every rank must call it.

    This also works in a job that a framework started, where it talks on the device of the model."""
    job = job_ranks.running_job(model.parameters() if hasattr(model, "parameters") else ())
    return [each for each in (job.gather(news) if job else [news]) if each is not None]


def _start(backend: str, timeout: float) -> tuple[Engine, str, int, int]:
    """Start a backend, and return its engine, its name, this rank and the world size."""
    place = ParallelEnv()
    imported = sys.modules.get("torch.distributed")
    if backend == "auto" and not (imported and imported.is_initialized()):
        if environment.started_by_mpiexec():
            backend = "mpi"
        elif place.world_size == 1 and not imported:  # with torch, DistributedDataParallel may want a group
            return Alone(), "none", 0, 1
    if backend == "mpi":
        return mpi_engine.start(place)
    store.torch_distributed()
    from amp.distributed import torch_engine

    return torch_engine.start(backend, place, timeout)


def init_parallel_env(backend: str | None = None, *, timeout: float | None = None) -> Group:
    """Join the job, and return its group. From here on, the ranks' `GradScaler`s skip together.

    `backend` is auto, gloo, mpi, nccl or hccl. `timeout` is how many seconds a rank waits for another;
    MPI has none. Without a launcher the job is this one process.
    """
    name = environment.backend_name(backend)
    seconds = environment.timeout_seconds(timeout)
    if _groups:
        if backend is not None and name not in ("auto", get_backend()):
            raise RuntimeError(f"this process already runs on {get_backend()}, so it cannot start {name}")
        return _groups[0]
    engine, name, rank, size = _start(name, seconds)
    _groups.append(Group(0, tuple(range(size)), rank, name, engine))
    if size > 1:
        job_ranks.joined = peers_of(_groups[0])
    atexit.register(destroy_process_group)
    return _groups[0]


def destroy_process_group() -> None:
    """Leave the job. This also happens at exit."""
    job_ranks.joined = None
    while _groups:
        if (group := _groups.pop()).is_member():
            group.engine.close()


def is_initialized() -> bool:
    """Return whether this process has joined its job."""
    return bool(_groups)


def get_group(id: int = 0) -> Group:
    """Return the group with this id. 0 is the whole job."""
    if not _groups and (size := ParallelEnv().world_size) > 1:
        raise RuntimeError(f"this is one of {size} ranks; call amp.distributed.init_parallel_env() first")
    groups = _groups or [_ALONE]
    if not 0 <= id < len(groups):
        raise ValueError(f"there is no group {id}; the ids so far are 0 to {len(groups) - 1}")
    return groups[id]


def get_backend() -> str:
    """Return the name of the backend that the ranks talk over."""
    return get_group().backend


def get_rank(group: Group | None = None) -> int:
    """Return this process's rank, in the job or in `group`. It is known before `init_parallel_env` too."""
    return (group or _groups[0]).rank if group or _groups else ParallelEnv().rank


def get_world_size(group: Group | None = None) -> int:
    """Return the number of ranks in `group`, or in the job. Before joining, it is what the launcher said."""
    return (group or _groups[0]).world_size if group or _groups else ParallelEnv().world_size


def new_group(ranks: Iterable[int] | None = None) -> Group:
    """Return a group of these ranks, in ascending order. Every rank of the job must make the same call."""
    world = get_group()
    members = sorted(map(operator.index, world.ranks if ranks is None else ranks))
    for rank, theirs in enumerate(asked := peers_of(world).gather(members)):
        if theirs != asked[0]:
            raise ValueError(
                f"rank 0 asks for the group {asked[0]} and rank {rank} for {theirs}; every rank, member "
                "or not, must create the same groups in the same order"
            )
    if not members or len(set(members)) < len(members) or not set(members) <= set(world.ranks):
        raise ValueError(f"a group needs distinct ranks from 0 to {world.world_size - 1}, not {members}")
    if not _groups:
        return world
    position = members.index(world.rank) if world.rank in members else -1
    _groups.append(
        Group(len(_groups), tuple(members), position, world.backend, world.engine.subgroup(members))
    )
    return _groups[-1]

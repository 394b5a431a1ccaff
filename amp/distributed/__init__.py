"""Training on several processes. Gloo or MPI carries the data; PyTorch is imported only for Gloo."""

from amp.distributed.collectives import ReduceOp, all_gather, all_reduce, barrier, broadcast
from amp.distributed.data_parallel import DataParallel
from amp.distributed.environment import ParallelEnv
from amp.distributed.spawning import spawn
from amp.distributed.world import (
    Group,
    destroy_process_group,
    get_backend,
    get_group,
    get_rank,
    get_world_size,
    init_parallel_env,
    is_initialized,
    new_group,
)

__all__ = [
    "DataParallel",
    "Group",
    "ParallelEnv",
    "ReduceOp",
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "destroy_process_group",
    "get_backend",
    "get_group",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "is_initialized",
    "new_group",
    "spawn",
]

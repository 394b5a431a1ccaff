"""Finding the ranks that have to agree on an overflow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from amp.frontends.protocol import available, by_frontend
from amp.support.peers import Peers

joined: Peers | None = None  # the job that `init_parallel_env` joined, if it has several ranks


def running_job(tensors: Iterable[Any]) -> Peers | None:
    """Return the ranks of the job that amp joined, or else of one that a framework started by itself.

    The tensors show which device this rank uses, since NCCL and HCCL carry nothing from the CPU."""
    return joined or next(filter(None, (each.job_peers(tensors) for each in available())), None)


def any_rank(flags: list[bool], tensors: Iterable[Any], job: Peers | None = None) -> list[bool]:
    """Return the flags ORed over `job`, or without one over the ranks that hold shards of the tensors."""
    if job is not None:
        return job.any(flags)
    for frontend, group in by_frontend(tensors).items():
        for peers in frontend.shard_peers(group):
            flags = peers.any(flags)
    return flags

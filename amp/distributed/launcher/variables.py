"""The environment variables of each worker, in PyTorch's and Paddle's spellings."""

from __future__ import annotations

import itertools
import os
from typing import Any

from amp.distributed import store
from amp.distributed.environment import Address
from amp.distributed.launcher.layout import NodePlan

_FIRST_ENDPOINT_PORT = 6070  # Paddle's scripts expect endpoints; nothing listens on them


def for_workers(node: NodePlan, nodes: list[dict[str, Any]], master: Address | None) -> list[dict[str, str]]:
    """Return what to add to the environment of each local rank. `nodes` holds every node's `describe()`."""
    counter = itertools.count()
    ranks = [each["ranks"] or [next(counter) for _ in each["device_ids"]] for each in nodes]
    world = sorted(
        (rank, device, each["host"])
        for each, own in zip(nodes, ranks, strict=True)
        for rank, device in zip(own, each["device_ids"], strict=True)
    )
    if [rank for rank, _, _ in world] != list(range(len(world))):
        raise ValueError("the nodes disagree about the ranks; give all of them the same rank table, or none")
    endpoints = [f"{host}:{_FIRST_ENDPOINT_PORT + rank}" for rank, _, host in world]
    defaults = {"OMP_NUM_THREADS": "1"} if len(node.device_ids) > 1 else {}
    shared: dict[tuple[str, ...], object] = {
        ("WORLD_SIZE", "PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"): len(world),
        ("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE"): len(node.device_ids),
        ("GROUP_RANK",): node.index,
        ("GROUP_WORLD_SIZE", "PADDLE_NNODES"): node.count,
        ("PADDLE_TRAINER_ENDPOINTS",): ",".join(endpoints),
        ("PADDLE_WORLD_DEVICE_IDS",): ",".join(str(device) for _, device, _ in world),
        ("PADDLE_DISTRI_BACKEND",): node.backend,
        ("AMP_DEVICE",): node.profile,
        ("AMP_TIMEOUT",): node.timeout,
        ("RANK_TABLE_FILE",): node.rank_table,
    }
    if master is not None:
        defaults |= store.interface_variables(master)
        shared |= {
            ("MASTER_ADDR",): master.host,
            ("MASTER_PORT",): master.port,
            ("PADDLE_MASTER",): master,
            ("TORCHELASTIC_USE_AGENT_STORE",): True,
        }
    shared |= {(name,): value for name, value in defaults.items() if name not in os.environ}

    def of(local: int, rank: int) -> dict[str, str]:
        own: dict[tuple[str, ...], object] = {
            ("RANK", "PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"): rank,
            ("LOCAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"): local,
            ("PADDLE_CURRENT_ENDPOINT",): endpoints[rank],
            ("PADDLE_LOCAL_DEVICE_IDS",): node.device_ids[local],
            (f"FLAGS_selected_{node.kind}s",): None if node.kind == "cpu" else node.visible_indices[local],
        }
        return {
            name: str(value) for names, value in (shared | own).items() if value is not None for name in names
        }

    return [of(local, rank) for local, rank in enumerate(ranks[node.index])]

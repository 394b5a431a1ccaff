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
    if len(backends := sorted({each["backend"] for each in nodes})) > 1:
        raise ValueError(f"the nodes would use {' and '.join(backends)}; give all of them the same --backend")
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
        defaults |= store.interface_variables(
            *(master._replace(host=each.get("master", master.host)) for each in nodes)
        )
        shared |= {
            ("MASTER_ADDR",): master.host,
            ("MASTER_PORT",): master.port,
            # Paddle's rank 0 serves a store of its own, and the launcher's has the master's port.
            ("PADDLE_MASTER",): master._replace(port=nodes[0].get("paddle_port", master.port)),
            ("TORCHELASTIC_USE_AGENT_STORE",): True,
        }
    shared |= {(name,): value for name, value in defaults.items() if name not in os.environ}
    shared |= {(name,): value for name, value in node.visible.items()}

    def of(local: int, rank: int) -> dict[str, str]:
        index = node.indices[local]
        own: dict[tuple[str, ...], object] = {
            ("RANK", "PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"): rank,
            # Most scripts take the local rank for the index of their device.
            ("LOCAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"): index if node.visible else local,
            ("PADDLE_CURRENT_ENDPOINT",): endpoints[rank],
            ("PADDLE_LOCAL_DEVICE_IDS",): node.device_ids[local],
            (f"FLAGS_selected_{node.kind}s",): None if node.kind == "cpu" else index,
        }
        return {
            name: str(value) for names, value in (shared | own).items() if value is not None for name in names
        }

    return [of(local, rank) for local, rank in enumerate(ranks[node.index])]

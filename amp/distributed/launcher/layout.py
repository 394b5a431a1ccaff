"""From the launcher's flags to this node's ranks. Everything is checked before anything starts."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amp.distributed import environment, slurm
from amp.distributed.launcher import rank_table
from amp.policy import devices
from amp.support.files import PathLike

_MOST_RANKS = 1024
# For each kind of device: the variable that narrows what a process sees, and PyTorch's backend for it.
_KINDS = {
    "gpu": ("CUDA_VISIBLE_DEVICES", "nccl"),
    "xpu": ("XPU_VISIBLE_DEVICES", None),  # Kunlun; PyTorch's xpu is Intel's GPU
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", "hccl"),
}


@dataclass(frozen=True)
class NodePlan:
    index: int
    count: int  # of nodes
    kind: str  # cpu, gpu, xpu or npu
    device_ids: list[int]
    visible_indices: list[int]
    ranks: list[int] | None  # from a rank table; otherwise the nodes count up in order
    profile: str | None
    backend: str
    timeout: float
    notice: str | None
    rank_table: Path | None

    def describe(self, host: str) -> dict[str, Any]:
        """Return what the other nodes need to know about this one."""
        return {"host": host, "device_ids": self.device_ids, "ranks": self.ranks, "nnodes": self.count}


def _parse_ids(text: str, flag: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() for part in parts):
        raise ValueError(f"{flag} takes device ids such as 0,1, not {text!r}")
    ids = [int(part) for part in parts]
    if (twice := rank_table.repeated(ids)) is not None:
        raise ValueError(f"{flag} lists device {twice} twice; give each rank a device of its own")
    return ids


def _device_count(kind: str) -> int:
    backend = _KINDS[kind][1] if kind in _KINDS else None
    if backend is None or importlib.util.find_spec("torch") is None:
        return 0
    from amp.distributed import torch_engine

    return torch_engine.device_count(backend)


def _visible_indices(kind: str, ids: list[int]) -> list[int]:
    """Return each device's position in the visible list, which is how a process numbers it."""
    variable = _KINDS[kind][0] if kind in _KINDS else ""
    visible = os.environ.get(variable, "").replace(",", " ").split()
    if not visible or not all(each.isdecimal() for each in visible):
        return ids
    if hidden := [each for each in ids if str(each) not in visible]:
        raise ValueError(
            f"device {hidden[0]} is hidden by {variable}={','.join(visible)}; use ids from there"
        )
    return [visible.index(str(each)) for each in ids]


def _node_index(given: int | None, count: int) -> int:
    if count < 1:
        raise ValueError(f"--nnodes must be at least 1, not {count}")
    if given in (None, -1) and count == 1:
        return 0
    if given in (None, -1) and slurm.node_count() == count:
        given = slurm.number("SLURM_NODEID")
    if given is None or not 0 <= given < count:
        raise ValueError(f"with {count} node(s), --rank must give this node's number, from 0 to {count - 1}")
    return given


def _node_count(given: int | None, servers: list[rank_table.Server]) -> int:
    if servers and given not in (None, len(servers)):
        raise ValueError(f"--nnodes is {given}, but the rank table has {len(servers)} server(s)")
    return len(servers) or (1 if given is None else given)


def _device_kind(flag: str | None, backend: str) -> str:
    if flag == "rank_table":
        return "npu"
    if flag not in (None, "devices"):
        return str(flag).removesuffix("s")
    if backend in ("gloo", "mpi"):
        return "cpu"
    return next(filter(_device_count, _KINDS), "cpu")  # whatever this machine has


def plan_node(
    listed: Mapping[str, str],
    per_node: int | None = None,
    *,
    backend: str | None = None,
    timeout: float | None = None,
    profile: str | None = None,
    nnodes: int | None = None,
    node_rank: int | None = None,
    table: PathLike | None = None,
) -> NodePlan:
    """Check the launcher's flags, and return this node's devices, ranks and backend.

    `listed` maps the device flags that were given (devices, gpus, xpus, npus) to their text."""
    name = environment.backend_name(backend)
    seconds = environment.timeout_seconds(timeout)
    flags = list(listed) if table is None else [*listed, "rank_table"]
    if len(flags) > 1:
        raise ValueError(f"--{flags[0]} and --{flags[1]} both choose the devices; pass one")
    servers = [] if table is None else rank_table.read(table)
    count = _node_count(nnodes, servers)
    index = _node_index(node_rank, count)
    if per_node is not None and not 1 <= per_node <= _MOST_RANKS:
        raise ValueError(f"the ranks on a node must number from 1 to {_MOST_RANKS}, not {per_node}")

    kind = _device_kind(flags[0] if flags else None, name)
    available = 0 if name == "mpi" else _device_count(kind)
    if servers:
        ids = servers[index].device_ids
    elif listed:
        ids = _parse_ids(listed[flags[0]], f"--{flags[0]}")
    else:
        ids = list(range(per_node or available or 1))
    if len(ids) > _MOST_RANKS or per_node not in (None, len(ids)):
        raise ValueError(
            f"{len(ids)} device(s) are listed, for {per_node or f'at most {_MOST_RANKS}'} rank(s)"
        )
    indices = _visible_indices(kind, ids) if flags else ids
    if 0 < available <= max(indices):
        raise ValueError(f"this machine has {available} {kind}(s); list fewer, or pass --backend gloo")

    chosen = profile or devices.chosen_device() or (None if kind == "cpu" else kind)
    source = None if chosen is None else devices.get_profile(chosen).source
    notice = None
    if flags and not available:
        emulation = f", emulating the {source} profile" if source not in (None, "cpu") else ""
        hardware = "accelerator" if kind == "cpu" else kind.upper()
        notice = f"no {hardware} is in use: starting {len(ids)} CPU rank(s), one for each id{emulation}"
    if name == "auto":
        name = (available and _KINDS[kind][1]) or "gloo"
    ranks = servers[index].ranks if servers else None
    path = None if table is None else Path(table).resolve()
    return NodePlan(index, count, kind, ids, indices, ranks, source, name, seconds, notice, path)

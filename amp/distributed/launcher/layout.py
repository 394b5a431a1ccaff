"""From the launcher's flags to this node's ranks. Everything is checked before anything starts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from amp.distributed import environment, hardware, slurm
from amp.distributed.launcher import rank_table
from amp.policy import devices
from amp.support.files import PathLike

_MOST_RANKS = 1024


@dataclass(frozen=True)
class NodePlan:
    index: int
    count: int  # of nodes
    kind: str  # cpu, gpu, xpu or npu
    device_ids: list[int]
    visible: dict[str, str]  # the variables that hide all other devices from the ranks
    indices: list[int]  # of each rank's device, among those that it sees
    ranks: list[int] | None  # from a rank table; otherwise the nodes count up in order
    profile: str | None
    backend: str
    timeout: float
    notice: str | None
    rank_table: Path | None

    def describe(self, host: str) -> dict[str, Any]:
        """Return what the other nodes need to know about this one."""
        return {
            "host": host,
            "device_ids": self.device_ids,
            "ranks": self.ranks,
            "nnodes": self.count,
            "backend": self.backend,
        }


def _parse_ids(text: str, flag: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() for part in parts):
        raise ValueError(f"{flag} takes device ids such as 0,1, not {text!r}")
    ids = [int(part) for part in parts]
    if (twice := rank_table.repeated(ids)) is not None:
        raise ValueError(f"{flag} lists device {twice} twice; give each rank a device of its own")
    return ids


def _select(kind: str, ids: list[int], available: int) -> tuple[dict[str, str], list[int]]:
    """Return the variables that show a process only these devices, and the index that each then has."""
    if kind == "cpu":
        return {}, ids
    variables, must_ascend = hardware.KINDS[kind].variables, hardware.KINDS[kind].must_ascend
    inherited = [name for name in variables if name in os.environ]
    if inherited:
        text = os.environ[inherited[0]]
        names = text.replace(",", " ").split()
        if not available and not any(name.isdecimal() or name.startswith(("GPU-", "MIG-")) for name in names):
            return {}, ids  # all devices are hidden, and stay so
        by_id = {int(name) if name.isdecimal() else place: name for place, name in enumerate(names)}
        if hidden := [each for each in ids if each not in by_id]:
            raise ValueError(
                f"device {hidden[0]} is hidden by {inherited[0]}={text}; use ids from {list(by_id)}"
            )
        last = max(map(list(by_id).index, ids))
    else:
        by_id, last = {each: str(each) for each in ids}, max(ids)
    if 0 < available <= last:
        raise ValueError(f"this machine has {available} {kind}(s), but the ids are {ids}; list only its own")
    order = sorted(ids) if must_ascend else ids
    shown = ",".join(by_id[each] for each in order)
    return dict.fromkeys([*inherited, variables[-1]], shown), [order.index(each) for each in ids]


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
    if flag is None and backend in ("gloo", "mpi"):
        return "cpu"
    return next(filter(hardware.count, hardware.KINDS), "cpu")  # whatever this machine has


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
    cpu_ranks: int = 1,
) -> NodePlan:
    """Check the launcher's flags, and return this node's devices, ranks and backend.

    `listed` maps the device flags that were given (devices, gpus, xpus, npus) to their text.
    `cpu_ranks` is the default number of ranks where there is no device."""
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
    available = hardware.count(kind)
    if servers:
        ids = servers[index].device_ids
    elif listed:
        ids = _parse_ids(listed[flags[0]], f"--{flags[0]}")
    else:
        ids = list(range(per_node or available or cpu_ranks))
    if len(ids) > _MOST_RANKS or per_node not in (None, len(ids)):
        raise ValueError(
            f"{len(ids)} device(s) are listed, for {per_node or f'at most {_MOST_RANKS}'} rank(s)"
        )
    notice = None
    if not flags and 0 < available < len(ids):
        shortage = f"{len(ids)} ranks share {available} {kind.upper()}(s)"
        if name != "auto":
            raise ValueError(f"{shortage}, which {name} cannot do; start fewer, or pass --backend gloo")
        name, notice = "gloo", f"{shortage}, so they talk over gloo"
        ids = [each % available for each in ids]
    visible, indices = _select(kind, ids, available) if flags else ({}, ids)

    # With real devices, each tensor's own picks its profile.
    chosen = profile or devices.chosen_device() or (None if kind == "cpu" or available else kind)
    named = None if chosen is None else devices.get_profile(chosen)
    source = None if named is None else named.source
    if flags and not available:
        emulation = f", emulating the {source} profile" if named and not named.describes_cpu else ""
        missing = "accelerator" if kind == "cpu" else kind.upper()
        notice = f"no {missing} is in use: starting {len(ids)} CPU rank(s), one for each id{emulation}"
    if name == "auto":
        name = hardware.best_backend(kind)
    ranks = servers[index].ranks if servers else None
    path = None if table is None else Path(table).resolve()
    return NodePlan(index, count, kind, ids, visible, indices, ranks, source, name, seconds, notice, path)

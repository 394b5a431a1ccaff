"""What Slurm's `srun` tells the tasks that it starts."""

from __future__ import annotations

import os
import re

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, the shells of sbatch and salloc
_PORTS = range(20000, 30000)  # below those that Linux hands out by itself


def number(*names: str) -> int | None:
    """Return the first of these variables that holds a number, or None outside a task of `srun`."""
    if not is_task():
        return None
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), None)


def is_task() -> bool:
    """Return whether `srun` started this process.

    A batch script has SLURM_PROCID and SLURM_NTASKS too, but what it runs without `srun` runs alone."""
    if "SLURM_PROCID" not in os.environ:
        return False
    step = os.environ.get("SLURM_STEP_ID", "")
    return int(step) < _FIRST_SPECIAL_STEP if step.isdecimal() else "SLURM_JOB_ID" not in os.environ


def node_count() -> int | None:
    return number("SLURM_STEP_NUM_NODES", "SLURM_NNODES")


def tasks_on_this_node() -> int | None:
    """Return this node's count from a list such as 4(x2),3: four tasks on two nodes, three on the last."""
    node = number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def meeting_point() -> str | None:
    """Return a host:port for this step on its first node, unless MASTER_ADDR or MASTER_PORT say otherwise."""
    if not is_task():
        return None
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[07-09,12],cpu1 starts at gpu07
    host = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if node_count() == 1 else first)
    step = 101 * (number("SLURM_JOB_ID") or 0) + (number("SLURM_STEP_ID") or 0)
    port = os.environ.get("MASTER_PORT") or _PORTS[step % len(_PORTS)]
    return f"{host}:{port}" if host else None

"""A process's place in its job, from the variables of PyTorch's, Paddle's, MPI's or Slurm's launcher."""

from __future__ import annotations

import importlib.util
import math
import os
from typing import NamedTuple

from amp.distributed import hardware, slurm
from amp.policy.documents import choice

BACKENDS = ("auto", "gloo", "mpi", "nccl", "hccl")
DEFAULT_TIMEOUT = 600.0
MPI_RANKS = ("PMI_RANK", "OMPI_COMM_WORLD_RANK")
_RANKS = ("RANK", "PADDLE_TRAINER_ID", *MPI_RANKS)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, source: str) -> Address:
        host, _, port = text.strip().removeprefix("tcp://").rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError(f"{source} must be host:port, such as 10.0.0.1:6170, not {text!r}")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def _number(default: int, *names: str) -> int:
    """Return the first of these environment variables that is set, as a whole number."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{name} must be a whole number from 0, not {text!r}")
            return int(text)
    return default


def _is_set(*names: str) -> bool:
    return any(os.environ.get(name, "").strip() for name in names)


def started_by_mpiexec() -> bool:
    """Return whether this process is an MPI rank.

    `srun` sets MPI's variables for any program, and a launcher that it starts passes them on."""
    if (_is_set("RANK") and _is_set("MASTER_ADDR")) or _is_set("PADDLE_TRAINER_ID"):
        return False
    return _is_set(*MPI_RANKS) and not (slurm.is_task() and importlib.util.find_spec("mpi4py") is None)


def backend_name(given: str | None) -> str:
    name = "auto" if given is None else str(given).strip().lower()
    if name == "auto":
        name = os.environ.get("PADDLE_DISTRI_BACKEND", "").strip().lower() or "auto"
    if name == "xccl":  # Paddle's name for the library of whichever plug-in device there is
        return "auto"
    if name == "bkcl":
        raise ValueError("Kunlun's bkcl exists only inside Paddle; use gloo, which runs on the CPU")
    return choice("backend", name, BACKENDS)


def timeout_seconds(given: float | None) -> float:
    value = os.environ.get("AMP_TIMEOUT", DEFAULT_TIMEOUT) if given is None else given
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds <= 1e7:
        raise ValueError(f"the timeout must be a number of seconds above 0 and up to 1e7, not {value!r}")
    return seconds


class ParallelEnv:
    """What the launcher told this process. Without a launcher it is rank 0 of 1."""

    def __init__(self) -> None:
        rank, size = 0, 1
        if slurm.is_task():
            rank = _number(0, "SLURM_PROCID")
            size = _number(1, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
        self.rank = _number(rank, *_RANKS)
        self.world_size = _number(
            size, "WORLD_SIZE", "PADDLE_TRAINERS_NUM", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
        )
        if self.rank >= self.world_size:
            raise ValueError(
                f"rank {self.rank} is outside a world of {self.world_size}; set RANK and WORLD_SIZE "
                "together, or start the job with amp launch or srun"
            )
        local_rank, local_size = self.rank, self.world_size
        # A launcher under `srun` is one task, whose variables all its ranks inherit.
        if slurm.is_task() and (rank, size) == (self.rank, self.world_size):
            local_rank = _number(rank, "SLURM_LOCALID")
            local_size = slurm.tasks_on_this_node() or size
        self.local_rank = _number(
            local_rank,
            *("LOCAL_RANK", "PADDLE_LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        )
        self.local_size = _number(
            local_size,
            *("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        )

    @property
    def device_id(self) -> int:
        """Return the index of this rank's device among those that the process sees."""
        flags = [f"FLAGS_selected_{kind}s" for kind in hardware.KINDS]
        if _is_set(*flags):
            return _number(0, *flags)
        # Ranks may share a device, and Slurm may show each task only its own.
        count = next(filter(None, map(hardware.count, hardware.KINDS)), None)
        return self.local_rank % count if count else self.local_rank

    @property
    def master(self) -> Address:
        """Return the address where the ranks meet."""
        if (host := os.environ.get("MASTER_ADDR")) and (port := os.environ.get("MASTER_PORT")):
            return Address.parse(f"{host}:{port}", "MASTER_ADDR:MASTER_PORT")
        for name in ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"):
            if text := os.environ.get(name):
                return Address.parse(text.partition(",")[0], name)
        if text := slurm.meeting_point():
            return Address.parse(text, "MASTER_ADDR:MASTER_PORT")
        raise ValueError(
            f"this is rank {self.rank} of {self.world_size}, but nothing says where the ranks meet; "
            "set MASTER_ADDR and MASTER_PORT, or start the job with amp launch"
        )

    def __repr__(self) -> str:
        fields = {**vars(self), "device_id": self.device_id}
        return f"ParallelEnv({', '.join(f'{name}={value}' for name, value in fields.items())})"

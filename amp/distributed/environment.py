"""A process's place in its job, from the variables of PyTorch's, Paddle's or MPI's launcher."""

from __future__ import annotations

import math
import os
from typing import NamedTuple

from amp.policy.documents import choice

BACKENDS = ("auto", "gloo", "mpi", "nccl", "hccl")
DEFAULT_TIMEOUT = 600.0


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
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not text.isdecimal():
                raise ValueError(f"{name} must be a whole number from 0, not {text!r}")
            return int(text)
    return default


def started_by_mpiexec() -> bool:
    return "PMI_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ


def backend_name(given: str | None) -> str:
    name = "auto" if given is None else str(given).strip().lower()
    if name == "auto":
        name = os.environ.get("PADDLE_DISTRI_BACKEND", "").strip().lower() or "auto"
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
        self.rank = _number(0, "RANK", "PADDLE_TRAINER_ID", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
        self.world_size = _number(1, "WORLD_SIZE", "PADDLE_TRAINERS_NUM", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
        if self.rank >= self.world_size:
            raise ValueError(
                f"rank {self.rank} is outside a world of {self.world_size}; set RANK and WORLD_SIZE "
                "together, or start the job with amp launch"
            )
        self.local_rank = _number(
            self.rank, "LOCAL_RANK", "PADDLE_LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"
        )
        self.local_size = _number(
            self.world_size,
            *("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        )
        self.device_id = _number(self.local_rank, *(f"FLAGS_selected_{kind}pus" for kind in "gxn"))

    @property
    def master(self) -> Address:
        """Where the ranks meet."""
        if (host := os.environ.get("MASTER_ADDR")) and (port := os.environ.get("MASTER_PORT")):
            return Address.parse(f"{host}:{port}", "MASTER_ADDR:MASTER_PORT")
        for name in ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"):
            if text := os.environ.get(name):
                return Address.parse(text.partition(",")[0], name)
        raise ValueError(
            f"this is rank {self.rank} of {self.world_size}, but nothing says where the ranks meet; "
            "set MASTER_ADDR and MASTER_PORT, or start the job with amp launch"
        )

    def __repr__(self) -> str:
        return f"ParallelEnv({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

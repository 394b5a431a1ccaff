"""MPI through mpi4py."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.distributed.engine import Engine, Wait
from amp.distributed.environment import ParallelEnv
from amp.support.dtypes import LOW, DType, NDArray
from amp.support.extras import require


@functools.cache
def _mpi() -> Any:
    return require("mpi4py.MPI", "mpi", "the mpi backend")


@functools.cache
def _sum_of(dtype: DType) -> Any:
    """Return an MPI sum for a 16-bit dtype.

    MPI's own are slow or missing, and MPICH's bf16 rounds ties away from zero."""

    def add(source: Any, target: Any, _: Any) -> None:
        total = np.frombuffer(target, dtype)
        kernels.elementwise("add", dtype, np.frombuffer(source, dtype), total, out=total)

    return _mpi().Op.Create(add, commute=True)


class MpiEngine:
    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator

    def start_sum(self, array: NDArray) -> Wait:
        values, op = (
            (array.view(np.uint16), _sum_of(array.dtype)) if array.dtype in LOW else (array, _mpi().SUM)
        )
        request = self._communicator.Iallreduce(_mpi().IN_PLACE, values, op)
        return lambda: request.Wait()

    def broadcast(self, raw: NDArray, source: int) -> None:
        self._communicator.Bcast(raw, source)

    def all_gather(self, raw: NDArray, rows: NDArray) -> None:
        self._communicator.Allgather(raw, rows)

    def subgroup(self, ranks: Sequence[int]) -> Engine | None:
        inside = self._communicator.rank in ranks
        part = self._communicator.Split(0 if inside else _mpi().UNDEFINED, self._communicator.rank)
        return MpiEngine(part) if inside else None

    def close(self) -> None:
        """mpi4py finalises MPI at exit."""


def _abort_on_uncaught_exception() -> None:
    """Abort the job when this rank fails. It would wait in MPI_Finalize while the others wait for it."""
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        require("mpi4py.run", "mpi", "the mpi backend").set_abort_status(error)
        report(kind, error, traceback)

    sys.excepthook = hook


def start(place: ParallelEnv) -> tuple[Engine, str, int, int]:
    """Return the engine, the backend's name, the rank and the world size."""
    world = _mpi().COMM_WORLD
    if place.world_size not in (1, world.size):
        raise ValueError(
            f"the launcher started {place.world_size} ranks, but MPI sees {world.size}; start the job with "
            "amp launch --backend mpi, or with the mpiexec of the MPI that mpi4py uses"
        )
    if world.size > 1:
        _abort_on_uncaught_exception()
    return MpiEngine(world.Dup()), "mpi", world.rank, world.size

"""Running recorded launches again on other memory, without the Python that worked them out."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp.kernels import memory
from amp.kernels.native import pool
from amp.kernels.native.buffers import DATA
from amp.kernels.native.kernel import Launched
from amp.support.dtypes import NDArray

_NOWHERE: Any = (ctypes.c_char * (1 << 61)).from_address(1 << 12)


def _without_memory(array: NDArray) -> NDArray:
    """Return an array of the same shape, strides and dtype, which only a replay may place and read."""
    return np.ndarray(array.shape, array.dtype, _NOWHERE, 1 << 60, array.strides)


class Replay:
    """Launches whose arrays lie in `buffers`, or else stay where they are. Only one thread may run it."""

    def __init__(self, launches: Sequence[Launched], buffers: Sequence[NDArray]) -> None:
        numbers = {id(buffer): number for number, buffer in enumerate(buffers)}
        moves: list[int] = []
        jobs: list[int] = []
        self._kept: list[object] = []
        self._threads_to_wake = 1

        def movable(array: NDArray) -> NDArray:
            if (number := numbers.get(id(memory.owner(array)))) is None:
                return array
            stand_in = _without_memory(array)
            moves.extend((id(stand_in) + DATA, number, array.ctypes.data - buffers[number].ctypes.data))
            return stand_in

        for launch in launches:
            scratch, arrays = movable(launch.scratch), tuple(map(movable, launch.arrays))
            job = np.frombuffer(launch.job, np.int64).copy()
            job[pool.SCRATCH], job[pool.ARRAYS] = id(scratch), id(arrays)
            jobs += ctypes.cast(launch.run, ctypes.c_void_p).value or 0, job.ctypes.data  # type: ignore[arg-type]
            self._kept += scratch, arrays, job
            if job[pool.TEAM] == pool.WORKERS.address:
                self._threads_to_wake = int(job[pool.THREADS])
        self._kept.append(program := np.array([len(moves) // 3, len(launches), *moves, *jobs], np.int64))
        self._program = program.ctypes.data
        self._pack, self._launch = struct.Struct(f"{1 + len(buffers)}q").pack, pool.replayer()

    def run(self, *addresses: int) -> bool:
        """Run the launches on buffers at these addresses. Return False if a kernel raised."""
        if self._threads_to_wake > 1:
            pool.WORKERS.wake(self._threads_to_wake)
        return not self._launch(self._pack(self._program, *addresses))

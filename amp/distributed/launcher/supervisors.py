"""The two supervisors that start, monitor and stop a node's workers: torch elastic and mpiexec."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from amp.distributed.environment import MPI_RANKS
from amp.distributed.launcher.bootstrap import GRACE
from amp.support.extras import require

_STOP_SECONDS = 2 * GRACE  # a keeper must have the time to end its rank, before it is killed itself


class Supervisor(Protocol):
    def poll(self) -> dict[int, int] | None:
        """Return None while the job runs, then the exit codes of local ranks that failed by themselves."""

    def stop(self) -> None: ...


def _interpreter_arguments(folder: Path, local_rank: object, command: Sequence[str]) -> tuple[str, ...]:
    """Return Python's arguments for one worker, which runs the command through the bootstrap."""
    bootstrap = Path(__file__).with_name("bootstrap.py")
    return "-u", "-P", str(bootstrap), str(folder), str(local_rank), *command


def elastic(folder: Path, environments: list[dict[str, str]], command: Sequence[str]) -> Supervisor:
    """Start the workers under torch elastic, and return their supervisor."""
    api = require("torch.distributed.elastic.multiprocessing.api", "distributed", "amp launch")
    logging.getLogger(api.__name__).setLevel(logging.CRITICAL)  # it may blame the wrong rank
    ranks = range(len(environments))

    class NoLogs(api.LogsSpecs):  # type: ignore[misc,name-defined]
        """Turns elastic's logs off. Each worker appends to its own, which elastic would truncate."""

        root_log_dir = str(folder)

        def reify(self, envs: Any) -> Any:
            nowhere = dict.fromkeys(ranks, "")
            return api.LogsDest(nowhere, nowhere, error_files=defaultdict(str))

    class Workers(api.SubprocessContext):  # type: ignore[misc,name-defined]
        failed: dict[int, int] | None = None

        def close(self, death_sig: Any = None, timeout: int = _STOP_SECONDS) -> None:
            if self.failed is None:  # noted before the survivors are stopped, which fails them too
                codes = {rank: each.proc.poll() for rank, each in self.subprocess_handlers.items()}
                self.failed = {rank: code for rank, code in codes.items() if code}
            super().close(death_sig, timeout)

        def poll(self) -> dict[int, int] | None:
            return None if self.wait(0) is None else self.failed

        stop = close

    arguments = {rank: _interpreter_arguments(folder, rank, command) for rank in ranks}
    workers = Workers("worker", sys.executable, arguments, dict(enumerate(environments)), NoLogs())
    workers.start()
    return workers


def find_mpiexec() -> str:
    """Return the path of mpiexec, or raise if it or mpi4py is missing.

    MPICH's gforker comes first: the usual one listens on every interface."""
    for folder in (sysconfig.get_path("scripts"), None):
        for name in ("mpiexec.gforker", "mpiexec"):
            if (found := shutil.which(name, path=folder)) and importlib.util.find_spec("mpi4py"):
                return found
    raise ModuleNotFoundError(
        "the mpi backend needs mpi4py and mpiexec, which the 'mpi' extra installs: "
        'run pip install ".[mpi]" in a clone of amp-toolkit'
    )


class Mpiexec:
    def __init__(self, folder: Path, environments: list[dict[str, str]], command: Sequence[str]) -> None:
        loopback = "lo" if sys.platform == "linux" else "lo0"
        # Ranks of one machine talk through shared memory, but the network layer opens listeners anyway.
        local = {"FI_TCP_IFACE": loopback, "FI_SOCKETS_IFACE": loopback, "UCX_TLS": "self,sm"}
        inherited = {name: value for name, value in os.environ.items() if name not in MPI_RANKS}  # srun's
        program = sys.executable, *_interpreter_arguments(folder, "mpi", command)
        self._process = subprocess.Popen(
            [find_mpiexec(), "-n", str(len(environments)), *program],
            env={**local, **inherited},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def poll(self) -> dict[int, int] | None:
        """Return None while mpiexec runs, then no exit codes, since it does not say which rank failed."""
        return None if self._process.poll() is None else {}

    def stop(self) -> None:
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        self._process.wait()

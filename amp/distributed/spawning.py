"""`spawn`: run a function on several ranks of this machine."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amp.distributed import store
from amp.distributed.launcher import layout, variables
from amp.kernels import settings
from amp.support.extras import require
from amp.support.warnings import NotCastWarning, PerformanceWarning, warn

Ids = str | Sequence[int] | None


def _run(
    rank: int,
    function: Callable[..., Any],
    args: Sequence[Any],
    environments: list[dict[str, str]],
    folder: str,
) -> None:
    """Run the function as one rank, and leave its result in the folder."""
    os.environ.update(environments[rank])
    if threads := environments[rank].get("OMP_NUM_THREADS"):  # both libraries read it on import
        settings.set_num_threads(int(threads))
        require("torch", "distributed", "spawn").set_num_threads(int(threads))
    try:
        result = function(*args)
    except BaseException as error:
        sys.last_value = error  # as Python marks an uncaught one for exit handlers; multiprocessing does not
        raise
    # A file, since a rank would block on a pipe that its parent only reads after joining.
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))


@contextmanager
def _exported(values: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the processes that start in this block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


class Spawned:
    """The running ranks. After `join()`, `results` holds what each returned."""

    def __init__(self, context: Any, meeting: Any, folder: tempfile.TemporaryDirectory[str]) -> None:
        self._context = context
        self._meeting = meeting
        self._folder = folder
        self.processes = context.processes
        self.results: list[Any] = []
        self.return_queues: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self.processes]

    def join(self) -> list[Any]:
        """Wait for the results. A rank that fails stops the others, and its traceback is raised here."""
        if self.results:
            return self.results
        with self._folder as folder:
            try:
                while not self._context.join(grace_period=1):
                    pass
            finally:
                for process in self.processes:
                    process.kill()
                    process.join()
                self._meeting = None
            self.results = [
                pickle.loads(Path(folder, str(i)).read_bytes()) for i in range(len(self.processes))
            ]
        for results, result in zip(self.return_queues, self.results, strict=True):
            results.put(result)
        return self.results


def spawn(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    *,
    backend: str | None = None,
    gpus: Ids = None,
    xpus: Ids = None,
    npus: Ids = None,
    start_method: str = "spawn",
    timeout: float | None = None,
) -> Spawned:
    """Call `func(*args)` on `nprocs` ranks; -1 is one for each device, or with none for each core.

    As in Paddle, `func` gets no rank: it calls `init_parallel_env()` and `get_rank()`."""
    given = {"gpus": gpus, "xpus": xpus, "npus": npus}
    ids = {
        kind: each if isinstance(each, str) else ",".join(map(str, each))
        for kind, each in given.items()
        if each is not None
    }
    count = None if nprocs == -1 else nprocs
    node = layout.plan_node(
        ids, count, backend=backend, timeout=timeout, cpu_ranks=settings.get_num_threads()
    )
    if node.backend == "mpi":
        raise ValueError("MPI ranks are started by mpiexec; use amp launch --backend mpi, or spawn on gloo")
    if node.notice:
        warn(node.notice, NotCastWarning if ids else PerformanceWarning)
    meeting, master = store.host(store.LOOPBACK, node.timeout)
    environments = variables.for_workers(node, [node.describe(master.host)], master)
    folder = tempfile.TemporaryDirectory(prefix="amp-spawn-")
    start = require("torch.multiprocessing", "distributed", "spawn").start_processes
    arguments = func, tuple(args), environments, folder.name
    with _exported(node.visible):  # a rank imports the main script first, which may already start CUDA
        context = start(_run, arguments, len(environments), False, daemon, start_method)
    spawned = Spawned(context, meeting, folder)
    if join:
        spawned.join()
    return spawned

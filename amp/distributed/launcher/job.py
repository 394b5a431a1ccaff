"""Running a node's workers to their end, and saying which one failed first."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from amp.distributed import hardware, slurm, store
from amp.distributed.environment import Address
from amp.distributed.launcher import supervisors, variables
from amp.distributed.launcher.bootstrap import GRACE, STOP_SIGNALS, VANISHED
from amp.distributed.launcher.cluster import Cluster
from amp.distributed.launcher.layout import NodePlan
from amp.distributed.launcher.logs import Log, claimed


class Failure(NamedTuple):
    exit_code: int
    summary: str
    details: str = ""


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _notes(folder: Path) -> dict[int, tuple[float, int]]:
    """Return the time and the exit code of each local rank that has ended."""
    return {int(path.suffix[1:]): tuple(json.loads(path.read_text())) for path in folder.glob("ended.*")}


class _Monitor:
    def __init__(self, folder: Path, ranks: list[str], logs: list[Log], notes_every_exit: bool) -> None:
        self._folder = folder
        self._ranks = ranks
        self._logs = logs
        self._notes_every_exit = notes_every_exit
        self._signal: int | None = None

    def on_signal(self, number: int, _: Any) -> None:
        self._signal = number

    def _failure_of(self, local: int, code: int) -> Failure:
        """Describe the failure of a local rank from its exit code and its log."""
        how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
        if code == VANISHED:
            code, how = 1, "left without finalising MPI"
        return Failure(
            128 - code if code < 0 else code, f"rank {self._ranks[local]} {how}", self._logs[local].tail()
        )

    def _first_failure(self, codes: dict[int, int]) -> Failure | None:
        notes = _notes(self._folder)
        # Without a note, the keeper itself was killed.
        failures = [(0.0, local, code) for local, code in codes.items() if local not in notes]
        failures += [(when, local, code) for local, (when, code) in notes.items() if code]
        if failures:
            return self._failure_of(*min(failures)[1:])
        if self._notes_every_exit and len(notes) < len(self._ranks):
            return Failure(1, "mpiexec ended before its ranks did", self._logs[0].tail())
        return None

    def until_done(
        self, workers: supervisors.Supervisor, elsewhere: Callable[[], str | None]
    ) -> Failure | None:
        """Echo the first log until the workers end, and return the first failure, here or `elsewhere`."""
        deadline = float("inf")
        while True:
            self._logs[0].echo()
            if self._signal is not None:
                return Failure(128 + self._signal, f"the launcher got {_signal_name(self._signal)}")
            codes = workers.poll()
            if codes is not None or time.monotonic() > deadline:
                return self._first_failure(codes or {})
            if any(code for _, code in _notes(self._folder).values()):
                deadline = min(deadline, time.monotonic() + 2)  # a failed rank can hang on its way out
            elif remote := elsewhere():
                return Failure(1, remote)
            time.sleep(0.05)


@contextmanager
def _lifeline(folder: Path) -> Iterator[None]:
    """Hold the lock that keeps the ranks alive. On leaving, wait until their keepers have ended them."""
    with open(folder / "lifeline", "w") as lifeline, open(folder / "keepers", "w") as keepers:
        fcntl.flock(lifeline, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lifeline, fcntl.LOCK_UN)
            deadline = time.monotonic() + 2 * GRACE  # a process that is stuck in a driver may never end
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(keepers, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)


def _run_workers(
    node: NodePlan,
    environments: list[dict[str, str]],
    logs: list[Log],
    command: Sequence[str],
    cluster: Cluster | None,
) -> Failure | None:
    with ExitStack() as stack:
        stack.callback(logs[0].echo)
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="amp-launch-", ignore_cleanup_errors=True))
        )
        plans = [
            {"environment": own, "log": str(log.path.resolve())}
            for own, log in zip(environments, logs, strict=True)
        ]
        (folder / "workers.json").write_text(json.dumps(plans))
        monitor = _Monitor(folder, [own["RANK"] for own in environments], logs, cluster is None)
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(_lifeline(folder))
        start = supervisors.Mpiexec if node.backend == "mpi" else supervisors.elastic
        workers = start(folder, environments, command)
        stack.callback(workers.stop)
        for number in STOP_SIGNALS:  # after elastic's own, which raise wherever the signal lands
            signal.signal(number, monitor.on_signal)
        return monitor.until_done(workers, cluster.failure if cluster else lambda: None)


def _join(node: NodePlan, master: str | None) -> Cluster | None:
    """Connect to the other nodes' launchers. Under MPI there are none, and this returns None."""
    if node.backend == "mpi":
        if node.count > 1:
            raise ValueError("for MPI on several nodes, start the script with your cluster's mpiexec")
        supervisors.find_mpiexec()
        return None
    if node.count > 1 and master is None and slurm.node_count() == node.count:
        master = slurm.meeting_point()
    if node.count > 1 and master is None:
        raise ValueError(f"{node.count} nodes need --master host:port, an address of node 0")
    store.torch_distributed()
    hardware.require_backend(node.backend)
    address = store.LOOPBACK if master is None else Address.parse(master, "--master")
    return Cluster(node, address if node.count > 1 else store.LOOPBACK._replace(port=address.port))


def run(
    node: NodePlan,
    command: Sequence[str],
    master: str | None,
    log_dir: Path,
    overwrite: bool,
    notify: Callable[[str], None],
) -> Failure | None:
    """Run the script, `command[0]`, on this node's ranks. Local rank 0's log is echoed."""
    if not os.path.isfile(command[0]):
        raise FileNotFoundError(f"the script {command[0]} does not exist; check the path")
    cluster = _join(node, master)
    if node.count == 1 and (nodes_of_step := slurm.node_count() or 1) > 1:
        notify(
            f"srun's {nodes_of_step} nodes each run a job of their own; --nnodes {nodes_of_step} joins them"
        )
    failure: Failure | None = Failure(1, "the launcher could not start its workers")
    try:
        nodes = cluster.nodes() if cluster else [node.describe(store.LOOPBACK.host)]
        environments = variables.for_workers(node, nodes, cluster.master if cluster else None)
        for own in environments:
            own["PADDLE_LOG_DIR"] = str(log_dir.resolve())
        with claimed(log_dir, len(environments), overwrite) as logs:
            if logs[0].path.name != "workerlog.0":
                notify(
                    f"another job is writing to {log_dir}, so this one's logs are named like {logs[0].path}"
                )
            sys.stdout.flush()
            failure = _run_workers(node, environments, logs, command, cluster)
    finally:
        if cluster:
            cluster.leave(failure.summary if failure else None)
    return failure

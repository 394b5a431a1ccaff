"""The first code of a worker: `bootstrap.py FOLDER LOCAL_RANK SCRIPT ...`. It imports nothing of amp.

It forks. The child is the rank, and runs the script. The parent is its keeper, which ends every process that
the rank started once the rank or the launcher has gone. A thread could not: the script may hold the GIL.

They leave a note of when and how the rank ended. The supervisors' own records cannot tell the rank that
failed first from those that then lost their connection to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import psutil

GRACE = 3  # seconds between SIGTERM and SIGKILL
VANISHED = 256  # no exit code: the process reported success, but its script never returned
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_KEEPER_SIGNALS = (*STOP_SIGNALS, signal.SIGCHLD)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _note(folder: Path, local_rank: str, code: int, when: float) -> None:
    """Record when and how the rank ended, unless that has been recorded already."""
    with contextlib.suppress(FileNotFoundError):  # the launcher has gone, and its folder with it
        if not (path := folder / f"ended.{local_rank}").exists():
            scratch = folder / f"ending.{local_rank}"
            scratch.write_text(json.dumps([when, code]))
            scratch.replace(path)


def _stop_with_launcher(lifeline: int) -> None:
    """Wait for the launcher to release its lock, which even SIGKILL does, and then stop this process."""
    fcntl.flock(lifeline, fcntl.LOCK_SH)
    os.kill(os.getpid(), signal.SIGTERM)


def _reap() -> dict[int, int]:
    """Return the exit codes of the children that have ended, adopted ones included."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _signal_descendants(number: int) -> int:
    """Send the signal to every descendant, and return how many it reached."""
    reached = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
            reached += 1
    return reached


def _end_descendants() -> None:
    deadline = time.monotonic() + GRACE
    left = _signal_descendants(signal.SIGTERM)
    while left:
        time.sleep(0.05)
        _reap()
        left = _signal_descendants(signal.SIGKILL if time.monotonic() > deadline else 0)


def _keep(rank: int, folder: Path, local_rank: str, under_mpi: bool) -> NoReturn:
    """Run as the keeper: wait for the rank or the launcher to end, and then end all the rank's processes."""
    try:
        fcntl.flock(os.open(folder / "keepers", os.O_RDONLY), fcntl.LOCK_SH)  # for the launcher to wait on
        lifeline = os.open(folder / "lifeline", os.O_RDONLY)
        threading.Thread(target=_stop_with_launcher, args=(lifeline,), daemon=True).start()
        while (number := signal.sigwait(_KEEPER_SIGNALS)) == signal.SIGCHLD:
            if (code := _reap().get(rank)) is None:
                continue
            if under_mpi:  # the peers of a rank that vanished would wait forever
                returned = (folder / f"returned.{local_rank}").exists()
                _note(folder, local_rank, code or (0 if returned else VANISHED), time.time())
            else:  # a rank that left no note was killed outright, which losing a peer does not do
                _note(folder, local_rank, code, 0.0)
            break
        else:
            code = -number
    finally:
        _end_descendants()
    os._exit(128 - code if code < 0 else code)


def _run_script(folder: Path, local_rank: str, script: str) -> None:
    sys.path.insert(0, str(Path(script).resolve().parent))
    process = os.getpid()
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status in (None, 0):
            (folder / f"returned.{local_rank}").touch()
        elif os.getpid() == process:
            code = status if isinstance(status, int) and 0 < status < 256 else 1
            _note(folder, local_rank, code, time.time())
        if not isinstance(error, Exception):
            raise
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next  # the traceback starts in the script, as without a launcher
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    (folder / f"returned.{local_rank}").touch()


def main() -> None:
    folder = Path(sys.argv[1])
    local_rank = sys.argv[2]
    if under_mpi := local_rank == "mpi":
        local_rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    worker = json.loads((folder / "workers.json").read_text())[int(local_rank)]
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to the keeper, even from a session of their own
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _KEEPER_SIGNALS)
    if rank := os.fork():
        _keep(rank, folder, local_rank, under_mpi)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # supervisors signal a whole group, and the rank is to get one SIGTERM, not two
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.environ.update(worker["environment"])
    log = os.open(worker["log"], os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # one descriptor for both, or each would write over the other
        os.dup2(log, stream)
    sys.argv = sys.argv[3:]
    _run_script(folder, local_rank, sys.argv[0])


if __name__ == "__main__":
    main()

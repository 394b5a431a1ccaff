"""The first code of a worker: `bootstrap.py FOLDER LOCAL_RANK SCRIPT ...`. It imports nothing of amp.

It leaves a note of when and how it ended. The supervisors' own records cannot tell the rank that failed
first from those that then lost their connection to it.
"""

from __future__ import annotations

import fcntl
import json
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

VANISHED = 256  # no exit code: the process reported success, but its script never returned


def _note(folder: Path, local_rank: str, code: int) -> None:
    if not (path := folder / f"ended.{local_rank}").exists():
        scratch = folder / f"ending.{local_rank}"
        scratch.write_text(json.dumps([time.time(), code]))
        scratch.replace(path)


def _end_with_launcher(folder: Path) -> None:
    """The launcher holds this lock for as long as the job may run, and loses it even to SIGKILL."""
    lifeline = os.open(folder / "lifeline", os.O_RDONLY)

    def watch() -> None:
        fcntl.flock(lifeline, fcntl.LOCK_SH)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    folder, local_rank, script = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    if local_rank == "mpi":
        local_rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        if child := os.fork():  # mpiexec does not say which rank a signal ended, so a parent stays to see
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # how gforker stops it, and no cause for a traceback
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            returned = (folder / f"returned.{local_rank}").exists()
            _note(folder, local_rank, code or (0 if returned else VANISHED))  # its peers would wait forever
            os._exit(128 - code if code < 0 else code)
    worker = json.loads((folder / "workers.json").read_text())[int(local_rank)]
    os.environ.update(worker["environment"])
    log = os.open(worker["log"], os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):  # one descriptor for both, or each would write over the other
        os.dup2(log, stream)
    _end_with_launcher(folder)
    sys.argv = sys.argv[3:]
    sys.path.insert(0, str(Path(script).resolve().parent))
    process = os.getpid()
    try:
        runpy.run_path(script, run_name="__main__")
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status not in (None, 0) and os.getpid() == process:
            _note(folder, local_rank, status if isinstance(status, int) and 0 < status < 256 else 1)
        if status in (None, 0):
            (folder / f"returned.{local_rank}").touch()
        if not isinstance(error, Exception):
            raise
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next  # the traceback starts in the script, as without a launcher
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)
    (folder / f"returned.{local_rank}").touch()


if __name__ == "__main__":
    main()

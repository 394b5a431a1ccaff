"""The workers' log files."""

from __future__ import annotations

import codecs
import fcntl
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

# MPI may add a dozen lines of its own after a traceback.
_TAIL_LINES = 40
_TAIL_BYTES = 1 << 14


class Log:
    """This run's part of a worker's log."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        with open(path, "wb" if overwrite else "ab") as file:
            self._start = self._echoed = file.tell()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def _since(self, position: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(position)
                return file.read()
        except FileNotFoundError:  # tidying up logs must not end the training
            return b""

    def echo(self) -> None:
        """Print what has been written since the last call."""
        if fresh := self._since(self._echoed):
            self._echoed += len(fresh)
            print(self._decoder.decode(fresh), end="", flush=True)

    def tail(self) -> str:
        size = self.path.stat().st_size if self.path.exists() else 0
        lines = self._since(max(self._start, size - _TAIL_BYTES)).decode(errors="replace").splitlines()
        return "\n".join(
            [f"The end of {self.path}:", *lines[-_TAIL_LINES:]] if lines else [f"{self.path} is empty."]
        )


def _claim(file: IO[bytes]) -> bool:
    """Lock the file, and return False if another job holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # a file system without locks must not stop the job
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def claimed(folder: Path, count: int, overwrite: bool) -> Iterator[list[Log]]:
    """Yield each local rank's log: workerlog.N, or workerlog.N.job2 and so on if other jobs write those."""
    folder.mkdir(parents=True, exist_ok=True)
    for job in itertools.count(1):
        suffix = "" if job == 1 else f".job{job}"
        with open(folder / f"workerlog.0{suffix}", "ab") as first:
            if _claim(first):
                yield [Log(folder / f"workerlog.{local}{suffix}", overwrite) for local in range(count)]
                return

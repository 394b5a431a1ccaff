"""Between a command and the script that it judges: the work goes to the script, and the result back.

They share a private folder. Of several ranks, the first that has captured its steps does the work.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import psutil

from amp.scripts.request import Request
from amp.support.files import replacing, write_text

_POLL = 0.05  # seconds
_GRACE = 10  # for which a process waits to be ended, so that its launcher reports no failure
# Compiled code would hide its calls, and a replay runs eagerly anyway.
_UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}


class Captured(NamedTuple):
    """What a script has shown."""

    model: Any
    loss_fn: Any
    batches: list[Any]
    inference: bool
    dtype: str | None  # of its regions, if it has any
    level: str | None  # the same, if they name one
    remarks: list[str]


class _Answer(NamedTuple):
    result: Any
    error: str | None
    ends_script: bool


def judge(arguments: Sequence[str], request: Request, work: Callable[[Captured], Any]) -> Any:
    """Run Python with these arguments until the script has shown enough, and return what `work` makes of it.

    What the script prints goes to standard error."""
    with _exiting_on_signals(), tempfile.TemporaryDirectory(prefix="amp-") as scratch:
        folder = Path(scratch)
        (folder / "work").write_bytes(pickle.dumps(work))
        environment = request._replace(scratch=scratch).environment() | _UNCOMPILED
        script, answer = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=2), None
        try:
            while True:
                code = script.poll()
                if answer is None and (folder / "answer").exists():
                    answer = pickle.loads((folder / "answer").read_bytes())
                if code is not None or (answer and answer.ends_script):
                    break
                time.sleep(_POLL)
        finally:
            _kill(script)
        if answer is None or (code and not answer.ends_script):
            raise ValueError(_why_nothing(request, code, folder))
    if answer.error is not None:
        raise ValueError(answer.error)
    return answer.result


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Make SIGTERM unwind, so that the script is not left running."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _kill(script: subprocess.Popen[bytes]) -> None:
    """End the script and all that it has started, at once: a `finally` or a signal's handler might save."""
    if script.poll() is None:
        everyone = [first := psutil.Process(script.pid), *first.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
            for each in everyone:
                with contextlib.suppress(psutil.Error):
                    act(each)
        script.wait()
        print(file=sys.stderr)  # it may have left a line unfinished, as a progress bar does


def _why_nothing(request: Request, code: int | None, folder: Path) -> str:
    """Return the message for a script that has failed, or has ended with nothing captured."""
    script = f"`python {request.command}`"
    how = f"signal {-code}" if code and code < 0 else f"exit code {code}"
    if code and (folder / "claim").exists() and not (folder / "answer").exists():
        return f"{script} died with {how} while it was judged. If memory ran out, use a smaller batch"
    if code:
        return f"{script} failed with {how}, so nothing was judged. Mend its error, shown above"
    ended = f"{script} ended with nothing captured"
    if not (folder / "steps").exists():
        return (
            f"{ended}: it called no PyTorch or Paddle model. Check its arguments, which go after `--`. If "
            "the file only defines a function that builds a model, name that, as in model.py:build"
        )
    if steps := int((folder / "steps").read_text()):
        return f"{ended}: it took {steps} steps, and --step is {request.first_step}. Pass a lower one"
    return f"{ended}: it ran no backward pass that amp could follow. To judge its outputs, pass --inference"


def note_steps(request: Request, steps: int) -> None:
    """In the script: say how far it came."""
    write_text(Path(request.scratch, "steps"), str(steps))


@functools.cache
def claim(scratch: str, process: int) -> bool:
    """In the script: return whether this process is the one to do the work. The first to ask is."""
    with contextlib.suppress(FileExistsError):
        Path(scratch, "claim").touch(exist_ok=False)
        return True
    return False


def deliver(request: Request, subject: Callable[[], Captured], *, ends_script: bool) -> None:
    """In the script: do the command's work, on a thread that the script's regions and modes do not reach."""
    folder = Path(request.scratch)

    def answer() -> None:
        try:
            found = _Answer(pickle.loads((folder / "work").read_bytes())(subject()), None, ends_script)
        except Exception as error:
            found = _Answer(None, str(error), ends_script)
        with replacing(folder / "answer") as scratch:
            scratch.write_bytes(pickle.dumps(found))

    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    (thread := threading.Thread(target=answer, daemon=True)).start()
    if ends_script:
        wait_to_be_ended(request, thread.is_alive)
    thread.join()


def wait_to_be_ended(request: Request, is_at_work: Callable[[], bool] = lambda: True) -> NoReturn:
    """In the script: run no more of it, whatever happens. The command ends it once it has the answer."""
    try:
        while os.path.exists(request.scratch) and is_at_work():
            time.sleep(_POLL)
        time.sleep(_GRACE)
    finally:
        os._exit(1)

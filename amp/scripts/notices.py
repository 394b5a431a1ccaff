"""What amp says while a script runs. It goes to standard error, past the script's filters of warnings."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from pathlib import Path

from amp.scripts.request import Request
from amp.support.messages import printable

_RANKS = ("RANK", "WORLD_SIZE"), ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")
_NO_REGION = (
    "the script has entered no 16-bit region of torch.autocast or paddle.amp.auto_cast, so amp has cast "
    "nothing. Switch its own mixed precision on, with an option such as --amp, --fp16, --bf16 or "
    "--mixed_precision. If it has none, let amp make a region of each call of a model: add "
    "--cast-modules after `amp run`"
)


def tell(message: str) -> None:
    """Write the message in one piece, so that those of ranks do not mix, and below any progress bar."""
    rank = next((os.environ.get(own) for own, size in _RANKS if os.environ.get(size, "1") != "1"), None)
    lines = "\n".join(map(printable, message.split("\n")))
    if sys.stderr is not None:
        sys.stderr.write(f"\namp{'' if rank is None else f', rank {printable(rank)}'}: {lines}\n")
        sys.stderr.flush()


def _is_first_to_answer(request: Request) -> bool:
    """Note that the question of regions is settled, for all of the script's processes."""
    with contextlib.suppress(OSError):
        Path(request.scratch).touch(exist_ok=False)
        return True
    return False


def note_region(request: Request) -> None:
    """Record that this process has entered a region."""
    if request.first_step is None:
        _is_first_to_answer(request)


def tell_if_no_region(request: Request) -> None:
    """Say that no process has entered a region, unless one has, or has said so."""
    if request.first_step is None and _is_first_to_answer(request):
        tell(_NO_REGION)


def check_regions_at_exit(request: Request) -> None:
    """Leave the last word to the script's first process, which may be a launcher."""

    def check() -> None:
        if os.getpid() == request.process:
            if not hasattr(sys, "last_value"):  # a script that has raised did not get far enough
                tell_if_no_region(request)
            Path(request.scratch).unlink(missing_ok=True)

    atexit.register(check)

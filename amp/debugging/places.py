"""Where an op ran: its module, and the line of the user's code."""

from __future__ import annotations

import functools
import sys
from types import FrameType

from amp.support.messages import printable

_MACHINERY = frozenset({"amp", "torch", "contextlib", "numpy"})


@functools.cache
def _is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY


def source_lines(count: int = 1) -> list[str]:
    """Return `file:line` of the innermost callers that belong neither to amp nor to a framework."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(lines) < count:
        if not _is_machinery(frame.f_globals.get("__name__") or ""):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return lines


def place(op: str, module: str | None) -> str:
    """Return an op with its module as messages show them, such as "linear in head"."""
    return f"{op} in {printable(module)}" if module else op

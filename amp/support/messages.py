"""The parts of errors and reports: the way out, text that is safe to print, and where an op ran."""

from __future__ import annotations

import difflib
import functools
import sys
from collections.abc import Iterable
from types import FrameType

_LONGEST_LISTING = 12
_MACHINERY = frozenset({"amp", "torch", "paddle", "contextlib", "numpy", "accelerate"})


def unknown(kind: str, value: object, choices: Iterable[str], hint: str = "") -> ValueError:
    """Return the error for a name that is not among `choices`, with the nearest match."""
    by_lower = {choice.lower(): choice for choice in choices}
    typed = str(value).lower()[:100]
    close = difflib.get_close_matches(typed, by_lower, n=3, cutoff=0.5)
    nearest = [choice for choice in close if choice.startswith(typed)] or close  # "bfloat" is no "float"
    parts = [
        f"unknown {kind} {value!r:.200}" + (f"; did you mean {by_lower[nearest[0]]!r}?" if nearest else ".")
    ]
    if not hint or len(by_lower) <= _LONGEST_LISTING:
        parts.append(f"Choose from {', '.join(by_lower.values())}.")
    return ValueError(" ".join([*parts, hint]).strip())


def printable(text: object) -> str:
    """Return `text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def first_line(error: BaseException, limit: int) -> str:
    """Return the first line of an error's message, cut to `limit` characters, or else its class's name."""
    return str(error).strip().partition("\n")[0][:limit] or type(error).__name__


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


def place_in_words(op: str, module: str | None) -> str:
    """Return an op with its module for a newcomer, such as "the op linear in the module head"."""
    return f"the op {op} in the module {printable(module)}" if module else f"the op {op}"


def place(op: str, module: str | None) -> str:
    """Return an op with its module as messages show them, such as "linear in head"."""
    return f"{op} in {printable(module)}" if module else op

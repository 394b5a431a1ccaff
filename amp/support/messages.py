"""Errors that suggest the way out, and warnings that point at the user's line."""

from __future__ import annotations

import difflib
import os
import sys
import warnings
from collections.abc import Iterable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_LISTING = 12
_warned: set[str] = set()
_warned_under: object = None


def unknown(kind: str, value: object, choices: Iterable[str], hint: str = "") -> ValueError:
    """The error for a name that is not among `choices`, with the nearest match."""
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
    """`text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the first frame outside this package."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_once(message: str, category: type[Warning] = UserWarning, key: str | None = None) -> None:
    """Warn once per `key`. Like Python's own registry, it forgets inside `warnings.catch_warnings`."""
    global _warned_under
    if _warned_under is not warnings.filters:
        _warned_under = warnings.filters
        _warned.clear()
    if (key or message) not in _warned:
        _warned.add(key or message)
        warn(message, category)

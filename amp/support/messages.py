"""Errors that suggest the way out, and text that is safe to print."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_LONGEST_LISTING = 12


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

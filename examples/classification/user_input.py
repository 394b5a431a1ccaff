"""Reading the text and the names that a user wrote, with errors that say what to change."""

from __future__ import annotations

import codecs
import difflib
import os
from collections.abc import Collection

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, kind: str, megabytes: int = 1) -> str:
    """Return the text of a UTF-8 or UTF-16 file, without its BOM and with `\\n` line ends."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"{kind} {path} is a folder; name a file")
    if not os.path.exists(path):
        raise FileNotFoundError(f"{kind} {path} does not exist; check the path")
    with open(path, "rb") as file:
        raw = file.read((megabytes << 20) + 1)
    if len(raw) > megabytes << 20:
        raise ValueError(f"{kind} {path} is over the limit of {megabytes} MB")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{kind} {path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def unknown(kind: str, name: str, choices: Collection[str]) -> ValueError:
    """Return the error for a name that is not among `choices`, with the nearest match."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower()[:100], by_lower, n=1, cutoff=0.5)
    guess = f"; did you mean {by_lower[close[0]]!r}?" if close else "."
    listing = f" Choose from {', '.join(choices)}." if len(choices) <= 12 else ""
    return ValueError(f"unknown {kind} {name!r:.200}{guess}{listing}")


def choice(kind: str, name: str, choices: Collection[str]) -> str:
    """Return the member of `choices` that `name` spells, in any case."""
    for candidate in choices:
        if candidate.lower() == name.lower():
            return candidate
    raise unknown(kind, name, choices)


def printable(text: object) -> str:
    """Return the text with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))

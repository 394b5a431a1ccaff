"""What the words of a report mean. A report explains those that it uses, and no others."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from amp.policy import entries
from amp.support.messages import printable

_WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text("utf-8"))
_DIGITS = re.compile(r"(\d*)\[(\d)-(\d)\]|(\d*)\[(\d+)\]")
_QUOTED_ENTRY = re.compile(r"'([\w*]+@[^'\s]+)'")


def _in_a_row(parts: list[str], last: str) -> str:
    return f"{', '.join(parts[:-1])} {last} {parts[-1]}" if len(parts) > 1 else parts[0]


def _numbers(match: re.Match[str]) -> str:
    tens, low, high, listed_tens, listed = match.groups()
    numbers = f"{tens}{low} to {tens}{high}" if low else _in_a_row([listed_tens + x for x in listed], "or")
    return f"{match[0]} is {numbers}"


def describe(entry: str) -> str:
    """Return in plain words which calls an entry names."""
    op, glob = entries.split(entry)
    what = "every op" if op == entries.ANY_OP else f"the op {op}"
    if glob in ("", "*"):
        return f"{what}, {'in every module' if glob else 'wherever it runs'}"
    marks = [*dict.fromkeys(map(_numbers, _DIGITS.finditer(glob))), *["* is any text"] * ("*" in glob)]
    if not marks:
        return f"{what} in the module {glob}"
    return f"{what} in each module {glob}, where {_in_a_row(marks, 'and')}"


def meanings(text: str, named: Iterable[str] = ()) -> list[tuple[str, str]]:
    """Return what is to be explained, with its meaning.

    That is these entries, those with a pattern that the text quotes, and the words that any of it uses."""
    patterns = [entry for entry in _QUOTED_ENTRY.findall(text) if "*" in entry or _DIGITS.search(entry)]
    explained = dict.fromkeys([*named, *patterns])
    found = [(printable(entry), printable(describe(entry))) for entry in explained]
    text = " ".join([text, *(meaning for _, meaning in found)])
    return found + [(word, row["meaning"]) for word, row in _WORDS.items() if re.search(row["pattern"], text)]

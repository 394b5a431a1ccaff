"""Telling the name of a file that is not there from a sentence, so that it does not become the sample."""

from __future__ import annotations

import os
import re

_TEXT_FILE = re.compile(r"\.(txt|text|tsv|csv|md|rst|json|jsonl|ndjson|lst|log|dat)$", re.IGNORECASE)
_ANY_FILE = re.compile(r"\w\.[a-z][a-z0-9]{1,6}$", re.IGNORECASE)
# /a, ./a, ../a, ~/a, ~name/a, C:\a, \\server, $HOME/a and %HOME%\a
_ROOT = re.compile(r"(/|\\\\)[\w.]|(\.\.?|~([a-z][\w-]*)?|[a-z]:|\$\w+|%\w+%)[/\\]|~$", re.IGNORECASE)
_WINDOWS = re.compile(r"[\w .-]+(\\[\w .-]+)+")
_GRAMMAR = re.compile(r"[,:;?!] |[=\"{]|\b(the|an?|is|are|was|it|this|that|to|in|at|as|from|you|we|I) ")
_MOST_WORDS = 5  # in the name of one file or folder


def _is_prose(part: str) -> bool:
    words = len(part.split())
    return (
        words > _MOST_WORDS
        or (words > 2 and bool(_GRAMMAR.search(part)))
        or bool(re.search(r"\w[.?!]$", part))
    )


def ends_like_a_file(text: str) -> bool:
    return bool(_TEXT_FILE.search(text.strip()))


def is_path(text: str) -> bool:
    """Return whether the text reads like a path, and not like a sentence, which may well mention one."""
    text = text.strip().strip("'\"")
    parts = re.split(r"[/\\]", text)
    if "\n" in text or "\t" in text:
        return False
    is_placed = bool(_ROOT.match(text)) or os.path.isdir(os.path.dirname(text).strip("/"))
    if is_placed and (ends_like_a_file(text) or not _is_prose(parts[-1])):
        return True
    if any(map(_is_prose, parts)):
        return False
    if "://" in text or len(parts) == 1:
        return ends_like_a_file(text) or (" " in text and os.path.isdir(text))
    return not parts[-1] or bool(_ANY_FILE.search(text) or _WINDOWS.fullmatch(text))

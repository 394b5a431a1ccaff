"""The TOML reading that policy files and profile files share."""

from __future__ import annotations

import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from amp.support.files import PathLike
from amp.support.messages import unknown

FORMAT_VERSION = 1
_TYPE_NAMES = {str: "a string in quotes", list: "a list in brackets", dict: "a table", bool: "true or false"}


@contextmanager
def parsing(text: str, path: PathLike, kind: str, keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield the top table of a file's text. Any error that the block raises about it names the file."""
    try:
        document = {key.lower(): value for key, value in _distinct(tomllib.loads(text)).items()}
        if not document:
            raise ValueError("the file is empty")
        version = document.pop("format_version", FORMAT_VERSION)
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version must be a whole number from 1, not {version!r}")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"format version {version} is newer than this release reads ({FORMAT_VERSION}); upgrade amp"
            )
        yield table(document, keys)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{kind} {os.fspath(path)}: not valid TOML: {error}{_lookalike(text, error)}"
        ) from None
    except RecursionError:
        raise ValueError(f"{kind} {os.fspath(path)}: brackets are nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{kind} {os.fspath(path)}: {error}") from None
    except OSError as error:  # about another file, which this one names
        raise type(error)(f"{kind} {os.fspath(path)}: {error}") from None


def _lookalike(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Text pasted from a web page brings no-break spaces and curly quotes, which nobody sees."""
    place = re.search(r"line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    return "" if found.isascii() else f"; retype the {unicodedata.name(found, 'character').lower()} there"


def _distinct(raw: dict[str, Any]) -> dict[str, Any]:
    seen: set[str] = set()
    for key in raw:
        if key.lower() in seen:
            raise ValueError(f"the key {key!r} appears twice; remove one")
        seen.add(key.lower())
    return raw


def table(raw: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """The table with lower-case keys, all of which are among `keys`."""
    for key in _distinct(raw):
        if key.lower() not in keys:
            raise unknown("key", key, keys)
    return {key.lower(): value for key, value in raw.items()}


def field(document: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if key not in document:
        return default
    if not isinstance(document[key], kind):
        raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, not {document[key]!r:.80}")
    return document[key]


def choice(kind: str, value: object, choices: Collection[str]) -> str:
    """The member of `choices` that `value` spells, in any case."""
    for candidate in choices:
        if candidate.lower() == str(value).strip().lower():
            return candidate
    raise unknown(kind, value, choices)

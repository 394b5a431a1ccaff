"""The TOML reading that policy, profile and recipe files share."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from amp.support.files import PathLike
from amp.support.messages import unknown

_TYPE_NAMES = {str: "a string in quotes", list: "a list in brackets", dict: "a table", bool: "true or false"}
_MOST_KEY_PARTS = 8
_DEEP_KEY = re.compile(rf"(?:\.[^.=,\n]*+){{{_MOST_KEY_PARTS}}}")
# A closing quote is optional, so that no text is searched twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


@contextmanager
def parsing(
    text: str, path: PathLike, kind: str, keys: Collection[str], newest: int
) -> Iterator[dict[str, Any]]:
    """Yield the top table of a file's text. Any error that the block raises about it names the file."""
    with naming_file(kind, path):
        _refuse_deep_keys(text)
        try:
            document = _lower_keys(tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"not valid TOML: {error}") from None
        if not document:
            raise ValueError("the file is empty")
        version = document.pop("format_version", newest)
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version must be a whole number from 1, not {version!r}")
        if version > newest:
            raise ValueError(
                f"format version {version} is newer than this release reads ({newest}); upgrade amp"
            )
        yield table(document, keys)


@contextmanager
def naming_file(kind: str, path: PathLike) -> Iterator[None]:
    """Put the file's kind and path in front of any error that the block raises."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{kind} {os.fspath(path)}: brackets are nested too deeply") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{kind} {os.fspath(path)}: {error}") from None
    except OSError as error:  # about another file, which this one names
        raise type(error)(f"{kind} {os.fspath(path)}: {error}") from None


def is_path(name: str) -> bool:
    """Return whether a device or a recipe is given as a file, and not by the name of a built-in one."""
    return name.lower().endswith(".toml") or os.sep in name or "/" in name


def beside(folder: Path, name: str) -> str:
    """Resolve a path that a file in `folder` holds, which Windows may have written. A name stays as it is."""
    return os.fspath(folder / Path(name.strip().replace("\\", "/")).expanduser()) if is_path(name) else name


def _refuse_deep_keys(text: str) -> None:
    """Raise for a key of many dotted parts: the parser's time and memory grow with their square."""
    bare = _STRING_OR_COMMENT.sub(lambda found: "\n" * found[0].count("\n"), text)
    if deep := _DEEP_KEY.search(bare):
        line = bare.count("\n", 0, deep.start()) + 1
        raise ValueError(
            f"line {line}: a key has over {_MOST_KEY_PARTS} dotted parts, which no setting has; "
            "a module's path goes in quotes"
        )


def toml_string(text: str) -> Any:
    """Return a TOML string with the characters that drive a terminal or reorder a line escaped.

    tomlkit by itself leaves them in."""
    import tomlkit

    escaped = (c if c.isprintable() else f"\\U{ord(c):08X}" for c in re.sub(r'(["\\])', r"\\\1", text))
    return tomlkit.value(f'"{"".join(escaped)}"')


def _lower_keys(raw: dict[str, Any]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in raw.items():
        if key.lower() in lowered:
            raise ValueError(f"the key {key!r} appears twice; remove one")
        lowered[key.lower()] = value
    return lowered


def table(raw: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Return the table with lower-case keys, or raise if one is not among `keys`."""
    lowered = _lower_keys(raw)
    for key in raw:
        if key.lower() not in keys:
            raise unknown("key", key, keys)
    return lowered


def section(document: dict[str, Any], key: str, keys: Collection[str]) -> dict[str, Any]:
    """Return the `table` under `key`, which is empty if the document has none."""
    return table(field(document, key, dict, {}), keys)


def field(document: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    """Return the value under `key`, or the default. Raise if it is not of the type `kind`."""
    if key not in document:
        return default
    if not isinstance(document[key], kind):
        raise ValueError(f"{key} must be {_TYPE_NAMES[kind]}, not {document[key]!r:.80}")
    return document[key]


def choice(kind: str, value: object, choices: Collection[str]) -> str:
    """Return the member of `choices` that `value` spells, in any case."""
    for candidate in choices:
        if candidate.lower() == str(value).strip().lower():
            return candidate
    raise unknown(kind, value, choices)

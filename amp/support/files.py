"""Reading text as people save it, and writing files so that a crash loses nothing."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import webencodings

PathLike = str | os.PathLike[str]
MEGABYTE = 1 << 20


def read_text(path: PathLike, kind: str, limit: int = MEGABYTE) -> str:
    """Return the text of a UTF-8 or UTF-16 file, without its BOM and with `\\n` line ends."""
    try:
        with open(path, "rb") as file:
            raw = file.read(limit + 1)
    except FileNotFoundError:
        raise FileNotFoundError(f"{kind} {os.fspath(path)} does not exist; check the path") from None
    except IsADirectoryError:
        raise IsADirectoryError(f"{kind} {os.fspath(path)} is a folder; name a file") from None
    if len(raw) > limit:
        raise ValueError(f"{kind} {os.fspath(path)} is over the limit of {limit / MEGABYTE:g} MB")
    try:
        text: str = webencodings.decode(raw, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{kind} {os.fspath(path)}, line {line}: not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, and move it over `path` once the block has written it whole."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {os.fspath(path)}: its folder does not exist; create it first")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {os.fspath(path)}: it is a folder; name a file")
    if target.exists() and not target.is_file():  # the move would put a file in place of the pipe or device
        raise OSError(f"cannot write {os.fspath(path)}: it is not a regular file; name a file")
    scratch = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")
    try:
        scratch.touch(exist_ok=False)
    except OSError as error:
        raise type(error)(f"cannot write {os.fspath(path)}: {error.strerror}; choose another place") from None
    try:
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(stat.S_IMODE(mode))  # a writer may have put a private file there
        os.replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")

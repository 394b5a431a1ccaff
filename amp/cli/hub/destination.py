"""The folder that `--save` writes: whether it may, and writing it whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def require_free(folder: Path, other_outputs: Iterable[Path | None] = ()) -> None:
    """Raise unless the folder is new or empty, and another can be moved into its place."""
    place = folder.expanduser().resolve()
    if place in (each.resolve() for each in other_outputs if each):
        raise ValueError(f"{folder} is another output too; choose a different name")
    if not place.parent.is_dir():
        raise FileNotFoundError(f"cannot write {folder}: its folder does not exist; create it first")
    if place.exists() and not (place.is_dir() and not any(place.iterdir())):
        raise FileExistsError(
            f"{folder} exists, and --save overwrites nothing; name a new or an empty folder"
        )
    if place == Path.cwd() or place.is_mount():
        raise ValueError(f"--save cannot replace {folder}, which is in use; name a new folder inside it")
    if not os.access(place.parent, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write {folder}: {place.parent} is read-only; choose another place")


@contextmanager
def draft_of(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder beside `folder`. It is removed unless the block has published it."""
    draft = folder.with_name(f".{folder.name[:50]}.{os.urandom(4).hex()}.tmp")
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, folder: Path) -> None:
    """Move the draft into the folder's place, once all of it is on disk."""
    mode = draft.stat().st_mode & 0o666  # safetensors writes a private file, which no server could read
    for path in filter(Path.is_file, draft.rglob("*")):
        path.chmod(mode)
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
    require_free(folder)
    if folder.exists():
        shutil.copymode(folder, draft)
        folder.rmdir()
    draft.rename(folder)

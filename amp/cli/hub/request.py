"""What the command's options ask of a hub model."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

PREFIX = "hf:"


class HubOptions(NamedTuple):
    inference: bool = False
    texts: tuple[str, ...] = ()
    images: Path | None = None
    trust_remote_code: bool = False
    token_multiple: int = 1  # a recipe takes only some numbers of tokens
    trains: bool = False
    profiles: tuple[str | None, ...] = ()  # that the policies name
    audio: Path | None = None

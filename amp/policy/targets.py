"""What other tools call amp's ops, lists and recipes."""

from __future__ import annotations

import functools
import tomllib
from pathlib import Path
from typing import Any


@functools.cache
def table(target: str) -> dict[str, Any]:
    """Return the target's data file, which holds its op names, lists and recipes."""
    path = Path(__file__).with_name("target_files") / f"{target.lower()}.toml"
    return tomllib.loads(path.read_text("utf-8"))

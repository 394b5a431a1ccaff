"""Optional dependencies, imported on use."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str, feature: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}, which the {extra!r} extra installs: "
            f'run pip install ".[{extra}]" in a clone of amp-toolkit',
            name=error.name,
        ) from error

"""`FILE.py:FUNCTION`: running a user's file, and calling the function that builds its model."""

from __future__ import annotations

import ast
import sys
import types
from pathlib import Path
from typing import Any

import webencodings

from amp.support.files import MEGABYTE
from amp.support.messages import unknown

_LARGEST_SOURCE = 16 * MEGABYTE


def _parse(path: Path) -> ast.Module:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}; check the path")
    if path.stat().st_size > _LARGEST_SOURCE:
        raise ValueError(f"{path} is over the limit of {_LARGEST_SOURCE // MEGABYTE} MB for a Python file")
    raw = path.read_bytes()
    try:
        text, encoding = webencodings.decode(raw, "utf-8", errors="surrogateescape")
        return ast.parse(raw if encoding.name == "utf-8" else text, str(path))  # bytes may have a coding line
    except (SyntaxError, UnicodeError) as error:
        raise ValueError(f"{path} is not valid Python: {error}") from None


def load(path: Path, name: str) -> tuple[Any, ...]:
    """Run the file, and return what its function `name` builds."""
    code = compile(_parse(path), str(path), "exec", dont_inherit=True)
    module = types.ModuleType(path.stem if path.stem not in sys.modules else f"_{path.stem}_for_amp")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE.py` would
    exec(code, vars(module))
    if not callable(function := getattr(module, name, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{path}: {unknown('function', name, own) if own else 'it defines no function'}")
    made = function()
    if not isinstance(made, tuple | list) or len(made) not in (3, 4):
        size = f" of {len(made)}" if isinstance(made, tuple | list) else ""
        raise TypeError(
            f"{name}() must return (model, loss_fn, batches), not a {type(made).__name__}{size}. "
            "An optimizer may follow them"
        )
    return tuple(made)

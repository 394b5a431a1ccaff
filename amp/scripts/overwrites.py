"""Noticing that a script is about to overwrite or delete a file that was there before it started."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil

from amp.support.blocks import Undos
from amp.support.imports import ImportHook
from amp.support.patches import patch

_SAVE = "amp.save"
# Python's audit events that destroy a file, with the place of its path among their arguments.
_EVENTS = {"open": 0, "os.rename": 1, "os.remove": 0, "os.truncate": 0, "shutil.rmtree": 0, _SAVE: 0}
# Functions that write from C++ or Rust, which Python does not audit. The path is their second argument.
_WRITERS = {"safetensors.torch": "serialize_file", "safetensors.numpy": "serialize_file"}


def _audited(write: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(write)
    def audited(*args: Any, **kwargs: Any) -> Any:
        sys.audit(_SAVE, args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))
        return write(*args, **kwargs)

    return audited


def before_any(callback: Callable[[], None], writers: Iterable[tuple[Any, str]], undos: Undos) -> None:
    """Call `callback` before each such write. It may end the process. `writers` are the framework's own."""
    started = min(time.time(), psutil.Process().create_time() + 1)  # which is rounded down

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (event == "open" and not arguments[2] & os.O_TRUNC):
            return
        path = arguments[_EVENTS[event]]
        if isinstance(path, str | os.PathLike) and os.path.exists(path) and "__pycache__" not in str(path):
            found = os.stat(path)
            if found.st_size and found.st_mtime < started:
                callback()

    def guard(owner: Any, name: str) -> None:
        patch(undos, owner, name, _audited(getattr(owner, name)))

    def guard_module(module: str) -> None:
        guard(sys.modules[module], _WRITERS[module])

    sys.addaudithook(audit)
    for owner, name in writers:
        guard(owner, name)
    for module in _WRITERS:
        if module in sys.modules:
            guard_module(module)
        else:
            ImportHook(module, functools.partial(guard_module, module)).install(undos)

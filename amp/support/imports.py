"""Acting once the program has imported a package, without importing it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

from amp.support.blocks import Undos


class ImportHook:
    """A finder for `sys.meta_path`, which calls a function once a certain module has been imported."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback

    def install(self, undos: Undos) -> None:
        """Stay on `sys.meta_path` until `undos` is run. The list is replaced: a thread may be reading it."""
        undos.append(self._remove)
        sys.meta_path = [self, *sys.meta_path]

    def _remove(self) -> None:
        sys.meta_path = [each for each in sys.meta_path if each is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                spec.loader.exec_module(module)
                self._callback()

            spec.loader.exec_module = exec_module
        return spec

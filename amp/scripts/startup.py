"""The start of each of a script's processes. Nothing heavy is imported before a framework is."""

from __future__ import annotations

import functools
import importlib

from amp.scripts import notices
from amp.scripts.request import Request
from amp.support.blocks import Undos
from amp.support.imports import ImportHook

_FRAMEWORKS = ("torch", "paddle")


def _take_over(request: Request, framework: str, waiting: Undos) -> None:
    waiting.run()
    importlib.import_module("amp.scripts.installation").install(request, framework)


def start() -> None:
    """Follow the request that the environment holds."""
    notices.check_regions_at_exit(request := Request.received())
    for framework in _FRAMEWORKS:
        take_over = functools.partial(_take_over, request, framework, waiting := Undos())
        ImportHook(framework, take_over).install(waiting)

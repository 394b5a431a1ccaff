"""The start of each of a script's processes. Nothing heavy is imported until the script imports PyTorch."""

from __future__ import annotations

import importlib

from amp.scripts import notices
from amp.scripts.request import Request
from amp.support.blocks import Undos
from amp.support.imports import ImportHook


def start() -> None:
    """Follow the request that the environment holds."""
    request, waiting = Request.received(), Undos()

    def take_over() -> None:
        waiting.run()
        importlib.import_module("amp.scripts.installation").install(request)

    notices.check_regions_at_exit(request)
    ImportHook("torch", take_over).install(waiting)

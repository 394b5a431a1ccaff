"""Putting amp into a script's process, which has just imported a framework. It all stays until the exit."""

from __future__ import annotations

import importlib

from amp.frontends.protocol import available, unserved_release
from amp.scripts import notices
from amp.scripts.calls import Calls
from amp.scripts.models import Models
from amp.scripts.regions import Regions
from amp.scripts.request import Request
from amp.scripts.scaling import Scaling
from amp.support.blocks import Undos


def install(request: Request, framework: str) -> None:
    if framework not in (served := [each.name for each in available()]):
        problem = f"nothing that {framework} runs can be cast{unserved_release()}"
        if "torch" not in served:
            raise ImportError(problem)
        return notices.tell(problem)  # a PyTorch script may only use it on the side
    hooks, undos = importlib.import_module(f"amp.scripts.{framework}.hooks").HOOKS, Undos()
    hooks.install(regions := Regions(request), undos)
    calls = Calls(hooks, regions, Models(hooks, undos), undos)
    scaling = Scaling(calls, undos)
    if request.first_step is not None:
        importlib.import_module("amp.scripts.capture").Capture(calls, scaling, undos)
    elif request.watch:
        importlib.import_module("amp.scripts.watching").Watch(calls, scaling)

"""Putting amp into a script's process, which has just imported PyTorch. All of it stays until the exit."""

from __future__ import annotations

import importlib

from amp.frontends.torch.features import SCRIPTS
from amp.frontends.torch.intercept import installation
from amp.scripts.calls import Calls
from amp.scripts.models import Models
from amp.scripts.regions import Regions
from amp.scripts.request import Request
from amp.scripts.scaling import Scaling
from amp.support.blocks import Undos


def install(request: Request) -> None:
    SCRIPTS.require()
    installation.keep_patches(undos := Undos())
    regions = Regions(request, undos)
    calls = Calls(regions, Models(undos), undos)
    scaling = Scaling(calls, undos)
    if request.first_step is not None:
        importlib.import_module("amp.scripts.capture").Capture(calls, scaling, undos)
    elif request.watch:
        importlib.import_module("amp.scripts.watching").Watch(calls, scaling)

"""An unedited script on the command line: finding it, and what its processes are to do."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from typing import Annotated, NamedTuple

import typer

from amp.cli.options import PolicyOptions
from amp.scripts.request import Request

IsModule = Annotated[bool, typer.Option("-m", help="The script is a module's name, as for python -m.")]
Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[-- ARGS]", help="For a script: its own arguments, after --.")
]
FirstStep = Annotated[
    int | None,
    typer.Option(
        "--step", min=0, help="For a script: capture from this step on (0), or else an earlier one with NaN."
    ),
]


def file_of_module(name: str) -> str:
    """Return the file that `python -m` would run."""
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if spec is None or spec.origin is None:
        raise ValueError(f"there is no module {name} to run; check the name, or install it")
    return spec.origin


class Script(NamedTuple):
    """A script, a module or a launcher, as it was typed."""

    name: str
    is_module: bool
    arguments: tuple[str, ...]

    @property
    def words(self) -> tuple[str, ...]:
        return ("-m", self.name) if self.is_module else (self.name,)

    def for_python(self) -> list[str]:
        """Return the arguments of `python` that run it, or raise if there is no such thing."""
        if self.is_module:
            package = self.name.partition(".")[0]
            is_here = os.path.isdir(package) or os.path.isfile(f"{package}.py")
            if not (is_here or (package and importlib.util.find_spec(package))):
                raise ValueError(f"there is no module {self.name}; check the name, or install it")
            return [*self.words, *self.arguments]
        if self.name == "-" or os.path.exists(self.name):
            return [self.name, *self.arguments]
        if os.path.basename(self.name) in ("python", "python3", os.path.basename(sys.executable)):
            raise ValueError(f"amp starts Python itself; leave out the word {self.name}")
        if launcher := shutil.which(self.name, path=sysconfig.get_path("scripts")):
            return [launcher, *self.arguments]
        raise FileNotFoundError(f"there is no script {self.name}; check the path")

    def request(self, given: PolicyOptions, device: str | None) -> Request:
        """Return the request to run it under these options."""
        policy = given.on(device)
        settings = policy._settings() | {"loss_scale": policy.loss_scale}
        command = shlex.join([*self.words, *self.arguments])
        return Request(settings, not given.name_a_dtype, not given.name_a_level, command=command)

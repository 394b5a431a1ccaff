"""Where an op is: the dotted path of the running module, or the key path of the weight that it reads."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from amp.frontends.protocol import frontend_of
from amp.policy.active import Region
from amp.support.nests import dotted


def paths_under(root: Any) -> dict[int, str]:
    """The path of each module by its `id`, as if data-parallel and compile wrappers were not there."""
    unwrap = frontend_of(root).unwrap
    paths: dict[int, str] = {}

    def visit(wrapped: Any, path: str) -> None:
        module = unwrap(wrapped)
        if id(module) not in paths:
            paths[id(wrapped)] = paths[id(module)] = path
            for name, child in module.named_children():
                visit(child, dotted(path, name))

    visit(root, "")
    return paths


class Frame:
    """One call of a module. Paths are only worked out when something asks for one."""

    __slots__ = ("_paths", "caller", "module", "outermost")

    def __init__(self, module: Any, caller: Frame | None) -> None:
        self.module = module
        self.caller = caller
        self.outermost: Frame | None = caller and (caller.outermost or caller)
        self._paths: dict[int, str] | None = None

    def path(self, region: Region | None) -> str | None:
        """Relative to the region's model, else to the outermost module. A stray module takes its caller's."""
        if region is not None and region.model is not None:
            paths = region.paths = region.paths or paths_under(region.model)
        else:
            root = self.outermost or self
            paths = root._paths = root._paths or paths_under(root.module)
        frame: Frame | None = self
        while frame is not None and id(frame.module) not in paths:
            frame = frame.caller
        return None if frame is None else paths[id(frame.module)]


class KeyPath(Frame):
    """A weight's place in its nest, which stands in for a module in a program that has none."""

    __slots__ = ("shape", "text")

    def __init__(self, text: str, shape: tuple[int, ...]) -> None:
        super().__init__(None, None)
        self.text = text
        self.shape = shape  # of the whole weight

    def path(self, region: Region | None) -> str:
        return self.text


running: ContextVar[Frame | None] = ContextVar("amp_module", default=None)


def current_path(region: Region | None) -> str | None:
    frame = running.get()
    return None if frame is None else frame.path(region)

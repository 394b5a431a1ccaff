"""Where an op is: the dotted path of the running module, or the key path of the weight that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from amp.frontends.protocol import frontend_of
from amp.policy.active import Region
from amp.support.nests import dotted


class Paths:
    """The paths under a module, as if data-parallel and compile wrappers were not there."""

    def __init__(self, root: Any, prefix: str = "") -> None:
        self._frontend = frontend_of(root)
        self.modules: list[tuple[str, Any]] = []
        self.by_id: dict[int, str] = {}
        self._visit(root, prefix)

    def _visit(self, wrapped: Any, path: str) -> None:
        module = self._frontend.unwrap(wrapped)
        if id(module) not in self.by_id:
            self.modules.append((path, module))
            self.by_id[id(wrapped)] = self.by_id[id(module)] = path
            for name, child in module.named_children():
                self._visit(child, dotted(path, name))

    @functools.cached_property
    def holders(self) -> dict[int, tuple[Any, list[str]]]:
        """Return, by its `id`, each parameter with the paths of the modules that hold it."""
        holders: dict[int, tuple[Any, list[str]]] = {}
        for path, module in self.modules:
            for parameter in self._frontend.own_parameters(module):
                holders.setdefault(id(parameter), (parameter, []))[1].append(path)
        return holders


def _model_paths(region: Region) -> Paths:
    region.paths = region.paths or Paths(region.model, region.model_path or "")
    return region.paths  # type: ignore[no-any-return]


class Frame:
    """One call of a module. Paths are only worked out when something asks for one."""

    __slots__ = ("_paths", "caller", "is_inference", "module", "outermost")

    def __init__(self, module: Any, caller: Frame | None, is_inference: bool = False) -> None:
        if module is not None and (listener := module_listener.get()) is not None:
            listener(module)
        self.module = module
        self.caller = caller
        self.is_inference = is_inference  # whether gradients were off when it was called
        self.outermost: Frame | None = caller and (caller.outermost or caller)
        self._paths: Paths | None = None

    def path(self, region: Region | None) -> str | None:
        """Return the module's path from the region's model, or else from the outermost module.

        A module that is no part of that one takes its caller's path."""
        root = self.outermost or self
        if region is not None and region.model is not None:
            paths = _model_paths(region)
        elif (paths := root._paths) is None:  # type: ignore[assignment]
            paths = root._paths = Paths(root.module)
            if region is not None:
                region.recent_paths.append(paths)
        frame: Frame | None = self
        while frame is not None and id(frame.module) not in paths.by_id:
            frame = frame.caller
        return path_of(None, region) if frame is None else paths.by_id[id(frame.module)]


class KeyPath(Frame):
    """A weight's place in its nest, which stands in for a module in a program that has none."""

    __slots__ = ("shape", "text")

    def __init__(self, text: str, shape: tuple[int, ...]) -> None:
        super().__init__(None, None)
        self.text = text
        self.shape = shape  # of the whole weight

    def path(self, region: Region | None) -> str:
        return self.text


ORIGINAL = "amp_original"  # in a data-parallel replica's `vars`: the module whose path it has
running: ContextVar[Frame | None] = ContextVar("amp_module", default=None)
# Told of each module just before it is called, so that a replay can save its state.
module_listener: ContextVar[Callable[[Any], None] | None] = ContextVar("amp_module_listener", default=None)
# Told of what each outermost call of a module has returned.
result_listener: ContextVar[Callable[[Any], None] | None] = ContextVar("amp_result_listener", default=None)


def report_result(frame: Frame, result: Any) -> None:
    """Tell the listener, if there is one and this call is an outermost one."""
    if frame.caller is None and (listener := result_listener.get()) is not None:
        listener(result)


def is_inference(frame: Frame | None, region: Region) -> bool:
    """Return whether the block or the running module was entered with gradients off.

    If not, code that switches gradients off is updating weights, and must read masters whole."""
    return region.is_inference or (frame is not None and frame.is_inference)


def path_of(frame: Frame | None, region: Region | None) -> str | None:
    """Return the path of a frame's module; with no frame, that of the region's model."""
    if frame is not None:
        return frame.path(region)
    return None if region is None else region.model_path


def current_path(region: Region | None) -> str | None:
    """Return the path of the module that is running."""
    return path_of(running.get(), region)


def paths_of_op(frame: Frame | None, region: Region, operands: Iterable[Any]) -> tuple[str, ...]:
    """Return the paths that scoped entries are matched against for one op.

    They are the running module's, and those of the modules whose weights the op reads from outside. In
    `operands`, a view is given by its base."""
    own = path_of(frame, region)
    found = [] if own is None else [own]
    trees = region.recent_paths if region.model is None else [_model_paths(region)]
    for operand in operands:
        holders = next((tree.holders[id(operand)][1] for tree in trees if id(operand) in tree.holders), ())
        found += () if own in holders else holders
    return tuple(found)

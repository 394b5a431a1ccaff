"""The parts of a model that can be recomputed: a module, or a run of a `Sequential`'s layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from amp.memory.recomputing import recompute
from amp.nn import Module, Sequential

_MAX_RUN_LENGTH = 12


class ModelPart(NamedTuple):
    """A module, or a run of consecutive layers of a `Sequential`, by its path."""

    path: str
    layers: tuple[int, ...] = ()  # the start and stop of a run; empty for the whole module

    def __str__(self) -> str:
        return f"{self.path}[{self.layers[0]}:{self.layers[1]}]" if self.layers else self.path


def layer_runs(path: str, module: Module) -> Iterator[tuple[ModelPart, list[Module]]]:
    """Yield each run of two or more consecutive layers, if the module just calls its layers in turn."""
    layers = list(module.children()) if type(module).forward is Sequential.forward else []
    for start in range(len(layers)):
        for stop in range(start + 2, min(len(layers), start + _MAX_RUN_LENGTH) + 1):
            yield ModelPart(path, (start, stop)), layers[start:stop]


@dataclass(frozen=True)
class _RecomputedRuns:
    """A replacement for a `Sequential`'s forward that recomputes the given runs of layers."""

    bounds: tuple[tuple[int, ...], ...]

    def __call__(self, forward: Callable[..., Any], x: Any) -> Any:
        layers, done = list(forward.__self__.children()), 0  # type: ignore[attr-defined]
        for start, stop in self.bounds:
            x = recompute(_call_in_turn, layers[start:stop], _call_in_turn(layers[done:start], x))
            done = stop
        return _call_in_turn(layers[done:], x)


def _call_in_turn(layers: list[Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def recomputed_places(model: Module) -> list[ModelPart]:
    """Return the parts that the model is set to recompute."""
    places = []
    for path, module in model.named_modules():
        if module.call_through is recompute:
            places.append(ModelPart(path))
        elif isinstance(module.call_through, _RecomputedRuns):
            places += [ModelPart(path, bounds) for bounds in module.call_through.bounds]
    return places


def recompute_only(model: Module, places: Collection[ModelPart]) -> None:
    """Set the model to recompute these parts and no others."""
    modules = dict(model.named_modules())
    for path in {place.path for place in recomputed_places(model)}:
        del modules[path].call_through
    for path, layers in places:
        bounds = tuple(sorted(place.layers for place in places if place.path == path))
        modules[path].call_through = _RecomputedRuns(bounds) if layers else recompute

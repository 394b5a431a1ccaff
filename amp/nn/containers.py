"""Modules that hold other modules in order."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from amp.nn.module import Module


class ModuleList(Module):
    """A list of modules whose parameters are trained and saved."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self.extend(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end, and return the list."""
        names = map(str, itertools.count(len(self)))  # a slice keeps its names, so the next may be taken
        self.add_module(next(name for name in names if name not in vars(self)), module)
        return self

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add each module at the end, and return the list."""
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return sum(1 for _ in self.children())

    def __iter__(self) -> Iterator[Module]:
        return self.children()

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self.named_children())[index]
        if isinstance(chosen, tuple):
            return chosen[1]
        part = object.__new__(type(self))
        vars(part).update(chosen)
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(list(self.named_children())[index][0], module)


class Sequential(ModuleList):
    """Calls its modules in turn. Takes modules, or one mapping of names to modules."""

    def __init__(self, *modules: Any) -> None:
        named = (
            modules[0].items()
            if len(modules) == 1 and isinstance(modules[0], Mapping)
            else enumerate(modules)
        )
        for name, module in named:
            self.add_module(str(name), module)

    def forward(self, x: Any) -> Any:
        for module in self.children():
            x = module(x)
        return x

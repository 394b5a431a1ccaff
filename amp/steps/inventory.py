"""Finding the state that a step can reach: its modules, tensors and generators, and what holds them.

The search follows attributes, containers, closures, and the globals of the user's own code, nearest first.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import inspect
import random
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from amp.frontends.protocol import Frontend, Kind, available, classify

_FARTHEST = 8  # references from the nearest module, batch or function
_LONG = 32  # the items of a longer container count as 3 references away, so that data sets come last
# The limits for what is loose, and for what a module or the batch owns.
_MOST_OBJECTS = 5_000, 100_000
_LONGEST_CONTAINER = 1_000, 10_000
_CONTAINERS = (dict, list, deque, set, tuple)
PLAIN_CONTAINERS = frozenset({*_CONTAINERS, OrderedDict})
_CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes})
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# What holds one of these is shared with another thread, whose changes must not be undone.
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_OPEN_PACKAGES = frozenset({"__main__", "types", "argparse", "collections"})  # of plain namespaces


class Variable(NamedTuple):
    """A place that holds one value: an item, a slot, a closure's cell or a global."""

    read: Callable[[], Any]
    assign: Callable[[Any], None]


@dataclass
class Holders:
    """Containers, among them the attribute dicts of objects, and variables outside any container."""

    containers: list[Any] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)


def _is_user_code(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    is_installed = not isinstance(file, str) or file.startswith(_INSTALLED) or "site-packages" in file
    return name == "__main__" or not (is_installed or name.partition(".")[0] == "amp")


def _is_opaque(kind: type) -> bool:
    """Return whether a class belongs to Python, to amp or to a framework's private machinery."""
    package, _, inner = str(kind.__module__).partition(".")
    if any(package == frontend.name for frontend in available()):
        return "._" in f".{inner}"
    return package == "amp" or (package in sys.stdlib_module_names and package not in _OPEN_PACKAGES)


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(functools.partial(getattr, owner, name, None), functools.partial(setattr, owner, name))


def _item(namespace: Any, key: Any) -> Variable:
    return Variable(
        functools.partial(dict.get, namespace, key), functools.partial(namespace.__setitem__, key)
    )


def _slots(value: Any) -> list[Variable]:
    return [
        Variable(_attribute(value, name).read, functools.partial(member.__set__, value))
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


class Inventory:
    """The state behind some objects. What a module or a batch holds is owned, and the rest is loose."""

    def __init__(
        self, owned: Iterable[Any], loose: Iterable[Any] = (), *, known: Container[int] | None = None
    ) -> None:
        """Search from these objects. With `known`, the ids of modules to leave out, no code is followed."""
        self.modules: dict[int, tuple[Frontend, Any]] = {}  # by id, as the tensors are
        self.owned_tensors: dict[int, Any] = {}
        self.loose_tensors: dict[int, Any] = {}
        self.owned, self.loose = Holders(), Holders()
        self.generators: list[Any] = []
        self._known = known
        self._seen: dict[tuple[int, bool], Any] = {}  # by id and ownership; holding them keeps ids unique
        self._classify: Callable[[type], tuple[Frontend, Kind] | None] = functools.cache(classify)
        self._room = list(_MOST_OBJECTS)
        self._pending: list[tuple[bool, int, int, Any]] = []  # a heap, with what is owned first
        for each in owned:
            self._add(each, 0, True)
        for each in loose:
            self._add(each, 0, False)
            if isinstance(each, types.FunctionType):  # its own globals, even in an installed package
                self._visit_globals(each.__globals__, 0)
        while self._pending:
            is_loose, distance, _, value = heapq.heappop(self._pending)
            self._room[not is_loose] -= 1
            if self._room[not is_loose] >= 0 or distance == 0:
                self._visit(value, distance + 1, not is_loose)

    def _kind(self, value: Any) -> Kind | None:
        found = self._classify(type(value))
        return None if found is None else found[1]

    def _add(self, value: Any, distance: int, is_owned: bool) -> None:
        """Note a tensor, or queue any other value for a visit."""
        if type(value) in _CONSTANTS:
            return
        kind = self._kind(value)
        if kind is Kind.TENSOR:
            if is_owned or len(self.loose_tensors) < _MOST_OBJECTS[0]:
                (self.owned_tensors if is_owned else self.loose_tensors)[id(value)] = value
        elif type(value) in PLAIN_CONTAINERS and not value:  # as most of a module's tables of hooks are
            if type(value) is not tuple:
                (self.owned if is_owned else self.loose).containers.append(value)
        elif id(value) not in (self._known or ()) and (distance <= _FARTHEST or kind is Kind.MODULE):
            is_owned, distance = (True, 0) if kind is Kind.MODULE else (is_owned, distance)
            if (id(value), is_owned) not in self._seen and (id(value), True) not in self._seen:
                self._seen[id(value), is_owned] = value
                heapq.heappush(self._pending, (not is_owned, distance, len(self._seen), value))

    def _visit(self, value: Any, distance: int, is_owned: bool) -> None:
        """Record a value, and add what it refers to at this distance."""
        kind, found = type(value), self._classify(type(value))
        if issubclass(kind, _GENERATORS) or (found and found[1] is Kind.GENERATOR):
            self.generators += [] if issubclass(kind, random.SystemRandom) else [value]  # it has no state
        elif issubclass(kind, np.random.Generator):
            self._add(value.bit_generator, 0, False)
        elif found and found[1] is Kind.MODULE:
            if not found[0].is_lazy(value):  # its first call builds it, which cannot be undone
                self.modules[id(value)] = found[0], value
                if inspect.getattr_static(value, "training", None) is None:  # as on a scripted module
                    self.owned.variables.append(_attribute(value, "training"))
                self._visit_attributes(value, distance, True)
                for tensor in (*found[0].own_parameters(value), *found[0].own_buffers(value)):
                    self.owned_tensors[id(tensor)] = tensor  # a scripted module has them in no attribute
        elif issubclass(kind, _CONTAINERS):
            self._visit_container(value, distance + 2 * (len(value) > _LONG), is_owned)
            if kind not in PLAIN_CONTAINERS and not _is_opaque(kind):
                self._visit_attributes(value, distance, is_owned)
        elif found or not _is_opaque(kind):
            self._visit_attributes(value, distance, is_owned)
        elif self._known is None:
            self._visit_code(value, distance)

    def _visit_container(
        self, container: Any, distance: int, is_owned: bool, is_module: bool = False
    ) -> None:
        base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
        if base.__len__(container) > _LONGEST_CONTAINER[is_owned]:
            return
        items = list(dict.values(container) if base is dict else base.__iter__(container))
        if is_module or not any(issubclass(kind, _THREADING) for kind in set(map(type, items))):
            (self.owned if is_owned else self.loose).containers += [] if base is tuple else [container]
            for item in items:
                self._add(item, distance, is_owned)

    def _visit_attributes(self, value: Any, distance: int, is_owned: bool) -> None:
        with contextlib.suppress(AttributeError):  # not through the class's `__getattr__`
            if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
                self._visit_container(attributes, distance, is_owned, id(value) in self.modules)
        slots = _slots(value)
        # An object's slots go back together or not at all, as the entries of an attribute dict do.
        has_state = any(self._kind(each.read()) or isinstance(each.read(), float) for each in slots)
        self._visit_variables(slots, distance, is_owned or has_state)
        self._add(type(value), distance, False)

    def _visit_variables(self, variables: list[Variable], distance: int, is_owned: bool = False) -> None:
        for variable in variables:
            with contextlib.suppress(ValueError):  # a closure's cell is empty
                self._add(variable.read(), distance, is_owned)
                (self.owned if is_owned else self.loose).variables.append(variable)

    def _visit_globals(self, namespace: dict[str, Any], distance: int) -> None:
        if (id(namespace), False) not in self._seen:
            self._seen[id(namespace), False] = namespace
            names = [name for name in list(namespace) if not name.startswith("__")]
            self._visit_variables([_item(namespace, name) for name in names], distance + 1)

    def _visit_code(self, value: Any, distance: int) -> None:
        """Follow a function, a method, a class or a Python module to what it can use."""
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_variables([_attribute(x, "cell_contents") for x in value.__closure__ or ()], distance)
            for part in (value.__defaults__, value.__kwdefaults__, vars(value)):
                self._add(part, distance, False)
            if _is_user_code(value.__globals__):
                self._visit_globals(value.__globals__, distance - 1)
        elif kind is types.ModuleType and _is_user_code(vars(value)):
            self._visit_globals(vars(value), distance - 1)
        elif issubclass(kind, type) and _is_user_code(vars(sys.modules.get(value.__module__, sys))):
            for name in [name for name in vars(value) if name != "__dict__"]:
                read = functools.partial(vars(value).get, name)
                self._visit_variables([Variable(read, _attribute(value, name).assign)], distance)
            self._add(value.__bases__, distance - 1, False)
        elif issubclass(kind, types.MethodType | types.BuiltinMethodType | staticmethod | functools.partial):
            for name in ("__self__", "__func__", "func", "args", "keywords"):
                self._add(getattr(value, name, None), distance - 1, False)

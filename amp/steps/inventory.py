"""Finding the state that a step can reach: its modules, tensors and generators, and what holds them.

The search follows attributes, containers, closures, and the globals of the user's own code. Whatever a module
or the batch holds is state. Elsewhere, only what holds tensors, floats or generators is: a counter or a log
that the loss function keeps is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from amp.frontends.protocol import Frontend, Kind, available, classify

_MOST_STEPS = 8  # from the nearest module, batch or function
_MOST_OBJECTS = 50_000  # besides those that modules hold directly
# A longer container is a data set or a vocabulary: in a module or the batch, and elsewhere.
_LONGEST_OWNED, _LONGEST_OTHER = 10_000, 1_000
_CONTAINERS = (dict, list, deque, set, tuple)
_PLAIN_CONTAINERS = frozenset({*_CONTAINERS, OrderedDict})
_CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes})
_GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator)
# What holds one of these is shared with another thread, whose changes must not be undone.
_THREADING = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_OPEN_PACKAGES = frozenset({"__main__", "types", "argparse", "collections"})  # of plain namespaces


class Variable(NamedTuple):
    """A place that holds a value. `assign` is None where restoring a container restores it too."""

    read: Callable[[], Any]
    assign: Callable[[Any], None] | None = None


class _Visit(NamedTuple):
    value: Any
    steps: int
    is_owned: bool  # by a module or the batch


def _is_user_code(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    is_installed = not isinstance(file, str) or file.startswith(_INSTALLED) or "site-packages" in file
    return name == "__main__" or not (is_installed or name.partition(".")[0] == "amp")


def _is_opaque(kind: type) -> bool:
    """Return whether instances are machinery of Python, amp or a framework, and hold no state of a step."""
    package = str(kind.__module__).partition(".")[0]
    machinery = ("amp", *(frontend.name for frontend in available()))
    return package not in _OPEN_PACKAGES and (package in sys.stdlib_module_names or package in machinery)


def _attribute(owner: Any, name: str) -> Variable:
    return Variable(functools.partial(getattr, owner, name, None), functools.partial(setattr, owner, name))


def _slots(value: Any) -> Iterator[Variable]:
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType):
                yield Variable(
                    functools.partial(getattr, value, name, None), functools.partial(member.__set__, value)
                )


def _read_item(container: Any, key: Any) -> Any:
    with contextlib.suppress(LookupError):
        return dict.get(container, key) if isinstance(container, dict) else container[key]


def size_of(tensor: Any) -> int:
    """Return the number of values in a tensor."""
    with contextlib.suppress(RuntimeError, TypeError):  # a nested or a lazy tensor has no plain shape
        return int(math.prod(tensor.shape))
    return 0


class Inventory:
    """The state behind some objects, nearest first."""

    def __init__(
        self,
        owned: Iterable[Any],
        others: Iterable[Any] = (),
        *,
        known: Inventory | None = None,
        largest: float = math.inf,
    ) -> None:
        """Search from modules or batches, `owned`, and from `others`.

        With `known`, its modules are left out, and no code is followed. A container outside the modules is
        left out if it holds a tensor of over `largest` values, which the inventory would keep alive."""
        self._follows_code = known is None
        self._largest = largest
        self.modules: list[tuple[Frontend, Any]] = []
        self.generators: list[Any] = []
        self.parameters: dict[int, Any] = {}  # by id. They are not among the tensors below
        # In each pair, first what modules and batches hold directly, and then the rest.
        self.containers: tuple[list[Any], list[Any]] = [], []
        self.tensors: tuple[list[Variable], list[Variable]] = [], []
        self.variables: list[Variable] = []  # slots, closure cells and globals
        self._known = {} if known is None else known._seen
        self._seen: dict[int, Any] = {}  # by id; holding them keeps the ids unique
        self._kinds: dict[type, tuple[Frontend, Kind] | None] = {}
        self._budget = _MOST_OBJECTS
        self._pending: deque[_Visit] = deque()
        self._visit_container(_Visit(tuple(owned), 0, True))
        self._search()
        for each in others:
            self._queue(each, 0, False)
            if isinstance(each, types.FunctionType):  # its own globals, even in an installed package
                self._visit_globals(each.__globals__, 0)
        self._search()
        self._seen = {id(module): module for _, module in self.modules}  # let go of the rest

    def __contains__(self, value: object) -> bool:
        return id(value) in self._seen or id(value) in self._known

    def _classify(self, value: Any) -> tuple[Frontend, Kind] | None:
        if (kind := type(value)) not in self._kinds:
            self._kinds[kind] = classify(kind)
        return self._kinds[kind]

    def _is_tensor(self, value: Any) -> bool:
        return (found := self._classify(value)) is not None and found[1] is Kind.TENSOR

    def _is_numeric(self, value: Any) -> bool:
        return self._is_tensor(value) or issubclass(type(value), float | np.floating)

    def _add_tensor(self, variable: Variable, distance: int) -> None:
        tensor = variable.read()
        if (found := self._classify(tensor)) and found[0].is_parameter(tensor):
            self.parameters[id(tensor)] = tensor
        else:
            self.tensors[distance].append(variable)

    def _queue(self, value: Any, steps: int, is_owned: bool) -> None:
        if type(value) in _CONSTANTS or value in self or self._is_tensor(value):
            return
        found = self._classify(value)
        if type(value) in _PLAIN_CONTAINERS and not value:  # as most of a module's tables of hooks are
            if is_owned and type(value) is not tuple:
                self.containers[steps > 1].append(value)
        elif found is not None and found[1] is Kind.MODULE:
            self._seen[id(value)] = value
            self._pending.appendleft(_Visit(value, 0, True))
        elif steps <= _MOST_STEPS and (self._budget > 0 or (is_owned and steps <= 2)):
            self._budget -= 1
            self._seen[id(value)] = value
            self._pending.append(_Visit(value, steps, is_owned))

    def _search(self) -> None:
        while self._pending:
            visit = self._pending.popleft()
            value, kind = visit.value, type(visit.value)
            found = self._classify(value)
            if issubclass(kind, _GENERATORS) or (found and found[1] is Kind.GENERATOR):
                self.generators += [] if issubclass(kind, random.SystemRandom) else [value]  # it has no state
            elif issubclass(kind, np.random.Generator):
                self._queue(value.bit_generator, visit.steps, False)
            elif issubclass(kind, _CONTAINERS):
                self._visit_container(visit)
                if kind not in _PLAIN_CONTAINERS and not _is_opaque(kind):
                    self._visit_attributes(visit)
            elif found and found[1] is Kind.MODULE:
                if not found[0].is_lazy(value):  # its first call builds it, which cannot be undone
                    self.modules.append((found[0], value))
                    self._visit_attributes(visit)
            elif found or not _is_opaque(kind):
                self._visit_attributes(visit)
            elif self._follows_code:
                self._visit_code(value, visit.steps + 1)

    def _visit_container(self, visit: _Visit) -> None:
        container, steps, is_owned = visit
        base: Any = next(each for each in _CONTAINERS if isinstance(container, each))
        if base.__len__(container) > (_LONGEST_OWNED if is_owned else _LONGEST_OTHER):
            return
        items = list(dict.items(container) if base is dict else enumerate(base.__iter__(container)))
        if any(issubclass(type(item), _THREADING) for _, item in items) and steps > 0:
            return
        if not is_owned and any(self._is_tensor(item) and size_of(item) > self._largest for _, item in items):
            return
        distance = int(not (is_owned and steps <= 1))
        if base is not tuple and (is_owned or any(self._is_numeric(item) for _, item in items)):
            self.containers[distance].append(container)
        for key, item in items:
            if base is not set and self._is_tensor(item):
                self._add_tensor(Variable(functools.partial(_read_item, container, key)), distance)
            self._queue(item, steps + 1, is_owned)

    def _visit_attributes(self, visit: _Visit) -> None:
        with contextlib.suppress(AttributeError):  # not through the class's `__getattr__`
            attributes = object.__getattribute__(visit.value, "__dict__")
            if attributes not in self and type(attributes) is dict:
                self._seen[id(attributes)] = attributes
                self._visit_container(visit._replace(value=attributes))
        slots = list(_slots(visit.value))
        is_state = visit.is_owned or any(self._is_numeric(each.read()) for each in slots)
        for variable in slots:
            self._visit_variable(variable, visit.steps + 1, visit.is_owned, is_state)
        self._queue(type(visit.value), visit.steps + 1, False)

    def _visit_variable(self, variable: Variable, steps: int, is_owned: bool, is_state: bool = False) -> None:
        value = variable.read()
        if is_state or self._is_numeric(value):
            self.variables.append(variable)
        if self._is_tensor(value):
            self._add_tensor(variable, 1)
        self._queue(value, steps, is_owned)

    def _visit_globals(self, namespace: dict[str, Any], steps: int) -> None:
        if namespace not in self:
            self._seen[id(namespace)] = namespace
            for name in [name for name in list(namespace) if not name.startswith("__")]:
                read, assign = namespace.get, namespace.__setitem__
                variable = Variable(functools.partial(read, name), functools.partial(assign, name))
                self._visit_variable(variable, steps + 1, False)

    def _visit_code(self, value: Any, steps: int) -> None:
        """Follow a function, a method, a class or a Python module to what it can use."""
        kind = type(value)
        if kind is types.FunctionType:
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # the cell is empty
                    self._visit_variable(_attribute(cell, "cell_contents"), steps, False)
            self._queue(value.__defaults__, steps, False)
            self._queue(value.__kwdefaults__, steps, False)
            if _is_user_code(value.__globals__):
                self._visit_globals(value.__globals__, steps - 1)
        elif kind is types.ModuleType and _is_user_code(vars(value)):
            self._visit_globals(vars(value), steps - 1)
        elif issubclass(kind, type) and _is_user_code(
            getattr(sys.modules.get(value.__module__), "__dict__", {})
        ):
            for name in list(vars(value)):
                read = functools.partial(vars(value).get, name)
                self._visit_variable(Variable(read, functools.partial(setattr, value, name)), steps, False)
            self._queue(value.__bases__, steps - 1, False)
        elif issubclass(kind, types.MethodType | types.BuiltinMethodType | staticmethod | functools.partial):
            for name in ("__self__", "__func__", "func", "args", "keywords"):
                self._queue(getattr(value, name, None), steps - 1, False)

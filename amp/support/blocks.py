"""`with` blocks that an interrupt cannot leave half entered or half left.

Ctrl-C can land on the first instruction of an `__exit__`, before any `try`. But a `with` statement holds the
only reference to the bound `__exit__` that it looked up, and drops it however the block ends. So what is left
to undo is undone when that object dies.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")
Method = TypeVar("Method", bound=Callable[..., Any])


class Undos(list[Callable[[], object]]):
    """A stack of functions that undo what entering a block did.

    Add each before doing what it undoes. It must be safe to run twice, and for what was never done."""

    finalizer: object = None

    def run(self, _: object = None) -> None:
        while self:
            self[-1]()
            self.pop()
        self.finalizer = None

    def assign(self, variable: ContextVar[Value], value: Value) -> None:
        """Set a context variable until the undos run."""
        self.append(functools.partial(variable.set, variable.get()))
        variable.set(value)


class _LookedUp(threading.local):
    exit: weakref.ref[functools.partial[Any]] | None = None


_looked_up = _LookedUp()


class _GuardedExit:
    """A descriptor that records the bound `__exit__` which a `with` statement has just looked up."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self._method
        bound = functools.partial(self._method, instance)  # no frame, and so no traceback, holds a partial
        _looked_up.exit = weakref.ref(bound)
        return bound


def guarded_exit(method: Method) -> Method:
    """Decorate the `__exit__` of a class whose `__enter__` starts with `undos_of`."""
    return _GuardedExit(method)  # type: ignore[return-value]


def undos_of(manager: object) -> Undos:
    """Return new `Undos` that run, at the latest, when the `with` statement now entering `manager` ends."""
    undos = Undos()
    bound = None if _looked_up.exit is None else _looked_up.exit()
    _looked_up.exit = None
    if bound is not None and bound.args[0] is manager:
        undos.finalizer = weakref.ref(bound, undos.run)
    return undos


class Block(ContextDecorator):
    """An interrupt-safe context manager, which is entered by calling `begin(undos, *arguments)`."""

    def __init__(self, begin: Callable[..., object], *arguments: Any) -> None:
        self._begin = begin
        self._arguments = arguments

    def _recreate_cm(self) -> Block:  # for each call of a function that it decorates
        return Block(self._begin, *self._arguments)

    def __enter__(self) -> None:
        self._undos = undos_of(self)
        try:
            self._begin(self._undos, *self._arguments)
        except BaseException:
            self._undos.run()
            raise

    @guarded_exit
    def __exit__(self, *_: object) -> None:
        self._undos.run()


def assigned(variable: ContextVar[Value], value: Value) -> Block:
    """Return a block in which the context variable has this value."""
    return Block(Undos.assign, variable, value)

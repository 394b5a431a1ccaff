"""Saving the state that a step reaches, and putting it back.

What a module or the batch owns always goes back. A loose container or variable does if it has to do with
tensors, so that a counter or a log of the loss function's own is left alone.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from amp.frontends import paths
from amp.frontends.events import no_interception
from amp.frontends.protocol import Backup, Undo, attach_all, available, frontend_of
from amp.policy import active
from amp.steps.inventory import PLAIN_CONTAINERS, Holders, Inventory
from amp.support.blocks import Block, Undos

_MOST_OTHER_VALUES = 1 << 26  # that are copied of tensors outside the model


def _save_generator(generator: Any) -> Undo:
    if isinstance(generator, np.random.BitGenerator):
        return functools.partial(setattr, generator, "state", generator.state)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


def save_random_state(generators: Iterable[Any]) -> Undo:
    """Return a function that sets the global generators, and these, to where they are now."""
    undos: list[Undo] = [
        functools.partial(each.set_random_state, each.random_state()) for each in available()
    ]
    undos.append(functools.partial(random.setstate, random.getstate()))
    undos.append(functools.partial(np.random.set_state, np.random.get_state(legacy=False)))
    undos += map(_save_generator, generators)
    return functools.partial(_run_all, undos)


def _run_all(undos: Iterable[Undo]) -> None:
    for undo in undos:
        undo()


def size_of(tensor: Any) -> int:
    """Return the number of values in a tensor, or 0 if it has no plain shape, as a nested one has not."""
    with contextlib.suppress(RuntimeError):
        return math.prod(size if type(size) is int else 0 for size in tensor.shape)
    return 0


def smallest(tensors: Iterable[Any]) -> list[Any]:
    """Return the smallest of the tensors, as many as are worth copying in case a step writes to them."""
    ordered = sorted(tensors, key=size_of)
    totals = itertools.accumulate(map(size_of, ordered))
    return [each for each, total in zip(ordered, totals, strict=True) if total <= _MOST_OTHER_VALUES]


def all_tensors(inventory: Inventory) -> Iterable[Any]:
    return (inventory.owned_tensors | inventory.loose_tensors).values()


def _copy(container: Any) -> Any:
    """Return what a container holds, past any method that a subclass overrides."""
    if type(container) is dict:
        return container.copy()
    if isinstance(container, dict):
        return dict((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))
    return list(container)


def _contents(containers: list[Any]) -> dict[int, Any]:
    """Return a copy of each container by its id, but for empty ones, as most tables of hooks are."""
    return {id(each): _copy(each) for each in containers if type(each) not in PLAIN_CONTAINERS or each}


def _values(contents: Any) -> list[Any]:
    return list(contents.values() if isinstance(contents, dict) else contents)


def _differs(present: Any, saved: Any) -> bool:
    """Return whether two copies of a container hold different objects."""
    is_same = len(present) == len(saved) and all(map(operator.is_, present, saved))
    return not (is_same and all(map(operator.is_, _values(present), _values(saved))))


def _refill(container: Any, saved: Any) -> None:
    """Put the saved contents back, past any method that a subclass overrides."""
    base: Any = next(each for each in (OrderedDict, dict, list, deque, set) if isinstance(container, each))
    base.clear(container)
    if isinstance(saved, dict):
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    elif saved:
        (base.update if base is set else base.extend)(container, saved)


def _is_state(before: Sequence[Any], after: Sequence[Any], *, counts_floats: bool) -> bool:
    """Return whether loose values are or lead to tensors. A float counts under a name, but not in a list."""
    if counts_floats and any(isinstance(each, float) for each in (*before, *after)):
        return True
    return bool(Inventory([*before, *after], known=()).owned_tensors)


class _SavedHolders:
    """The contents of some containers and variables."""

    def __init__(self, holders: Holders, *, is_owned: bool) -> None:
        self.holders = holders
        self._is_owned = is_owned
        self._contents = _contents(holders.containers)
        self._values = [each.read() for each in holders.variables]

    def changes(self) -> tuple[list[Any], list[Any]]:
        """Return the containers, and the variables, whose state has changed, each with what it held."""
        contents, containers = _contents(self.holders.containers), []
        for each in self.holders.containers:
            present, saved = contents.get(id(each), ()), self._contents.get(id(each), ())
            if (present or saved) and _differs(present, saved):
                values = _values(saved), _values(present)
                if self._is_owned or _is_state(*values, counts_floats=isinstance(each, dict)):
                    containers.append((each, saved))
        variables = [
            (variable, saved)
            for variable, saved in zip(self.holders.variables, self._values, strict=True)
            if variable.read() is not saved
            and (self._is_owned or _is_state([saved], [variable.read()], counts_floats=True))
        ]
        return containers, variables

    def restore(self) -> None:
        containers, variables = self.changes()
        for container, saved in containers:
            _refill(container, saved)
        for variable, saved in variables:
            variable.assign(saved)


class Snapshot:
    """The contents of containers and variables, the values of tensors and the random state, at one moment."""

    def __init__(self) -> None:
        self._parts: list[tuple[Holders, Holders, list[Any], list[Any]]] = []  # what `add` was given
        self._owned: list[_SavedHolders] = []
        self._loose: list[_SavedHolders] = []
        self._backups: list[tuple[Any, Backup]] = []
        self._random = [save_random_state(())]

    @no_interception
    def add(
        self,
        owned: Holders,
        loose: Holders,
        tensors: list[Any],
        generators: list[Any],
        is_large: bool = False,
    ) -> None:
        """Save these too."""
        self._parts.append((owned, loose, tensors, generators))
        self._owned.append(_SavedHolders(owned, is_owned=True))
        self._loose.append(_SavedHolders(loose, is_owned=False))
        frontends = {kind: frontend_of(each) for kind, each in {type(x): x for x in tensors}.items()}
        backups = ((each, frontends[type(each)].backup(each, is_large=is_large)) for each in tensors)
        self._backups += [(tensor, backup) for tensor, backup in backups if backup is not None]
        self._random += map(_save_generator, generators)

    def add_all(self, inventory: Inventory) -> None:
        """Save all that an inventory has found, with the values of its smaller tensors."""
        self.add(inventory.owned, inventory.loose, smallest(all_tensors(inventory)), inventory.generators)

    @no_interception
    def changed_tensors(self) -> list[Any]:
        return [tensor for tensor, backup in self._backups if backup.has_changed()]

    def changed_loose_holders(self) -> Holders:
        changed = Holders()
        for containers, variables in (each.changes() for each in self._loose):
            changed.containers += [container for container, _ in containers]
            changed.variables += [variable for variable, _ in variables]
        return changed

    @no_interception
    def restore(self, *, random_state: bool = True) -> None:
        """Put everything back. A tape that holds one of the tensors can still be differentiated."""
        for saved in (*reversed(self._loose), *reversed(self._owned)):
            saved.restore()
        for _, backup in reversed(self._backups):
            if backup.has_changed():
                backup.write_back()
        _run_all(reversed(self._random) if random_state else ())

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Go back to this snapshot inside the block, and return to the present after it."""
        present = Snapshot()
        for part in self._parts:
            present.add(*part)
        try:
            self.restore()
            yield
        finally:
            present.restore()


def on_new_modules(known: Iterable[int], callback: Callable[[Inventory], None]) -> Block:
    """Return a block that gives `callback` the inventory of each other module, just before its first call."""
    modules: dict[int, Any] = dict.fromkeys(known)

    def notice(module: Any) -> None:
        if id(module) not in modules:
            inventory = Inventory([module], known=modules)
            modules.update(inventory.modules)
            callback(inventory)

    def listen(undos: Undos) -> None:
        undos.assign(paths.module_listener, notice)
        if active.current.get() is not None:  # that block may not have had to follow modules
            attach_all(undos)

    return Block(listen)

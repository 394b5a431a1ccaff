"""Saving the state that a step reaches, and putting it back."""

from __future__ import annotations

import functools
import itertools
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from amp.frontends import paths
from amp.frontends.protocol import Kind, Undo, available, classify, frontend_of
from amp.steps.inventory import Inventory, Variable, size_of
from amp.support.blocks import Block, assigned

_MOST_OTHER_VALUES = 1 << 26  # that are copied of tensors outside the model and the batch, smallest first
# A snapshot for every step of training takes, beyond what modules hold directly, only the nearest and small.
_NEAREST_CONTAINERS = 256
_NEAREST_TENSORS = 64
SMALL_TENSOR = 1 << 16
_LARGEST_MASK = 1024  # a larger buffer of flags or integers is taken for a constant, such as a causal mask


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


def _refill(container: Any, saved: Any) -> None:
    """Put the saved contents back if they have changed, past any method that a subclass overrides."""
    base: Any = next(each for each in (OrderedDict, dict, list, deque, set) if isinstance(container, each))
    is_same = len(container) == len(saved) and all(map(operator.is_, container, saved))
    if is_same and (
        not isinstance(saved, dict) or all(map(operator.is_, base.values(container), saved.values()))
    ):
        return
    base.clear(container)
    if isinstance(saved, dict):
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    elif saved:
        (base.update if base is set else base.extend)(container, saved)


def tensors_in(variables: Iterable[Variable]) -> list[Any]:
    """Return the tensors that the variables hold now, each once."""
    values = {id(value): value for value in (each.read() for each in variables)}
    kinds = {kind: classify(kind) for kind in set(map(type, values.values()))}
    return [value for value in values.values() if (found := kinds[type(value)]) and found[1] is Kind.TENSOR]


def smallest(tensors: Iterable[Any]) -> list[Any]:
    """Return the smallest of the tensors, as many as are worth copying in case a step writes to them."""
    ordered = sorted(tensors, key=size_of)
    totals = itertools.accumulate(map(size_of, ordered))
    return [each for each, total in zip(ordered, totals, strict=True) if total <= _MOST_OTHER_VALUES]


def _may_change(tensor: Any) -> bool:
    return size_of(tensor) <= _LARGEST_MASK or "float" in str(tensor.dtype)


class Snapshot:
    """The contents of containers, the values of tensors and the random state, at one moment."""

    def __init__(self) -> None:
        self._parts: list[tuple[Inventory, list[Any], list[Any]]] = []  # what `add` was given
        self._undos: list[Undo] = []
        self._random = [save_random_state(())]

    def add(self, inventory: Inventory, containers: list[Any], tensors: list[Any]) -> None:
        """Save these containers and tensors, and the inventory's variables and generators."""
        self._parts.append((inventory, containers, tensors))
        contents = [(dict(x) if isinstance(x, dict) else list(x)) if x else () for x in containers]
        values = [each.read() for each in inventory.variables]

        def restore() -> None:
            for container, saved in zip(containers, contents, strict=True):
                if saved or container:
                    _refill(container, saved)
            for variable, value in zip(inventory.variables, values, strict=True):
                if variable.assign is not None and variable.read() is not value:
                    variable.assign(value)

        self._undos += [restore, *(frontend_of(each).backup(each) for each in tensors)]
        self._random += map(_save_generator, inventory.generators)

    def add_cheaply(self, inventory: Inventory, weights: Iterable[Any] = ()) -> None:
        """Save what a forward pass commonly changes, which leaves out all weights but these."""
        near, far = tensors_in(inventory.tensors[0]), tensors_in(inventory.tensors[1][:_NEAREST_TENSORS])
        tensors = [
            *weights,
            *filter(_may_change, near),
            *(each for each in far if size_of(each) <= SMALL_TENSOR),
        ]
        self.add(inventory, inventory.containers[0] + inventory.containers[1][:_NEAREST_CONTAINERS], tensors)

    def restore(self, *, random_state: bool = True) -> None:
        """Put everything back. A tape that holds one of the tensors can still be differentiated."""
        _run_all(reversed(self._undos))
        _run_all(reversed(self._random) if random_state else ())

    @contextmanager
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


def on_new_modules(inventory: Inventory, callback: Callable[[Inventory], None]) -> Block:
    """Return a block that gives `callback` the inventory of each other module, just before its first call."""
    found: dict[int, Any] = {}

    def notice(module: Any) -> None:
        if module not in inventory and id(module) not in found:
            other = Inventory([module], known=inventory)
            found.update({id(each): each for _, each in other.modules})
            callback(other)

    return assigned(paths.module_listener, notice)


def _all_tensors(inventory: Inventory) -> list[Any]:
    return [*inventory.parameters.values(), *tensors_in([*inventory.tensors[0], *inventory.tensors[1]])]


class Sandbox:
    """Runs code on the real model, and then undoes what it did to the state that it reached."""

    def __init__(self, model: Any, loss_fn: Any, weights: list[Any]) -> None:
        """`weights` are restored however large they are."""
        self._inventory = Inventory([model], [loss_fn])
        own = set(map(id, weights))
        others = smallest(each for each in _all_tensors(self._inventory) if id(each) not in own)
        # Made once, since every run ends with these values again.
        self._backups = [frontend_of(each).backup(each, to_host=True) for each in (*weights, *others)]

    @contextmanager
    def isolated(self, batch: Any) -> Iterator[list[Any]]:
        """Run the block with no gradients and on one rank, and undo it. Yields the generators in reach."""
        snapshot = Snapshot()
        with ExitStack() as undos:
            undos.callback(snapshot.restore)
            undos.callback(_run_all, self._backups)

            def enter(inventory: Inventory) -> None:
                copied = [] if inventory is self._inventory else smallest(_all_tensors(inventory))
                snapshot.add(inventory, [*inventory.containers[0], *inventory.containers[1]], copied)
                far = (each for each in tensors_in(inventory.tensors[1]) if getattr(each, "requires_grad", 0))
                for tensor in (*inventory.parameters.values(), *tensors_in(inventory.tensors[0]), *far):
                    undos.callback(frontend_of(tensor).isolate(tensor))
                for frontend, module in inventory.modules:
                    undos.enter_context(frontend.on_one_rank(module))

            enter(self._inventory)
            enter(of_batch := Inventory([batch], known=self._inventory))
            with on_new_modules(self._inventory, enter):
                yield [*self._inventory.generators, *of_batch.generators]

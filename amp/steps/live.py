"""Saving, before each pass of real training, what that pass may change, at little cost."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from amp.frontends.protocol import available
from amp.steps.inventory import Holders, Inventory
from amp.steps.state import Snapshot, on_new_modules, size_of
from amp.support.blocks import Block

_AUDIT_INTERVAL = 1024  # the most passes between two audits
_LARGEST_MASK = 1024  # a larger buffer of flags or integers is taken for a constant, such as a causal mask


class LiveState:
    """Takes a snapshot before each pass: of the modules' attributes and buffers, and of the batch.

    Passes 0, 1, 2, 4, 8 and so on of each mode are audits, which save all that is in reach. What an audit
    finds changed, such as a codebook or a moving average, is in every later snapshot too."""

    def __init__(self, model: Any, others: list[Any]) -> None:
        """`others` is the loss function, and what else leads to state."""
        self._model = model
        self._others = others
        self._passes: Counter[object] = Counter()
        self._is_audit = False
        self._called: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # out of reach
        self._modules: dict[int, Any] = {}
        self._with_buffers: list[Any] = []
        self._owned, self._loose = Holders(), Holders()
        self._tensors: dict[int, Any] = {}
        self._batch_tensors: set[int] = set()  # the ids of the latest batch's, which no later pass needs
        self._generators: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy search again, as what was found includes closures and ids."""
        return LiveState, (self._model, self._others)

    def snapshot(self, batch: Any) -> Snapshot:
        """Return the state before a pass on this batch."""
        mode = getattr(self._model, "training", None), *(each.is_grad_enabled() for each in available())
        count = self._passes[mode]
        self._passes[mode] += 1
        self._is_audit = count.bit_count() <= 1 or not count % _AUDIT_INTERVAL
        snapshot = Snapshot()
        if self._is_audit:
            snapshot.add_all(self._search())
        buffers = (each for frontend, module in self._with_buffers for each in frontend.own_buffers(module))
        tensors = {id(each): each for each in buffers if _may_change(each)} | self._tensors
        snapshot.add(self._owned, self._loose, list(tensors.values()), self._generators)
        snapshot.add_all(of_batch := Inventory([batch], known=self._modules))
        self._batch_tensors = set(of_batch.owned_tensors)
        return snapshot

    def _search(self) -> Inventory:
        """Find the state again, and keep of it what every snapshot takes."""
        found = Inventory([self._model, *self._called.values()], self._others)
        self._modules, self._owned, self._generators = found.modules, found.owned, found.generators
        self._with_buffers = [each for each in found.modules.values() if each[0].own_buffers(each[1])]
        return found

    def following_modules(self, snapshot: Snapshot) -> Block:
        """Return a block that adds to the snapshot each module that no search found, as it is called."""

        def add(inventory: Inventory) -> None:
            snapshot.add_all(inventory)
            self._called.update({key: module for key, (_, module) in inventory.modules.items()})

        return on_new_modules(self._modules, add)

    def learn(self, snapshot: Snapshot) -> None:
        """After an audit's pass, note what it changed."""
        if self._is_audit:
            changed = snapshot.changed_loose_holders()
            self._loose = Holders(
                list({id(each): each for each in (*self._loose.containers, *changed.containers)}.values()),
                list(dict.fromkeys([*self._loose.variables, *changed.variables])),
            )
            self._tensors |= {
                id(x): x for x in snapshot.changed_tensors() if id(x) not in self._batch_tensors
            }


def _may_change(buffer: Any) -> bool:
    """Return whether a buffer is worth copying before every pass."""
    return "float" in str(buffer.dtype) or not buffer.ndim or size_of(buffer) <= _LARGEST_MASK

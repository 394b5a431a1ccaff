"""Running code on the real model, and then undoing what it did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from amp.frontends.protocol import frontend_of
from amp.steps.inventory import Holders, Inventory
from amp.steps.state import Snapshot, all_tensors, on_new_modules, smallest


class Sandbox:
    """The state that a model and its loss function reach, which each run in it leaves as it was."""

    def __init__(self, model: Any, loose: list[Any], weights: list[Any]) -> None:
        """`loose` leads to more state, as the loss function does.

        `weights` are restored however large they are."""
        self._inventory = Inventory([model], loose)
        own = set(map(id, weights))
        others = smallest(each for each in all_tensors(self._inventory) if id(each) not in own)
        self._values = Snapshot()  # taken once, since every run ends with these values again
        self._values.add(Holders(), Holders(), [*weights, *others], [], is_large=True)

    @contextmanager
    def isolated(self, batch: Any, optimizer: Any = None) -> Iterator[list[Any]]:
        """Run the block with no gradients and on one rank, and undo it. Yields the generators in reach.

        The optimizer's state is restored however large it is."""
        main, snapshot = self._inventory, Snapshot()
        of_batch = Inventory([batch], known=main.modules)
        with ExitStack() as undos:
            undos.callback(snapshot.restore)
            undos.callback(self._values.restore, random_state=False)

            def isolate(inventory: Inventory) -> None:
                loose = (
                    each for each in inventory.loose_tensors.values() if getattr(each, "requires_grad", 0)
                )
                for tensor in (*inventory.owned_tensors.values(), *loose):
                    undos.callback(frontend_of(tensor).isolate(tensor))
                for frontend, module in inventory.modules.values():
                    undos.enter_context(frontend.isolate_module(module))

            def enter(inventory: Inventory) -> None:
                snapshot.add_all(inventory)
                isolate(inventory)

            snapshot.add(main.owned, main.loose, [], main.generators)
            if optimizer is not None:
                own = Inventory([optimizer])
                tensors = [each for each in all_tensors(own) if id(each) not in main.owned_tensors]
                snapshot.add(own.owned, own.loose, tensors, own.generators, is_large=True)
            enter(of_batch)
            isolate(main)
            with on_new_modules([*main.modules, *of_batch.modules], enter):
                yield [*main.generators, *of_batch.generators]

    @contextmanager
    def restoring(self, batch: Any) -> Iterator[None]:
        """Inside `isolated`, undo what the block does to a batch that will be used again."""
        snapshot = Snapshot()
        snapshot.add_all(Inventory([batch], known=self._inventory.modules))
        yield
        snapshot.restore(random_state=False)

"""Which model a module belongs to. A script names none, and may call a model's parts by themselves.

Paths start from that model, so an entry means the same in `generate()`, in training and in `amp.apply`.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from amp.frontends.protocol import frontend_of
from amp.scripts.hooks import Hooks
from amp.support.blocks import Undos


class Models:
    """Follows the modules that the script builds, copies and loads. It keeps none of them alive."""

    def __init__(self, hooks: Hooks, undos: Undos) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakValueDictionary[int, Any] | None = None  # by the id of each part
        hooks.follow_children(self._note, undos)

    def _note(self, module: Any) -> None:
        self._known[id(module)] = module
        self._owners = None

    def _find_owners(self) -> weakref.WeakValueDictionary[int, Any]:
        if (owners := self._owners) is None:
            known = [each for each in list(self._known.values()) if not is_criterion(each)]
            inner = {id(child) for each in known for child in each.children()}
            trees = [list(each.modules()) for each in reversed(known) if id(each) not in inner]
            owners = weakref.WeakValueDictionary(
                {id(x): tree[0] for tree in sorted(trees, key=len) for x in tree}
            )
            self._owners = owners
        return owners

    def owner(self, module: Any) -> Any:
        """Return the largest module that holds this one, or else the module itself."""
        if (found := self._find_owners().get(id(module))) is None:
            found = self._known[id(module)] = self._find_owners()[id(module)] = module
        return found

    def behind(self, module: Any) -> list[Any]:
        """Return the models that a call of the module may run. A loss module follows those it holds."""
        owner = self.owner(module)
        held = filter(has_weights, owner.children()) if is_criterion(owner) else ()
        return [*(each for child in held for each in self.behind(child)), owner]

    def with_weights(self) -> list[Any]:
        """Return the models that have parameters."""
        owners = {id(each): each for each in list(self._find_owners().values())}
        return list(filter(has_weights, owners.values()))


def is_criterion(module: Any) -> bool:
    """Return True for a loss module. One may hold the model, as in sentence-transformers, but is none."""
    return type(module).__name__.endswith("Loss")


def has_weights(module: Any) -> bool:
    return next(iter(module.parameters()), None) is not None


def class_name(model: Any) -> str:
    return type(frontend_of(model).unwrap(model)).__name__


def side_by_side(hooks: Hooks, models: Iterable[Any], weights: Iterable[Any] = ()) -> Any:
    """Return a script's models and loose weights as one module. Each model's paths stay its own."""
    members: dict[str, Any] = {}
    for model in sorted(models, key=is_criterion):  # a module's first path holds
        name = class_name(model)
        members[f"{name}#{len(members) + 1}" if name in members else name] = model
    whole = hooks.frontend.container(members)
    hooks.add_weights(whole, {f"tensor#{at}": each for at, each in enumerate(weights, 1)})
    vars(whole)["named_children"] = functools.partial(iter, [("", each) for each in members.values()])
    return whole

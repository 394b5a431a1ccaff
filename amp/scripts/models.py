"""Which model a module belongs to. A script names none, and may call a model's parts by themselves.

Paths start from that model, so an entry means the same in `generate()`, in training and in `amp.apply`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from amp.frontends.protocol import pytorch
from amp.frontends.torch import private
from amp.support.blocks import Undos
from amp.support.patches import patch


class Models:
    """Follows the modules that the script builds, copies and loads. It keeps none of them alive."""

    def __init__(self, undos: Undos) -> None:
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._owners: weakref.WeakValueDictionary[int, nn.Module] | None = None  # by the id of each part
        set_state = nn.Module.__setstate__

        def restore(module: nn.Module, state: Any) -> None:
            set_state(module, state)  # type: ignore[no-untyped-call]
            if private.children_of(module):
                self._note(module)

        patch(undos, nn.Module, "__setstate__", restore)
        undos.append(nn.modules.module.register_module_module_registration_hook(self._note).remove)

    def _note(self, module: nn.Module, *_: object) -> None:
        if not is_dynamo_compiling():
            self._known[id(module)] = module
            self._owners = None

    def _find_owners(self) -> weakref.WeakValueDictionary[int, nn.Module]:
        if (owners := self._owners) is None:
            known = [each for each in list(self._known.values()) if not is_criterion(each)]
            inner = {id(child) for each in known for child in each.children()}
            trees = [list(each.modules()) for each in reversed(known) if id(each) not in inner]
            owners = weakref.WeakValueDictionary(
                {id(x): tree[0] for tree in sorted(trees, key=len) for x in tree}
            )
            self._owners = owners
        return owners

    def owner(self, module: nn.Module) -> nn.Module:
        """Return the largest module that holds this one, or else the module itself."""
        if (found := self._find_owners().get(id(module))) is None:
            found = self._known[id(module)] = self._find_owners()[id(module)] = module
        return found

    def behind(self, module: nn.Module) -> list[nn.Module]:
        """Return the models that a call of the module may run. A loss module follows those it holds."""
        owner = self.owner(module)
        held = filter(has_weights, owner.children()) if is_criterion(owner) else ()
        return [*(each for child in held for each in self.behind(child)), owner]

    def with_weights(self) -> list[nn.Module]:
        """Return the models that have parameters."""
        owners = {id(each): each for each in list(self._find_owners().values())}
        return list(filter(has_weights, owners.values()))


def is_criterion(module: nn.Module) -> bool:
    """Return True for a loss module. One may hold the model, as in sentence-transformers, but is none."""
    return type(module).__name__.endswith("Loss")


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def class_name(model: nn.Module) -> str:
    return type(pytorch().unwrap(model)).__name__


class SideBySide(nn.Module):
    """A script's models and loose weights as one module. Each model's paths stay its own, with no prefix."""

    def __init__(self, models: Iterable[nn.Module], weights: Iterable[Tensor] = ()) -> None:
        super().__init__()
        members = private.children_of(self)
        for model in sorted(models, key=is_criterion):  # a module's first path holds
            name = class_name(model)
            members[f"{name}#{len(members) + 1}" if name in members else name] = model
        private.parameters_of(self).update({f"tensor#{at}": each for at, each in enumerate(weights, 1)})

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return (("", model) for model in private.children_of(self).values())

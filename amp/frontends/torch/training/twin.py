"""A shallow copy of an optimizer that holds fp32 values in place of its 16-bit parameters.

Any optimizer's own code runs on the twin. The real one is never rearranged, so a step that is cut short at
any point leaves it whole.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

STEP = "_amp_step"  # the attribute in which a twin knows the step that it serves


def _translated(value: Any, replacements: Mapping[int, Tensor]) -> Any:
    """Optimizers keep their parameters in lists, and as the keys of dicts."""
    if type(value) in (list, tuple) and any(id(item) in replacements for item in value):
        return type(value)(replacements.get(id(item), item) for item in value)
    if isinstance(value, dict) and any(id(key) in replacements for key in value):
        translated = copy.copy(value)
        translated.clear()
        translated.update({replacements.get(id(key), key): item for key, item in value.items()})
        return translated
    return value


def _copy_entries(source: dict[Any, Any], target: dict[Any, Any], but: str = "") -> None:
    target.update({key: value for key, value in source.items() if not (isinstance(key, str) and key == but)})
    for key in target.keys() - source.keys():
        del target[key]


class Twin:
    def __init__(self, real: Optimizer, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """`pairs` has each 16-bit parameter with the tensor that stands in for it."""
        self.real = real
        self.pairs = pairs
        self.optimizer: Optimizer = object.__new__(type(real))
        forth = {id(parameter): exact for parameter, exact in pairs}
        attributes = {name: self._rebound(_translated(value, forth)) for name, value in vars(real).items()}
        # A new dict, so that a parameter's first state appears whole or not at all.
        attributes["state"] = copy.copy(_translated(real.state, forth))
        attributes["param_groups"] = [
            {**group, "params": _translated(group["params"], forth)} for group in real.param_groups
        ]
        vars(self.optimizer).update(attributes)
        self._given = attributes

    def _rebound(self, value: Any) -> Any:
        if isinstance(value, types.MethodType) and value.__self__ is self.real:
            return types.MethodType(value.__func__, self.optimizer)
        return value

    def read_settings(self) -> None:
        for own, real in zip(self.optimizer.param_groups, self.real.param_groups, strict=False):
            _copy_entries(real, own, but="params")

    def write_back(self) -> None:
        """Give the real optimizer what the twin has learnt: state, settings and any new attribute."""
        back = {id(exact): parameter for parameter, exact in self.pairs}
        _copy_entries(_translated(self.optimizer.state, back), self.real.state)
        for own, real in zip(self.optimizer.param_groups, self.real.param_groups, strict=False):
            _copy_entries(own, real, but="params")
        for name, value in vars(self.optimizer).items():
            is_new = name not in self._given or value is not self._given[name]
            if name not in ("state", "param_groups", STEP) and (is_new or isinstance(value, dict)):
                vars(self.real)[name] = _translated(value, back)

"""Checkpoints whose optimizers hold the master weights. Any model loads them in place of their roundings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from amp.checkpoint.fit import names_by_parameter
from amp.frontends.masters import IN_TABLE, rounds_to, split_masters
from amp.frontends.protocol import find_frontend, same_values, stored_array
from amp.support.dtypes import CASTABLE, NDArray
from amp.support.nests import children


def in_table_layout(state: Any) -> Any:
    """The layout that every optimizer takes, also one of PyTorch's that has no use for masters."""
    if not _is_optimizer_state(state):
        return state
    rest, masters = split_masters(state)
    return {**rest, IN_TABLE: masters} if masters else rest


def _is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value and "state" in value


def _entries(nest: Any) -> Iterator[Any]:
    """Each optimizer's state dict whole, and every other value of the nest."""
    if isinstance(nest, list | tuple | Mapping) and not _is_optimizer_state(nest):
        for item in children(nest).values():
            yield from _entries(item)
    else:
        yield nest


def _floats(value: Any) -> NDArray | None:
    frontend = find_frontend(value)
    return frontend.to_numpy(value) if frontend and frontend.dtype(value) in CASTABLE else None


def pair_with_weights(saved: Any) -> dict[int, Any]:
    """Each master of the file's optimizers by the id of its weight, for a file whose model holds roundings.

    An optimizer has no names, so a master belongs to the first weight left that equals or rounds it."""
    entries = list(_entries(saved))
    states = filter(_is_optimizer_state, entries)
    unpaired = {id(each): each for state in states for each in split_masters(state)[1].values()}
    weights = [(id(each), array) for each in entries if unpaired and (array := _floats(each)) is not None]
    pairs: dict[int, Any] = {}
    for matches in (np.array_equal, rounds_to):
        for master in list(unpaired.values()):
            values = stored_array(master, "a master weight")
            for key, array in weights:
                if key not in pairs and matches(values, array):
                    pairs[key] = unpaired.pop(id(master))
                    break
    return pairs


def with_masters(model: Any, state: Any, pairs: Mapping[int, Any]) -> Any:
    """A model's saved state with the paired masters in it. Tied weights share one."""
    if not pairs or not isinstance(state, Mapping):
        return state
    exact = dict(state)
    for names in names_by_parameter(model):
        tied = [name for name in names if name in state]
        weight = next((state[name] for name in tied if id(state[name]) in pairs), None)
        if weight is not None:
            exact.update({name: pairs[id(weight)] for name in tied if same_values(state[name], weight)})
    return exact

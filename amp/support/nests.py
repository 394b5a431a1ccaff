"""Nests: lists, tuples and mappings of values, to any depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

_SEQUENCES = (list, tuple, ValuesView, Iterator)


def leaves(nest: Any) -> Iterator[Any]:
    """Every value of the nest but None. Iterators such as `model.parameters()` count as lists."""
    if isinstance(nest, _SEQUENCES):
        for item in nest:
            if type(item) is np.ndarray:  # asking the abstract classes takes longer than a small kernel
                yield item
            else:
                yield from leaves(item)
    elif isinstance(nest, Mapping):
        yield from leaves(nest.values())
    elif nest is not None:
        yield nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest of the same form, with `function` applied to every value but None."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    if isinstance(nest, tuple):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else tuple(items)
    if isinstance(nest, _SEQUENCES):
        return [map_leaves(function, item) for item in nest]
    return None if nest is None else function(nest)

"""Nests: lists, tuples and mappings of values, to any depth."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np

_SEQUENCES = (list, tuple, ValuesView, Iterator)


def dotted(path: str, key: object) -> str:
    """Return the path of what lies under `key`. The root's path is empty."""
    return f"{path}.{key}" if path else str(key)


def children(nest: Any) -> Mapping[Any, Any]:
    """Return what a list, tuple or mapping holds, by index or key. Anything else holds nothing."""
    if isinstance(nest, list | tuple):
        return dict(enumerate(nest))
    return nest if isinstance(nest, Mapping) else {}


def as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return inputs as `(args, kwargs)`: a mapping is keywords, and a list or tuple positional."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}


def leaves(nest: Any) -> Iterator[Any]:
    """Yield every value of the nest but None. Iterators such as `model.parameters()` count as lists."""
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
    """Return a nest of the same form, with `function` applied to every value but None."""
    return map_with_paths(lambda _, leaf: function(leaf), nest)


def map_with_paths(
    function: Callable[[str, Any], Any],
    nest: Any,
    path: str = "",
    *,
    by_field: bool = True,
    consumes: bool = True,
) -> Any:
    """Like `map_leaves`, but `function` first gets the value's dotted key path, such as `blocks.3.w`.

    Without `by_field`, the items of a named tuple are numbered as those of any tuple are. Without
    `consumes`, an iterator is a value."""
    if not isinstance(nest, (Mapping, *_SEQUENCES)) or (not consumes and isinstance(nest, Iterator)):
        return None if nest is None else function(path, nest)

    def below(key: Any, item: Any) -> Any:
        return map_with_paths(function, item, dotted(path, key), by_field=by_field, consumes=consumes)

    if isinstance(nest, Mapping):
        mapped = copy.copy(nest) if isinstance(nest, dict | UserDict) else {}  # which keeps a subclass
        for key, item in nest.items():
            mapped[key] = below(key, item)
        return mapped
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return type(nest)(*map(below, nest._fields if by_field else range(len(nest)), nest))
    items = [below(place, item) for place, item in enumerate(nest)]
    return tuple(items) if isinstance(nest, tuple) else items

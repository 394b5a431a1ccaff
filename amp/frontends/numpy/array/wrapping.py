"""`asarray`, which wraps a NumPy program's weights so that they follow the policy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from amp.frontends.numpy.array.ndarray import Array
from amp.frontends.numpy.marked import mark, unmarked
from amp.frontends.paths import KeyPath
from amp.support.dtypes import CASTABLE, FLOAT32, FLOAT64, FLOATS
from amp.support.nests import leaves, map_leaves, map_with_paths
from amp.support.warnings import InputWarning, warn


def _wrap_leaf(leaf: Any) -> Any:
    """Return a float array as an `Array`, and any other leaf as it is. Raise for a tensor or a module."""
    if not isinstance(leaf, np.ndarray):
        if hasattr(leaf, "requires_grad") or hasattr(leaf, "named_modules"):
            raise TypeError(
                f"asarray takes NumPy arrays, not a {type(leaf).__name__}; tensors and modules of amp, "
                "PyTorch and Paddle follow auto_cast as they are"
            )
        return leaf
    if leaf.dtype.kind != "f" and leaf.dtype not in FLOATS:
        return leaf
    if isinstance(leaf, np.matrix | np.ma.MaskedArray):
        raise TypeError(
            f"an amp.Array would not keep the meanings of a {type(leaf).__name__}; pass np.asarray() of it"
        )
    if isinstance(leaf, Array) and leaf.dtype in CASTABLE:
        return leaf
    plain = np.asarray(unmarked(leaf))
    native = leaf.dtype.newbyteorder("=")
    return mark(plain.astype(native if native in CASTABLE else FLOAT32, copy=False))


def _copies_of_overlapping(arrays: list[Any]) -> dict[int, Any]:
    """Return fp32 copies, by id, of the float64 arrays that overlap, such as `W` and `W.T`.

    The copies overlap in the same way."""
    groups: list[list[Any]] = []
    end = 0
    for array in sorted((each for each in arrays if each.flags.aligned), key=byte_bounds):
        if not groups or byte_bounds(array)[0] >= end:
            groups.append([])
        groups[-1].append(array)
        end = max(end, byte_bounds(array)[1])
    copies = {}
    for group in (each for each in groups if len(each) > 1):
        start = byte_bounds(group[0])[0]
        memory = np.empty((max(byte_bounds(each)[1] for each in group) - start) // 8, FLOAT32)
        for each in group:
            layout = (each.ctypes.data - start) // 2, [step // 2 for step in each.strides]
            copies[id(each)] = np.ndarray(each.shape, FLOAT32, memory, *layout)
            copies[id(each)][...] = unmarked(each)
    return copies


def asarray(nest: Any) -> Any:
    """Return the nest with each float array as an `Array`: in fp32 if it was float64, and else with no copy.

    Other leaves stay as they are. Each `Array` takes its key path in the nest as its name, which events and
    scoped entries use. Numbers alone, in lists or not, become one fp32 `Array`.
    """
    if isinstance(nest, list | tuple | int | float | np.number) and _holds_only_numbers(nest):
        return mark(np.array(nest, FLOAT32))
    nest = map_leaves(lambda leaf: leaf, nest)  # an iterator can be read only once
    plain = (each for each in leaves(nest) if type(unmarked(each)) is np.ndarray)
    tied = _copies_of_overlapping([each for each in plain if each.dtype == FLOAT64])
    seen: dict[int, tuple[Any, Any, str]] = {}  # tied weights stay one array, under their first name

    def wrap(path: str, leaf: Any) -> Any:
        if id(leaf) not in seen:
            seen[id(leaf)] = leaf, _wrap_leaf(tied.get(id(leaf), leaf)), path
        return seen[id(leaf)][1]

    result = map_with_paths(wrap, nest)
    arrays = [(array, path) for _, array, path in seen.values() if isinstance(array, Array)]
    if not arrays and seen:
        if not any(isinstance(leaf, np.ndarray) for leaf, _, _ in seen.values()):
            raise TypeError(
                f"asarray found no array in this {type(nest).__name__}; pass an array, or a dict, list or "
                "tuple of them, such as vars(model)"
            )
        warn(
            "asarray found no float array, so it wrapped nothing; convert with .astype(np.float32) first",
            InputWarning,
        )
    for array, path in arrays:
        if path:
            array.key_path = KeyPath(path, array.shape)
    return result


def _holds_only_numbers(nest: Any) -> bool:
    if isinstance(nest, list | tuple):
        return bool(nest) and all(map(_holds_only_numbers, nest))
    return isinstance(nest, int | float | np.integer | np.floating)

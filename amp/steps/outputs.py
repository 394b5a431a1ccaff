"""What an inference step returns, as named arrays that can be compared."""

from __future__ import annotations

import dataclasses
import math
import re
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from amp import kernels
from amp.debugging import values
from amp.frontends.events import no_interception
from amp.frontends.protocol import by_frontend, find_frontend
from amp.steps.protocol import Backward, Outcome
from amp.support.dtypes import FLOAT32, FLOATS, LOW, NDArray
from amp.support.nests import map_with_paths

_LOGIT_NAMES = ("logits", "scores")
_MOST_CHANNELS = 4  # an array with a last axis this short, and two more, is taken for an image
_SAMPLES = (np.uint8, np.int8, np.int16, np.uint16)  # with many levels, these are pixels or sound, not labels
_FEWEST_LEVELS = 64
_POSITIONS = re.compile(r"(^|\.)\d+(\.\d+)*$")

Outputs = list[tuple[str, NDArray]]  # copies of the leaves of a nest, with their key paths


def is_float(value: Any) -> bool:
    """Return whether the value is an array or a tensor of floats."""
    return hasattr(value, "shape") and "float" in str(getattr(value, "dtype", ""))


def _is_image(value: Any) -> bool:
    """Return whether the value is no array, but shows itself to NumPy as one, as Pillow's images do."""
    return hasattr(type(value), "__array_interface__") and not hasattr(value, "dtype")


def _attributes(value: Any) -> dict[str, Any]:
    """Return what an object holds, if it is a record of results: no tensor, module, function or cache."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    is_machinery = callable(value) or isinstance(value, ModuleType | Enum) or "Cache" in type(value).__name__
    is_array = hasattr(value, "dtype") or _is_image(value)
    return {} if is_machinery or is_array else dict(getattr(value, "__dict__", {}))


def leaves_with_paths(nest: Any, *, consumes: bool = False) -> list[tuple[str, Any]]:
    """Return each leaf with its key path, looking into dataclasses and plain objects too.

    An iterator is a leaf, unless it may be consumed."""
    found, opened = [], {}

    def note(path: str, leaf: Any) -> None:
        if not (attributes := _attributes(leaf)):
            found.append((path, leaf))
        elif id(leaf) not in opened:
            opened[id(leaf)] = leaf
            map_with_paths(note, attributes, path, consumes=consumes)

    map_with_paths(note, nest, consumes=consumes)
    return found


@no_interception
def is_broken(nest: Any) -> bool:
    """Return whether a nest holds NaN or +inf, or a scalar that is not finite. A mask's -inf is no fault."""
    floats = [each for _, each in leaves_with_paths(nest) if is_float(each) and find_frontend(each)]
    if all(frontend.all_finite(group) for frontend, group in by_frontend(floats).items()):
        return False
    arrays = (array for array in map(values_of, floats) if array is not None)
    return not all(np.all(each < math.inf if each.ndim else np.isfinite(each)) for each in arrays)


def values_of(leaf: Any) -> NDArray | None:
    """Return a copy of a leaf's values, with floats in at least fp32, or None if it holds none."""
    if isinstance(leaf, str):
        return np.array(leaf.split(), object)
    if isinstance(leaf, int | float):
        return np.array(leaf)
    if _is_image(leaf):
        return np.array(leaf, FLOAT32)  # pixels are values, however few their levels
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSU":
        return leaf.astype(str).astype(object)
    if getattr(leaf, "is_nested", False):
        return np.concatenate([np.ravel(values_of(each)) for each in leaf.unbind()])  # type: ignore[arg-type]
    if not hasattr(leaf, "shape") or (frontend := find_frontend(leaf)) is None:
        return None
    array = frontend.values(leaf) if is_float(leaf) else np.asarray(frontend.to_numpy(leaf))
    if not values.is_on_host(array):
        return values.copy(array, FLOAT32 if array.dtype in LOW else array.dtype)
    array = np.asarray(array)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return np.array(kernels.cast(array, FLOAT32) if array.dtype in LOW else array)


def collect(nest: Any) -> Outputs:
    """Copy the leaves of a nest. The numbers of one list, as `tolist()` gives them, become one array."""
    found: Outputs = []
    numbers: dict[tuple[str, bool], list[NDArray]] = {}
    for path, leaf in leaves_with_paths(nest, consumes=True):
        if (array := values_of(leaf)) is None:
            continue
        if array.dtype in _SAMPLES and array.size and int(array.max()) - int(array.min()) >= _FEWEST_LEVELS:
            # The middle of each level, since large whole numbers among floats are judged as ids.
            array = array.astype(FLOAT32) + (0.5 if array.itemsize > 1 else 0.0)
        if array.ndim or not _POSITIONS.search(path):
            found.append((path, array))
        else:
            numbers.setdefault((_POSITIONS.sub("", path), array.dtype in FLOATS), []).append(array)
    return found + [(path, np.stack(arrays)) for (path, _), arrays in numbers.items()]


def require_some(found: Outputs, returned: Any) -> None:
    """Raise if a function returned nothing that can be compared."""
    if not found:
        raise TypeError(
            f"the function returned {type(returned).__name__}, with nothing to compare; return tensors, "
            "numbers or text, alone or in any nest of dicts, lists, tuples and dataclasses"
        )


def has_rows(array: NDArray) -> bool:
    """Return whether an array is shaped as logits are, with a row of classes for each position."""
    return array.ndim in (2, 3) and array.shape[-1] > (1 if array.ndim == 2 else _MOST_CHANNELS)


def as_outcome(outputs: Outputs) -> Outcome:
    """Return the outcome of a run that gave these outputs."""
    floats = {at: (_POSITIONS.sub("", path), x) for at, (path, x) in enumerate(outputs) if x.dtype in FLOATS}
    with_rows = {at: name for at, (name, array) in floats.items() if has_rows(array)}
    logits = [at for at, name in with_rows.items() if name.endswith(_LOGIT_NAMES)]
    maybe_logits = logits if any(name for name, _ in floats.values()) else list(with_rows)[:1]
    # The -inf of a mask is no fault. Where fp32 has none, the distance is infinite.
    finite = all(bool(np.all(array < math.inf)) for _, array in floats.values())
    return Outcome(
        math.nan,
        [array for _, array in outputs],
        Backward.INFERENCE,
        finite,
        names=[path for path, _ in outputs],
        logits=logits,
        maybe_logits=maybe_logits,
    )

"""What an inference step returns, as arrays that can be compared."""

from __future__ import annotations

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.protocol import find_frontend
from amp.steps.protocol import Backward, Outcome, Results
from amp.support.dtypes import FLOAT32, FLOATS, LOW, NDArray
from amp.support.nests import map_with_paths

_LOGIT_NAMES = ("logits", "scores")


@dataclasses.dataclass
class Outputs:
    """Copies of the leaves of a nest."""

    floats: list[NDArray] = dataclasses.field(default_factory=list)
    tokens: list[NDArray] = dataclasses.field(default_factory=list)  # integers, flags and words
    logits: list[int] = dataclasses.field(default_factory=list)  # positions among the floats

    @property
    def results(self) -> Results:
        """Return the floats, or the tokens if there are no floats."""
        return [*(self.floats or self.tokens)]


def is_float(value: Any) -> bool:
    """Return whether the value is an array or a tensor of floats."""
    return hasattr(value, "shape") and "float" in str(getattr(value, "dtype", ""))


def _named_leaves(nest: Any) -> list[tuple[str, Any]]:
    """Return each leaf with the innermost key or field that leads to it, looking into dataclasses too."""
    found = []

    def note(path: str, leaf: Any) -> None:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            map_with_paths(note, {each.name: getattr(leaf, each.name) for each in dataclasses.fields(leaf)})
        elif isinstance(leaf, SimpleNamespace):
            map_with_paths(note, vars(leaf))
        else:
            found.append((next((key for key in reversed(path.split(".")) if not key.isdigit()), ""), leaf))

    map_with_paths(note, nest)
    return found


def values_of(leaf: Any) -> NDArray | None:
    """Return a copy of a leaf's values, with floats in at least fp32, or None if it holds none."""
    if isinstance(leaf, str):
        return np.array(leaf.split(), object)
    if isinstance(leaf, int | float):
        return np.array(leaf)
    if not hasattr(leaf, "shape") or (frontend := find_frontend(leaf)) is None:
        return None
    array = np.asarray(frontend.to_numpy(leaf))
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], -1)
    return np.array(kernels.cast(array, FLOAT32) if array.dtype in LOW else array)


def collect(nest: Any) -> Outputs:
    """Copy the leaves of a nest, and mark the logits: those named so, or else the first floats with rows."""
    outputs, has_names = Outputs(), False
    for name, leaf in _named_leaves(nest):
        if (array := values_of(leaf)) is None:
            continue
        if array.dtype not in FLOATS:
            outputs.tokens.append(array)
            continue
        has_names |= bool(name)
        is_first = not has_names and not outputs.logits
        if array.ndim > 1 and array.shape[-1] > 1 and (is_first or name.endswith(_LOGIT_NAMES)):
            outputs.logits.append(len(outputs.floats))
        outputs.floats.append(array)
    return outputs


def require_some(found: Outputs, returned: Any) -> None:
    """Raise if a function returned nothing that can be compared."""
    if not found.results:
        raise TypeError(
            f"the function returned {type(returned).__name__}, with nothing to compare; return tensors, "
            "numbers or text, alone or in any nest of dicts, lists, tuples and dataclasses"
        )


def as_outcome(outputs: Outputs) -> Outcome:
    """Return the outcome of a run that gave these outputs. Logits may hold the -inf of a banned token."""
    finite = all(
        bool(np.all(array < math.inf) if position in outputs.logits else np.isfinite(array).all())
        for position, array in enumerate(outputs.floats)
    )
    return Outcome(math.nan, outputs.results, Backward.INFERENCE, finite, logits=outputs.logits)

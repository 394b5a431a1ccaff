"""What an inference step returns, and how far it is from what fp32 returns."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.protocol import find_frontend
from amp.support.dtypes import FLOAT16, FLOAT32, FLOATS, LARGEST, LOW, NDArray
from amp.tuning.replay.comparison import Agreement, Distance
from amp.tuning.replay.subject import Results, relative_error

_LOGIT_NAMES = ("logits", "scores")
_MASKED = -LARGEST[FLOAT16]  # a mask's fill is its dtype's lowest value, or -inf


@dataclasses.dataclass
class Outputs:
    """Copies of the leaves of a nest."""

    floats: list[NDArray] = dataclasses.field(default_factory=list)
    tokens: list[NDArray] = dataclasses.field(default_factory=list)  # integers, flags and words
    logits: list[int] = dataclasses.field(default_factory=list)  # positions among the floats

    @property
    def results(self) -> Results:
        """Tokens count only where there is nothing finer to go by."""
        return [*(self.floats or self.tokens)]


def _named_leaves(nest: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with the innermost key or field that leads to it."""
    if dataclasses.is_dataclass(nest) and not isinstance(nest, Mapping | type):
        nest = {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    elif isinstance(nest, tuple) and hasattr(nest, "_fields"):
        nest = dict(zip(nest._fields, nest, strict=True))
    elif type(nest).__name__ == "SimpleNamespace":
        nest = vars(nest)
    if isinstance(nest, Mapping):
        for key, item in nest.items():
            yield from _named_leaves(item, str(key))
    elif isinstance(nest, list | tuple | Iterator):
        for item in nest:
            yield from _named_leaves(item, name)
    else:
        yield name, nest


def values_of(leaf: Any) -> NDArray | None:
    """A copy, at least fp32 if it is a float. None for what holds no values to compare, such as a cache."""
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
    """Logits are what is named so. Where nothing has a name, they are the first floats with rows."""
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


def is_sound(outputs: Outputs) -> bool:
    """Logits may hold the -inf of a token that is ruled out."""
    return all(
        bool(np.all(array < math.inf) if position in outputs.logits else np.isfinite(array).all())
        for position, array in enumerate(outputs.floats)
    )


def _without_masks(found: NDArray, exact: NDArray) -> tuple[NDArray, NDArray]:
    if not exact.size or exact.min() > _MASKED:
        return found, exact
    is_other_fill = (found == _MASKED) | ((exact <= -1e9) & (found <= _MASKED))
    masked = (exact <= _MASKED) & ((found == exact) | is_other_fill)
    return np.where(masked, 0, found), np.where(masked, 0, exact)


def _token_agreement(found: list[NDArray], exact: list[NDArray]) -> Agreement:
    same = positions = 0
    for ours, theirs in itertools.zip_longest(found, exact, fillvalue=np.zeros(0)):
        if ours.ndim == theirs.ndim:  # one generation may have stopped before the other
            common = tuple(map(slice, map(min, ours.shape, theirs.shape)))
            same += int(np.sum(ours[common] == theirs[common]))
        positions += max(ours.size, theirs.size)
    return Agreement(same, positions)


def distance(results: Results, expected: Results, logits: list[int]) -> Distance:
    found, exact = ([each for each in arrays if each is not None] for arrays in (results, expected))
    if exact[0].dtype not in FLOATS:
        same, positions = agreement = _token_agreement(found, exact)
        return Distance(1 - same / positions if positions else 0.0, agreement)
    if [each.shape for each in found] != [each.shape for each in exact]:
        return Distance(1.0 if all(np.all(each < math.inf) for each in found) else math.inf)
    same = positions = 0
    for ours, theirs in ((found[position], exact[position]) for position in logits):
        agrees = (ours.argmax(-1) == theirs.argmax(-1)) & ~np.isnan(ours.max(-1))
        same += int(agrees.sum())
        positions += agrees.size
    pairs = list(map(_without_masks, found, exact))
    error = relative_error([pair[0] for pair in pairs], [pair[1] for pair in pairs], 1.0)
    return Distance(error, Agreement(same, positions))

"""How far the results of one run are from those of the fp32 run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from amp import kernels
from amp.steps.protocol import Backward, Outcome, Results
from amp.support.dtypes import FLOAT16, FLOAT32, FLOATS, LARGEST, NDArray

_CHUNK = 1 << 16
_MASKED = -LARGEST[FLOAT16]  # a mask's fill is its dtype's lowest value, or -inf


class Agreement(NamedTuple):
    """How many of the positions that have logits pick the token that fp32 picks."""

    same: int = 0
    positions: int = 0


class Distance(NamedTuple):
    """How far a step's results are from the reference's."""

    error: float  # relative L2; inf if they are not finite
    agreement: Agreement = Agreement()


def distance(found: Outcome, exact: Outcome, factor: float = 1.0) -> Distance:
    """Return the distance between two outcomes of a batch, of which the first bears a loss scale's factor."""
    if exact.backward is Backward.INFERENCE:
        return _of_outputs(found.results, exact.results, exact.logits)
    return Distance(math.inf if found.found_inf else relative_error(found.results, exact.results, factor))


def relative_error(scaled: Results, exact: Results, scale: float) -> float:
    """Return the relative L2 error over all arrays, in pieces that stay in the cache."""
    difference = norm = 0.0
    for found, wanted in zip(scaled, exact, strict=True):
        if found is None and wanted is None:
            continue
        ours = (np.zeros_like(wanted) if found is None else found).reshape(-1)
        theirs = (np.zeros_like(ours, FLOAT32) if wanted is None else wanted).reshape(-1)
        for start in range(0, ours.size, _CHUNK):
            piece = ours[start : start + _CHUNK]
            target = theirs[start : start + _CHUNK]
            with np.errstate(all="ignore"):
                gap = kernels.cast(piece, target.dtype) * (1 / scale)
                gap -= target
                difference += squares(gap)
                norm += squares(target)
            if not math.isfinite(difference):
                return math.inf
    if not norm:
        return math.inf if difference else 0.0
    return math.sqrt(difference / norm)


def squares(values: NDArray) -> float:
    """Return the sum of the squares of a flat array."""
    total = float(np.einsum("i,i", values, values))  # not BLAS, whose threads would compete with the step's
    if 1e-25 < total < math.inf or not values.any():
        return total
    return float(np.square(values, dtype=np.float64).sum())  # the squares left fp32's range


def _without_masks(found: NDArray, exact: NDArray) -> tuple[NDArray, NDArray]:
    """Return both arrays with zeros where both hold a mask's fill."""
    if not exact.size or exact.min() > _MASKED:
        return found, exact
    is_other_fill = (found == _MASKED) | ((exact <= -1e9) & (found <= _MASKED))
    masked = (exact <= _MASKED) & ((found == exact) | is_other_fill)
    return np.where(masked, 0, found), np.where(masked, 0, exact)


def _token_agreement(found: list[NDArray], exact: list[NDArray]) -> Agreement:
    """Count the positions at which two runs gave the same tokens."""
    same = positions = 0
    for ours, theirs in itertools.zip_longest(found, exact, fillvalue=np.zeros(0)):
        if ours.ndim == theirs.ndim:  # one generation may have stopped before the other
            common = tuple(map(slice, map(min, ours.shape, theirs.shape)))
            same += int(np.sum(ours[common] == theirs[common]))
        positions += max(ours.size, theirs.size)
    return Agreement(same, positions)


def _of_outputs(results: Results, expected: Results, logits: Sequence[int]) -> Distance:
    """Return the distance between the outputs of two inference runs."""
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

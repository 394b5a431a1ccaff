"""How far the results of one run are from those of the fp32 run: as a whole, and each by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from amp import kernels
from amp.steps.protocol import Outcome
from amp.steps.training import ADAM_EPSILON
from amp.support.dtypes import FLOAT32, NDArray

_CHUNK = 1 << 16
_VANISHED = 0.1  # of a row's norm. Rounding moves a gradient, but does not shrink it
FEWEST_VALUES = 8  # fewer can come near zero by chance, so of such a row only its being zero counts
# Adam moves a weight with a smaller gradient by under a thousandth of its usual step, and SGD by less.
_NEGLIGIBLE = ADAM_EPSILON / 1000


class Agreement(NamedTuple):
    """How many of the positions that have logits pick the token that fp32 picks."""

    same: int = 0
    positions: int = 0


class Part(NamedTuple):
    """One thing that the user depends on.

    A `gradient` is one weight's, and `vanished` is the share of its rows that did. An `output` is one float
    array, less its offset. A `decision` is the ids, labels or flags of one array."""

    kind: Literal["whole", "gradient", "vanished", "output", "decision"]
    name: str = ""


class Gap(NamedTuple):
    """How far one part is from fp32's."""

    error: float  # relative L2, or else the share that differs or vanished
    decisions: int = 0  # how many the share is taken of
    trimmed: float | None = None  # an output's error without its worst values
    is_vector: bool = False  # whether a gradient is that of a bias, a gain or a scalar


WHOLE = Part("whole")


class Distance(NamedTuple):
    """How far a step's results are from the reference's."""

    error: float  # relative L2 over all of them; inf if they are not finite
    parts: Mapping[Part, Gap] = {}
    agreement: Agreement = Agreement()


def relative(difference: float, norm: float) -> float:
    """Return the relative L2 error from two sums of squares."""
    if not math.isfinite(difference) or (difference and not norm):
        return math.inf
    return math.sqrt(difference / norm) if difference else 0.0


def squares(values: NDArray) -> float:
    """Return the sum of the squares of a flat array."""
    return float(_row_squares(values.reshape(1, -1))[0])


def _row_squares(rows: NDArray) -> NDArray:
    """Return the sum of the squares of each row, in float64."""
    sums: NDArray = np.einsum("ij,ij->i", rows, rows)  # not BLAS, whose threads would compete with the step's
    if not 1e-25 < sums.max(initial=0) < math.inf and rows.any():  # the squares left fp32's range
        sums = np.square(rows, dtype=np.float64).sum(1)
    return sums.astype(np.float64)


def _as_rows(array: NDArray) -> NDArray:
    """Return a weight's gradient as a matrix, with a row for each output unit. A vector is one row."""
    lengths = [each for each in array.shape if each != 1]
    return array.reshape(lengths[0] if len(lengths) > 1 else 1, -1)


def _compare_rows(found: NDArray, exact: NDArray, scale: float) -> Iterator[NDArray]:
    """Yield, in pieces that stay in the cache, each row's squared error and norm, and whether it vanished."""
    count = max(1, _CHUNK // max(1, exact.shape[1]))
    least = _VANISHED**2 if exact.shape[1] >= FEWEST_VALUES else 0.0
    for start in range(0, len(exact), count):
        target = exact[start : start + count]
        gap = kernels.cast(found[start : start + count], target.dtype) * (1 / scale)
        gap -= target
        errors, norms = _row_squares(gap), _row_squares(target)
        vanished = (errors > norms / 2) & (norms > 0)
        if vanished.any():
            vanished &= _row_squares(gap + target) <= least * norms
        yield np.stack([errors, norms, vanished])


def of_gradients(found: Outcome, exact: Outcome, scale: float = 1.0) -> Distance:
    """Return the distance between two runs' gradients, or losses. The first bear the factor `scale`."""
    difference = norm = 0.0
    parts = {}
    names: Sequence[str | None] = exact.names or [*(None for _ in exact.results)]  # a loss has none
    for name, ours, theirs in zip(names, found.results, exact.results, strict=True):
        present = theirs if theirs is not None else ours
        if present is None or not present.size:
            continue
        rows = [_as_rows(np.zeros(present.shape, FLOAT32) if x is None else x) for x in (ours, theirs)]
        with np.errstate(all="ignore"):
            errors, norms, vanished = np.concatenate(list(_compare_rows(rows[0], rows[1], scale)), 1)
        difference, norm = difference + errors.sum(), norm + norms.sum()
        if found.found_inf or not math.isfinite(difference):
            return Distance(math.inf)
        sizes = np.sqrt(norms / rows[1].shape[1])
        if name is not None and sizes.max() > _NEGLIGIBLE:
            steps = sizes / (sizes + ADAM_EPSILON)  # as Adam would move each row
            is_vector = present.ndim < 2 or present.size == 1
            parts[Part("gradient", name)] = Gap(relative(errors.sum(), norms.sum()), is_vector=is_vector)
            parts[Part("vanished", name)] = Gap(float(steps @ vanished / steps.sum()), is_vector=is_vector)
    return Distance(relative(difference, norm), parts)

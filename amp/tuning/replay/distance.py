"""How far the results of one run are from those of the fp32 run: as a whole, and each by itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from amp.debugging.values import row_distances
from amp.steps.protocol import Outcome
from amp.steps.training import ADAM_EPSILON
from amp.support.dtypes import FLOAT32, NDArray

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
    length: int | None = None  # of the gradient of a bias, a gain or a scalar; None for that of a matrix
    step: float = 1.0  # the share of its usual step that Adam takes on a gradient of that size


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


def _as_rows(array: NDArray) -> NDArray:
    """Return a weight's gradient as a matrix, with a row for each output unit. A vector is one row."""
    lengths = [each for each in array.shape if each != 1]
    return array.reshape(lengths[0] if len(lengths) > 1 else 1, -1)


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
        errors, norms, kept = row_distances(rows[0], rows[1], 1 / scale)
        difference, norm = difference + errors.sum(), norm + norms.sum()
        if found.found_inf or not math.isfinite(difference):
            return Distance(math.inf)
        sizes = np.sqrt(norms / rows[1].shape[1])
        if name is not None and sizes.max() > _NEGLIGIBLE:
            vanished = kept <= (_VANISHED**2 * norms if rows[1].shape[1] >= FEWEST_VALUES else 0.0)
            steps = sizes / (sizes + ADAM_EPSILON)  # as Adam would move each row
            length = present.size if present.ndim < 2 or present.size == 1 else None
            error, step = relative(errors.sum(), norms.sum()), min(1.0, float(sizes.max()) / ADAM_EPSILON)
            parts[Part("gradient", name)] = Gap(error, length=length, step=step)
            parts[Part("vanished", name)] = Gap(float(steps @ vanished / steps.sum()), length=length)
    return Distance(relative(difference, norm), parts)

"""Telling weights that come straight from an initialiser."""

from __future__ import annotations

import math

import numpy as np

from amp.steps.training import Weights
from amp.support.dtypes import FLOAT64, NDArray

_CORNER = 256  # rows and columns of each matrix that are looked at
_MOST_MATRICES = 16


def _variance(values: NDArray) -> float:
    return float(np.square(values - values.mean()).mean())


def _looks_random(matrix: NDArray) -> bool:
    """Return whether the rows, and the columns, differ in size no more than independent draws would."""
    values = matrix[:_CORNER].reshape(min(len(matrix), _CORNER), -1)[:, :_CORNER].astype(FLOAT64)
    energies = np.square(values[values.any(1)])  # an embedding's padding row starts at zero
    if not energies.size or not (variance := _variance(energies)):
        return True
    for axis, (length, count) in enumerate((energies.shape, energies.shape[::-1])):
        dispersion = _variance(energies.mean(axis)) * length / variance  # near 1 for independent draws
        if dispersion > 1 + 4 * math.sqrt(2 / count):
            return False
    return True


def look_untrained(weights: Weights) -> bool:
    """Return whether most of the weight matrices look like independent random numbers."""
    matrices = [each for each in weights.values() if each.ndim > 1 and each.size]
    chosen = matrices[:: math.ceil(len(matrices) / _MOST_MATRICES) or 1]
    with np.errstate(all="ignore"):
        return 2 * sum(map(_looks_random, chosen)) > len(chosen)

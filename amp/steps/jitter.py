"""Noise in the weights of the size of one rounding, which shows how sensitive a model is."""

from __future__ import annotations

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.support.dtypes import FLOAT32, DType, NDArray

_PATTERN = 65_521  # a prime, so that the noise falls in line with no axis


class Jitter(NamedTuple):
    """Noise of the size of one rounding to `dtype`."""

    dtype: DType
    seed: int


@functools.cache
def _rounding_noise(jitter: Jitter) -> NDArray:
    # Over a binade, rounding to nearest has the spread of a uniform relative error of up to 3/8 of eps.
    bound = 0.375 * float(ml_dtypes.finfo(jitter.dtype).eps)
    return np.random.default_rng(jitter.seed).uniform(1 - bound, 1 + bound, _PATTERN).astype(FLOAT32)


def jittered(weight: NDArray, jitter: Jitter) -> NDArray:
    """Return the values times the noise. A true rounding would not move weights that 16 bits hold exactly."""
    moved: NDArray = np.resize(_rounding_noise(jitter), weight.shape).astype(weight.dtype, copy=False)
    moved *= weight
    return moved

"""Noise in the weights of the size of one rounding, which shows how sensitive a model is."""

from __future__ import annotations

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from amp.support.dtypes import FLOAT32, DType, NDArray

_PATTERN = 65_521  # a prime, so that the noise falls in line with no axis
# A bias that holds a large offset must not pass for sensitivity. So little only moves it off an exact kink.
_FOR_VECTORS = 1 / 256


class Jitter(NamedTuple):
    """Noise of the size of some roundings to `dtype`. A negative number gives the opposite noise."""

    dtype: DType
    seed: int
    roundings: int = 1


@functools.cache
def _rounding_noise(jitter: Jitter, factor: float) -> NDArray:
    # Over a binade, rounding to nearest has the spread of a uniform relative error of up to 3/8 of eps.
    bound = 0.375 * float(ml_dtypes.finfo(jitter.dtype).eps)
    noise = np.random.default_rng(jitter.seed).uniform(-bound, bound, _PATTERN)
    return (1 + factor * jitter.roundings * noise).astype(FLOAT32)


def jittered(weight: NDArray, jitter: Jitter) -> NDArray:
    """Return the values times the noise. A true rounding would not move weights that 16 bits hold exactly."""
    noise = _rounding_noise(jitter, 1.0 if weight.ndim > 1 else _FOR_VECTORS)
    moved: NDArray = np.resize(np.asarray(noise, like=weight), weight.shape)
    moved *= weight
    return moved.astype(weight.dtype, copy=False)

"""What may be a loss scale, for a policy and a scaler alike."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from amp.support.dtypes import FLOAT32, LARGEST

# The scale and its inverse are both applied in fp32.
SMALLEST_SCALE = 2.0**-126
LARGEST_SCALE = LARGEST[FLOAT32]


def as_number(value: Any, name: str) -> float:
    """Return a float from a number, or from a list, array or tensor that holds exactly one."""
    if type(value) is float:
        return value
    single = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value
    if hasattr(single, "item") and math.prod(single.shape) == 1:
        single = single.item()
    if isinstance(single, bool) or not isinstance(single, numbers.Real):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return float(single)


def as_scale(value: Any, name: str) -> float:
    """Return the value rounded to fp32, or raise if it cannot be a loss scale."""
    scale = as_number(value, name)
    if not SMALLEST_SCALE <= scale <= LARGEST_SCALE:
        raise ValueError(f"{name} must be positive and finite in float32, not {scale!r}")
    return float(np.float32(scale))

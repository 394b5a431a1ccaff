"""What unscaling must know of hand-written gradients, so that it loses none in silence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.marked import Marked, unmarked
from amp.policy import status
from amp.support.dtypes import FLOAT16, FLOAT32, LOW, NDArray
from amp.support.messages import warn_once

_FLOAT16 = np.finfo(np.float16)


def can_widen(gradient: Any) -> bool:
    """An array that owns its memory would free it from under its views. No op's result does."""
    return isinstance(gradient, Marked) and gradient.dtype in LOW and not gradient.flags.owndata


def widen_in_place(gradient: Any) -> NDArray:
    """Make this very object fp32, so that every name that the program has for it follows.

    Unpickling is NumPy's one way to give an array new memory. Returns the new memory as a plain array."""
    narrow = unmarked(gradient)
    by_columns = gradient.flags.fnc
    gradient.former_base = gradient.base  # views reach the 16-bit memory through this object
    np.ndarray.__setstate__(gradient, (1, gradient.shape, FLOAT32, by_columns, bytes(4 * gradient.size)))
    return kernels.copy_into(unmarked(gradient), narrow)


def refuse_underflow(gradients: Sequence[Any], inverse: float) -> None:
    """Of the gradients that must stay in fp16. bfloat16 has the range of fp32."""
    for gradient in gradients:
        if gradient.dtype != FLOAT16 or can_widen(gradient) or inverse >= 1:
            continue
        exact = np.abs(kernels.cast(unmarked(gradient), FLOAT32)) * inverse
        small = exact[(exact > 0) & (exact < _FLOAT16.smallest_normal)]
        if np.any(np.abs(small.astype(FLOAT16) - small) > small * _FLOAT16.eps):
            raise ValueError(
                f"unscaling this float16 gradient in place would lose values as small as {small.min():.1e}, "
                "which the scale was there to save. Pass gradient.astype(np.float32), or "
                "amp.asarray(gradient), which is widened to float32 as it is unscaled"
            )


def note_clipping(array: Marked) -> None:
    array.clipped_under = status.listening()


def warn_of_clipping(gradients: Sequence[Any]) -> None:
    """A latch lives from `scale()` to `update()`, so one that is alive dates the clip to this step."""
    for gradient in gradients:
        if isinstance(gradient, Marked) and any(latch() is not None for latch in gradient.clipped_under):
            warn_once(
                "a gradient was clipped while it was still scaled, which shrinks it by the loss scale and "
                "hides an overflow; call np.clip after scaler.unscale_()",
                RuntimeWarning,
            )

"""Unscaling hand-written gradients, which are `Array`s, without losing small values unnoticed."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.marked import Marked, unmarked
from amp.kernels.memory import owner
from amp.policy import status
from amp.support.dtypes import FLOAT16, FLOAT32, LOW, NDArray
from amp.support.warnings import ScalerWarning, warn_once

# By id, every `Array` that was made in fp16. Any may be a view of a gradient, or have one as its view.
float16_arrays: weakref.WeakValueDictionary[int, Marked] = weakref.WeakValueDictionary()
# As `bytes(size)`, which would first clear them.
_empty_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def can_widen(gradient: Any) -> bool:
    """Return whether this is a 16-bit `Array` that can become fp32 in place.

    An array that owns its memory cannot: it would free that under its views. No op's result owns its memory.
    """
    return isinstance(gradient, Marked) and gradient.dtype in LOW and not gradient.flags.owndata


def widen_in_place(gradient: Any) -> NDArray:
    """Convert this very object to fp32, so that every reference to it sees the change.

    Unpickling is NumPy's one way to give an array new memory. Returns the new memory as a plain array."""
    narrow = unmarked(gradient)
    by_columns = gradient.flags.fnc
    gradient.former_base = gradient.base  # views reach the 16-bit memory through this object
    np.ndarray.__setstate__(
        gradient, (1, gradient.shape, FLOAT32, by_columns, _empty_bytes(None, 4 * gradient.size))
    )
    return kernels.copy_into(unmarked(gradient), narrow)


def unscale(gradients: Sequence[Any], buffers: list[NDArray], inverse: float) -> bool:
    """Multiply the gradients by `inverse` in place, and return whether all are finite.

    `buffers` has their memory, each part once. A 16-bit `Array` among them becomes fp32, and so does an fp16
    one that shares their values.
    """
    owners = {id(owner(each)) for each in buffers if each.dtype == FLOAT16}
    sharing = [each for each in list(float16_arrays.values()) if id(owner(each)) in owners] if owners else []
    widened = [widen_in_place(each) for each in gradients if can_widen(each)]
    others = [(each, unmarked(each).astype(FLOAT32)) for each in sharing if can_widen(each)]
    finite = kernels.scale_in_place([*buffers, *widened], inverse)
    for other, before in others:
        if (divided := unmarked(other) != before).any():
            np.copyto(widen_in_place(other), before * np.float32(inverse), where=divided)
    return finite


def note_clipping(array: Marked) -> None:
    """Record which scalers are between `scale()` and `update()` as `np.clip` writes the array."""
    array.clipped_under = status.listening()


def warn_of_clipping(gradients: Sequence[Any]) -> None:
    """Warn if a gradient was clipped in this step, while it was still scaled.

    A `FoundInf` lives from `scale()` to `update()`, so one that is alive dates the clip to this step."""
    for gradient in gradients:
        if isinstance(gradient, Marked) and any(
            found_inf() is not None for found_inf in gradient.clipped_under
        ):
            warn_once(
                "a gradient was clipped while it was still scaled, which shrinks it by the loss scale and "
                "hides an overflow; call np.clip after scaler.unscale_()",
                ScalerWarning,
            )

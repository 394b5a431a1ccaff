"""What every primitive is, and what they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from amp import kernels
from amp.formats.records import OpPrecision
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, DType, NDArray

# What backward needs. Each array stands in it by itself, and an operand is never replaced by a view of it, so
# that a front end can check it for writes, count its bytes or move it elsewhere.
Saved = tuple[Any, ...]
Gradients = Sequence[NDArray | None]


class Request(NamedTuple):
    """The precision that a call runs in, and the gradients that it has to give."""

    precision: OpPrecision
    needs: Sequence[bool]  # whether each operand needs a gradient


class Primitive(Protocol):
    """An op's forward and backward computation. Its fields are the op's settings, as plain data."""

    def forward(self, request: Request, /, *operands: Any) -> tuple[NDArray, Saved]: ...

    def backward(self, request: Request, saved: Saved, gradient: NDArray, /) -> Gradients:
        """Return the gradients of the leading operands. A front end converts each to its operand's dtype."""


class Signature(NamedTuple):
    """The shape and dtype of an operand whose values backward does not need."""

    shape: tuple[int, ...]
    dtype: DType

    @classmethod
    def of(cls, array: NDArray) -> Signature:
        return cls(array.shape, array.dtype)


class ShapeError(ValueError):
    """The operands do not fit the op. It is raised before anything is computed or changed."""


def wide(dtype: DType) -> DType:
    """Return the dtype that arithmetic on this one is done in: fp32, or float64 for float64."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def widened(x: Any) -> Any:
    """Return a 16-bit array in fp32, and anything else as it is."""
    return kernels.cast(x, FLOAT32) if isinstance(x, np.ndarray) and x.dtype in LOW else x


def rounded(x: Any, dtype: DType) -> NDArray:
    """Return a result that NumPy computed in `dtype`, stored as the device would store it."""
    x = np.asarray(x)
    return kernels.elementwise("round", dtype, x) if dtype in FLOATS else x.astype(dtype)


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return shapes[0] if len(set(shapes)) == 1 else kernels.broadcast_shape(*shapes)
    except ValueError as error:
        raise ShapeError(str(error)) from None


def checked_indices(indices: Any, size: int, what: str) -> NDArray:
    """Return an int64 copy of the indices, or raise if one is out of range: kernels check no bounds."""
    given = np.asarray(indices)
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(f"each {what} must be an integer, not {given.dtype}; use .astype(np.int64)")
    if given.size and not 0 <= given.min() <= given.max() < size:
        wrong = given.min() if given.min() < 0 else given.max()
        raise IndexError(f"{what} {wrong} is out of range; it must be from 0 to {size - 1}")
    return given.astype(np.int64)

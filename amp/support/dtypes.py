"""The float formats, and every way that people spell them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from amp.support.messages import unknown

DType = np.dtype[Any]
NDArray = np.ndarray[Any, np.dtype[Any]]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

LOW = frozenset({FLOAT16, BFLOAT16})
CASTABLE = LOW | {FLOAT32}
FLOATS = CASTABLE | {FLOAT64}
# Files and PyTorch's buffers may hold these. No op computes in them.
FLOAT8S = frozenset(
    np.dtype(f"float8_{layout}") for layout in ("e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz")
)
LARGEST = {dtype: float(ml_dtypes.finfo(dtype).max) for dtype in FLOATS}
SHORT_NAMES = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32", FLOAT64: "fp64"}

_SPELLINGS = {
    **{dtype.name: dtype for dtype in SHORT_NAMES},
    **{name: dtype for dtype, name in SHORT_NAMES.items()},
    "half": FLOAT16,
    "single": FLOAT32,
    "float": FLOAT32,
    "double": FLOAT64,
}


def as_dtype(value: object) -> DType:
    """Return the NumPy dtype for a name in any case, or for a NumPy, PyTorch or Paddle dtype."""
    if type(value) is str and value in _SPELLINGS:
        return _SPELLINGS[value]
    if isinstance(value, (np.dtype, type)):
        return np.dtype(value)
    name = str(value).strip().lower().rpartition(".")[2]
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name in np.sctypeDict:
        return np.dtype(name)
    raise unknown("dtype", value, _SPELLINGS)


def as_float_dtype(value: object) -> DType:
    dtype = as_dtype(value)
    if dtype not in FLOATS:
        raise ValueError(f"dtype {dtype.name!r} is not a float; use float16, bfloat16, float32 or float64")
    return dtype


def as_low_dtype(value: object) -> DType:
    dtype = as_dtype(value)
    if dtype not in LOW:
        raise ValueError(
            f"dtype {dtype.name!r} is not a 16-bit float; use 'float16' or 'bfloat16', "
            "or level='O0' to cast nothing"
        )
    return dtype


def widest(dtypes: set[DType]) -> DType:
    """Return the narrowest float that holds all of `dtypes` exactly: fp16 with bf16 is fp32."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32

"""The fast path for elementwise arithmetic, which is most of the calls of a NumPy program.

The policy still decides. Where that needs no cast and there is no observer, the rest of the dispatcher has
nothing to do, and takes longer than the op.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.marked import Marked
from amp.policy.active import Region
from amp.support.dtypes import CASTABLE, FLOAT32, NDArray

# IEEE 754 fixes every bit of these in fp32, so NumPy's loops and the kernels agree.
OPS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.sqrt: "sqrt"}
# Below this many elements NumPy's one thread finishes before a kernel launch would.
_MIN_KERNEL_SIZE = 1 << 15


def compute(region: Region, ufunc: Any, inputs: tuple[Any, ...]) -> NDArray | None:
    """Return the result of the ufunc, or None, with nothing done, if the call needs the dispatcher."""
    caster = region.caster()
    operands = []
    dtypes = []
    size = 0
    if caster.scoped or caster.profile.saturates:
        return None
    for each in inputs:
        if type(each) is not float and type(each) is not int:
            if isinstance(each, Marked):
                each = each.view(np.ndarray)
            if (
                type(each) is not np.ndarray
                or each.dtype not in CASTABLE
                or not (each.ndim and each.flags.aligned)
            ):
                return None
            dtypes.append(each.dtype)
            size += each.size
        operands.append(each)
    dtype = caster.decide(OPS[ufunc], tuple(dtypes)).dtype
    is_uniform = dtypes[0] == dtypes[-1] == dtype
    if dtype is None or not (is_uniform or dtype == FLOAT32):
        return None
    if is_uniform and dtype == FLOAT32 and size < _MIN_KERNEL_SIZE:
        with np.errstate(all="ignore"):  # an overflow is for the scaler to find
            return ufunc(*operands)  # type: ignore[no-any-return]
    return kernels.elementwise(OPS[ufunc], dtype, *operands)

"""The fast path for elementwise arithmetic, which is most of the calls of a NumPy program.

The policy decides once for each kind of call. Where that needs no cast and there is no observer, the rest of
the dispatcher has nothing to do, and takes longer than the op.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.marked import Marked, unmarked
from amp.policy.active import Caster, Region
from amp.support.dtypes import CASTABLE, FLOAT32, NDArray

# IEEE 754 fixes every bit of these in fp32, so NumPy's loops and the kernels agree.
OPS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div", np.sqrt: "sqrt"}
# Below this many elements NumPy's one thread finishes before a kernel launch would.
_MIN_KERNEL_SIZE = 1 << 15
_MOST_KINDS = 4096
_shortcuts: dict[tuple[Any, ...], Callable[..., NDArray] | None] = {}
_QUIET = contextvars.Context()  # NumPy keeps its error state in one. An overflow is for the scaler to find
_QUIET.run(np.seterr, all="ignore")


def compute(region: Region, ufunc: Any, inputs: tuple[Any, ...]) -> NDArray | None:
    """Return the result of the ufunc, or None, with nothing done, if the call needs the dispatcher."""
    kind: tuple[Any, ...] = region.caster(), ufunc
    for each in inputs:
        if isinstance(each, np.ndarray):
            kind += type(each), each.dtype, each.shape, each.strides, each.flags.aligned
        else:
            kind += (type(each),)
    try:
        run = _shortcuts[kind]
    except KeyError:
        if len(_shortcuts) >= _MOST_KINDS:
            _shortcuts.clear()
        run = _shortcuts[kind] = _shortcut(region.caster(), ufunc, list(map(unmarked, inputs)))
    return run and run(*inputs)


def _shortcut(caster: Caster, ufunc: Any, operands: list[Any]) -> Callable[..., NDArray] | None:
    """Return what computes the ufunc of such operands, or None if they need the dispatcher."""
    arrays = [each for each in operands if type(each) not in (float, int)]
    if caster.scoped or caster.profile.saturates or not all(map(_is_readable, arrays)):
        return None
    dtype = caster.decide(OPS[ufunc], tuple(each.dtype for each in arrays)).dtype
    is_uniform = arrays[0].dtype == arrays[-1].dtype == dtype
    if dtype is None or not (is_uniform or dtype == FLOAT32):
        return None
    if is_uniform and dtype == FLOAT32 and sum(each.size for each in arrays) < _MIN_KERNEL_SIZE:
        return functools.partial(_in_numpy, ufunc)
    return kernels.prepare_elementwise(OPS[ufunc], dtype, *operands)


def _is_readable(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype in CASTABLE and value.ndim > 0 and value.flags.aligned


def _in_numpy(ufunc: Any, *inputs: Any) -> NDArray:
    plain = [each.view(np.ndarray) if isinstance(each, Marked) else each for each in inputs]
    return _QUIET.copy().run(ufunc, *plain)  # type: ignore[no-any-return]

"""NumPy's spellings of a matrix product, each as the op `matmul`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from amp import kernels
from amp.frontends.numpy import ops
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import MATRIX, NumpyOp
from amp.frontends.numpy.ops.common import array_like, shape_of
from amp.frontends.numpy.storage import Storage
from amp.policy import active, entries
from amp.support.dtypes import NDArray


def _multiply(call: Call, left: NDArray, right: NDArray) -> tuple[NDArray, None]:
    return kernels.matmul(left, right, call.dtype, arithmetic=call.arithmetic), None


_OWN_OPS = {name: NumpyOp(name, _multiply, MATRIX, for_tensors=False) for name in ("dot", "tensordot")}


def _runs_as_own_op(name: str, a: Any, b: Any) -> bool:
    """Return whether a custom list names `dot` or `tensordot`, and the operands are arrays, not tensors.

    Otherwise they run as `matmul`. Profiles leave both off their white lists, because PyTorch multiplies
    matrices by other names, but NumPy does not."""
    region = active.current.get()
    if region is None or region.policy is None or isinstance(a, Storage) or isinstance(b, Storage):
        return False
    listed = (*region.policy.custom_white_list, *region.policy.custom_black_list)
    return any(entries.split(entry)[0] == name for entry in listed)


def _contract(name: str, a: Any, b: Any, axes: Any) -> Any:
    """Return `np.tensordot(a, b, axes)`, computed as one product of two matrices."""
    multiply = _OWN_OPS[name] if _runs_as_own_op(name, a, b) else ops.matmul
    a, b = array_like(a), array_like(b)
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    summed = [a.shape[axis] for axis in a_axes]
    if summed != [b.shape[axis] for axis in b_axes]:
        raise ValueError(f"shapes {a.shape} and {b.shape} are not aligned on axes {a_axes} and {b_axes}")
    a_kept = [axis for axis in range(a.ndim) if axis not in a_axes]
    b_kept = [axis for axis in range(b.ndim) if axis not in b_axes]
    rows, columns = [a.shape[axis] for axis in a_kept], [b.shape[axis] for axis in b_kept]
    left = np.transpose(a, (*a_kept, *a_axes)).reshape(math.prod(rows), math.prod(summed))
    right = np.transpose(b, (*b_axes, *b_kept)).reshape(math.prod(summed), math.prod(columns))
    return multiply(left, right).reshape((*rows, *columns))


def dot(a: Any, b: Any) -> Any:
    """Return the product that `np.dot` computes."""
    if not shape_of(a) or not (ndim := len(shape_of(b))):
        return ops.mul(a, b)
    if ndim <= 2 and not _runs_as_own_op("dot", a, b):
        return ops.matmul(a, b)
    return _contract("dot", a, b, (-1, -min(2, ndim)))


def inner(a: Any, b: Any) -> Any:
    return _contract("dot", a, b, (-1, -1)) if shape_of(a) and shape_of(b) else ops.mul(a, b)


def vdot(a: Any, b: Any) -> Any:
    return dot(np.ravel(array_like(a)), np.ravel(array_like(b)))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return _contract("tensordot", a, b, axes)


def vecdot(a: Any, b: Any, axis: int = -1) -> Any:
    rows, columns = np.moveaxis(a, axis, -1)[..., None, :], np.moveaxis(b, axis, -1)[..., None]
    return ops.matmul(rows, columns)[..., 0, 0]


def matvec(matrix: Any, vector: Any) -> Any:
    if np.ndim(matrix) < 2 or not np.ndim(vector):
        return NotImplemented
    return ops.matmul(matrix, vector[..., None])[..., 0]


def vecmat(vector: Any, matrix: Any) -> Any:
    if np.ndim(matrix) < 2 or not np.ndim(vector):
        return NotImplemented
    return ops.matmul(vector[..., None, :], matrix)[..., 0, :]


def multi_dot(arrays: Any) -> Any:
    """Multiply from whichever end is thinner, which avoids the large products that NumPy's order avoids."""
    if len(arrays) < 2 or any(np.ndim(each) not in (1, 2) for each in arrays):
        return NotImplemented
    if math.prod(arrays[0].shape[:-1]) <= math.prod(arrays[-1].shape[1:]):
        return functools.reduce(np.dot, arrays)
    return functools.reduce(lambda right, left: np.dot(left, right), reversed(arrays))

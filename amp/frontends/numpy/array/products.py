"""NumPy's spellings of a matrix product, each as the op `matmul`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy import composites, ops
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import MATRIX, Op
from amp.policy import active, entries
from amp.support.dtypes import NDArray


def _multiply(call: Call, left: NDArray, right: NDArray) -> tuple[NDArray, None]:
    return kernels.matmul(left, right, call.dtype, arithmetic=call.arithmetic), None


_OWN_OPS = {name: Op(name, _multiply, MATRIX, for_tensors=False) for name in ("dot", "tensordot")}


def _is_listed(name: str) -> bool:
    region = active.current.get()
    if region is None or (policy := region.policy) is None:
        return False
    return any(
        entries.split(entry)[0] == name for entry in (*policy.custom_white_list, *policy.custom_black_list)
    )


def _contract(name: str, a: Any, b: Any, axes: Any) -> Any:
    """Profiles leave `dot` and `tensordot` off their white lists because PyTorch multiplies matrices by other
    names. NumPy does not, so they run as `matmul` unless the user lists them."""
    return composites.tensordot(a, b, axes, multiply=_OWN_OPS[name] if _is_listed(name) else ops.matmul)


def dot(a: Any, b: Any) -> Any:
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        return ops.mul(a, b)
    if b.ndim <= 2 and not _is_listed("dot"):
        return ops.matmul(a, b)
    return _contract("dot", a, b, (-1, -min(2, b.ndim)))


def inner(a: Any, b: Any) -> Any:
    return _contract("dot", a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else ops.mul(a, b)


def vdot(a: Any, b: Any) -> Any:
    return dot(np.ravel(a), np.ravel(b))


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


def multi_dot(*matrices: Any) -> Any:
    """From whichever end is thinner, which spares the large products that NumPy's ordering avoids."""
    if len(matrices) < 2 or any(np.ndim(each) not in (1, 2) for each in matrices):
        return NotImplemented
    if math.prod(matrices[0].shape[:-1]) <= math.prod(matrices[-1].shape[1:]):
        return functools.reduce(np.dot, matrices)
    return functools.reduce(lambda right, left: np.dot(left, right), reversed(matrices))

"""Converting between PyTorch's tensors and dtypes and NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp.frontends.values import Place
from amp.support.dtypes import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, FLOAT64, DType, NDArray, as_dtype

NUMPY_FLOATS: dict[torch.dtype, DType] = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
}
TORCH_FLOATS = {theirs: ours for ours, theirs in NUMPY_FLOATS.items()}
LOW = frozenset({torch.float16, torch.bfloat16})
# Cheaper to call than `.to`, which has many overloads to choose from.
CONVERSIONS: dict[torch.dtype, Callable[[Tensor], Tensor]] = {
    torch.float16: Tensor.half,
    torch.bfloat16: Tensor.bfloat16,
    torch.float32: Tensor.float,
    torch.float64: Tensor.double,
}
# NumPy has these only from ml_dtypes, which PyTorch does not know, so their bits travel as integers.
_NOT_IN_NUMPY = {getattr(torch, x.name): x for x in (BFLOAT16, *FLOAT8S) if hasattr(torch, x.name)}
_FROM_ML_DTYPES = {ours: theirs for theirs, ours in _NOT_IN_NUMPY.items()}
_BITS = {1: torch.int8, 2: torch.int16}


def numpy_dtype(tensor: Tensor) -> DType:
    return NUMPY_FLOATS[tensor.dtype] if tensor.dtype in NUMPY_FLOATS else as_dtype(tensor.dtype)


def to_numpy(tensor: Tensor) -> NDArray:
    """Return the values in their own dtype, off the tape. A dense CPU tensor's memory is shared."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if (dtype := _NOT_IN_NUMPY.get(tensor.dtype)) is not None:
        return tensor.view(_BITS[dtype.itemsize]).numpy(force=True).view(dtype)
    return tensor.numpy(force=True)


def from_numpy(array: NDArray) -> Tensor:
    """Return a tensor with the array's values and dtype, on the same memory if PyTorch allows it."""
    array = np.asarray(array)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if (dtype := _FROM_ML_DTYPES.get(array.dtype)) is not None:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
    return torch.from_numpy(array)


def tensors_in(result: Any) -> tuple[Tensor, ...]:
    """Return the tensors among an op's results."""
    if isinstance(result, Tensor):
        return (result,)
    if isinstance(result, tuple | list):
        return tuple(item for item in result if isinstance(item, Tensor))
    return ()


def widened(tensor: Tensor) -> Tensor:
    """Return a 16-bit tensor in fp32, and any other as it is."""
    return tensor.float() if tensor.dtype in LOW else tensor


def rounded(result: Any, dtype: torch.dtype) -> Any:
    """Return an op's result with its fp32 tensors stored in `dtype`."""
    if isinstance(result, Tensor):
        return result.to(dtype=dtype) if result.dtype is torch.float32 else result
    if isinstance(result, tuple | list):
        return type(result)([rounded(item, dtype) for item in result])
    return result


def locate(tensor: Any) -> Place | None:
    """Return where a tensor lies in memory, or None for any other value."""
    if not isinstance(tensor, Tensor):
        return None
    try:
        storage, start, strides = tensor.untyped_storage(), int(tensor.storage_offset()), tensor.stride()
        length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
        return Place(storage, start, start + int(length), (tensor.shape, strides))
    except (RuntimeError, TypeError, AttributeError):  # sparse, nested and batched tensors show no storage
        return Place(tensor, 0, 1, None)

"""Running amp's kernels on PyTorch's own memory and threads. Nothing is copied in either direction.

`Tensor.numpy()` and `torch.from_numpy` would not do: both leave a storage that can never be resized.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.plan import routes
from amp.frontends.torch.tensors import NUMPY_FLOATS
from amp.kernels import settings
from amp.kernels.memory import LEAST_HUGE, advise_huge_pages, owner
from amp.support.blocks import Block, Undos, assigned
from amp.support.dtypes import DType, NDArray

SWITCH = "AMP_TORCH_KERNELS"
_NUMPY_DTYPES: dict[torch.dtype, DType] = {
    **NUMPY_FLOATS,
    **{torch.bool: np.dtype(np.bool_), torch.uint8: np.dtype(np.uint8), torch.int64: np.dtype(np.int64)},
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _NUMPY_DTYPES.items()}
_CPU = torch.device("cpu")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


_enabled = True


def read_switch() -> None:
    """Read `AMP_TORCH_KERNELS`. That is too slow for every op, so a block or a gradient check does it."""
    global _enabled
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} must be 1 for amp's CPU kernels or 0 for PyTorch's, not {value!r:.40}")
    _enabled = value == "1" and routes.cpu_suits_kernels()


def kernels_enabled() -> bool:
    """Return True if amp's kernels suit this CPU, and were not switched off at the last `read_switch`."""
    return _enabled


_repeats_pytorch_ops: ContextVar[bool] = ContextVar("amp_repeats_pytorch_ops", default=False)


def recompute_on_same_kernels(needed_pytorch_ops: bool, recompute: Callable[..., Any], *args: Any) -> Any:
    """Run a checkpoint's recomputation on the kernels of its forward pass, so that it saves the same."""
    dispatch_modes = nullcontext() if needed_pytorch_ops else private.without_dispatch_modes()
    with assigned(_repeats_pytorch_ops, needed_pytorch_ops), dispatch_modes:
        return recompute(*args)


# Functions that run no Python, and give all that `can_share_memory` depends on besides its tensors.
PROBES = (
    *private.WHO_NEEDS_PYTORCH_OPS,
    _repeats_pytorch_ops.get,
    functools.partial(globals().get, "_enabled"),
)


def can_share_memory(tensors: Iterable[Tensor]) -> bool:
    """Return True if kernels may read these tensors' memory, and nothing needs to see PyTorch's own op."""
    if not _enabled or private.needs_pytorch_ops() or _repeats_pytorch_ops.get():
        return False
    for tensor in tensors:
        if (
            type(tensor) not in _PLAIN_TYPES
            or tensor.dtype not in _NUMPY_DTYPES
            or not private.is_plain_memory(tensor)
        ):
            return False
        if not tensor.data_ptr():  # it is empty, or sharding has freed its storage
            return False
    return True


class _Memory(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A buffer from a tensor's first element on, which keeps the tensor alive. An array's shape bounds it."""

    tensor: Tensor


def array_of(tensor: Tensor) -> NDArray:
    """Return a NumPy array on the tensor's memory, which keeps the tensor alive."""
    memory = _Memory.from_address(tensor.data_ptr())
    dtype = _NUMPY_DTYPES[tensor.dtype]
    memory.tensor = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, memory)
    return np.ndarray(tensor.shape, dtype, memory, 0, [step * dtype.itemsize for step in tensor.stride()])


def _allocate(shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None) -> NDArray:
    """Return an empty array on memory from PyTorch's allocator."""
    if 0 in shape:
        return np.empty(shape, dtype)
    if strides is None:
        tensor = torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_CPU)
    else:
        steps = [step // dtype.itemsize for step in strides]
        tensor = torch.empty_strided(shape, steps, dtype=_TORCH_DTYPES[dtype], device=_CPU)
    memory = _Memory.from_address(address := tensor.data_ptr())
    memory.tensor = tensor
    array: NDArray = np.ndarray(shape, dtype, memory, 0, strides)
    if array.nbytes >= LEAST_HUGE:
        advise_huge_pages(address, array.nbytes)
    return array


def allocator_like(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that allocates a tensor of this one's shape, strides and dtype."""
    allocate = functools.partial(
        torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=_CPU
    )
    size = tensor.nbytes

    def allocate_huge() -> Tensor:
        advise_huge_pages((fresh := allocate()).data_ptr(), size)
        return fresh

    return allocate if size < LEAST_HUGE else allocate_huge


def is_tensor_memory(whole: NDArray) -> bool:
    """Return True if an array that is no view shows a tensor's memory."""
    return isinstance(whole.base, _Memory)


def tensor_of(array: NDArray) -> Tensor:
    """Return an array that a primitive has made as a tensor that is no view, on a storage of PyTorch's."""
    whole = owner(array)
    if not is_tensor_memory(whole):  # NumPy made it, so it is small
        whole = _allocate(array.shape, array.dtype, None)
        whole[...], array = array, whole
    tensor: Tensor = whole.base.tensor
    if array.shape == whole.shape and array.strides == whole.strides:
        return tensor
    if array.size == whole.size and array.flags.c_contiguous and whole.flags.c_contiguous:
        return tensor.view(array.shape).detach()
    offset = tensor.storage_offset() + (array.ctypes.data - tensor.data_ptr()) // array.itemsize
    return tensor.as_strided(array.shape, [step // array.itemsize for step in array.strides], offset).detach()


def _find_openmp() -> settings.OpenMP | None:
    """Return the entry points of the OpenMP library that PyTorch has loaded: GNU's, LLVM's or Intel's."""
    library = ctypes.CDLL(private.EXTENSION_PATH)
    functions = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    addresses = [function and ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return settings.OpenMP(addresses[0], addresses[1]) if addresses[0] and addresses[1] else None


_runtime = settings.Runtime(torch.get_num_threads, _allocate, _find_openmp())
# glibc gives freed memory back to the system, for the next step to fault in again, once there is twice as
# much as the largest buffer that it has seen freed, up to 32 MiB. This one is never touched, so it is free.
np.empty((32 << 20) - (1 << 16), np.uint8)


def _leave_openmp() -> None:
    """Stop using OpenMP in a forked child, which has none of the team's threads and would wait forever."""
    global _runtime
    _runtime = _runtime._replace(openmp=None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


def on_pytorch_runtime() -> Block:
    """Return a block in which kernels use PyTorch's threads and allocator.

    Enter it inside `without_function_modes`, so that no mode sees the allocator's calls."""
    return Block(Undos.assign, settings.runtime, _runtime)

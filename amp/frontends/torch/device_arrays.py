"""An accelerator's tensor as NumPy's functions see it, so that one analysis serves host and device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from amp.frontends.torch import accelerator, private, tensors
from amp.frontends.torch.training.checks import check_of
from amp.support.dtypes import DType, NDArray

_FEW = 32  # so many values go to the host, where NumPy's scalars and rules take over
_SQUARABLE = 1e14  # sums of squares of larger or far smaller values need float64, if only on the host
_UFUNC_NAMES = {"equal": "eq", "invert": "bitwise_not", "power": "pow", "rint": "round"}
_UFUNCS = {
    getattr(np, name): getattr(torch, _UFUNC_NAMES.get(name, name))
    for name in (
        *("add", "subtract", "multiply", "divide", "negative", "absolute", "square", "sqrt", "remainder"),
        *("maximum", "minimum", "less", "less_equal", "greater", "greater_equal", "not_equal", "isfinite"),
        *("isnan", "isinf", "bitwise_and", "bitwise_or", "matmul", *_UFUNC_NAMES),
    )
}


@functools.cache
def _widest_float(device: torch.device) -> torch.dtype:
    try:
        return torch.ones(1, dtype=torch.float64, device=device).square().dtype
    except (TypeError, RuntimeError):
        return torch.float32


def _torch_dtype(dtype: Any, device: torch.device) -> torch.dtype:
    """Return PyTorch's dtype for NumPy's, with fp32 in place of a float64 that the device lacks."""
    found: torch.dtype = getattr(torch, np.dtype(dtype).name)
    return _widest_float(device) if found is torch.float64 else found


def _on(device: torch.device, value: Any) -> Any:
    """Return an argument of NumPy's as one of PyTorch's, on the device."""
    if isinstance(value, DeviceArray):
        return value.tensor.to(device)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tuple):
        return tuple(_on(device, each) for each in value)
    if not isinstance(value, np.ndarray):
        return value
    distinct = value[tuple(slice(None if stride else 1) for stride in value.strides)]  # of a broadcast array
    moved = tensors.from_numpy(distinct).to(_torch_dtype(value.dtype, device)).to(device)
    return moved.expand(value.shape)


def _as_values(tensor: Tensor) -> Any:
    return DeviceArray(tensor) if tensor.numel() > _FEW else tensors.to_numpy(tensor)


def _compute(function: Callable[..., Tensor], *arguments: Any, **options: Any) -> Any:
    """Call a function of PyTorch's on arguments of NumPy's, where no policy or observer sees it."""
    device = next(each.tensor.device for each in arguments if isinstance(each, DeviceArray))
    with private.without_function_modes(), private.without_native_autocast():
        result = _as_values(function(*_on(device, arguments), **options))
    return result if result.ndim else result[()]


def _promoted(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Call a function with all its operands as tensors of one dtype. A Python number does not widen it."""
    arrays = [each for each in operands if isinstance(each, Tensor)]
    common = functools.reduce(torch.promote_types, [each.dtype for each in arrays])
    if not common.is_floating_point and any(isinstance(each, float) for each in operands):
        common = torch.float32
    given = (x if isinstance(x, Tensor) else arrays[0].new_full((), x, dtype=common) for x in operands)
    return function(*(each.to(common) for each in given))


def _extreme(function: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
    """Return a maximum or a minimum that carries a NaN, which that of some devices drops."""
    found = function(x, **options)
    if x.is_floating_point() and check_of(x.device).scan == "isfinite":
        return found.masked_fill(x.isnan().any(**options), math.nan)
    return found


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def reduce(self: DeviceArray, axis: int | None = None, dtype: Any = None, keepdims: bool = False) -> Any:
        if dtype is not None:
            return getattr(self.astype(dtype, copy=False), function.__name__)(axis, keepdims=keepdims)
        return _compute(
            function, self, dim=tuple(range(self.ndim)) if axis is None else axis, keepdim=keepdims
        )

    return reduce


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    return np.asarray(value) if isinstance(value, DeviceArray) else value


class DeviceArray(NDArrayOperatorsMixin):
    """Values that stay on an accelerator while NumPy's functions compute on them.

    Only results of a few values come to the host. What it has no counterpart for runs there, on a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()
        self.dtype: DType = tensors.numpy_dtype(tensor)
        self.itemsize, self.nbytes = tensor.itemsize, tensor.nbytes

    sum, mean, any, all = (_reduction(getattr(torch, name)) for name in ("sum", "mean", "any", "all"))
    max, min = (_reduction(functools.partial(_extreme, each)) for each in (torch.amax, torch.amin))

    @property
    def T(self) -> Any:
        return _compute(lambda x: x.permute(*reversed(range(x.ndim))), self)

    def argmax(self, axis: int | None = None) -> Any:
        return _compute(torch.argmax, self, axis)

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> Any:
        if _torch_dtype(dtype, self.tensor.device) is torch.float32 and np.dtype(dtype) == np.float64:
            peak = float(abs(self).max())
            if 0 < peak < 1 / _SQUARABLE or _SQUARABLE < peak < math.inf:
                return np.asarray(self, dtype)
        return _compute(lambda x: x.to(_torch_dtype(dtype, x.device), copy=copy), self)

    def copy(self) -> Any:
        return _compute(torch.clone, self)

    def reshape(self, *shape: Any) -> Any:
        return _compute(Tensor.reshape, self, *shape)

    def ravel(self) -> Any:
        return self.reshape(-1)

    def view(self, dtype: Any) -> Any:
        return _compute(lambda x: x.contiguous().view(_torch_dtype(dtype, x.device)), self)

    def kept(self) -> Any:
        """Return the values for keeping: on the device while it has room to spare, and else on the host."""
        return self if accelerator.has_room(self.tensor.device) else np.asarray(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        return _compute(Tensor.__getitem__, self, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        with private.without_function_modes():
            return np.asarray(tensors.to_numpy(self.tensor), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        """In-place arithmetic makes new values, as on Python's numbers: a weight is never written to."""
        options.pop("out", None)
        is_known = ufunc in _UFUNCS and method == "__call__" and options.keys() <= {"dtype"}
        has_float64 = any(isinstance(each, np.ndarray) and each.dtype == np.float64 for each in operands)
        if not is_known or (has_float64 and _widest_float(self.tensor.device) is torch.float32):
            return getattr(ufunc, method)(*_on_host(operands), **options)
        if dtype := options.get("dtype"):
            return ufunc(*(x.astype(dtype, copy=False) if hasattr(x, "astype") else x for x in operands))
        return _compute(functools.partial(_promoted, _UFUNCS[ufunc]), *operands)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is np.asarray:  # with `like=`
            return DeviceArray(_on(self.tensor.device, args[0]))
        if function is np.concatenate and len(args) == 1 and not kwargs:
            if all(isinstance(each, DeviceArray) or each.size <= _FEW for each in args[0]):
                return _compute(lambda *parts: torch.cat(parts), *args[0])
        elif function in _FUNCTIONS and not kwargs:
            return _compute(_FUNCTIONS[function], *args)
        if function in (np.sum, np.any, np.all):
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        return function(*_on_host(args), **kwargs)


def _resized(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return x.reshape(-1).repeat(-(-size // x.numel()))[:size].reshape(shape)


_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.atleast_1d: torch.atleast_1d,
    np.einsum: torch.einsum,
    np.full_like: torch.full_like,
    np.partition: lambda x, kth: x.sort().values,
    np.resize: _resized,
    np.roll: torch.roll,
    np.take: lambda x, positions: x.reshape(-1)[positions],
    np.take_along_axis: lambda x, indices, axis: x.gather(axis, indices),
    np.where: torch.where,
    np.zeros_like: torch.zeros_like,
}


def values(tensor: Tensor) -> NDArray:
    """Return a tensor's values off the tape, as a `DeviceArray` if it is a plain one on an accelerator."""
    with private.without_function_modes():
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not (
            tensor.is_nested or tensor.is_quantized
        )
        stays = is_plain and not (tensor.is_cpu or tensor.is_meta) and tensor.layout is torch.strided
        if stays and (tensor.dtype in tensors.NUMPY_FLOATS or not tensor.is_floating_point()):
            return _as_values(tensor.detach())  # type: ignore[no-any-return]
    return tensors.to_numpy(tensor)


def tensor_of(array: NDArray, device: torch.device) -> Tensor:
    """Return an array's values, or those of a `DeviceArray`, as a tensor on the device."""
    return (array.tensor if isinstance(array, DeviceArray) else tensors.from_numpy(array)).to(device)

"""NumPy's functions on tensors. Each is sent to an op or refused, so none can leave the tape unnoticed."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from amp.frontends.numpy import ops
from amp.frontends.numpy.ops.common import axis_of, shape_of
from amp.frontends.numpy.storage import as_array

_UFUNCS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): getattr(ops, name)
        for name in ops.__all__
        if isinstance(getattr(np, name, None), np.ufunc)
    },
    **{np.subtract: ops.sub, np.multiply: ops.mul, np.divide: ops.div, np.negative: ops.neg},
    **{ufunc: ops.comparison(ufunc) for ufunc in (np.less, np.less_equal, np.greater, np.greater_equal)},
    **{ufunc: ops.comparison(ufunc) for ufunc in (np.equal, np.not_equal, np.isfinite, np.isnan, np.isinf)},
    **{ufunc: ops.comparison(ufunc) for ufunc in (np.logical_and, np.logical_or, np.logical_not)},
    **{np.bitwise_and: ops.logical_and, np.bitwise_or: ops.logical_or},
}


def _dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) > 0 and 0 < np.ndim(b) <= 2):
        raise TypeError("np.dot on tensors takes vectors and matrices; use @ or np.einsum")
    return ops.matmul(a, b)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and np.size(range(x.ndim) if axis is None else axis) > 1:
        raise TypeError(
            "np.linalg.norm on tensors has no matrix norm but Frobenius's; pass axis= for a vector norm"
        )
    return ops.norm(x, 2 if ord is None else ord, axis, keepdims)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    """Unlike `gather`, NumPy broadcasts the other axes and counts negative indices from the end."""
    shape, given, axis = shape_of(arr), shape_of(indices), axis_of(arr, axis)
    if len(given) != len(shape):
        raise ValueError(f"indices of shape {given} need as many axes as the array of shape {shape}")
    others = np.broadcast_shapes(*((*each[:axis], 1, *each[axis + 1 :]) for each in (shape, given)))

    def spread(x: Any, own: tuple[int, ...]) -> Any:
        full = (*others[:axis], own[axis], *others[axis + 1 :])
        return x if own == full else ops.expand(x, full)

    from_start = ops.where(ops.lt(indices, 0), ops.add(indices, np.int64(shape[axis])), indices)
    return ops.gather(spread(arr, shape), axis, spread(from_start, given))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: function(a, axis, keepdims)


def _summation(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, dtype=None, *, keepdims=False: function(a, axis, keepdims, dtype=dtype)


def _spread(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, ddof=0, keepdims=False: function(a, axis, keepdims, correction=ddof)


def _rearranged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets NumPy's own function work out the order of axes, on an empty array whose sizes number them."""
    return lambda a, *args, **kwargs: ops.permute(a, function(np.empty(range(a.ndim)), *args, **kwargs).shape)


def _reshaped(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None: ops.reshape(a, function(as_array(a), axis).shape)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{np.sum: _summation(ops.sum), np.mean: _summation(ops.mean), np.prod: _summation(ops.prod)},
    **{np.max: _reduction(ops.max), np.amax: _reduction(ops.max), np.argmax: _reduction(ops.argmax)},
    **{np.min: _reduction(ops.min), np.amin: _reduction(ops.min), np.argmin: _reduction(ops.argmin)},
    **{
        np.all: _reduction(ops.all),
        np.any: _reduction(ops.any),
        np.var: _spread(ops.var),
        np.std: _spread(ops.std),
    },
    **{function: _rearranged(function) for function in (np.transpose, np.swapaxes, np.moveaxis)},
    **{function: _reshaped(function) for function in (np.squeeze, np.expand_dims)},
    **{np.shape: lambda a: a.shape, np.ndim: lambda a: a.ndim, np.size: lambda a: a.size},
    **{np.dot: _dot, np.linalg.norm: _norm, np.where: ops.where, np.einsum: ops.einsum},
    np.cumsum: lambda a, axis=None, dtype=None: ops.cumsum(a, axis, dtype=dtype),
    np.clip: lambda a, a_min=None, a_max=None: ops.clip(a, a_min, a_max),
    np.reshape: lambda a, shape: ops.reshape(a, shape),
    np.ravel: lambda a: ops.reshape(a, -1),
    np.broadcast_to: lambda array, shape: ops.expand(array, shape),
    np.concatenate: lambda arrays, axis=0: ops.concat(arrays, axis),
    np.stack: lambda arrays, axis=0: ops.stack(arrays, axis),
    np.take_along_axis: _take_along_axis,
    np.copy: lambda a: ops.clone(a),
    np.zeros_like: lambda a, dtype=None: a._wrap(np.zeros(a.shape, dtype or a.dtype)),
    np.ones_like: lambda a, dtype=None: a._wrap(np.ones(a.shape, dtype or a.dtype)),
}


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"np.{name} is not supported on an amp.Tensor; call it on .numpy() if it needs no gradient"
    )


def call_ufunc(tensor: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    if method != "__call__":
        raise _refusal(f"{ufunc.__name__}.{method}")
    if ufunc not in _UFUNCS or options:
        raise _refusal(ufunc.__name__ + "".join(f" with {option}=" for option in options))
    return _UFUNCS[ufunc](*inputs)


def call_function(tensor: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function not in _FUNCTIONS:
        raise _refusal(function.__name__)
    try:
        inspect.signature(_FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError:
        raise _refusal(f"{function.__name__} with these arguments") from None
    return _FUNCTIONS[function](*args, **kwargs)

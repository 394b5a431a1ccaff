"""NumPy's functions on tensors. Each is sent to an op or refused, so none can leave the tape unnoticed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from amp.frontends.numpy import composites, in_place, ops
from amp.frontends.numpy.composites import values_of
from amp.frontends.numpy.ops.common import axis_of, shape_of, takes
from amp.frontends.numpy.storage import Storage, as_array
from amp.primitives.base import widened
from amp.support.dtypes import FLOATS


def _named(names: str) -> list[Any]:
    return [getattr(np, name) for name in names.split()]


_COMPARISONS = _named(
    "less less_equal greater greater_equal equal not_equal isfinite isnan isinf signbit "
    "logical_and logical_or logical_not logical_xor"
)
_UFUNCS: dict[Any, Callable[..., Any]] = {
    **{
        getattr(np, name): getattr(ops, name)
        for name in vars(ops)
        if isinstance(getattr(np, name, None), np.ufunc)
    },
    **{np.subtract: ops.sub, np.multiply: ops.mul, np.divide: ops.div, np.negative: ops.neg},
    **{ufunc: ops.comparison(ufunc) for ufunc in _COMPARISONS},
    **{np.bitwise_and: ops.logical_and, np.bitwise_or: ops.logical_or},
    **{np.matmul: ops.matmul, np.power: ops.pow, np.fabs: ops.abs, np.positive: ops.clone},
    **{ufunc: composites.stepwise(ufunc) for ufunc in (np.sign, np.floor, np.ceil, np.rint, np.trunc)},
    np.exp2: lambda x: ops.pow(2.0, x),
    np.logaddexp: composites.logaddexp,
}
_IN_PLACE = (np.add, np.subtract, np.multiply, np.divide)

# Their results are positions, counts or truths.
_WITHOUT_GRADIENT = _named(
    "allclose isclose array_equal array_equiv argsort argpartition argwhere nonzero flatnonzero "
    "count_nonzero searchsorted digitize isin isneginf isposinf"
)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, "fro") and np.size(range(x.ndim) if axis is None else axis) > 1:
        raise TypeError(
            "np.linalg.norm on tensors has no matrix norm but Frobenius's; pass axis= for a vector norm"
        )
    return ops.norm(x, 2 if ord is None else ord, axis, keepdims)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Any:
    """Unlike `gather`, NumPy broadcasts the other axes and counts negative indices from the end."""
    shape = shape_of(arr)
    given = shape_of(indices)
    axis = axis_of(arr, axis)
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


def _at_least(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a: ops.reshape(a, function(np.broadcast_to(0, a.shape)).shape)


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
    **{np.dot: composites.dot, np.linalg.norm: _norm, np.where: ops.where, np.einsum: ops.einsum},
    np.cumsum: lambda a, axis=None, dtype=None: ops.cumsum(a, axis, dtype=dtype),
    np.clip: lambda a, a_min=None, a_max=None: ops.clip(a, a_min, a_max),
    np.reshape: lambda a, shape: ops.reshape(a, shape),
    np.ravel: lambda a: ops.reshape(a, -1),
    np.broadcast_to: lambda array, shape: ops.expand(array, shape),
    np.concatenate: lambda arrays, axis=0: ops.concat(arrays, axis),
    np.stack: lambda arrays, axis=0: ops.stack(arrays, axis),
    np.take_along_axis: _take_along_axis,
    **{
        function: composites.selecting(function)
        for function in _named(
            "tile repeat roll flip fliplr flipud rot90 triu tril diag diagflat diagonal delete resize"
        )
    },
    **{function: composites.joining(function) for function in _named("hstack vstack dstack column_stack")},
    **{function: composites.splitting(function) for function in (np.split, np.array_split)},
    **{function: _at_least(function) for function in (np.atleast_1d, np.atleast_2d, np.atleast_3d)},
    **{
        function: getattr(composites, function.__name__)
        for function in _named("sort take pad append inner outer tensordot kron diff average")
    },
    np.vsplit: lambda ary, indices_or_sections: np.split(ary, indices_or_sections),
    np.hsplit: lambda ary, indices_or_sections: np.split(ary, indices_or_sections, min(1, ary.ndim - 1)),
    np.vdot: lambda a, b: ops.matmul(ops.reshape(a, -1), ops.reshape(b, -1)),
    np.trace: lambda a, offset=0, axis1=0, axis2=1: ops.sum(np.diagonal(a, offset, axis1, axis2), -1),
    np.ptp: _reduction(
        lambda a, axis, keepdims: ops.sub(ops.max(a, axis, keepdims), ops.min(a, axis, keepdims))
    ),
    np.matrix_transpose: lambda x: ops.transpose(x, -1, -2),
    np.astype: ops.cast,
    np.round: lambda a, decimals=0: composites.stepwise(lambda values: np.round(values, decimals))(a),
    np.full_like: lambda a, fill_value, dtype=None: a._wrap(np.full(a.shape, fill_value, dtype or a.dtype)),
    np.empty_like: lambda a, dtype=None: a._wrap(np.empty(a.shape, dtype or a.dtype)),
    np.copy: lambda a: ops.clone(a),
    np.zeros_like: lambda a, dtype=None: a._wrap(np.zeros(a.shape, dtype or a.dtype)),
    np.ones_like: lambda a, dtype=None: a._wrap(np.ones(a.shape, dtype or a.dtype)),
}


def _refusal(name: str) -> TypeError:
    return TypeError(
        f"np.{name} is not supported on an amp.Tensor; call it on .numpy() if it needs no gradient"
    )


def _written(out: Any, result: Any) -> Any:
    """`out=`, which is also how `ndarray += tensor` arrives."""
    if np.broadcast_shapes(out.shape, result.shape) != out.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit out= of shape {out.shape}")
    if result.dtype in FLOATS and out.dtype not in FLOATS:
        raise TypeError(f"a result of {result.dtype} does not fit out= of {out.dtype}; use a float array")
    if isinstance(out, Storage):
        return in_place.assign(out, result)
    np.copyto(out, np.asarray(result), casting="unsafe")  # converting refuses to drop a gradient
    return out


def _with_out(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], out: Any) -> Any:
    if out is None:
        return function(*args, **kwargs)
    # The op may keep its operands for backward, and one of them is about to be overwritten.
    operands = [ops.clone(each) if each is out and isinstance(out, Storage) else each for each in args]
    return _written(out, function(*operands, **kwargs))


def _at(ufunc: Any, target: Any, indices: Any, *operands: Any) -> None:
    """Off the tape: `np.asarray` refuses a tensor that needs a gradient."""
    values = np.array(widened(np.asarray(target)))
    ufunc.at(values, values_of(indices), *(widened(np.asarray(each)) for each in operands))
    target[...] = values


def call_ufunc(tensor: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "at":
        return _at(ufunc, *inputs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    (out, *_) = options.pop("out", (None,))
    if method != "__call__" or ufunc not in _UFUNCS or options:
        raise _refusal(name + "".join(f" with {option}=" for option in options))
    if ufunc in _IN_PLACE and isinstance(out, np.ndarray) and out is inputs[0]:
        return ufunc(out, widened(np.asarray(inputs[1])), out=out)  # `x += y` is never cast
    return _with_out(_UFUNCS[ufunc], inputs, {}, out)


def call_function(tensor: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    options = dict(kwargs)
    out = options.pop("out", None)
    if function in _WITHOUT_GRADIENT and out is None:
        return function(*values_of(args), **{name: values_of(each) for name, each in options.items()})
    if function not in _FUNCTIONS:
        raise _refusal(function.__name__)
    if not takes(_FUNCTIONS[function], len(args), tuple(options)):
        raise _refusal(f"{function.__name__} with these arguments")
    return _with_out(_FUNCTIONS[function], args, options, out)

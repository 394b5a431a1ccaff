"""Reductions and softmax. `dim` and `keepdim` are PyTorch's names; `axis` and `keepdims` mean the same."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import Op, op
from amp.frontends.numpy.ops.common import Dims, Result, array_like, axes_of, axis_of, numpy_op, widened
from amp.frontends.numpy.ops.shapes import cast, reshape
from amp.support.dtypes import FLOATS, Array

Axes = tuple[int, ...]


def _dropped(x: Any, dim: Axes, keepdim: bool) -> Any:
    return x if keepdim else x.squeeze(dim)


def _restored(gradient: Array, dim: Axes, keepdim: bool) -> Array:
    return gradient if keepdim else np.expand_dims(gradient, dim)


def _count(x: Array, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim)


def _total(call: Call, x: Array, dim: Axes, keepdim: bool, divisor: int) -> Result:
    if call.dtype not in FLOATS:
        return np.asarray(x.sum(dim, keepdims=keepdim)), None
    shape, dtype = x.shape, x.dtype

    def backward(gradient: Array) -> tuple[Array]:
        share = kernels.elementwise("div", dtype, _restored(gradient, dim, keepdim), float(divisor))
        return (np.broadcast_to(share, shape),)

    sums = _dropped(kernels.reduce("sum", x, dim), dim, keepdim)
    return kernels.elementwise("div", call.dtype, sums, float(divisor)), backward


def _extreme(kind: str) -> Op:
    def define(call: Call, x: Array, dim: Axes, keepdim: bool) -> Result:
        if not _count(x, dim):
            raise ValueError(f"{kind} over an empty axis of shape {x.shape} has no value")
        if call.dtype not in FLOATS:
            return np.asarray(getattr(np, kind)(x, dim, keepdims=keepdim)), None
        best = kernels.reduce(kind, x, dim)

        def backward(gradient: Array) -> tuple[Array]:
            winners = widened(x) == best  # ties share the gradient
            share = widened(_restored(gradient, dim, keepdim))
            return (
                kernels.elementwise(
                    "mul",
                    x.dtype,
                    winners,
                    share / np.maximum(winners.sum(dim, share.dtype, keepdims=True), 1),
                ),
            )

        return kernels.copy(_dropped(best, dim, keepdim), call.dtype), backward

    return Op(kind, define, integers=True)


def _reduction(
    name: str, value: Callable[..., Any], slope: Callable[..., Any], *, integers: bool = False
) -> Op:
    """From `value(x, dim, ...)`, which keeps its axes, and its derivative `slope(x, value, dim, ...)`."""

    def forward(x: Array, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _dropped(np.asarray(value(x, dim, **options)), dim, keepdim)

    def backward(gradient: Array, x: Array, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _restored(gradient, dim, keepdim) * slope(x, value(x, dim, **options), dim, **options)

    return numpy_op(name, forward, backward, integers=integers)


def _centred(x: Array, dim: Axes) -> Any:
    return np.asarray(x - kernels.reduce("sum", x, dim) / _count(x, dim))


def _variance(x: Array, dim: Axes, correction: float) -> Any:
    return kernels.reduce("sum_of_squares", _centred(x, dim), dim) / builtins.max(
        0, _count(x, dim) - correction
    )


def _p_norm(x: Array, dim: Axes, p: float) -> Any:
    if p == 2:
        return np.sqrt(kernels.reduce("sum_of_squares", x, dim))
    if math.isinf(p):
        return kernels.reduce("peak" if p > 0 else "min", np.asarray(np.abs(x)), dim)
    return kernels.reduce("sum", np.asarray(np.abs(x) ** p), dim) ** (1 / p)


def _p_norm_slope(x: Array, y: Array, dim: Axes, p: float) -> Any:
    if math.isinf(p):
        return np.sign(x) * (np.abs(x) == y) / (np.abs(x) == y).sum(dim, keepdims=True)
    return np.where(x == 0, 0, np.sign(x) * (np.abs(x) / y) ** (p - 1))


def _log_sum_exp(x: Array, dim: Axes) -> Any:
    top = np.nan_to_num(kernels.reduce("max", x, dim), posinf=0, neginf=0)
    return top + np.log(kernels.reduce("sum", np.asarray(np.exp(x - top)), dim))


def _product_of_others(x: Array, y: Array, dim: Axes) -> Any:
    zeros, nonzero = (x == 0).sum(dim, keepdims=True), np.where(x == 0, 1, x)
    return np.where(zeros == (x == 0), nonzero.prod(dim, keepdims=True) / nonzero, 0)


@op("compare", view=True)
def _search(call: Call, x: Array, function: Callable[..., Any], dim: Axes, keepdim: bool) -> Result:
    single = function in (np.argmax, np.argmin)
    axis = (dim[0] if len(dim) == 1 else None) if single else dim
    if axis is None and len(dim) != x.ndim:
        raise ValueError(f"{function.__name__} takes one axis or all of them, not {dim}")
    return np.asarray(function(widened(x), axis=axis, keepdims=keepdim)), None


def _with_room(x: Any) -> Any:
    """Booleans and narrow integers as int64, in which NumPy and PyTorch accumulate them too."""
    x = array_like(x)
    return cast(x, np.int64) if x.dtype.kind in "biu" and x.dtype.itemsize < 8 else x


def _public(run: Op, prepare: Callable[[Any], Any] = array_like, **defaults: Any) -> Callable[..., Any]:
    def function(
        x: Any,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        axis: Dims = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        if unexpected := options.keys() - defaults.keys() - {"dtype"}:
            hint = "; pass correction=0 for the biased estimate" * ("correction" in defaults)
            raise TypeError(f"{run.name} has no argument {unexpected.pop()!r}{hint}")
        axes = axes_of(x, axis if dim is None else dim)
        return run(prepare(x), dim=axes, keepdim=bool(keepdim or keepdims), **{**defaults, **options})

    function.__name__ = function.__qualname__ = run.name
    return function


sum = _public(Op("sum", lambda call, x, dim, keepdim: _total(call, x, dim, keepdim, 1), integers=True))
mean = _public(Op("mean", lambda call, x, dim, keepdim: _total(call, x, dim, keepdim, _count(x, dim))))
max, min = _public(_extreme("max")), _public(_extreme("min"))
argmax, argmin, all, any = (
    _public(_search, function=each) for each in (np.argmax, np.argmin, np.all, np.any)
)
prod = _public(
    _reduction("prod", lambda x, dim: x.prod(dim, keepdims=True), _product_of_others, integers=True),
    _with_room,
)
logsumexp = _public(_reduction("logsumexp", _log_sum_exp, lambda x, y, dim: np.exp(x - y)))
var = _public(
    _reduction(
        "var", _variance, lambda x, y, dim, correction: 2 * _centred(x, dim) / (_count(x, dim) - correction)
    ),
    correction=1,
)
std = _public(
    _reduction(
        "std",
        lambda x, dim, correction: np.sqrt(_variance(x, dim, correction)),
        lambda x, y, dim, correction: np.where(
            y == 0, 0, _centred(x, dim) / (y * (_count(x, dim) - correction))
        ),
    ),
    correction=1,
)
_norm = _public(_reduction("norm", _p_norm, _p_norm_slope), p=2)


def norm(x: Any, p: float | str = 2, dim: Dims = None, keepdim: bool = False, **options: Any) -> Any:
    """The vector p-norm of all the elements along `dim`."""
    if p == 0 or (isinstance(p, str) and p != "fro"):
        raise ValueError(f"p must be a non-zero number or 'fro', not {p!r}")
    return _norm(x, dim, keepdim, p=2 if p == "fro" else p, **options)


_cumsum = numpy_op(
    "cumsum",
    lambda x, dim: np.cumsum(x, dim),
    lambda g, x, dim: np.flip(np.cumsum(np.flip(g, dim), dim), dim),
    integers=True,
)


def cumsum(x: Any, dim: int | None = None, *, axis: int | None = None, dtype: object = None) -> Any:
    x, chosen = _with_room(x), axis if dim is None else dim
    return _cumsum(
        reshape(x, -1) if chosen is None else x, dim=0 if chosen is None else axis_of(x, chosen), dtype=dtype
    )


def _softmax(name: str, logarithm: bool) -> Callable[..., Any]:
    @op(name)
    def run(call: Call, x: Array, dim: int) -> Result:
        y, dtype = kernels.softmax(x.swapaxes(dim, -1), call.dtype, logarithm), x.dtype
        return y.swapaxes(dim, -1), lambda g: (
            kernels.softmax_backward(y, g.swapaxes(dim, -1), dtype, logarithm).swapaxes(dim, -1),
        )

    def function(x: Any, dim: int = -1, *, axis: int | None = None, dtype: object = None) -> Any:
        return run(x, dim=axis_of(x, dim if axis is None else axis), dtype=dtype)

    function.__name__ = function.__qualname__ = name
    return function


softmax, log_softmax = _softmax("softmax", False), _softmax("log_softmax", True)

"""Reductions and softmax. `dim` and `keepdim` are PyTorch's names; `axis` and `keepdims` mean the same."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import NumpyOp, op
from amp.frontends.numpy.ops.common import (
    Dims,
    Result,
    array_like,
    axes_of,
    axis_of,
    named,
    op_from_functions,
)
from amp.frontends.numpy.ops.shapes import cast, reshape
from amp.frontends.numpy.tape import Saving
from amp.kernels.settings import without_saturation
from amp.primitives.base import widened
from amp.support.dtypes import FLOATS, NDArray

Axes = tuple[int, ...]


def _drop_axes(x: Any, dim: Axes, keepdim: bool) -> Any:
    return x if keepdim else x.squeeze(dim)


def _restore_axes(gradient: NDArray, dim: Axes, keepdim: bool) -> NDArray:
    return gradient if keepdim else np.expand_dims(gradient, dim)


def _reduced_count(x: NDArray, dim: Axes) -> int:
    """Return how many elements go into each result."""
    return math.prod(x.shape[axis] for axis in dim)


def _sum_or_mean(call: Call, x: NDArray, dim: Axes, keepdim: bool, average: bool = False) -> Result:
    if call.dtype not in FLOATS:
        return np.asarray(x.sum(dim, keepdims=keepdim)), None
    shape, dtype = x.shape, x.dtype
    divisor = float(_reduced_count(x, dim) if average else 1)

    def backward(gradient: NDArray) -> tuple[NDArray]:
        share = kernels.elementwise("div", dtype, _restore_axes(gradient, dim, keepdim), divisor)
        return (np.broadcast_to(share, shape),)

    sums = _drop_axes(kernels.reduce("sum", x, dim), dim, keepdim)
    return kernels.elementwise("div", call.dtype, sums, divisor), backward


def _max_or_min_op(kind: str) -> NumpyOp:
    def define(call: Call, x: NDArray, dim: Axes, keepdim: bool) -> Result:
        if not _reduced_count(x, dim):
            raise ValueError(f"{kind} over an empty axis of shape {x.shape} has no value")
        if call.dtype not in FLOATS:
            return np.asarray(getattr(np, kind)(x, dim, keepdims=keepdim)), None
        best = kernels.reduce(kind, x, dim)

        def backward(saved: Sequence[NDArray], gradient: NDArray) -> tuple[NDArray]:
            x, best = saved
            winners = widened(x) == best  # ties share the gradient
            share = widened(_restore_axes(gradient, dim, keepdim))
            with np.errstate(all="ignore"):  # a NaN has no winner, and so makes every share NaN
                share = share / winners.sum(dim, share.dtype, keepdims=True)
            return (kernels.elementwise("mul", x.dtype, winners, np.asarray(share)),)

        return kernels.copy(_drop_axes(best, dim, keepdim), call.dtype), Saving(backward, (x, best))

    return NumpyOp(kind, define, integers=True)


def _reduction_op(
    name: str, value: Callable[..., Any], slope: Callable[..., Any], *, integers: bool = False
) -> NumpyOp:
    """Return an op made from `value(x, dim, ...)`, which keeps its axes, and its derivative.

    The derivative is called as `slope(x, value, dim, ...)`."""

    def forward(x: NDArray, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _drop_axes(np.asarray(value(x, dim, **options)), dim, keepdim)

    def backward(gradient: NDArray, x: NDArray, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _restore_axes(gradient, dim, keepdim) * slope(x, value(x, dim, **options), dim, **options)

    return op_from_functions(name, forward, backward, integers=integers)


def _centred(x: NDArray, dim: Axes) -> Any:
    """Return `x` less its mean over `dim`."""
    mean = kernels.reduce("sum", x, dim) / _reduced_count(x, dim)
    with without_saturation():  # only an op's result is clamped
        return kernels.elementwise("sub", mean.dtype, x, mean)


def _variance(x: NDArray, dim: Axes, correction: float) -> Any:
    degrees_of_freedom = builtins.max(0, _reduced_count(x, dim) - correction)
    return kernels.reduce("sum_of_squares", _centred(x, dim), dim) / degrees_of_freedom


def _variance_slope(x: NDArray, y: NDArray, dim: Axes, correction: float) -> Any:
    return 2 * _centred(x, dim) / (_reduced_count(x, dim) - correction)


def _deviation(x: NDArray, dim: Axes, correction: float) -> Any:
    return np.sqrt(_variance(x, dim, correction))


def _deviation_slope(x: NDArray, y: NDArray, dim: Axes, correction: float) -> Any:
    return np.where(y == 0, 0, _centred(x, dim) / (y * (_reduced_count(x, dim) - correction)))


def _p_norm(x: NDArray, dim: Axes, p: float) -> Any:
    if p == 2:
        return np.sqrt(kernels.reduce("sum_of_squares", x, dim))
    if math.isinf(p):
        return kernels.reduce("peak" if p > 0 else "min", np.asarray(np.abs(x)), dim)
    return kernels.reduce("sum", np.asarray(np.abs(x) ** p), dim) ** (1 / p)


def _p_norm_slope(x: NDArray, y: NDArray, dim: Axes, p: float) -> Any:
    if math.isinf(p):
        return np.sign(x) * (np.abs(x) == y) / (np.abs(x) == y).sum(dim, keepdims=True)
    return np.where(x == 0, 0, np.sign(x) * (np.abs(x) / y) ** (p - 1))


def _log_sum_exp(x: NDArray, dim: Axes) -> Any:
    top = np.nan_to_num(kernels.reduce("max", x, dim), posinf=0, neginf=0)
    return top + np.log(kernels.reduce("sum", np.asarray(np.exp(x - top)), dim))


def _product(x: NDArray, dim: Axes) -> Any:
    return x.prod(dim, keepdims=True)


def _product_of_others(x: NDArray, y: NDArray, dim: Axes) -> Any:
    """Return the derivative of a product: for each element, the product of the others."""
    zeros = (x == 0).sum(dim, keepdims=True)
    nonzero = np.where(x == 0, 1, x)
    return np.where(zeros == (x == 0), nonzero.prod(dim, keepdims=True) / nonzero, 0)


@op("compare", view=True)
def _search(call: Call, x: NDArray, function: Callable[..., Any], dim: Axes, keepdim: bool) -> Result:
    """Compute argmax, argmin, all or any, which have no gradient."""
    axis: Axes | int | None = dim
    if function in (np.argmax, np.argmin):
        axis = dim[0] if len(dim) == 1 else None
    if axis is None and len(dim) != x.ndim:
        raise ValueError(f"{function.__name__} takes one axis or all of them, not {dim}")
    return np.asarray(function(widened(x), axis=axis, keepdims=keepdim)), None


def _as_accumulator(x: Any) -> Any:
    """Return booleans and narrow integers as int64, in which NumPy and PyTorch accumulate them too."""
    x = array_like(x)
    return cast(x, np.int64) if x.dtype.kind in "biu" and x.dtype.itemsize < 8 else x


def _public_reduction(
    run: NumpyOp, summary: str, prepare: Callable[[Any], Any] = array_like, **defaults: Any
) -> Callable[..., Any]:
    """Return the public function of a reduction op, with PyTorch's and NumPy's argument names."""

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
            hint = "; pass correction=0 for the biased estimate" if "correction" in defaults else ""
            raise TypeError(f"{run.name} has no argument {unexpected.pop()!r}{hint}")
        axes = axes_of(x, axis if dim is None else dim)
        return run(prepare(x), dim=axes, keepdim=bool(keepdim or keepdims), **{**defaults, **options})

    return named(function, run.name, f"Return {summary} along the axes `dim`, or over all elements.")


def _public_search(function: Callable[..., Any], summary: str) -> Callable[..., Any]:
    """Return the public function for argmax, argmin, all or any."""
    search = _public_reduction(_search, summary, function=function)
    return named(search, function.__name__, search.__doc__)


sum = _public_reduction(NumpyOp("sum", _sum_or_mean, integers=True), "the sum")
mean = _public_reduction(NumpyOp("mean", functools.partial(_sum_or_mean, average=True)), "the mean")
max = _public_reduction(_max_or_min_op("max"), "the largest value, without its index,")
min = _public_reduction(_max_or_min_op("min"), "the smallest value, without its index,")
argmax = _public_search(np.argmax, "the index of the largest value")
argmin = _public_search(np.argmin, "the index of the smallest value")
all = _public_search(np.all, "whether every value is true")
any = _public_search(np.any, "whether some value is true")
prod = _public_reduction(
    _reduction_op("prod", _product, _product_of_others, integers=True), "the product", _as_accumulator
)
logsumexp = _public_reduction(
    _reduction_op("logsumexp", _log_sum_exp, lambda x, y, dim: np.exp(x - y)),
    "`log(sum(exp(x)))`, without overflow,",
)
var = _public_reduction(
    _reduction_op("var", _variance, _variance_slope),
    "the variance, unbiased unless `correction=0`,",
    correction=1,
)
std = _public_reduction(
    _reduction_op("std", _deviation, _deviation_slope),
    "the square root of the variance, which is unbiased unless `correction=0`,",
    correction=1,
)
_norm = _public_reduction(_reduction_op("norm", _p_norm, _p_norm_slope), "the p-norm", p=2)


def norm(x: Any, p: float | str = 2, dim: Dims = None, keepdim: bool = False, **options: Any) -> Any:
    """Return the vector p-norm of all the elements along `dim`."""
    if p == 0 or (isinstance(p, str) and p != "fro"):
        raise ValueError(f"p must be a non-zero number or 'fro', not {p!r}")
    return _norm(x, dim, keepdim, p=2 if p == "fro" else p, **options)


_cumsum = op_from_functions(
    "cumsum",
    lambda x, dim: np.cumsum(x, dim),
    lambda g, x, dim: np.flip(np.cumsum(np.flip(g, dim), dim), dim),
    integers=True,
)


def cumsum(x: Any, dim: int | None = None, *, axis: int | None = None, dtype: object = None) -> Any:
    """Return the running sum along `dim`, or over the flattened elements."""
    x = _as_accumulator(x)
    chosen = axis if dim is None else dim
    return _cumsum(
        reshape(x, -1) if chosen is None else x, dim=0 if chosen is None else axis_of(x, chosen), dtype=dtype
    )


def _softmax(name: str, summary: str, *, logarithm: bool) -> Callable[..., Any]:
    """Return the public function for softmax or log_softmax."""

    @op(name)
    def run(call: Call, x: NDArray, dim: int) -> Result:
        y = kernels.softmax(x.swapaxes(dim, -1), call.dtype, logarithm)
        dtype = x.dtype

        def backward(saved: Sequence[NDArray], gradient: NDArray) -> tuple[NDArray]:
            rows = kernels.softmax_backward(saved[0], gradient.swapaxes(dim, -1), dtype, logarithm)
            return (rows.swapaxes(dim, -1),)

        return y.swapaxes(dim, -1), Saving(backward, (y,))

    def function(x: Any, dim: int = -1, *, axis: int | None = None, dtype: object = None) -> Any:
        return run(x, dim=axis_of(x, dim if axis is None else axis), dtype=dtype)

    return named(function, name, summary)


softmax = _softmax("softmax", "Return `exp(x)` over its sum along `dim`.", logarithm=False)
log_softmax = _softmax("log_softmax", "Return `log(softmax(x, dim))`, without underflow.", logarithm=True)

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
from amp.frontends.numpy.dispatch import Op, op
from amp.frontends.numpy.ops.common import Dims, Result, array_like, axes_of, axis_of, named, numpy_op
from amp.frontends.numpy.ops.shapes import cast, reshape
from amp.frontends.numpy.tape import Saving
from amp.kernels.settings import without_saturation
from amp.primitives.base import widened
from amp.support.dtypes import FLOATS, NDArray

Axes = tuple[int, ...]


def _dropped(x: Any, dim: Axes, keepdim: bool) -> Any:
    return x if keepdim else x.squeeze(dim)


def _restored(gradient: NDArray, dim: Axes, keepdim: bool) -> NDArray:
    return gradient if keepdim else np.expand_dims(gradient, dim)


def _count(x: NDArray, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim)


def _total(call: Call, x: NDArray, dim: Axes, keepdim: bool, average: bool = False) -> Result:
    if call.dtype not in FLOATS:
        return np.asarray(x.sum(dim, keepdims=keepdim)), None
    shape, dtype = x.shape, x.dtype
    divisor = float(_count(x, dim) if average else 1)

    def backward(gradient: NDArray) -> tuple[NDArray]:
        share = kernels.elementwise("div", dtype, _restored(gradient, dim, keepdim), divisor)
        return (np.broadcast_to(share, shape),)

    sums = _dropped(kernels.reduce("sum", x, dim), dim, keepdim)
    return kernels.elementwise("div", call.dtype, sums, divisor), backward


def _extreme(kind: str) -> Op:
    def define(call: Call, x: NDArray, dim: Axes, keepdim: bool) -> Result:
        if not _count(x, dim):
            raise ValueError(f"{kind} over an empty axis of shape {x.shape} has no value")
        if call.dtype not in FLOATS:
            return np.asarray(getattr(np, kind)(x, dim, keepdims=keepdim)), None
        best = kernels.reduce(kind, x, dim)

        def backward(saved: Sequence[NDArray], gradient: NDArray) -> tuple[NDArray]:
            x, best = saved
            winners = widened(x) == best  # ties share the gradient
            share = widened(_restored(gradient, dim, keepdim))
            with np.errstate(all="ignore"):  # a NaN has no winner, and so makes every share NaN
                share = share / winners.sum(dim, share.dtype, keepdims=True)
            return (kernels.elementwise("mul", x.dtype, winners, np.asarray(share)),)

        return kernels.copy(_dropped(best, dim, keepdim), call.dtype), Saving(backward, (x, best))

    return Op(kind, define, integers=True)


def _reduction(
    name: str, value: Callable[..., Any], slope: Callable[..., Any], *, integers: bool = False
) -> Op:
    """From `value(x, dim, ...)`, which keeps its axes, and its derivative `slope(x, value, dim, ...)`."""

    def forward(x: NDArray, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _dropped(np.asarray(value(x, dim, **options)), dim, keepdim)

    def backward(gradient: NDArray, x: NDArray, dim: Axes, keepdim: bool, **options: Any) -> Any:
        return _restored(gradient, dim, keepdim) * slope(x, value(x, dim, **options), dim, **options)

    return numpy_op(name, forward, backward, integers=integers)


def _centred(x: NDArray, dim: Axes) -> Any:
    mean = kernels.reduce("sum", x, dim) / _count(x, dim)
    with without_saturation():  # only an op's result is clamped
        return kernels.elementwise("sub", mean.dtype, x, mean)


def _variance(x: NDArray, dim: Axes, correction: float) -> Any:
    degrees_of_freedom = builtins.max(0, _count(x, dim) - correction)
    return kernels.reduce("sum_of_squares", _centred(x, dim), dim) / degrees_of_freedom


def _variance_slope(x: NDArray, y: NDArray, dim: Axes, correction: float) -> Any:
    return 2 * _centred(x, dim) / (_count(x, dim) - correction)


def _deviation(x: NDArray, dim: Axes, correction: float) -> Any:
    return np.sqrt(_variance(x, dim, correction))


def _deviation_slope(x: NDArray, y: NDArray, dim: Axes, correction: float) -> Any:
    return np.where(y == 0, 0, _centred(x, dim) / (y * (_count(x, dim) - correction)))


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
    zeros = (x == 0).sum(dim, keepdims=True)
    nonzero = np.where(x == 0, 1, x)
    return np.where(zeros == (x == 0), nonzero.prod(dim, keepdims=True) / nonzero, 0)


@op("compare", view=True)
def _search(call: Call, x: NDArray, function: Callable[..., Any], dim: Axes, keepdim: bool) -> Result:
    axis: Axes | int | None = dim
    if function in (np.argmax, np.argmin):
        axis = dim[0] if len(dim) == 1 else None
    if axis is None and len(dim) != x.ndim:
        raise ValueError(f"{function.__name__} takes one axis or all of them, not {dim}")
    return np.asarray(function(widened(x), axis=axis, keepdims=keepdim)), None


def _with_room(x: Any) -> Any:
    """Booleans and narrow integers as int64, in which NumPy and PyTorch accumulate them too."""
    x = array_like(x)
    return cast(x, np.int64) if x.dtype.kind in "biu" and x.dtype.itemsize < 8 else x


def _public(
    run: Op, summary: str, prepare: Callable[[Any], Any] = array_like, **defaults: Any
) -> Callable[..., Any]:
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

    return named(function, run.name, f"{summary} along the axes `dim`, or over all elements.")


def _searching(function: Callable[..., Any], summary: str) -> Callable[..., Any]:
    search = _public(_search, summary, function=function)
    return named(search, function.__name__, search.__doc__)


sum = _public(Op("sum", _total, integers=True), "The sum")
mean = _public(Op("mean", functools.partial(_total, average=True)), "The mean")
max = _public(_extreme("max"), "The largest value, without its index,")
min = _public(_extreme("min"), "The smallest value, without its index,")
argmax = _searching(np.argmax, "The index of the largest value")
argmin = _searching(np.argmin, "The index of the smallest value")
all = _searching(np.all, "Whether every value is true")
any = _searching(np.any, "Whether some value is true")
prod = _public(_reduction("prod", _product, _product_of_others, integers=True), "The product", _with_room)
logsumexp = _public(
    _reduction("logsumexp", _log_sum_exp, lambda x, y, dim: np.exp(x - y)),
    "`log(sum(exp(x)))`, without overflow,",
)
var = _public(
    _reduction("var", _variance, _variance_slope),
    "The variance, unbiased unless `correction=0`,",
    correction=1,
)
std = _public(
    _reduction("std", _deviation, _deviation_slope),
    "The square root of the variance, which is unbiased unless `correction=0`,",
    correction=1,
)
_norm = _public(_reduction("norm", _p_norm, _p_norm_slope), "The p-norm", p=2)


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
    """The running sum along `dim`, or over the flattened elements."""
    x = _with_room(x)
    chosen = axis if dim is None else dim
    return _cumsum(
        reshape(x, -1) if chosen is None else x, dim=0 if chosen is None else axis_of(x, chosen), dtype=dtype
    )


def _softmax(name: str, summary: str, *, logarithm: bool) -> Callable[..., Any]:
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


softmax = _softmax("softmax", "`exp(x)` over its sum along `dim`.", logarithm=False)
log_softmax = _softmax("log_softmax", "`log(softmax(x, dim))`, without underflow.", logarithm=True)

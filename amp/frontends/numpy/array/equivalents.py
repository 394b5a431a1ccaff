"""Which op of the vocabulary each NumPy function is.

An equivalent takes NumPy's arguments, and returns `NotImplemented` for a form that its op does not have."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.frontends.numpy import ops
from amp.frontends.numpy.array import products
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import WEIGHT, Op
from amp.frontends.numpy.ops.common import takes
from amp.policy import vocabulary
from amp.primitives.base import rounded, widened
from amp.support.dtypes import NDArray


class Equivalent(NamedTuple):
    run: Callable[..., Any]
    operands: slice  # the positional arguments that hold the values; of the first, if it is a sequence
    in_sequence: bool = False
    accumulates: bool = False  # so that outside a block its result should be fp32, not 16 bits
    in_place: Op | None = None  # the form of `x += y`
    gives_scalars: bool = True  # for a result with no axes, as most of NumPy does


_FIRST = slice(1)
_TWO = slice(2)
_ALL = slice(None)


def _in_numpy(call: Call, *operands: Any, function: Callable[..., Any]) -> tuple[NDArray, None]:
    with np.errstate(all="ignore"):
        return rounded(function(*map(widened, operands)), call.dtype), None


def _computed(name: str, function: Callable[..., Any], count: int, accumulates: bool = False) -> Equivalent:
    """An op that has no kernel. NumPy computes it in fp32, between the policy's casts."""
    op = Op(name, _in_numpy, for_tensors=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") is not None:
            return NotImplemented
        return op(*args[:count], function=lambda *operands: function(*operands, *args[count:], **kwargs))

    return Equivalent(run, slice(count), accumulates=accumulates)


def _in_place(name: str) -> Op:
    def define(call: Call, *operands: Any, out: NDArray | None = None) -> tuple[NDArray, None]:
        return kernels.elementwise(name, call.dtype, *operands, out=out), None

    return Op(name, define, WEIGHT, for_tensors=False)


def _reduction(op: Callable[..., Any], accumulates: bool = True) -> Equivalent:
    def run(a: Any, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Any:
        return op(a, axis, keepdims) if dtype is None and a.ndim else NotImplemented

    return Equivalent(run, _FIRST, accumulates=accumulates)


def _spread(op: Callable[..., Any]) -> Equivalent:
    def run(a: Any, axis: Any = None, *, dtype: Any = None, ddof: float = 0, keepdims: bool = False) -> Any:
        return op(a, axis, keepdims, correction=ddof) if dtype is None and a.ndim else NotImplemented

    return Equivalent(run, _FIRST, accumulates=True)


def _along_first_axis(equivalent: Equivalent) -> Equivalent:
    """A ufunc's methods default to axis 0, where the functions default to all axes."""

    def run(a: Any, axis: Any = 0, **options: Any) -> Any:
        return attempt(equivalent.run, (a, axis), options) if a.ndim else NotImplemented

    return equivalent._replace(run=run)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return ops.where(np.asarray(condition, bool), x, y)


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    return ops.clip(a, a_min, a_max)


def _einsum(equation: Any, *operands: Any, optimize: Any = False) -> Any:
    """With one operand it may be a view, and it multiplies nothing."""
    return (
        ops.einsum(equation, *operands) if isinstance(equation, str) and len(operands) > 1 else NotImplemented
    )


def _concatenate(arrays: Any, axis: int | None = 0) -> Any:
    return ops.concat([np.ravel(each) for each in arrays]) if axis is None else ops.concat(arrays, axis)


def _hstack(tup: Any) -> Any:
    parts = [np.atleast_1d(each) for each in tup]
    return ops.concat(parts, min(1, parts[0].ndim - 1))


_SUM = _reduction(ops.sum)
_PROD = _reduction(ops.prod)
_MAX = _reduction(ops.max, False)
_MIN = _reduction(ops.min, False)
_CUMSUM = _computed("cumsum", np.cumsum, 1, True)
_CUMPROD = _computed("cumprod", np.cumprod, 1, True)
_NORMS: tuple[Any, ...] = np.linalg.norm, np.linalg.vector_norm, np.linalg.matrix_norm

FUNCTIONS: dict[Any, Equivalent] = {
    **{np.sum: _SUM, np.prod: _PROD, np.max: _MAX, np.amax: _MAX, np.min: _MIN, np.amin: _MIN},
    **{np.mean: _reduction(ops.mean), np.var: _spread(ops.var), np.std: _spread(ops.std)},
    **{np.cumsum: _CUMSUM, np.cumprod: _CUMPROD},
    np.cumulative_sum: _computed("cumsum", np.cumulative_sum, 1, True),
    np.cumulative_prod: _computed("cumprod", np.cumulative_prod, 1, True),
    **{function: _computed("norm", function, 1, True) for function in _NORMS},
    **{function: _computed("outer", function, 2) for function in (np.outer, np.linalg.outer)},
    **{function: _computed("cross", function, 2) for function in (np.cross, np.linalg.cross)},
    **{
        function: Equivalent(products.tensordot, _TWO, gives_scalars=False)
        for function in (np.tensordot, np.linalg.tensordot)
    },
    np.pad: _computed("pad", np.pad, 1),
    np.take_along_axis: _computed("gather", np.take_along_axis, 1),
    np.dot: Equivalent(products.dot, _TWO),
    np.inner: Equivalent(products.inner, _TWO),
    np.vdot: Equivalent(products.vdot, _TWO, accumulates=True),
    np.linalg.matmul: Equivalent(ops.matmul, _TWO),
    np.linalg.vecdot: Equivalent(products.vecdot, _TWO),
    np.linalg.multi_dot: Equivalent(lambda arrays: products.multi_dot(*arrays), _ALL, in_sequence=True),
    np.einsum: Equivalent(_einsum, slice(1, None)),
    np.where: Equivalent(_where, slice(1, 3), gives_scalars=False),
    np.clip: Equivalent(_clip, slice(3), in_place=_in_place("clip")),
    np.concatenate: Equivalent(_concatenate, _ALL, in_sequence=True),
    np.stack: Equivalent(lambda arrays, axis=0: ops.stack(arrays, axis), _ALL, in_sequence=True),
    np.hstack: Equivalent(_hstack, _ALL, in_sequence=True),
    np.vstack: Equivalent(
        lambda tup: ops.concat([np.atleast_2d(each) for each in tup]), _ALL, in_sequence=True
    ),
}

_UFUNC_METHODS: dict[tuple[Any, str], Equivalent] = {
    (np.add, "reduce"): _along_first_axis(_SUM),
    (np.multiply, "reduce"): _along_first_axis(_PROD),
    (np.maximum, "reduce"): _along_first_axis(_MAX),
    (np.minimum, "reduce"): _along_first_axis(_MIN),
    (np.add, "accumulate"): _along_first_axis(_CUMSUM),
    (np.multiply, "accumulate"): _along_first_axis(_CUMPROD),
    (np.multiply, "outer"): _computed("outer", np.multiply.outer, 2),
}
_PRODUCTS: dict[str, Callable[..., Any]] = {
    "matmul": ops.matmul,
    "vecdot": products.vecdot,
    "matvec": products.matvec,
    "vecmat": products.vecmat,
}
_UPDATES = ("add", "sub", "mul", "div", "maximum", "minimum")
_SCIPY_NAMES = {"expit": "sigmoid", "log_expit": "logsigmoid"}


@functools.lru_cache(maxsize=512)
def of_ufunc(ufunc: Any, method: str) -> Equivalent | None:
    """NumPy's and SciPy's ufuncs find their op by name or alias. Another's "gelu" may mean anything."""
    if method != "__call__":
        return _UFUNC_METHODS.get((ufunc, method))
    spelling = ufunc.__name__
    if not any(getattr(home, spelling, None) is ufunc for home in (np, sys.modules.get("scipy.special"))):
        return None
    if spelling in _PRODUCTS:
        return Equivalent(_PRODUCTS[spelling], _ALL)
    names = vocabulary.lookup(_SCIPY_NAMES.get(spelling, spelling))
    if not names or (ufunc.nin > 1 and not hasattr(np, spelling)):
        return None  # SciPy's `huber` and `kl_div` are not the losses of those names
    name = names[0]
    if name == "compare":
        return Equivalent(ops.comparison(ufunc), _ALL)
    if not hasattr(ops, name):
        computed = _computed(name, ufunc, ufunc.nin)
        return computed._replace(run=lambda *operands: computed.run(*operands))  # no keywords
    return Equivalent(getattr(ops, name), _ALL, in_place=_in_place(name) if name in _UPDATES else None)


def attempt(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run(*args, **kwargs) if takes(run, len(args), tuple(kwargs)) else NotImplemented

"""Equivalents: the ops that stand in for NumPy's functions on an `Array`. `functions.py` lists them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.frontends.numpy import ops
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import WEIGHT, NumpyOp
from amp.frontends.numpy.ops.common import takes
from amp.primitives.base import rounded, widened
from amp.support.dtypes import NDArray


class Equivalent(NamedTuple):
    """How one NumPy function runs as an op."""

    run: Callable[..., Any]  # takes NumPy's arguments, and returns NotImplemented for a form that it lacks
    operands: slice  # which positional arguments hold the values
    in_sequence: bool = False  # the operands are the items of the first argument
    accumulates: bool = False  # outside a block its result should be fp32, not 16 bits
    needs_axes: bool = False  # a 0-d operand is left to NumPy
    in_place: NumpyOp | None = None  # the op for the form `x += y`
    gives_scalars: bool = True  # a result with no axes becomes a scalar, as in most of NumPy


FIRST = slice(1)
FIRST_TWO = slice(2)
ALL = slice(None)


def call_if_accepted(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `run(*args, **kwargs)`, or NotImplemented if its signature does not take these arguments."""
    return run(*args, **kwargs) if takes(run, len(args), tuple(kwargs)) else NotImplemented


def _run_in_numpy(call: Call, *operands: Any, function: Callable[..., Any]) -> tuple[NDArray, None]:
    with np.errstate(all="ignore"):
        return rounded(function(*map(widened, operands)), call.dtype), None


def computed_by_numpy(
    name: str, function: Callable[..., Any], count: int, accumulates: bool = False
) -> Equivalent:
    """Return an op with no kernel, which NumPy computes in fp32 between the policy's casts.

    The function's first `count` arguments are its operands."""
    op = NumpyOp(name, _run_in_numpy, for_tensors=False)

    def run(*args: Any, **kwargs: Any) -> Any:
        return op(*args[:count], function=lambda *operands: function(*operands, *args[count:], **kwargs))

    return Equivalent(run, slice(count), accumulates=accumulates)


def in_place_op(name: str) -> NumpyOp:
    """Return the form of an elementwise op that can write to `out`, and never casts its operands down."""

    def define(call: Call, *operands: Any, out: NDArray | None = None) -> tuple[NDArray, None]:
        return kernels.elementwise(name, call.dtype, *operands, out=out), None

    return NumpyOp(name, define, WEIGHT, for_tensors=False)


def along_first_axis(reduction: Equivalent | None) -> Equivalent:
    """Return the reduction with a default axis of 0, as a ufunc's methods have."""
    assert reduction is not None

    def run(a: Any, axis: Any = 0, **options: Any) -> Any:
        return call_if_accepted(reduction.run, (a, axis), options)

    return reduction._replace(run=run, needs_axes=True)


def where(condition: Any, x: Any, y: Any) -> Any:
    return ops.where(np.asarray(condition, bool), x, y)


def clip(a: Any, a_min: Any, a_max: Any) -> Any:
    return ops.clip(a, a_min, a_max)


def einsum(equation: Any, *operands: Any, optimize: Any = False) -> Any:
    if not isinstance(equation, str) or len(operands) < 2:
        return NotImplemented  # with one operand it multiplies nothing, and may be a view
    return ops.einsum(equation, *operands)


def hstack(tup: Any) -> Any:
    parts = [np.atleast_1d(each) for each in tup]
    return ops.concat(parts, min(1, parts[0].ndim - 1))


def vstack(tup: Any) -> Any:
    return ops.concat([np.atleast_2d(each) for each in tup])

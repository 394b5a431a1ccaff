"""What the op definitions share: argument checks, and ops written in plain NumPy."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import VALUE, NumpyOp
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tape import Backward, Saving
from amp.policy import vocabulary
from amp.primitives.base import rounded, widened
from amp.support.dtypes import NDArray

Result = tuple[NDArray, Backward | None]
Function = TypeVar("Function", bound=Callable[..., Any])
Dims = int | Sequence[int] | None
_SHAPED = Storage, np.ndarray


def named(function: Function, name: str, summary: str | None) -> Function:
    """Set the name and the docstring of a function that a factory made, and return it."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


@functools.lru_cache(maxsize=1024)
def takes(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    """Return whether the function can be called with `count` positional arguments and these keywords."""
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def shape_of(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, _SHAPED) else as_array(x).shape


def array_like(x: Any) -> Any:
    """Return a tensor or an array as it is, and a number or a list as an array."""
    return x if isinstance(x, _SHAPED) else as_array(x)


def axis_of(x: Any, dim: int) -> int:
    """Return `dim` as an axis of `x` that counts from 0."""
    return int(normalize_axis_index(dim, len(shape_of(x))))


def axes_of(x: Any, dims: Dims) -> tuple[int, ...]:
    """Return `dims` as sorted axes of `x` that count from 0. None means all."""
    ndim = len(shape_of(x))
    return tuple(range(ndim)) if dims is None else tuple(sorted(normalize_axis_tuple(dims, ndim)))


def along(axis: int, part: Any) -> tuple[Any, ...]:
    """Return the key that applies `part` to one axis, and keeps the others whole."""
    return (*[slice(None)] * axis, part)


def sizes(value: int | Sequence[int], count: int, name: str, least: int) -> tuple[int, ...]:
    """Return a setting as one whole number for each of `count` axes, or raise if any is below `least`."""
    try:
        each = tuple(map(operator.index, value if isinstance(value, Sequence) else (value,)))
    except TypeError:
        each = ()
    if len(each) not in (1, count) or min(each) < least:
        raise ValueError(f"{name} must be one whole number from {least}, or {count} of them, not {value!r}")
    return each * (count // len(each))


def run_primitive(primitive: Any, call: Call, *operands: Any) -> Result:
    """Run a primitive's forward pass, and return the result and, if it is needed, the backward function."""
    request = call.request
    result, saved = primitive.forward(request, *operands)
    if True not in call.needs:
        return result, None
    return result, Saving(functools.partial(primitive.backward, request), saved)


def op_from_functions(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None,
    roles: str = VALUE,
    *,
    integers: bool = False,
) -> NumpyOp:
    """Return an op that runs NumPy functions on operands widened to fp32.

    The tape keeps the operands in the dtype that they came in."""

    def define(call: Call, *operands: Any, **options: Any) -> Result:
        def gradients(operands: Sequence[Any], gradient: NDArray) -> list[NDArray | None]:
            if backward is None:
                raise RuntimeError(f"the op {name!r} was registered without a gradient; pass backward=")
            with np.errstate(all="ignore"):
                given = backward(widened(gradient), *map(widened, operands), **options)
            given = given if isinstance(given, tuple | list) else (given,)
            if len(given) > len(operands) or any(call.needs[len(given) :]):
                raise ValueError(
                    f"the backward of {name!r} gave {len(given)} gradients for {len(operands)} operands"
                )
            return [
                _sum_to_operand(name, np.asarray(each), operand) if needed and each is not None else None
                for each, operand, needed in zip(given, operands, call.needs, strict=False)
            ]

        with np.errstate(all="ignore"):
            result = rounded(forward(*map(widened, operands), **options), call.dtype)
        return result, Saving(gradients, operands)

    return NumpyOp(name, define, roles, integers=integers)


def _sum_to_operand(name: str, gradient: NDArray, operand: NDArray) -> NDArray:
    """Return a gradient summed to its operand's shape, in its operand's dtype."""
    try:
        full = np.broadcast_to(gradient, np.broadcast_shapes(gradient.shape, operand.shape))
    except ValueError:
        raise ValueError(
            f"the backward of {name!r} gave shape {gradient.shape} for an operand of {operand.shape}"
        ) from None
    return kernels.sum_to(full, operand.shape, operand.dtype)


def register_op(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    list_class: str | None = None,
) -> Callable[..., Any]:
    """Add an op that lists can name, and return the function that runs it.

    `forward(*arrays, **options)` gives the result, and `backward(gradient, *arrays, **options)` one gradient
    for each array. Both get their arrays cast by the policy and then widened to fp32; what they return is
    rounded once. `list_class` is `"white"`, `"black"`, or None to follow the inputs.
    """
    if not callable(forward) or not (backward is None or callable(backward)):
        raise TypeError("forward and backward must be functions of NumPy arrays")
    vocabulary.add_user_op(name, list_class)
    return op_from_functions(name, forward, backward)

"""NumPy's two protocols on tensors.

Each call runs as ops or is refused, so none leaves the tape unnoticed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from amp.frontends.numpy import functions, in_place, ops
from amp.frontends.numpy.composites import values_of
from amp.frontends.numpy.ops.common import takes
from amp.frontends.numpy.storage import Storage
from amp.primitives.base import widened
from amp.support.dtypes import FLOATS

_IN_PLACE = (np.add, np.subtract, np.multiply, np.divide)


def _unsupported(name: str) -> TypeError:
    return TypeError(
        f"np.{name} is not supported on an amp.Tensor; call it on .numpy() if it needs no gradient"
    )


def _write_to_out(out: Any, result: Any) -> Any:
    """Store a result in `out`, and return `out`. `ndarray += tensor` arrives this way too."""
    if np.broadcast_shapes(out.shape, result.shape) != out.shape:
        raise ValueError(f"a result of shape {result.shape} does not fit out= of shape {out.shape}")
    if result.dtype in FLOATS and out.dtype not in FLOATS:
        raise TypeError(f"a result of {result.dtype} does not fit out= of {out.dtype}; use a float array")
    if isinstance(out, Storage):
        return in_place.assign(out, result)
    np.copyto(out, np.asarray(result), casting="unsafe")  # converting refuses to drop a gradient
    return out


def _call_with_out(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], out: Any) -> Any:
    """Call the function, and store its result in `out` if that is given."""
    if out is None:
        return function(*args, **kwargs)
    # The op may keep its operands for backward, and one of them is about to be overwritten.
    operands = [ops.clone(each) if each is out and isinstance(out, Storage) else each for each in args]
    return _write_to_out(out, function(*operands, **kwargs))


def _ufunc_at(ufunc: Any, target: Any, indices: Any, *operands: Any) -> None:
    """Run `ufunc.at` off the tape. `np.asarray` refuses a tensor that needs a gradient."""
    values = np.array(widened(np.asarray(target)))
    ufunc.at(values, values_of(indices), *(widened(np.asarray(each)) for each in operands))
    target[...] = values


def call_ufunc(tensor: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    """Run a ufunc that was given a tensor. This is `Tensor.__array_ufunc__`."""
    if method == "at":
        return _ufunc_at(ufunc, *inputs)
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    (out, *_) = options.pop("out", (None,))
    if (run := functions.ufunc_entry(ufunc, method).on_tensors) is None or options:
        raise _unsupported(name + "".join(f" with {option}=" for option in options))
    if ufunc in _IN_PLACE and isinstance(out, np.ndarray) and out is inputs[0]:
        return ufunc(out, widened(np.asarray(inputs[1])), out=out)  # `x += y` is never cast
    return _call_with_out(run, inputs, {}, out)


def call_function(tensor: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a NumPy function that was given a tensor. This is `Tensor.__array_function__`."""
    options = dict(kwargs)
    out = options.pop("out", None)
    if (run := functions.TABLE.get(function, functions.UNLISTED).on_tensors) is None:
        raise _unsupported(function.__name__)
    if not takes(run, len(args), tuple(options)):
        raise _unsupported(f"{function.__name__} with these arguments")
    return _call_with_out(run, args, options, out)

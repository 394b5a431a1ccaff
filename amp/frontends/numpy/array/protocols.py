"""NumPy's two protocols on an `Array`. A call runs as an op if it has an equivalent, and else in NumPy."""

from __future__ import annotations

import functools
import inspect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.frontends import events
from amp.frontends.numpy.array import arithmetic
from amp.frontends.numpy.array.equivalents import Equivalent, call_if_accepted
from amp.frontends.numpy.array.fallback import NumpyCall, converted, is_storable, store
from amp.frontends.numpy.array.gradients import note_clipping
from amp.frontends.numpy.functions import TABLE, UNLISTED, FunctionEntry, Kind, ufunc_entry
from amp.frontends.numpy.marked import Marked, as_scalar, in_block, latest_priority, mark, unmarked
from amp.frontends.numpy.storage import Storage, map_arrays
from amp.policy import active
from amp.support.dtypes import BFLOAT16, CASTABLE, FLOAT32, FLOAT64, FLOATS, LARGEST, LOW

_NUMBERS = (bool, int, float)
_SUMS = np.add, np.subtract
_UPDATES = frozenset({*_SUMS, np.multiply, np.divide})
# The parameters of functions that are written in C, for which older NumPy gives no signature.
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    np.dot: ("a", "b", "out"),
    np.concatenate: ("arrays", "axis", "out"),
    np.empty_like: ("prototype", "dtype", "order", "subok", "shape"),
}


def _kernels_can_read(operands: Sequence[Any]) -> bool:
    """Return whether all are real numbers or non-empty arrays of them, and one is a float `Array`."""
    found = False
    for each in operands:
        if isinstance(each, Marked) or type(each) is np.ndarray or isinstance(each, np.generic):
            is_float = each.dtype in FLOATS
            if not each.size or not (is_float or each.dtype.kind in "biu"):
                return False
            found = found or (is_float and isinstance(each, Marked))
        elif type(each) not in _NUMBERS:
            return False
    return found


def _are_one_low_dtype(operands: Sequence[Any]) -> bool:
    """Return whether NumPy's own result would be 16 bits, from its slow loops."""
    dtypes = {each.dtype for each in operands if hasattr(each, "dtype") and each.dtype.kind != "b"}
    return len(dtypes) == 1 and dtypes <= LOW


def _overlaps_operand(target: Any, operands: Sequence[Any]) -> bool:
    """Return whether the target may share memory with an operand other than itself."""
    memory = unmarked(target)
    others = (each for each in operands if each is not target and isinstance(each, np.ndarray))
    return any(np.may_share_memory(memory, unmarked(each)) for each in others)


def _update_in_place(equivalent: Equivalent, operands: Sequence[Any], target: Any) -> Any:
    """Run an update such as `x += y`, and return `x`.

    It is never cast and rounds once to the dtype of `x`, so a weight stays fp32."""
    assert equivalent.in_place is not None
    if target.dtype not in CASTABLE or np.broadcast(*operands).shape != target.shape:
        return NotImplemented
    # An event shows the operands as they were.
    if events.observers.get() or _overlaps_operand(target, operands):
        store(target, equivalent.in_place(*operands, dtype=target.dtype))
    else:
        equivalent.in_place(*operands, dtype=target.dtype, out=unmarked(target))
    return target


def _as_operand(value: Any) -> Any:
    return np.asarray(value) if type(value) in (list, tuple) else value


def _try_as_op(equivalent: Equivalent, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
    """Return the result of a call run as its op, or NotImplemented if NumPy should run it."""
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    if equivalent.in_sequence and not (args and type(args[0]) in (list, tuple)):
        return NotImplemented
    given = list(args[0] if equivalent.in_sequence else args)
    given[equivalent.operands] = operands = [_as_operand(each) for each in given[equivalent.operands]]
    args = (given, *args[1:]) if equivalent.in_sequence else tuple(given)
    is_intercepted = in_block() or events.observers.get()
    if not (is_intercepted or (not equivalent.accumulates and _are_one_low_dtype(operands))):
        return NotImplemented
    if not _kernels_can_read(operands) or not (out is None or is_storable(out)):
        return NotImplemented
    if (kwargs and kwargs.pop("dtype", None) is not None) or (equivalent.needs_axes and not operands[0].ndim):
        return NotImplemented
    if out is not None and equivalent.in_place and any(each is out for each in operands):
        return NotImplemented if kwargs else _update_in_place(equivalent, operands, out)
    result = call_if_accepted(equivalent.run, args, kwargs)
    if result is NotImplemented:
        return result
    if out is None:
        return as_scalar(result[()]) if equivalent.gives_scalars and not result.ndim else result
    if result.shape != out.shape:
        return NotImplemented  # NumPy broadcasts to some `out`s, and raises for the rest
    store(out, result)
    return out


def _inherit_key_path(ufunc: Any, a: Any, b: Any, result: Marked) -> None:
    """Give the result a weight's key path if it is that weight updated.

    `W - lr * dW` and `W * decay` are still the weight. `x + bias` in a block is not."""
    for weight, other in ((a, b), (b, a)):
        if isinstance(weight, Marked) and (path := weight.key_path) and path.shape == result.shape:
            is_update = (weight is a or not in_block()) if ufunc in _SUMS else not getattr(other, "ndim", 0)
            if is_update:
                result.key_path = path
                return


def call_ufunc(array: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """Run a ufunc that was given an `Array`. This is `Array.__array_ufunc__`."""
    latest_priority.array_id = None  # `w * 2.0` reads the priority too, and then comes here
    result = None
    region = active.current.get()
    is_arithmetic = ufunc in arithmetic.OPS and method == "__call__" and not kwargs
    if is_arithmetic and region is not None and region.policy is not None and not events.observers.get():
        result = arithmetic.compute(region, ufunc, inputs)
    result = _run_ufunc(ufunc, method, inputs, kwargs) if result is None else result.view(Marked._result_type)
    if ufunc in _UPDATES and method == "__call__" and "out" not in kwargs and isinstance(result, Marked):
        _inherit_key_path(ufunc, inputs[0], inputs[1], result)
    return result


def _run_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a ufunc as an op if it is one, and else in NumPy."""
    is_ordinary = not kwargs and method == "__call__" and not (in_block() or events.observers.get())
    for each in inputs:
        if isinstance(each, Storage):
            return NotImplemented  # the tensor's own protocol keeps it on the tape
        is_ordinary = is_ordinary and (
            type(each) in _NUMBERS or (isinstance(each, np.ndarray) and each.dtype == FLOAT32)
        )
    if is_ordinary and ufunc.nout == 1:  # nothing to convert, which spares a tiny op most of its cost
        result = ufunc(*map(unmarked, inputs))
        return mark(result) if type(result) is np.ndarray and result.dtype in FLOATS else result
    entry = ufunc_entry(ufunc, method)
    out = (outs := kwargs.get("out")) and outs[0]
    if entry.on_arrays and (result := _try_as_op(entry.on_arrays, inputs, kwargs, out)) is not NotImplemented:
        return result
    call = NumpyCall(widens=entry.kind is Kind.COMPUTES, narrows=True)
    return call.run(getattr(ufunc, method), inputs, kwargs, writes_first=method == "at")


@functools.cache
def _parameters(function: Any) -> tuple[str, ...]:
    """Return the names of the arguments that may be given either by position or by name."""
    if function in _PARAMETERS:
        return _PARAMETERS[function]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _normalise_arguments(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the arguments with the leading ones by position, and those from `dtype` or `out` on by name."""
    names = _parameters(function)
    options = dict(kwargs)
    if len(args) > len(names) or function is np.astype or not options.keys().isdisjoint(names[: len(args)]):
        return args, options
    cut = next((place for place, name in enumerate(names) if place and name in ("dtype", "out")), len(names))
    options.update(zip(names[cut:], args[cut:], strict=False))
    leading = list(args[:cut])
    while len(leading) < cut and names[len(leading)] in options:
        leading.append(options.pop(names[len(leading)]))
    return tuple(leading), options


def _with_both_bounds(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the arguments of `np.clip` with both bounds by position, and an infinity for None."""
    options = dict(kwargs)
    if len(args) == 1:
        args = (*args, options.pop("min", None), options.pop("max", None))
    if len(args) == 3 and getattr(args[0], "dtype", None) in FLOATS:
        args = (args[0], -math.inf if args[1] is None else args[1], math.inf if args[2] is None else args[2])
    return args, options


def _with_equation(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Rewrite the arguments of `einsum(a, [0, 1], b, [1, 2])` as those of `einsum("AB,BC", a, b)`."""
    letters: dict[Any, str] = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    letters[...] = "..."
    paired = len(args) - len(args) % 2
    try:
        terms = ["".join(letters[axis] for axis in axes) for axes in (*args[1::2], *args[paired:])]
    except (KeyError, TypeError):
        return args  # NumPy will raise the error
    return "->".join([",".join(terms[: paired // 2]), *terms[paired // 2 :]]), *args[:paired:2]


def _is_view(equation: Any) -> bool:
    """Return whether `einsum` of one operand sums over nothing.

    NumPy then gives a view that can be written to."""
    given, arrow, result = str(equation).replace(" ", "").partition("->")
    labels = given.replace(".", "")
    return bool(given) and (set(given) <= set(result) if arrow else len(set(labels)) == len(labels))


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """Run `np.nan_to_num` on a 16-bit array.

    NumPy leaves bfloat16 as it is, and in fp32 it would replace inf by a value that is too large."""
    high = LARGEST[x.dtype] if posinf is None else posinf
    low = -LARGEST[x.dtype] if neginf is None else neginf
    target = x.copy() if copy else x
    store(target, np.asarray(np.nan_to_num(converted(unmarked(x), FLOAT32), False, nan, high, low)))
    return target if target.ndim else as_scalar(target[()])


def _saveable(value: Any) -> Any:
    """Return a plain array to save, with bfloat16 as fp32: NumPy's files would load it as raw bytes."""
    return converted(unmarked(value), FLOAT32) if value.dtype == BFLOAT16 else unmarked(value)


def call_function(self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a NumPy function that was given an `Array`. This is `Array.__array_function__`."""
    if any(issubclass(each, Storage) for each in types):
        return NotImplemented
    entry = TABLE.get(func, UNLISTED)
    if entry.kind is Kind.SAVES:
        return func(*map_arrays(_saveable, args), **{k: map_arrays(_saveable, v) for k, v in kwargs.items()})
    args, kwargs = _normalise_arguments(func, args, kwargs)
    if func is np.nan_to_num and getattr(args[0], "dtype", None) in LOW:
        return _nan_to_num(*args, **kwargs)
    if func is np.einsum and not isinstance(args[0], str | bytes):
        args = _with_equation(args)
    if func is np.einsum and len(args) == 2 and _is_view(args[0]) and not kwargs.keys() & {"out", "dtype"}:
        return NumpyCall(widens=False, narrows=False, keeps_key_path=True).run(func, args, kwargs)
    if func is not np.clip:
        return _run_function(func, entry, types, args, kwargs)
    result = _run_function(func, entry, types, *_with_both_bounds(args, kwargs))
    if isinstance(result, Marked):
        note_clipping(result)
        if "out" not in kwargs and result.shape == getattr(args[0], "shape", None):
            result.key_path = getattr(args[0], "key_path", None)
    return result


def _run_function(
    function: Any, entry: FunctionEntry, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a function as an op if it is one, and else in NumPy."""
    out = kwargs.get("out")
    if entry.on_arrays and (result := _try_as_op(entry.on_arrays, args, kwargs, out)) is not NotImplemented:
        return result
    # Call NumPy's implementation directly: an `Array` in a user's container would bring the call back here.
    are_all_arrays = all(issubclass(each, Marked) or each is np.ndarray for each in types)
    own: Callable[..., Any] = getattr(function, "_implementation", function) if are_all_arrays else function
    if entry.kind is Kind.REARRANGES:
        result = NumpyCall(widens=False, narrows=False, keeps_key_path=True).run(own, args, kwargs)
        if function is np.astype and result.dtype == FLOAT64 and isinstance(result, Marked):
            result.keeps_float64 = True
        return result
    if entry.kind in (Kind.INSPECTS, Kind.WRITES):
        return NumpyCall(widens=False, narrows=False).run(own, args, kwargs)
    computes = entry.kind is Kind.COMPUTES or _mixes_floats(args)
    return NumpyCall(widens=computes, narrows=True).run(own, args, kwargs)


def _mixes_floats(args: tuple[Any, ...]) -> bool:
    """Return whether the arrays have several float dtypes. NumPy cannot join bfloat16 and float16."""
    dtypes: set[Any] = set()
    map_arrays(lambda each: dtypes.add(each.dtype), args)
    return len(dtypes & FLOATS) > 1

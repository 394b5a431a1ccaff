"""NumPy's two protocols: each call goes to an op of the dispatcher if it is one, and else to NumPy."""

from __future__ import annotations

import functools
import inspect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp.frontends import events
from amp.frontends.numpy.array import arithmetic, equivalents, kinds
from amp.frontends.numpy.array.equivalents import Equivalent
from amp.frontends.numpy.array.fallback import NumpyCall, converted, is_storable, map_arrays, store
from amp.frontends.numpy.array.gradients import note_clipping
from amp.frontends.numpy.marked import Marked, as_scalar, in_block, mark, unmarked
from amp.frontends.numpy.storage import Storage
from amp.policy import active
from amp.support.dtypes import BFLOAT16, CASTABLE, FLOAT32, FLOAT64, FLOATS, LARGEST, LOW

_NUMBERS = (bool, int, float)
_SUMS = np.add, np.subtract
_UPDATES = frozenset({*_SUMS, np.multiply, np.divide})
# Written in C, where older NumPy gives no signature.
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    np.dot: ("a", "b", "out"),
    np.concatenate: ("arrays", "axis", "out"),
    np.empty_like: ("prototype", "dtype", "order", "subok", "shape"),
}


def _suit_kernels(operands: Sequence[Any]) -> bool:
    """Real numbers and non-empty arrays of them, with a float `Array` among them."""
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
    """Whether NumPy's own result would be 16 bits, from its slow loops."""
    dtypes = {each.dtype for each in operands if hasattr(each, "dtype") and each.dtype.kind != "b"}
    return len(dtypes) == 1 and dtypes <= LOW


def _overlap(target: Any, operands: Sequence[Any]) -> bool:
    memory = unmarked(target)
    others = (each for each in operands if each is not target and isinstance(each, np.ndarray))
    return any(np.may_share_memory(memory, unmarked(each)) for each in others)


def _update(equivalent: Equivalent, operands: Sequence[Any], target: Any) -> Any:
    """`x += y` is never cast, and rounds once to the dtype of `x`: that is what keeps a weight in fp32."""
    assert equivalent.in_place is not None
    if target.dtype not in CASTABLE or np.broadcast(*operands).shape != target.shape:
        return NotImplemented
    if events.observers.get() or _overlap(target, operands):  # an event shows the operands as they were
        store(target, equivalent.in_place(*operands, dtype=target.dtype))
    else:
        equivalent.in_place(*operands, dtype=target.dtype, out=unmarked(target))
    return target


def _as_operand(value: Any) -> Any:
    return np.asarray(value) if type(value) in (list, tuple) else value


def _as_op(equivalent: Equivalent, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> Any:
    """The op's result as NumPy would hand it over, or `NotImplemented` where NumPy should run."""
    if equivalent.in_sequence and not (args and type(args[0]) in (list, tuple)):
        return NotImplemented
    given = list(args[0] if equivalent.in_sequence else args)
    given[equivalent.operands] = operands = [_as_operand(each) for each in given[equivalent.operands]]
    args = (given, *args[1:]) if equivalent.in_sequence else tuple(given)
    is_followed = in_block() or events.observers.get()
    if not (is_followed or (not equivalent.accumulates and _are_one_low_dtype(operands))):
        return NotImplemented
    if not _suit_kernels(operands) or not (out is None or is_storable(out)):
        return NotImplemented
    if out is not None and equivalent.in_place and any(each is out for each in operands):
        return NotImplemented if kwargs else _update(equivalent, operands, out)
    result = equivalents.attempt(equivalent.run, args, kwargs)
    if result is NotImplemented:
        return result
    if out is None:
        return as_scalar(result[()]) if equivalent.gives_scalars and not result.ndim else result
    if result.shape != out.shape:
        return NotImplemented  # NumPy broadcasts to some `out`s, and has the message for the rest
    store(out, result)
    return out


def _pass_on_name(ufunc: Any, a: Any, b: Any, result: Marked) -> None:
    """`W = W - lr * dW` and `W * decay` are still the weight. `x + bias` in a block is not."""
    for weight, other in ((a, b), (b, a)):
        if isinstance(weight, Marked) and (path := weight.key_path) and path.shape == result.shape:
            is_update = (weight is a or not in_block()) if ufunc in _SUMS else not getattr(other, "ndim", 0)
            if is_update:
                result.key_path = path
                return


def call_ufunc(array: Any, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    result = None
    region = active.current.get()
    is_arithmetic = ufunc in arithmetic.OPS and method == "__call__" and not kwargs
    if is_arithmetic and region is not None and region.policy is not None and not events.observers.get():
        result = arithmetic.compute(region, ufunc, inputs)
    result = _run_ufunc(ufunc, method, inputs, kwargs) if result is None else mark(result)
    if ufunc in _UPDATES and method == "__call__" and "out" not in kwargs and isinstance(result, Marked):
        _pass_on_name(ufunc, inputs[0], inputs[1], result)
    return result


def _run_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result: Any = NotImplemented
    outs = kwargs.get("out")
    is_ordinary = not kwargs and method == "__call__" and not (in_block() or events.observers.get())
    for each in inputs:
        if isinstance(each, Storage):
            return NotImplemented  # the tensor's own protocol keeps it on the tape
        is_ordinary = is_ordinary and (
            type(each) in _NUMBERS or (isinstance(each, np.ndarray) and each.dtype == FLOAT32)
        )
    if is_ordinary and ufunc.nout == 1:  # nothing to convert, which spares a tiny op most of its cost
        result = ufunc(*map(unmarked, inputs))
        result = mark(result) if type(result) is np.ndarray and result.dtype in FLOATS else result
    elif equivalent := equivalents.of_ufunc(ufunc, method):
        options = {name: value for name, value in kwargs.items() if name != "out"}
        result = _as_op(equivalent, inputs, options, outs and outs[0])
    if result is NotImplemented:
        computes = method != "__call__" or not (ufunc in kinds.INSPECTING or ufunc in kinds.SELECTING)
        call = NumpyCall(widens=computes, narrows=True)
        result = call.run(getattr(ufunc, method), inputs, kwargs, writes_first=method == "at")
    return result


@functools.cache
def _parameters(function: Any) -> tuple[str, ...]:
    """The names of the arguments that may be given either by position or by name."""
    if function in _PARAMETERS:
        return _PARAMETERS[function]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _in_one_form(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Leading arguments by position, and those from `dtype` or `out` on by name."""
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
    """`np.clip` has two spellings of its bounds, and either may be None."""
    options = dict(kwargs)
    if len(args) == 1:
        args = (*args, options.pop("min", None), options.pop("max", None))
    if len(args) == 3 and getattr(args[0], "dtype", None) in FLOATS:
        args = (args[0], -math.inf if args[1] is None else args[1], math.inf if args[2] is None else args[2])
    return args, options


def _with_equation(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """`einsum(a, [0, 1], b, [1, 2])` as `einsum("AB,BC", a, b)`."""
    letters: dict[Any, str] = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    letters[...] = "..."
    paired = len(args) - len(args) % 2
    try:
        terms = ["".join(letters[axis] for axis in axes) for axes in (*args[1::2], *args[paired:])]
    except (KeyError, TypeError):
        return args  # NumPy has the message
    return "->".join([",".join(terms[: paired // 2]), *terms[paired // 2 :]]), *args[:paired:2]


def _is_view(equation: Any) -> bool:
    """Whether `einsum` of one operand sums over nothing. NumPy then gives a view that can be written to."""
    given, arrow, result = str(equation).replace(" ", "").partition("->")
    labels = given.replace(".", "")
    return bool(given) and (set(given) <= set(result) if arrow else len(set(labels)) == len(labels))


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    """For 16 bits. NumPy leaves bfloat16 as it is, and in fp32 the largest value would be too large."""
    high = LARGEST[x.dtype] if posinf is None else posinf
    low = -LARGEST[x.dtype] if neginf is None else neginf
    target = x.copy() if copy else x
    store(target, np.asarray(np.nan_to_num(converted(unmarked(x), FLOAT32), False, nan, high, low)))
    return target if target.ndim else as_scalar(target[()])


def _saveable(value: Any) -> Any:
    """NumPy's files have no bfloat16, which would load as raw bytes."""
    return converted(unmarked(value), FLOAT32) if value.dtype == BFLOAT16 else unmarked(value)


def call_function(self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if any(issubclass(each, Storage) for each in types):
        return NotImplemented
    if func in kinds.SAVING:
        return func(*map_arrays(_saveable, args), **{k: map_arrays(_saveable, v) for k, v in kwargs.items()})
    args, kwargs = _in_one_form(func, args, kwargs)
    if func is np.nan_to_num and getattr(args[0], "dtype", None) in LOW:
        return _nan_to_num(*args, **kwargs)
    if func is np.einsum and not isinstance(args[0], str | bytes):
        args = _with_equation(args)
    if func is np.einsum and len(args) == 2 and _is_view(args[0]) and not kwargs.keys() & {"out", "dtype"}:
        return NumpyCall(widens=False, narrows=False, keeps_name=True).run(func, args, kwargs)
    if func is not np.clip:
        return _run_function(func, types, args, kwargs)
    result = _run_function(func, types, *_with_both_bounds(args, kwargs))
    if isinstance(result, Marked):
        note_clipping(result)
        if "out" not in kwargs and result.shape == getattr(args[0], "shape", None):
            result.key_path = getattr(args[0], "key_path", None)
    return result


def _run_function(function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if equivalent := equivalents.FUNCTIONS.get(function):
        options = {name: value for name, value in kwargs.items() if name != "out"}
        if (result := _as_op(equivalent, args, options, kwargs.get("out"))) is not NotImplemented:
            return result
    # NumPy's own code, and not the protocol again: an `Array` in a container of the user's is still one.
    is_ours = all(issubclass(each, Marked) or each is np.ndarray for each in types)
    own: Callable[..., Any] = getattr(function, "_implementation", function) if is_ours else function
    if function in kinds.REARRANGING:
        result = NumpyCall(widens=False, narrows=False, keeps_name=True).run(own, args, kwargs)
        if function is np.astype and result.dtype == FLOAT64 and isinstance(result, Marked):
            result.keeps_float64 = True
        return result
    if function in kinds.INSPECTING or function in kinds.WRITING:
        return NumpyCall(widens=False, narrows=False).run(own, args, kwargs)
    computes = function not in kinds.SELECTING or _mixes_floats(args)
    return NumpyCall(widens=computes, narrows=True).run(own, args, kwargs)


def _mixes_floats(args: tuple[Any, ...]) -> bool:
    """NumPy has no common dtype for bfloat16 and float16."""
    dtypes: set[Any] = set()
    map_arrays(lambda each: dtypes.add(each.dtype), args)
    return len(dtypes & FLOATS) > 1

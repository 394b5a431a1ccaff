"""`Array`: its operators go through NumPy's protocols, and its methods follow them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events
from amp.frontends.numpy import ops
from amp.frontends.numpy.array import protocols
from amp.frontends.numpy.array.fallback import NumpyCall, inherit_source
from amp.frontends.numpy.array.gradients import float16_arrays
from amp.frontends.numpy.marked import Marked, as_scalar, in_block, latest_priority, mark, unmarked
from amp.frontends.numpy.ops.common import named
from amp.frontends.numpy.storage import as_array
from amp.frontends.paths import KeyPath
from amp.policy import active
from amp.support.dtypes import CASTABLE, FLOAT16, FLOAT64, FLOATS
from amp.support.warnings import NotCastWarning, warn_once


def _method_from_function(function: Any) -> Callable[..., Any]:
    """Return a method that calls a NumPy function with the same arguments."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    name = function.__name__
    return named(method, name, f"Return `np.{name}` of this array.")


def _ndarray_method(name: str, *, sorts: bool = False, keeps_key_path: bool = False) -> Callable[..., Any]:
    """Return a method that runs ndarray's own on a plain view.

    One that sorts does so in fp32, since NumPy sorts bfloat16 wrongly around a NaN."""
    own = getattr(np.ndarray, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = NumpyCall(widens=sorts, narrows=False, keeps_key_path=keeps_key_path)
        return call.run(own, (self, *args), kwargs, writes_first=sorts)

    return named(method, name, own.__doc__)


class Array(Marked):
    """An ndarray that follows the policy, with NumPy's meanings and no tape. `amp.asarray` makes one.

    Inside `auto_cast`, whatever touches one follows the policy and gives another."""

    __module__ = "amp"
    __array_ufunc__ = protocols.call_ufunc
    __array_function__ = protocols.call_function

    @property
    def __array_priority__(self) -> float:
        """A priority above ndarray's, so that `plain.dot(array)` gives an `Array`.

        That method uses neither of NumPy's protocols, and `__array_finalize__` cannot tell its result from
        a copy. But only a product reads this priority first, to choose the class of its result."""
        latest_priority.array_id = id(self)
        return 1.0

    def __array_finalize__(self, source: Any) -> None:
        dtype = self.dtype
        if dtype == FLOAT16:
            float16_arrays[id(self)] = self
        if not isinstance(source, Marked):
            return
        base = self.base
        asked, latest_priority.array_id = latest_priority.array_id, None
        if dtype != source.dtype:
            self.keeps_float64 = dtype == FLOAT64
        elif base is not None:
            if source.key_path is not None and (base is source or base is source.base):
                self.key_path = source.key_path
            if source.keeps_float64:
                self.keeps_float64 = True
        elif (
            asked == id(source) and (region := active.current.get()) is not None and region.policy is not None
        ):
            region.saw_op = True
            warn_once(
                "x.dot(w) with a plain x runs in NumPy, where amp cannot cast it; write x @ w or "
                "np.dot(x, w), or wrap the inputs too: x = amp.asarray(x)",
                NotCastWarning,
            )

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        array = np.asarray(array)
        if return_scalar:
            return as_scalar(array[()])
        return mark(array) if array.dtype in FLOATS else array

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if events.observers.get() and isinstance(found, Marked):
            if self.key_path and not found.key_path:
                return ops.index(self, key)  # a lookup in a weight, which observers should see
            inherit_source(found, [self])
        return as_scalar(found)

    def __setitem__(self, key: Any, values: Any) -> None:
        super().__setitem__(key, values)
        if events.observers.get():
            inherit_source(unmarked(self)[key], [values])

    def __reduce__(self) -> tuple[Any, ...]:
        """Return a pickle that names only `amp.Array`, so that it outlives any move of these files."""
        name = self.key_path and (self.key_path.text, self.key_path.shape)
        return np.ndarray.view, (unmarked(self), type(self)), (name, self.keeps_float64)

    def __setstate__(self, state: Any) -> None:
        name, self.keeps_float64 = state
        self.key_path = name and KeyPath(*name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__reduce__()

    def __repr__(self) -> str:
        return "A" + repr(unmarked(self))[1:]

    def __str__(self) -> str:
        return str(unmarked(self))

    def astype(  # type: ignore[override]
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        plain = unmarked(self)
        to = np.dtype(dtype)
        if (
            self.dtype != to
            and {self.dtype, to} <= CASTABLE
            and (order, casting, subok) == ("K", "unsafe", True)
        ):
            return ops.cast(self, to)
        result = plain.astype(dtype, order, casting, copy=copy)
        if not subok or to not in FLOATS:
            return result
        return self if result is plain else mark(result, self.key_path, to == FLOAT64)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        plain = unmarked(self)
        if plain.flags.c_contiguous or options or not shape or plain.dtype not in CASTABLE or not in_block():
            result = plain.reshape(*shape, **options)
        else:
            result = kernels.reshape(as_array(plain), shape[0] if len(shape) == 1 else shape)
        inherit_source(result, [self])
        return mark(result, self.key_path, self.keeps_float64)

    def clip(self, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        return np.clip(self, min, max, **options, **({} if out is None else {"out": out}))

    def compress(self, condition: Any, axis: Any = None, out: Any = None) -> Any:
        return np.compress(condition, self, axis, out)

    def choose(self, *choices: Any, **options: Any) -> Any:
        return np.choose(self, choices[0] if len(choices) == 1 else choices, **options)

    sum = _method_from_function(np.sum)
    prod = _method_from_function(np.prod)
    mean = _method_from_function(np.mean)
    var = _method_from_function(np.var)
    std = _method_from_function(np.std)
    max = _method_from_function(np.max)
    min = _method_from_function(np.min)
    argmax = _method_from_function(np.argmax)
    argmin = _method_from_function(np.argmin)
    cumsum = _method_from_function(np.cumsum)
    cumprod = _method_from_function(np.cumprod)
    dot = _method_from_function(np.dot)
    trace = _method_from_function(np.trace)
    round = _method_from_function(np.round)
    take = _method_from_function(np.take)
    repeat = _method_from_function(np.repeat)
    argsort = _method_from_function(np.argsort)
    argpartition = _method_from_function(np.argpartition)
    searchsorted = _method_from_function(np.searchsorted)
    sort = _ndarray_method("sort", sorts=True)
    partition = _ndarray_method("partition", sorts=True)
    copy = _ndarray_method("copy", keeps_key_path=True)
    flatten = _ndarray_method("flatten", keeps_key_path=True)
    ravel = _ndarray_method("ravel", keeps_key_path=True)
    __copy__ = _ndarray_method("__copy__", keeps_key_path=True)
    __deepcopy__ = _ndarray_method("__deepcopy__", keeps_key_path=True)


Marked._result_type = Array

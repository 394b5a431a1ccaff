"""`Array`: its operators go through NumPy's protocols, and its methods follow them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events
from amp.frontends.numpy import ops
from amp.frontends.numpy.array import protocols
from amp.frontends.numpy.array.fallback import NumpyCall, inherit_source
from amp.frontends.numpy.array.gradients import float16_arrays
from amp.frontends.numpy.marked import Marked, as_scalar, in_block, mark, unmarked
from amp.frontends.numpy.ops.common import named
from amp.frontends.numpy.storage import as_array
from amp.frontends.paths import KeyPath
from amp.policy import active
from amp.support.dtypes import CASTABLE, FLOAT16, FLOAT64, FLOATS
from amp.support.warnings import NotCastWarning, warn_once


def _as_function(function: Any) -> Callable[..., Any]:
    """A method whose arguments are those of a NumPy function."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    name = function.__name__
    return named(method, name, f"`np.{name}` of this array.")


def _on_plain(name: str, *, sorts: bool = False, keeps_name: bool = False) -> Callable[..., Any]:
    """ndarray's own method. NumPy sorts bfloat16 wrongly around a NaN, so sorting is done in fp32."""
    own = getattr(np.ndarray, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = NumpyCall(widens=sorts, narrows=False, keeps_name=keeps_name)
        return call.run(own, (self, *args), kwargs, writes_first=sorts)

    return named(method, name, own.__doc__)


class Array(Marked):
    """An ndarray with NumPy's meanings and no tape. Inside `auto_cast`, whatever touches one follows the
    policy and gives another. `amp.asarray` makes them."""

    __module__ = "amp"
    __array_priority__ = 1.0  # so that `plain.dot(array)` gives an `Array`, and can be noticed
    __array_ufunc__ = protocols.call_ufunc
    __array_function__ = protocols.call_function

    def __array_finalize__(self, source: Any) -> None:
        if self.dtype == FLOAT16:
            float16_arrays[id(self)] = self
        if not isinstance(source, Marked):
            return
        base = self.base
        if self.dtype != source.dtype:
            self.keeps_float64 = self.dtype == FLOAT64
        elif base is not None:
            if source.key_path is not None and (base is source or base is source.base):
                self.key_path = source.key_path
            if source.keeps_float64:
                self.keeps_float64 = True
        elif (region := active.current.get()) is not None and region.policy is not None:
            # NumPy made new memory behind both protocols. Only the caller's code tells a product from a copy.
            is_product = "dot" in sys._getframe(1).f_code.co_names
            if is_product:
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
                return ops.index(self, key)  # a lookup in a weight, which observers should hear of
            inherit_source(found, [self])
        return as_scalar(found)

    def __setitem__(self, key: Any, values: Any) -> None:
        super().__setitem__(key, values)
        if events.observers.get():
            inherit_source(unmarked(self)[key], [values])

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names only `amp.Array`, so that it outlives any move of these files."""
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

    sum = _as_function(np.sum)
    prod = _as_function(np.prod)
    mean = _as_function(np.mean)
    var = _as_function(np.var)
    std = _as_function(np.std)
    max = _as_function(np.max)
    min = _as_function(np.min)
    argmax = _as_function(np.argmax)
    argmin = _as_function(np.argmin)
    cumsum = _as_function(np.cumsum)
    cumprod = _as_function(np.cumprod)
    dot = _as_function(np.dot)
    trace = _as_function(np.trace)
    round = _as_function(np.round)
    take = _as_function(np.take)
    repeat = _as_function(np.repeat)
    argsort = _as_function(np.argsort)
    argpartition = _as_function(np.argpartition)
    searchsorted = _as_function(np.searchsorted)
    sort = _on_plain("sort", sorts=True)
    partition = _on_plain("partition", sorts=True)
    copy = _on_plain("copy", keeps_name=True)
    flatten = _on_plain("flatten", keeps_name=True)
    ravel = _on_plain("ravel", keeps_name=True)
    __copy__ = _on_plain("__copy__", keeps_name=True)
    __deepcopy__ = _on_plain("__deepcopy__", keeps_name=True)

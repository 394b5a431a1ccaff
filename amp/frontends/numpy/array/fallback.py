"""Running a function in NumPy itself, on plain arrays: in fp32 where it computes and was given 16 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events
from amp.frontends.numpy import ops
from amp.frontends.numpy.marked import Marked, as_scalar, in_block, key_path_among, mark, unmarked
from amp.frontends.numpy.storage import as_array, is_writable, locate, map_arrays
from amp.frontends.values import inherit
from amp.policy import active
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, DType, NDArray


def converted(value: Any, dtype: DType) -> Any:
    """Return the value in `dtype`, by a kernel where possible: NumPy converts 16 bits in a scalar loop."""
    return kernels.cast(as_array(value), dtype) if type(value) is np.ndarray else value.astype(dtype)


def inherit_source(result: Any, operands: Iterable[Any]) -> None:
    """Record where a result came from, so that observers can follow values through a call that is no op."""
    if events.observers.get():
        inherit(locate(result), map(locate, operands))


def store(target: NDArray, values: NDArray) -> None:
    """Write values to `target`, rounding as the device would."""
    if values.dtype != target.dtype and target.dtype in LOW:
        values = ops.cast(values, target.dtype)
    target, values = unmarked(target), unmarked(values)
    if is_storable(target) and values.dtype in FLOATS:
        kernels.copy_into(target, values)
    else:
        np.copyto(target, values)
    inherit_source(target, [values])


def is_storable(target: Any) -> bool:
    """Return whether a kernel may write to the target."""
    is_array = type(target) is np.ndarray or isinstance(target, Marked)
    return is_array and target.dtype in FLOATS and target.flags.aligned and is_writable(target)


class NumpyCall:
    """One call of a function in NumPy itself.

    With `widens` its 16-bit operands become fp32. With `narrows`, inside a block, so do its float64 ones."""

    def __init__(self, *, widens: bool, narrows: bool, keeps_key_path: bool = False) -> None:
        self._widens = widens
        self._narrows = narrows and in_block()
        self._keeps_key_path = keeps_key_path
        self._marked: list[Marked] = []
        self._targets: list[tuple[Any, Any]] = []  # each written array, and what NumPy got in its place
        self._keeps_float64 = False

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        writes_first: bool = False,
    ) -> Any:
        """Call the function on plain arrays, and return its float results as `Array`s.

        `writes_first` says that it writes to its first argument."""
        options = dict(kwargs)
        out = options.pop("out", None)
        named = options.get("dtype")
        map_arrays(self._note_marks, [args, *options.values()])
        if (region := active.current.get()) is not None:
            region.saw_op = True
        if named is not None:
            self._keeps_float64, self._narrows = True, False
        # NumPy would also accumulate in a 16-bit dtype that the call names.
        rounds_to = np.dtype(named) if self._widens and named is not None and np.dtype(named) in LOW else None
        if rounds_to is not None:
            options["dtype"] = FLOAT32

        written = map_arrays(self._prepare_target, args[:1]) if writes_first else ()
        out = map_arrays(self._prepare_target, out)
        options = {name: map_arrays(self._prepare_operand, value) for name, value in options.items()}
        if "out" in kwargs:
            options["out"] = out
        result = function(*written, *map_arrays(self._prepare_operand, args[len(written) :]), **options)
        for target, stand_in in self._targets:
            if stand_in.dtype != target.dtype:
                store(target, stand_in)
        if rounds_to is not None and not self._targets:
            result = map_arrays(lambda each: converted(each, rounds_to), result)
        return map_arrays(self._wrap_result, result)

    def _note_marks(self, value: Any) -> None:
        """Remember an `Array` among the arguments, and whether it was asked to be float64."""
        if isinstance(value, Marked):
            self._marked.append(value)
            if value.keeps_float64:
                self._keeps_float64, self._narrows = True, False

    def _prepare_operand(self, value: Any) -> Any:
        """Return the plain array that NumPy reads in place of an operand."""
        value = unmarked(value)
        if (self._widens and value.dtype in LOW) or (self._narrows and value.dtype == FLOAT64):
            return converted(value, FLOAT32)
        return value

    def _prepare_target(self, value: Any) -> Any:
        """Return the plain array that NumPy writes in place of `value`, and remember the pair."""
        stand_in = unmarked(value)
        if value.dtype == FLOAT64:
            self._narrows = False  # a float64 accumulator keeps its digits
        elif self._widens and value.dtype in LOW:
            stand_in = converted(stand_in, FLOAT32)
        self._targets.append((value, stand_in))
        return stand_in

    def _wrap_result(self, value: Any) -> Any:
        """Return what the caller gets for one of NumPy's results."""
        for target, stand_in in self._targets:
            if value is stand_in:
                return target
        if type(value) is not np.ndarray or value.dtype not in FLOATS:
            return as_scalar(value)
        inherit_source(value, self._marked)
        key_path = key_path_among(self._marked) if self._keeps_key_path else None
        return mark(value, key_path, self._keeps_float64 and value.dtype == FLOAT64)

"""Checks that stop, or report, at the first inf or NaN."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from glob import escape as glob_escape
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from amp.debugging.summary import float_array, summarise, summarise_all
from amp.frontends.events import Event, observe
from amp.frontends.protocol import frontend_of
from amp.policy import entries
from amp.policy.vocabulary import OPS
from amp.support.dtypes import FLOAT16, FLOATS, LARGEST, NDArray
from amp.support.files import PathLike
from amp.support.messages import place, source_lines
from amp.support.nests import leaves

Function = TypeVar("Function", bound=Callable[..., Any])
_REMEMBERED_CALLS = 1 << 16


class DebugMode(enum.Enum):
    """What the tensor checker reports, and whether an inf or NaN raises."""

    CHECK_NAN_INF_AND_ABORT = 0  # raise
    CHECK_NAN_INF = 1  # print
    CHECK_ALL_FOR_OVERFLOW = 2  # also print what fp16 could not hold
    CHECK_ALL = 3  # print every tensor


def _statistics(array: NDArray) -> tuple[NDArray, NDArray]:
    """Return the counts of NaNs, infs and zeros, and the maximum, minimum and mean."""
    with np.errstate(all="ignore"):
        values = array.astype(np.float64)
        counts = [np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum()]
        extremes = [values.max(), values.min(), values.mean()] if values.size else [0, 0, 0]
        return np.array(counts, np.int64), np.array(extremes, np.float32)


def _statistics_line(name: str, array: NDArray) -> str:
    (nans, infinities, zeros), (highest, lowest, mean) = _statistics(array)
    return (
        f"{name}: {array.dtype.name} {array.shape} has {nans} NaN, {infinities} inf and {zeros} zeros; "
        f"max {highest:g}, min {lowest:g}, mean {mean:g}"
    )


def _is_reported(array: NDArray, mode: DebugMode) -> bool:
    """Return whether the mode asks for this array to be reported."""
    summary = summarise(array)
    too_large = mode is DebugMode.CHECK_ALL_FOR_OVERFLOW and summary.peak > LARGEST[FLOAT16]
    return not summary.finite or too_large or mode is DebugMode.CHECK_ALL


def check_numerics(
    tensor: Any,
    op_type: str = "",
    var_name: str = "tensor",
    debug_mode: DebugMode = DebugMode.CHECK_NAN_INF_AND_ABORT,
) -> tuple[NDArray, NDArray]:
    """Return the arrays `[NaNs, infs, zeros]` and `[max, min, mean]`. An inf or NaN raises, or prints."""
    mode = DebugMode(debug_mode)
    array = frontend_of(tensor).values(tensor)
    if array.dtype in FLOATS and array.size and _is_reported(array, mode):
        message = _statistics_line(f"{op_type} {var_name}".strip(), array)
        if mode is DebugMode.CHECK_NAN_INF_AND_ABORT:
            raise RuntimeError(message)
        print(message)
    return _statistics(array)


def check_layer_numerics(func: Function) -> Function:
    """Decorate a module's `forward`, to raise if a tensor that it takes or returns holds an inf or NaN."""

    def check(layer: object, role: str, nest: Any) -> None:
        for index, tensor in enumerate(leaves(nest)):
            if float_array(tensor) is not None:
                check_numerics(tensor, type(layer).__name__, f"{role} {index}")

    @functools.wraps(func)
    def forward(self: object, *args: Any, **kwargs: Any) -> Any:
        check(self, "input", (args, kwargs))
        result = func(self, *args, **kwargs)
        check(self, "output", result)
        return result

    return cast(Function, forward)


class TensorCheckerConfig:
    """The settings of the tensor checker.

    The op lists take entries such as `"linear@encoder.*"`. `debug_step=[start, stop]` checks only those
    calls of `enable_tensor_checker`, counted from 1 and without `stop`. With `output_dir`, reports are
    added to `tensor_checker.log` there and not printed."""

    def __init__(
        self,
        enable: bool,
        debug_mode: DebugMode = DebugMode.CHECK_NAN_INF_AND_ABORT,
        output_dir: PathLike | None = None,
        checked_op_list: Iterable[str] | None = None,
        skipped_op_list: Iterable[str] | None = None,
        debug_step: Sequence[int] | None = None,
        stack_height_limit: int = 1,
    ) -> None:
        if debug_step is not None and (len(debug_step) != 2 or debug_step[0] >= debug_step[1]):
            raise ValueError(f"debug_step must be [start, stop] with start below stop, not {debug_step!r}")
        self.enable = enable
        self.debug_mode = DebugMode(debug_mode)
        self.output_dir = output_dir
        self.checked_op_list = entries.normalise(checked_op_list, "checked_op_list")
        self.skipped_op_list = entries.normalise(skipped_op_list, "skipped_op_list")
        self.debug_step = debug_step
        self.stack_height_limit = stack_height_limit
        self.current_step_id = 0


def _has_inf_but_no_nan(tensor: Any) -> bool:
    """Return whether it holds an inf, and no NaN."""
    array = float_array(tensor)
    return array is not None and array.ndim > 0 and summarise(array).peak == np.inf


def _skip_hint(event: Event) -> str:
    """Return advice on skipping an op whose infinity may be meant, such as that of log(0) or a mask."""
    if not any(map(_has_inf_but_no_nan, event.outputs)):
        return ""
    op = event.op if event.op in OPS else entries.ANY_OP
    glob = glob_escape(event.module or "")
    entry = f"{op}@{glob}" if glob else op
    return "" if entry == entries.ANY_OP else f". If the infinity is meant, add {entry!r} to skipped_op_list"


class _Checker:
    """The observer behind `enable_tensor_checker`."""

    def __init__(self, config: TensorCheckerConfig) -> None:
        self._config = config
        self._sources: dict[int, list[str]] = {}  # a backward op is reported at its forward's line
        # Infinities that skipped ops made, and that later ops only passed on.
        self._excused: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _covers(self, event: Event) -> bool:
        """Return whether the op lists select this event."""

        def listed(chosen: frozenset[str]) -> bool:
            return any(entries.matches(entry, event.op, event.module) for entry in chosen)

        checked, skipped = self._config.checked_op_list, self._config.skipped_op_list
        return (not checked or listed(checked)) and not listed(skipped)

    def _only_passes_on(self, event: Event) -> bool:
        """Return whether the op's only infinities come from an op that is skipped."""
        if event.saturated or not any(id(each) in self._excused for each in event.inputs):
            return False
        others = (each for each in event.inputs if id(each) not in self._excused)
        return all(each.finite for each in summarise_all(others)) and any(
            map(_has_inf_but_no_nan, event.outputs)
        )

    def __call__(self, event: Event) -> None:
        if not self._covers(event) or self._only_passes_on(event):
            if self._config.skipped_op_list:
                self._excused.update({id(each): each for each in event.outputs if _has_inf_but_no_nan(each)})
            return
        if event.phase == "forward":
            self._sources[event.call] = source_lines(self._config.stack_height_limit)
            if len(self._sources) > _REMEMBERED_CALLS:
                del self._sources[next(iter(self._sources))]
        name = f"{place(event.op, event.module)}, {event.phase}"
        found = [
            _statistics_line(name, array)
            for array in map(float_array, event.outputs)
            if array is not None and _is_reported(array, self._config.debug_mode)
        ]
        if event.saturated:
            found.append(f"{name}: overflowed, and the device saturated the result")
        if found:
            inherited = not all(each.finite for each in summarise_all(event.inputs))
            lines = [f"  at {line}" for line in self._sources.get(event.call, ())]
            headline = f"{found[0]}; so did its input" if inherited else found[0]
            self._report("\n".join([headline, *found[1:], *lines]), event)

    def _report(self, message: str, event: Event) -> None:
        """Log, print or raise the message, as the settings say."""
        config = self._config
        if config.output_dir is not None:
            with open(Path(config.output_dir, "tensor_checker.log"), "a", encoding="utf-8") as log:
                print(message, file=log)
        if config.debug_mode is DebugMode.CHECK_NAN_INF_AND_ABORT:
            raise RuntimeError(
                f"{message}\namp.diagnose tells whether it does harm, and what cures it{_skip_hint(event)}"
            )
        if config.output_dir is None:
            print(message)


_checking: ContextVar[ExitStack | None] = ContextVar("amp_checker", default=None)


def enable_tensor_checker(checker_config: TensorCheckerConfig) -> None:
    """Start the next step, and if the config covers it, check every op of this thread in both passes.

    Checking lasts until `disable_tensor_checker()`."""
    config = checker_config
    if not isinstance(config, TensorCheckerConfig):
        raise TypeError(f"expected a TensorCheckerConfig, as in TensorCheckerConfig(True), not {config!r}")
    if config.enable and config.output_dir is not None:
        Path(config.output_dir).mkdir(parents=True, exist_ok=True)
    disable_tensor_checker()
    config.current_step_id += 1
    if config.enable and (config.debug_step is None or config.current_step_id in range(*config.debug_step)):
        stack = ExitStack()
        stack.enter_context(observe(_Checker(config)))
        _checking.set(stack)


def disable_tensor_checker() -> None:
    """End what `enable_tensor_checker` began in this thread."""
    if (stack := _checking.get()) is not None:
        _checking.set(None)
        stack.close()

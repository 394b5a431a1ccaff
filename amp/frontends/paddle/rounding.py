"""Rounding what goes into a call and what comes out of it, in both passes.

Paddle has few 16-bit kernels on a CPU. So its fp32 kernel runs between two kinds of node: an inlet rounds and
widens an operand, and an outlet narrows a result. They also gather the gradients for the backward event.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from amp import kernels
from amp.formats.records import FORMATS
from amp.formats.reference import round_to, without_subnormals
from amp.frontends import events
from amp.frontends.dispatch import Reporter
from amp.frontends.paddle import tape
from amp.frontends.paddle.tensors import array_of, cast, dtype_of, tensor_of
from amp.kernels.settings import Saturation
from amp.policy.decision import Decision
from amp.support.dtypes import FLOAT32, FLOAT64, DType, NDArray

Change = Callable[[Tensor], Tensor]


def _converted(x: Tensor, there: Change, back: Change) -> Tensor:
    """Return `there(x)`, on the tape with `back` as its gradient."""

    def backward(gradient: Tensor) -> list[Tensor]:
        if not tape.current_pass().differentiates:
            return [back(gradient)]
        return [_converted(gradient, back, functools.partial(cast, dtype=dtype_of(gradient)))]

    return tape.node([x], there(x), backward)


@dataclass(slots=True)
class Rounding:
    """How one call rounds. The tape keeps it, so it holds no operand."""

    decision: Decision
    reporter: Reporter | None = None
    saturates: bool = False
    operands: int = 0
    is_observed: bool = False
    computes: bool = True  # if not, a mask of -inf among its results is no overflow
    saturated: bool = False  # in the pass that is running
    _recorded: int = 0  # operands that need a gradient
    _outlets: list[object] = field(default_factory=list)
    _incoming: dict[object, Tensor] = field(default_factory=dict)  # by outlet
    _outgoing: dict[int, Tensor] = field(default_factory=dict)  # by operand

    @property
    def dtype(self) -> DType:
        return self.decision.dtype or FLOAT32

    def on_device(self, is_backward: bool, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function, whose kernels clamp if the device saturates."""
        if not self.saturates:
            return function(*args)
        with Saturation() as saturation:
            result = function(*args)
        self.saturated |= saturation.happened
        if is_backward and self.reporter is not None:
            self.reporter.flag_backward(saturation.happened, tape.current_pass().found_infs)
        return result

    def _rounded(self, array: NDArray, through: DType | None, dtype: DType, is_result: bool) -> NDArray:
        if through is not None:
            clamps = is_result and self.saturates
            array = kernels.elementwise("round", through, array) if clamps else kernels.cast(array, through)
            if is_result and self.decision.flushes:
                array = without_subnormals(array, self.dtype)
        return array if array.dtype == dtype else kernels.copy(array, dtype)

    def _change(
        self, x: Tensor, through: DType | None, dtype: DType, format: str | None, is_backward: bool,
        is_result: bool,
    ) -> Tensor:  # fmt: skip
        """Return `x` rounded to `through`, then to a matrix unit's `format`, and stored in `dtype`."""
        if through is None and format is None and dtype_of(x) == dtype:
            return x.detach()
        array = self.on_device(is_backward, self._rounded, given := array_of(x), through, dtype, is_result)
        if format is not None and array.size:
            with np.errstate(all="ignore"):
                array = np.asarray(round_to(array.astype(FLOAT64), FORMATS[format]), dtype)
        return x.detach() if array is given else tensor_of(array)

    def _stored_in(self, dtype: DType) -> DType | None:
        """Return the dtype, if the device changes even a result that is in it already."""
        return dtype if self.saturates or self.decision.flushes else None

    def inlet(
        self, position: int, x: Tensor, through: DType | None, dtype: DType, format: str | None = None
    ) -> Tensor:
        """Return an operand as the kernel reads it. Its gradient is rounded as it was."""
        own, is_recorded = dtype_of(x), tape.is_recorded(x)
        self._recorded += is_recorded
        through = None if through == own else through
        format = format if x.ndim > 1 else None  # a matrix unit adds a bias as it is
        sees_gradient = is_recorded and (self.reporter or self.decision.flushes)
        if through is None and format is None and own == dtype and not sees_gradient:
            return x

        def back(gradient: Tensor) -> Tensor:
            stored = self._change(gradient, through or self._stored_in(own), own, None, True, True)
            if self.is_observed:
                self._report(position, stored)
            return stored

        return _converted(x, lambda each: self._change(each, through, dtype, format, False, False), back)

    def outlet(self, result: Tensor, dtype: DType, format: str | None = None) -> Tensor:
        """Return a result as the device stores it. A matrix unit rounds its gradient to `format`."""
        own, key = dtype_of(result), object()
        through = dtype if own != dtype else self._stored_in(dtype)
        if not (through or format or (self.reporter and tape.is_recorded(result))):
            return result
        self._outlets.append(key)

        def back(gradient: Tensor) -> Tensor:
            if self.is_observed:
                self._incoming[key] = gradient
            return self._change(gradient, dtype if self.saturates else None, own, format, True, True)

        if not self.computes:
            return _converted(result, lambda each: each.detach() if own == dtype else cast(each, dtype), back)
        return _converted(result, lambda each: self._change(each, through, dtype, None, False, True), back)

    def forget_outlets(self) -> None:
        """Leave the results so far out of the backward event, as they were only steps of the call."""
        self._outlets.clear()

    def _report(self, position: int, gradient: Tensor) -> None:
        """Note an operand's gradient, and send the backward event with the last."""
        self._outgoing[position] = gradient
        if len(self._outgoing) == self._recorded and self.reporter is not None:
            incoming = [self._incoming[key] for key in self._outlets if key in self._incoming]
            outgoing = list(map(self._outgoing.get, range(self.operands)))
            saturated, self.saturated, self._incoming, self._outgoing = self.saturated, False, {}, {}
            self.reporter.backward(incoming, outgoing, saturated, events.observers.get())

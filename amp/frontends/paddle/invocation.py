"""One intercepted call: its operands, what the policy decides for it, and its forward event."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from amp.frontends import dispatch, events, paths
from amp.frontends.flops import backward_flops, count_flops
from amp.frontends.paddle import products, tape, tensors, tracer
from amp.frontends.paddle.catalog import FACTS, Builtin
from amp.frontends.paddle.rounding import Rounding
from amp.frontends.paddle.tensors import FLOATS_BY_ID, PADDLE_FLOATS
from amp.frontends.weights import is_master
from amp.policy import active
from amp.policy.decision import Decision, for_shapes, uncast, without_recipe
from amp.policy.vocabulary import OPS, OpInfo
from amp.support.dtypes import BFLOAT16, LOW, DType

_SPELLINGS = {dtype.name: dtype for dtype in PADDLE_FLOATS} | {"uint16": BFLOAT16}
_OLD_DTYPE = paddle.base.core.VarDesc.VarType


def _named_dtype(value: Any) -> DType | None:
    """Return the float dtype that an argument names, if it does."""
    if type(value) is _OLD_DTYPE:
        value = paddle.pir.core.vartype_to_datatype.get(value)
    return _SPELLINGS.get(value) if type(value) is str else FLOATS_BY_ID.get(id(value))


def has_16_bits(arguments: Iterable[Any]) -> bool:
    """Return whether an argument is a 16-bit tensor or dtype, or a list that holds such a tensor."""
    for each in arguments:
        if isinstance(each, Tensor):
            if FLOATS_BY_ID.get(id(each.dtype)) in LOW:
                return True
        elif type(each) in (list, tuple):
            if each and isinstance(each[0], Tensor) and has_16_bits(each):
                return True
        elif _named_dtype(each) in LOW:
            return True
    return False


def map_floats(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Return arguments or results with each of their float tensors changed, in order."""
    if isinstance(value, Tensor):
        return change(value) if id(value.dtype) in FLOATS_BY_ID and value._is_initialized() else value
    if type(value) in (list, tuple) and not (value and type(value[0]) is int):
        return type(value)(map_floats(change, each) for each in value)
    return {key: map_floats(change, each) for key, each in value.items()} if type(value) is dict else value


def floats_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_floats(found.append, value)
    return found


class Invocation:
    """A call of a built-in. Its operands are its float tensors."""

    def __init__(self, builtin: Builtin, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.builtin, self.name, self.args, self.kwargs = builtin, builtin.name, args, kwargs
        self.op = builtin.op(args)
        self.info = OPS.get(self.op) or OpInfo(self.op)
        self.region, self.frame = active.current.get(), paths.running.get()
        self.operands = [] if self.name in FACTS["creating"] else floats_in((args, kwargs))
        self.is_on_host = all(map(tensors.is_on_host, self.operands))
        self.is_observed = bool(events.observers.get())
        self.named = next(filter(None, map(_named_dtype, (*args, *kwargs.values()))), None)
        self.caster = None
        if self.region is not None:
            self.region.saw_op = True
            if self.operands and tracer.is_casting(self.region):
                self.caster = self.region.caster("cpu" if self.is_on_host else tracer.location())

    def unchanged(self) -> Any:
        return self.builtin.function(*self.args, **self.kwargs)

    def run_on(self, operands: Sequence[Tensor], function: Callable[..., Any] | None = None) -> Any:
        """Call the built-in, or a function in its place, on other operands. On a CPU it names no 16 bits."""
        given = iter(operands)
        args, kwargs = map_floats(lambda each: next(given, each), (self.args, self.kwargs))
        if self.named in LOW and self.is_on_host:
            args = [paddle.float32 if _named_dtype(each) in LOW else each for each in args]
            kwargs = {key: paddle.float32 if _named_dtype(x) in LOW else x for key, x in kwargs.items()}
        return (function or self.builtin.function)(*args, **kwargs)

    def read_as(self) -> list[DType | None]:
        """Return the 16-bit dtype for each operand that is a master weight, and None for the others."""
        low = self.caster.policy.dtype if self.caster and not self.builtin.in_place else None
        found = [
            low if x.dtype is paddle.float32 and is_master(tensors.base_of(x)) else None
            for x in self.operands
        ]
        if self.region is None or not any(found) or any(map(tensors.is_low, self.operands)):
            return found
        # A weight update by hand runs off the tape, outside inference and all in fp32. It reads them whole.
        is_update = not (paddle.is_grad_enabled() or paths.is_inference(self.frame, self.region))
        return [None] * len(found) if is_update else found

    def decide(self, op: str, dtypes: tuple[DType, ...]) -> Decision:
        if self.builtin.in_place:
            return uncast(dtypes[:1], "it writes to its operand")
        if self.named is not None:
            return uncast((self.named,), "the call names its dtype")
        if self.caster is None or self.region is None:
            return uncast(dtypes[:1] if self.info.kind == "norm" else dtypes, "auto_cast is off")
        weights = map(tensors.base_of, self.operands)
        return dispatch.decide(op, dtypes, self.region, self.caster, self.frame, weights, self._fit_recipe)

    def _fit_recipe(self, decision: Decision) -> Decision:
        if decision.recipe is None:
            return decision
        if not (self.is_on_host and self.name in products.BINDINGS):
            return without_recipe(decision, "under Paddle, a recipe runs only in a CPU's linear and matmul")
        left, right = products.factors_of(self.name, self.args, self.kwargs)
        return for_shapes(decision, "matmul", left, right, warns=True)

    def begin(self, decision: Decision) -> Rounding:
        """Return the call's rounding. It has a reporter if the call is observed, or the device saturates."""
        saturates = self.caster is not None and self.is_on_host and self.caster.profile.saturates
        reporter = None
        if self.is_observed or saturates:
            reporter = dispatch.Reporter(self.op, decision, self.region, self.frame)
        return Rounding(decision, reporter, saturates, len(self.operands), self.is_observed)

    def finish(self, rounding: Rounding, result: Any) -> Any:
        """Set the status flag and send the forward event. Returns the result."""
        if (reporter := rounding.reporter) is None:
            return result
        saturated, rounding.saturated = rounding.saturated, False
        if rounding.saturates and self.caster is not None:
            reporter.flag_forward(saturated, self.caster.profile.name)
        if self.is_observed:
            results = [result] if isinstance(result, Tensor) else floats_in(result) or self.operands[:1]
            results = results[:1] if self.info.kind == "norm" else results  # without its statistics
            if self.info.is_product:
                reporter.flops = self._flops(tuple(results[0].shape))
            places = list(map(tensors.locate, (*self.operands, *results)))
            in_place = self.builtin.in_place
            reporter.forward(self.operands, results, places, saturated=saturated, in_place=in_place)
        return result

    def _flops(self, result: tuple[int, ...]) -> tuple[int, int]:
        factors = self.operands[slice(*FACTS["factors"].get(self.name, (0, None)))]
        if self.op == "rnn":  # not its states and biases
            factors = [factors[0], *(each for each in factors if each.ndim == 2)]
        shapes = [tuple(each.shape) for each in factors]
        if self.name in products.BINDINGS:
            shapes = products.factors_of(self.name, self.args, self.kwargs)
        elif self.name == "attention":  # whose heads come after the positions
            shapes = [(each[0], each[2], each[1], each[3]) for each in shapes]
        flops = count_flops(self.op, shapes, result, self.args[1] if self.op == "einsum" else None)
        return flops, backward_flops(flops, list(map(tape.is_recorded, factors)))

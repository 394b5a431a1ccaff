"""The one dispatcher: ask the policy, cast, run, record, and tell the observers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends import events, paths
from amp.frontends.numpy import tape, writes
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tape import Backward, Node
from amp.kernels.settings import Saturation
from amp.policy import active
from amp.policy.decision import uncast
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LOW, Array, DType, as_float_dtype

# An operand's role, one letter each in `Op.roles`, whose last letter covers any further operands.
VALUE = "v"  # counts in the decision, and is cast down to it
MATRIX = "m"  # the same, but the kernel can round it while packing, which saves the copy
WEIGHT = "w"  # a float that neither counts nor is lowered
INDEX = "i"  # passed as it is

# The names in the vocabulary that this front end can run.
REGISTRY: set[str] = set()

_SCALARS = (bool, int, float, np.generic)
_outside = functools.lru_cache(maxsize=256)(lambda dtypes: uncast(dtypes, "auto_cast is off"))


class Call:
    """What a definition is told. It returns each gradient in the dtype that it received the operand in."""

    __slots__ = ("arithmetic", "dtype", "flops", "needs")

    def __init__(self, dtype: DType, arithmetic: str | None, needs: Sequence[bool]) -> None:
        self.dtype = dtype
        self.arithmetic = arithmetic
        self.needs = needs  # whether each operand needs a gradient
        self.flops = 0  # set by matrix products


Definition = Callable[..., tuple[Array, Backward | None]]


class Op:
    """A definition `(call, *arrays, **options) -> (result, backward)` under its name in the vocabulary."""

    def __init__(
        self, name: str, define: Definition, roles: str = VALUE, *, integers: bool = False, view: bool = False
    ) -> None:
        self.name = name
        self.define = define
        self.roles = roles
        self.integers = integers or view  # whether integer operands give an integer result, or fp32
        self.view = view
        REGISTRY.add(name)

    def __call__(self, *operands: Any, dtype: object = None, **options: Any) -> Any:
        """Operands may be tensors, arrays, numbers or None. An explicit `dtype` beats the policy."""
        roles = self.roles.ljust(len(operands), self.roles[-1])
        values: list[Any] = []
        parents: list[Any] = []
        counted: list[DType] = []
        wrapper, tracked, recording = None, False, tape.recording.get()
        for operand, role in zip(operands, roles):  # noqa: B905
            parent = None
            if isinstance(operand, Storage):
                wrapper, value = operand, operand._array
                if operand._requires_grad and recording:
                    parent, tracked = operand._node or operand, True
            elif operand is None or isinstance(operand, _SCALARS):
                values.append(operand)
                parents.append(None)
                continue
            else:
                value = as_array(operand)
            if value.ndim and role in "vm":
                counted.append(value.dtype)
            values.append(value)
            parents.append(parent)
        dtypes = tuple(counted) if not FLOATS.isdisjoint(counted) else _without_float_arrays(values, roles)

        region, frame = active.current.get(), paths.running.get()
        saturates = False
        if region is None or region.policy is None:
            decision, casting = _outside(dtypes), None
        else:
            caster, casting = region.caster(), region
            decision = region.decide(
                self.name, dtypes, frame.path(region) if caster.scoped and frame else None
            )
            saturates = caster.profile.saturates
        if dtype is not None:
            decision = uncast((as_float_dtype(dtype),), "the call names its dtype")
        target = decision.dtype if decision.dtype is not None else self._integer_dtype(values, roles)
        call = Call(target, decision.arithmetic, [parent is not None for parent in parents])

        saturated = False
        if saturates and region is not None:
            with Saturation() as saturation:
                result, backward = self._run(call, values, parents, roles, options)
            saturated = saturation.happened
            if not tape.replaying.get():
                module = frame.path(region) if frame and saturated else None
                region.status.after_forward(saturated, self.name, module, caster.profile.name)
        else:
            result, backward = self._run(call, values, parents, roles, options)

        number = events.next_call()
        output: Any = result
        if wrapper is not None:
            node = None
            if tracked and backward is not None:
                node = Node(
                    self.name,
                    backward,
                    parents,
                    result.dtype,
                    decision,
                    region,
                    frame,
                    number,
                    writes.clock,
                    call.flops,
                )
                if (collect := tape.collector.get()) is not None:
                    collect(node)
            output = wrapper._wrap(result, node)
            if self.view and isinstance(operands[0], Storage) and result.base is not None:
                operands[0]._share_with(output)
        if audience := events.observers.get():
            module, policy = frame and frame.path(region), casting and casting.policy
            event = events.Event(
                self.name,
                module,
                "forward",
                decision,
                operands,
                (output,),
                number,
                policy,
                call.flops,
                saturated,
                options,
            )
            events.emit(event, audience)
        return output

    def _integer_dtype(self, values: list[Any], roles: str) -> DType:
        counted = [
            value for value, role in zip(values, roles, strict=False) if role in "vm" and value is not None
        ]
        if not self.integers or any(isinstance(value, float | np.floating) for value in counted):
            return FLOAT32
        return np.result_type(*counted)

    def _run(
        self, call: Call, values: list[Any], parents: list[Any], roles: str, options: dict[str, Any]
    ) -> tuple[Array, Backward | None]:
        target = call.dtype
        for position, value in enumerate(values):
            if (
                type(value) is np.ndarray
                and value.dtype != target
                and roles[position] != INDEX
                and not self.view
            ):
                # What an op made would be kept for backward, so it is worth a copy that halves it.
                folds = roles[position] == MATRIX and type(parents[position]) is not Node
                values[position] = _prepare(value, target, lower=roles[position] != WEIGHT and not folds)
        return self.define(call, *values, **options)


def _without_float_arrays(values: list[Any], roles: str) -> tuple[DType, ...]:
    """With no float array to defer to, 0-d values count; failing those, NumPy's scalars."""
    for kind in (np.ndarray, np.generic):
        found = [
            value.dtype
            for value, role in zip(values, roles, strict=False)
            if role in "vm" and isinstance(value, kind)
        ]
        if found:
            return tuple(found)
    return ()


def _prepare(value: Array, target: DType, lower: bool) -> Array:
    """Kernels widen as they load, so only narrowing needs a copy."""
    if target == FLOAT64 or target not in FLOATS:
        return kernels.cast(value, target)
    if value.dtype == FLOAT64 or value.dtype not in FLOATS:
        return kernels.cast(value, FLOAT32)
    return kernels.cast(value, target) if lower and value.ndim and target in LOW else value


def op(
    name: str, roles: str = VALUE, *, integers: bool = False, view: bool = False
) -> Callable[[Definition], Op]:
    return lambda define: Op(name, define, roles, integers=integers, view=view)

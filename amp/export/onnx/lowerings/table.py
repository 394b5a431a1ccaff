"""The table from op to ONNX nodes, and the casts that go around every entry."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from amp.export.onnx.graph import BOOL, Graph, Value
from amp.frontends.events import Event
from amp.frontends.numpy.dispatch import INDEX, LABEL, MASK, VALUE, is_rounded
from amp.support.dtypes import FLOAT32, FLOAT64, FLOATS, LARGEST, LOW, DType, NDArray


@dataclass(frozen=True)
class Builder:
    """What a lowering knows of its op. Calling it adds a node to the graph."""

    graph: Graph
    dtype: DType | None  # the policy's decision
    shape: tuple[int, ...]  # of the result

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        return self.graph.node(op_type, *inputs, **attributes)


Build = TypeVar("Build", bound=Callable[..., Value])


class Lowering(NamedTuple):
    """How one op is written as ONNX nodes."""

    build: Callable[..., Value]  # (builder, *operands, **options)
    roles: str  # as in the dispatcher: a value is rounded to the decision, a weight is not, an index is left
    # Whether the nodes round once at most, and so can run in 16 bits. The others get their rounded operands
    # widened to fp32, and round the result, as our kernels do.
    native: bool


TABLE: dict[str, Lowering] = {}


def lowers(*ops: str, roles: str = VALUE, native: bool = False) -> Callable[[Build], Build]:
    """Return a decorator that registers a function as the lowering of these ops."""

    def register(build: Build) -> Build:
        TABLE.update(dict.fromkeys(ops, Lowering(build, roles, native)))
        return build

    return register


def _fits(value: Value, dtype: DType) -> bool:
    """Return whether `dtype` holds the value exactly. fp16 does not hold the factor of `h * 65536.0`."""
    if value.constant is None or value.shape:
        return value.dtype in (dtype, BOOL)
    with np.errstate(over="ignore"):
        return bool(value.constant.astype(dtype).astype(FLOAT64) == value.constant.astype(FLOAT64))


def _clamp_finite(mask: Value, limit: float) -> Value:
    """Return the mask in fp32, with its finite values clamped to the limit."""
    graph, wide = mask.graph, mask.to(FLOAT32)
    clamped = graph.node("Where", abs(wide) < math.inf, graph.node("Clip", wide, -limit, limit), wide)
    return replace(clamped, shape=mask.shape)


def lower(graph: Graph, event: Event, operands: list[Any], options: dict[str, Any], result: NDArray) -> Value:
    """Add one traced op to the graph, with the casts that its decision implies."""
    if event.op not in TABLE:
        raise NotImplementedError(f"the op {event.op!r} has no lowering; write it with built-in ops")
    build, roles, native = TABLE[event.op]
    roles = roles.ljust(len(operands), roles[-1])
    dtype = result.dtype
    cast: dict[int, Value] = {}
    for place, (operand, role) in enumerate(zip(operands, roles, strict=False)):
        if operand is None or role == INDEX or (role in (LABEL, MASK) and operand.dtype not in FLOATS):
            continue
        value = operand if isinstance(operand, Value) else graph.constant(operand)
        is_wider = (
            isinstance(operand, Value | np.ndarray) and value.dtype in FLOATS - {dtype} and dtype in LOW
        )
        if is_wider and is_rounded(event.op, role, len(value.shape), event.decision):
            value = (_clamp_finite(value, LARGEST[dtype]) if role == MASK else value).to(dtype)
        cast[place] = value
    widened = dtype in LOW and not (native and all(_fits(value, dtype) for value in cast.values()))
    prepared = [
        cast[place].to(FLOAT32 if widened else dtype) if place in cast else operand
        for place, operand in enumerate(operands)
    ]
    return build(Builder(graph, event.decision.dtype, result.shape), *prepared, **options).to(dtype)

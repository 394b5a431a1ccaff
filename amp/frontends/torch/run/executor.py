"""Running one call by its plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.plan.invocation import Invocation, Slot, replaced, taken
from amp.frontends.torch.plan.records import Conversion, Method, Plan
from amp.frontends.torch.run.emulation import emulate
from amp.frontends.torch.run.numerics import Saturation, cast
from amp.frontends.torch.run.primitives import run_primitive
from amp.frontends.torch.tensors import LOW, rounded, widened

_CAST = Conversion.CAST
_NATIVE = Method.NATIVE


def execute(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: Saturation | None = None,
) -> Any:  # fmt: skip
    if plan.masters:
        args, kwargs = with_masters_rounded(plan, args, kwargs, saturation)
    if (
        plan.primitive_operands
        and (result := run_primitive(plan, function, args, kwargs, saturation)) is not None
    ):
        return result
    return run_on_pytorch(plan, function, args, kwargs, saturation)


def with_masters_rounded(
    plan: Plan, args: Sequence[Any], kwargs: dict[str, Any], saturation: Saturation | None
) -> tuple[Sequence[Any], dict[str, Any]]:
    if plan.method is Method.PICKED:  # which rounds its result
        return args, kwargs
    values = [cast(each, plan.low, saturation).float() for each in taken(args, kwargs, plan.masters)]
    return replaced(args, kwargs, zip(plan.masters, values, strict=True))


def run_on_pytorch(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: Saturation | None = None,
) -> Any:  # fmt: skip
    """Dynamo traces this as it stands."""
    if plan.conversions:
        args, kwargs = converted_arguments(plan, args, kwargs, saturation)
    method = plan.method
    if plan.statistics:
        return guarding_statistics(function, args, kwargs, plan.statistics)
    if method is _NATIVE:
        return function(*args, **kwargs)
    call = Invocation(plan.op, function, args, kwargs, plan.operands)
    if method is Method.PICKED:
        return _pick(plan, call, saturation)
    if method is Method.EMULATED:
        return emulate(plan, call, saturation)
    return rounded(call.run(list(map(widened, call.operands))), plan.dtype)


def opened_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """For a function that is opened. With `options`, `linear_cross_entropy` is one kernel of one dtype."""
    if kwargs.get("options") is None or args[0].dtype is not torch.float32:
        return args, kwargs
    if kwargs.get("linear_bias") is not None:
        kwargs = {**kwargs, "linear_bias": widened(kwargs["linear_bias"])}
    return (args[0], widened(args[1]), *args[2:]), kwargs


def _may_repeat(call: Invocation) -> bool:
    """A cast cannot pass a sparse gradient back, and slices and masks pick no value twice."""
    if call.op.spelling != "getitem":
        return not call.kwargs.get("sparse")
    key = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
    has_indices = [each.dtype.itemsize > 1 for each in key if getattr(each, "ndim", 0)]
    return any(has_indices) or any(isinstance(each, list | tuple | range) for each in key)


def _pick(plan: Plan, call: Invocation, saturation: Saturation | None) -> Any:
    source, *others = call.operands
    if source.dtype in LOW and source.requires_grad and torch.is_grad_enabled() and _may_repeat(call):
        source = source.float()
    if call.op.spelling == "embedding_bag":  # which weighs its rows
        others = [each.to(source.dtype) for each in others]
    result = call.run([source, *others])
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return rounded(result, plan.dtype) if call.op.computes else result
    if not plan.masters:
        return cast(result, plan.dtype, saturation)
    is_master_still = result is source or private.owner_of(result) is not result
    return result if is_master_still else cast(cast(result, plan.low, saturation), plan.dtype, saturation)


def converted_arguments(
    plan: Plan, args: Sequence[Any], kwargs: dict[str, Any], saturation: Saturation | None
) -> tuple[list[Any], dict[str, Any]]:
    changes = []
    for slot, conversion in plan.conversions:
        (value,) = taken(args, kwargs, (slot,))
        if conversion is _CAST:
            changes.append((slot, cast(value, plan.dtype, saturation)))
        else:
            changes.append((slot, _converted(value, conversion, plan.dtype)))
    return replaced(args, kwargs, changes)


def _converted(value: Any, conversion: Conversion, dtype: torch.dtype) -> Any:
    if conversion is Conversion.DTYPE:
        return dtype
    if conversion is Conversion.COPY:
        return value.clone()
    if conversion is Conversion.WIDEN:
        return value.float()
    largest = torch.finfo(dtype).max
    if conversion is Conversion.FILL_NUMBER:
        return math.copysign(largest, value) if largest < abs(value) < math.inf else value
    if value.dtype is dtype:
        return value
    wide: Tensor = value if value.dtype is torch.float64 and value.is_cpu else value.float()
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype=dtype)


def guarding_statistics(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], slots: Sequence[Slot]
) -> Any:
    """One overflowed batch would leave the running statistics inf for good, so such a batch is left out."""
    statistics = taken(args, kwargs, slots)
    copies = [each.float() if each.dtype in LOW else each.clone() for each in statistics]
    args, kwargs = replaced(args, kwargs, zip(slots, copies, strict=True))
    result = function(*args, **kwargs)
    updated = [new.detach().to(dtype=old.dtype) for old, new in zip(statistics, copies, strict=True)]
    # Chosen on the device, so that the host never waits. NaN fails the comparison too.
    healthy = torch.cat(updated).abs_().lt(math.inf).all()
    for old, new in zip(statistics, updated, strict=True):
        torch.where(healthy, new, old.data, out=old.data)
    return result

"""Running one call by its plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.plan.invocation import Invocation, replaced, taken
from amp.frontends.torch.plan.records import Conversion, Method, Plan
from amp.frontends.torch.run.emulation import emulate
from amp.frontends.torch.run.numerics import Saturation, cast
from amp.frontends.torch.run.primitives import run_primitive
from amp.frontends.torch.run.statistics import guarding_statistics
from amp.frontends.torch.tensors import rounded, widened

_CAST = Conversion.CAST
_NATIVE = Method.NATIVE


def execute(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: Saturation | None = None,
) -> Any:  # fmt: skip
    if (
        plan.primitive_operands
        and (result := run_primitive(plan, function, args, kwargs, saturation)) is not None
    ):
        return result
    return run_on_pytorch(plan, function, args, kwargs, saturation)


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
    if method is Method.CAST_RESULT:
        return cast(function(*args, **kwargs), plan.dtype, saturation)
    call = Invocation(plan.op, function, args, kwargs, plan.operands)
    if method is Method.EMULATED:
        return emulate(plan, call, saturation)
    return rounded(call.run(list(map(widened, call.operands))), plan.dtype)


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
    if conversion is Conversion.WIDEN:
        return value.float()
    largest = torch.finfo(dtype).max
    if conversion is Conversion.FILL_NUMBER:
        return math.copysign(largest, value) if largest < abs(value) < math.inf else value
    if value.dtype is dtype:
        return value
    wide: Tensor = value if value.dtype is torch.float64 and value.is_cpu else value.float()
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype=dtype)

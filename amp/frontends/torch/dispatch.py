"""The dispatcher: ask the policy, cast, run, tell the observers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp.frontends import events
from amp.frontends.events import Event, Observer
from amp.frontends.paths import current_path
from amp.frontends.torch.backward import Boundary, Follower
from amp.frontends.torch.calls import Call, Route, after
from amp.frontends.torch.catalog import Role
from amp.frontends.torch.execution import FILLS, fills_in_range, plan
from amp.frontends.torch.numerics import Saturation
from amp.frontends.torch.products import count_flops
from amp.frontends.torch.shortcuts import remember
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, TORCH_FLOATS, tensors_in
from amp.policy import Decision
from amp.policy.active import Region
from amp.policy.decision import uncast
from amp.support.dtypes import DType


def dispatch(
    call: Call, region: Region | None, casts: bool, audience: tuple[Observer, ...], form: Hashable = None
) -> Any:
    """`casts` is False where no policy is in force, and the op is only observed."""
    op, operands = call.op, call.operands
    counted = operands if op.kind == "norm" else [each for each in operands if each.ndim] or operands
    dtypes = tuple([NUMPY_FLOATS[operand.dtype] for operand in counted])
    if region is None or not casts:
        return _run_watched(call, region, uncast(dtypes, "no policy is in force"), audience, casts=False)

    location = "cpu" if counted[0].is_cpu else counted[0].device.type
    caster = region.caster(location)
    ruling = region.decide(op.name, dtypes, current_path(region) if caster.scoped else None, location)
    decision = _unless_exempt(call, ruling, dtypes)
    saturates = caster.profile.saturates and location == "cpu" and op.role is not Role.VIEW
    if audience or saturates:
        return _run_watched(call, region, decision, audience, saturation=Saturation() if saturates else None)
    route = _route(call, decision, None)
    if form is not None and decision.rule != "float64":  # which warns
        remember(region.caster(), form, route, ruling.scoped)
    return route(*call.args, **call.kwargs)


def _unless_exempt(call: Call, decision: Decision, dtypes: tuple[DType, ...]) -> Decision:
    """The policy knows ops by name only; the form of a call can rule out any cast."""
    op, kwargs = call.op, call.kwargs
    if op.role is not Role.COMPUTE and op.role is not Role.IN_PLACE:
        return decision if decision.rule == "uncast" else uncast(dtypes, f"{op.name} computes nothing")
    if _writes_in_place(call) or (kwargs and kwargs.get("max_norm") is not None):
        return uncast(dtypes, f"{op.name} writes into an existing tensor: never cast")
    given = kwargs.get("dtype") or kwargs.get("out_dtype") if kwargs else None
    if given is None and call.args and type(call.args[-1]) is torch.dtype:
        given = call.args[-1]
    if given is not None:
        return Decision(NUMPY_FLOATS.get(given), f"the call to {op.name} names its dtype", "uncast")
    return decision


def _writes_in_place(call: Call) -> bool:
    kwargs = call.kwargs
    return call.op.role is Role.IN_PLACE or bool(
        kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
    )


def _route(call: Call, decision: Decision, saturation: Saturation | None) -> Route:
    first = call.operands[0]
    if decision.rule in ("uncast", "float64") or decision.dtype is None:
        if call.op.role is Role.IN_PLACE and call.op.name in FILLS and first.dtype in LOW:
            return after(fills_in_range(call, first.dtype), call.function)
        return call.function
    arithmetic = decision.arithmetic if first.is_cpu else None  # an accelerator does its own
    return plan(call, TORCH_FLOATS[decision.dtype], arithmetic, saturation)


def _run_watched(
    call: Call,
    region: Region | None,
    decision: Decision,
    audience: tuple[Observer, ...],
    *,
    casts: bool = True,
    saturation: Saturation | None = None,
) -> Any:
    op, operands = call.op, call.operands
    if op.role is Role.CAST:
        audience = ()  # models cast only where dtypes differ, and runs under any two policies must pair up
    recorded = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
    # The tape records a write into a view as a write into the whole of its base.
    base = operands[0]._base if _writes_in_place(call) and "out" not in call.kwargs else None
    taped = operands if base is None else [base, *operands[1:]]
    boundary = Boundary(taped) if recorded and any(each.requires_grad for each in operands) else None
    route = _route(call, decision, saturation) if casts else call.function
    result = route(*call.args, **call.kwargs)
    outputs = tensors_in(call.args[0] if result is None and call.args else result)
    module = current_path(region)

    status = None
    if saturation is not None and region is not None:
        for output in outputs:
            if _is_stored(call, output):
                saturation.clamp_(output)
        status = region.status
        status.after_forward(saturation.overflowed, op.name, module, region.caster().profile.name)

    flops = count_flops(call, outputs[0]) if audience and op.kind and outputs else (0, 0)
    policy = region.policy if casts and region is not None else None
    saturated = saturation is not None and saturation.overflowed
    number = events.next_call()
    event = Event(
        op.name, module, "forward", decision, tuple(operands), outputs, number, policy, flops[0], saturated
    )
    if boundary is not None and (audience or status is not None):
        follower = Follower(replace(event, flops=flops[1]), audience, saturation, status)
        follower.follow(boundary, outputs if base is None else [base])
    if audience:
        with torch.no_grad():
            events.emit(event, audience)
    return result


def _is_stored(call: Call, output: Tensor) -> bool:
    """Whether the device computed these values. Widening a mask of -inf is no overflow."""
    if call.op.role is Role.CAST:
        return output.dtype in LOW and output.dtype is not call.operands[0].dtype
    return call.op.computes and (_writes_in_place(call) or all(output is not each for each in call.operands))

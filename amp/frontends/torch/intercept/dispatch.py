"""The dispatcher: ask the policy, plan, run, tell the observers."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp.frontends import events
from amp.frontends.events import Event
from amp.frontends.paths import current_path, paths_of_op, running
from amp.frontends.torch import private
from amp.frontends.torch.intercept.backward import BackwardHooks, Boundary
from amp.frontends.torch.plan.catalog import Role
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import dtypes_of, is_update, location_of, make_plan, rule_on
from amp.frontends.torch.plan.records import Plan, Target, remember
from amp.frontends.torch.run.executor import execute
from amp.frontends.torch.run.numerics import Saturation
from amp.frontends.torch.run.products import count_flops
from amp.frontends.torch.run.recipes import fit_recipe, run_recipe
from amp.frontends.torch.tensors import LOW, tensors_in
from amp.policy.active import Caster, Region
from amp.policy.decision import Decision, uncast
from amp.primitives.quantised import Tally


def dispatch(call: Invocation, region: Region | None, caster: Caster | None, form: Hashable = None) -> Any:
    """Without a caster no policy is in force, and the op is only observed."""
    if region is None or caster is None:
        return _run_watched(call, region, None, uncast(dtypes_of(call), "no policy is in force"))
    is_watched = events.observers.get() or _saturates(call, caster)
    sources = list(map(private.owner_of, call.operands))
    call.find_masters(sources, is_update(running.get(), region))
    low = caster.policy.dtype
    decision = rule_on(call, caster, paths_of_op(running.get(), region, sources) if caster.scoped else ())
    region.matched |= decision.scoped
    if decision.recipe is not None:  # it depends on sizes, which a form leaves out
        decision = fit_recipe(call, decision)
        form = None
        region.ran_recipe |= decision.recipe is not None
        if decision.recipe is not None and (is_exporting() or not is_watched):
            return run_recipe(call, decision)
    if is_exporting():
        return _run(call, make_plan(call, decision, low, Target.EXPORTED))
    if is_watched:
        return _run_watched(call, region, caster, decision)
    plan = make_plan(call, decision, low)
    if form is not None and decision.rule != "float64":  # which warns
        remember(region.caster(), form, plan, decision.scoped)
    return _run(call, plan)


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or private.is_jit_tracing()


def _saturates(call: Invocation, caster: Caster) -> bool:
    return caster.profile.saturates and call.op.role is not Role.VIEW and location_of(call) == "cpu"


def _run(call: Invocation, plan: Plan | None, saturation: Saturation | None = None) -> Any:
    if plan is None:
        return call.function(*call.args, **call.kwargs)
    return execute(plan, call.function, call.args, call.kwargs, saturation)


def _run_watched(call: Invocation, region: Region | None, caster: Caster | None, decision: Decision) -> Any:
    op, operands = call.op, call.operands
    saturation = Saturation() if caster is not None and _saturates(call, caster) else None
    # Models cast only where dtypes differ, and runs under any two policies must pair up.
    audience = () if op.role is Role.CAST else events.observers.get()
    recorded = torch.is_grad_enabled() and not private.in_function_transform()
    # The tape records a write into a view as a write into the whole of its base.
    base = private.owner_of(operands[0]) if call.writes_in_place and "out" not in call.kwargs else operands[0]
    taped = [base, *operands[1:]]
    boundary = Boundary(taped) if recorded and any(each.requires_grad for each in operands) else None
    tally = Tally()
    if decision.recipe is None:
        plan = None if caster is None else make_plan(call, decision, caster.policy.dtype)
        result = _run(call, plan, saturation)
    else:
        result = run_recipe(call, decision, tally if audience else None, saturation)
    outputs = tensors_in(call.args[0] if result is None and call.args else result)
    module = current_path(region)

    status = None
    if saturation is not None and region is not None:
        for output in outputs:
            if _is_stored(call, output):
                saturation.clamp_(output)
        status = region.status
        status.after_forward(saturation.happened, op.name, module, region.caster().profile.name)

    flops = count_flops(call, outputs[0]) if audience and op.kind and outputs else (0, 0)
    policy = region.policy if caster is not None and region is not None else None
    saturated = saturation is not None and saturation.happened
    number = events.next_call()
    event = Event(
        op.name, module, "forward", decision, tuple(operands), outputs, number, policy, flops[0], saturated
    )
    if boundary is not None and (audience or status is not None):
        follower = BackwardHooks(
            replace(event, flops=flops[1], counts=tally.backward), audience, saturation, status
        )
        follower.follow(boundary, outputs if base is operands[0] else [base])
    if audience:
        with torch.no_grad():
            events.emit(replace(event, counts=tally.forward) if tally.forward else event, audience)
    return result


def _is_stored(call: Invocation, output: Tensor) -> bool:
    """Whether the device computed these values. Widening a mask of -inf is no overflow."""
    if call.op.role is Role.CAST:
        return output.dtype in LOW and output.dtype is not call.operands[0].dtype
    return call.op.computes and (call.writes_in_place or all(output is not each for each in call.operands))

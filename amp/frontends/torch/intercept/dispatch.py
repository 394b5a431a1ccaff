"""Taking one PyTorch call through the dispatcher: decide, plan, run and report."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from amp.frontends import events, values
from amp.frontends.dispatch import Reporter, decide
from amp.frontends.paths import running
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags
from amp.frontends.torch.intercept.backward import BackwardHooks, Boundary
from amp.frontends.torch.plan.catalog import Role
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import dtypes_of, exempted, is_update, location_of, make_plan
from amp.frontends.torch.plan.records import Plan, Target, remember
from amp.frontends.torch.run.executor import execute
from amp.frontends.torch.run.numerics import Saturation
from amp.frontends.torch.run.products import flops_of
from amp.frontends.torch.run.recipes import fit_recipe, run_recipe
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, locate, tensors_in
from amp.policy.active import Caster, Region
from amp.policy.decision import RECIPE_OPS, Decision, uncast


def dispatch(call: Invocation, region: Region | None, caster: Caster | None, form: Hashable = None) -> Any:
    """Without a caster no policy is in force, and the op is only observed."""
    if region is None or caster is None:
        return _run_reported(call, region, None, uncast(dtypes_of(call), "no policy is in force"))
    is_reported = events.observers.get() or _saturates(call, caster)
    sources = list(map(private.owner_of, call.operands))
    call.find_masters(sources, is_update(running.get(), region))
    low = caster.policy.dtype
    dtypes = dtypes_of(call, low)

    def refine(decision: Decision) -> Decision:
        return fit_recipe(call, exempted(call, decision, dtypes))

    decision = decide(call.op.name, dtypes, region, caster, running.get(), sources, refine)
    if caster.policy.recipe is not None and call.op.name in RECIPE_OPS:
        form = None  # whether a recipe applies depends on sizes, which a form leaves out
    if decision.recipe is not None and (is_exporting() or not is_reported):
        return run_recipe(call, decision)
    if is_exporting():
        return _run(call, make_plan(call, decision, low, Target.EXPORTED))
    if is_reported:
        return _run_reported(call, region, caster, decision)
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


def _run_reported(call: Invocation, region: Region | None, caster: Caster | None, decision: Decision) -> Any:
    """Run a call that has observers or runs on a saturating device, and report both of its passes."""
    op, operands = call.op, call.operands
    saturation = Saturation() if caster is not None and _saturates(call, caster) else None
    # Models cast only where dtypes differ, and runs under any two policies must have the same events.
    observers = () if op.role is Role.CAST else events.observers.get()
    recorded = torch.is_grad_enabled() and not private.in_function_transform()
    # The tape records a write into a view as a write into the whole of its base.
    base = private.owner_of(operands[0]) if call.writes_in_place and "out" not in call.kwargs else operands[0]
    taped = [base, *operands[1:]]
    boundary = Boundary(taped) if recorded and any(each.requires_grad for each in operands) else None
    reporter = Reporter(op.name, decision, region, running.get())
    if decision.recipe is None:
        plan = None if caster is None else make_plan(call, decision, caster.policy.dtype)
        result = _run(call, plan, saturation)
    else:
        result = run_recipe(call, decision, reporter.tally if observers else None, saturation)
    outputs = tensors_in(call.args[0] if result is None and call.args else result)
    if caster is None:
        reporter.decision, reporter.policy = _as_it_ran(call, decision, outputs), None
    elif saturation is not None:
        for output in outputs:
            if _is_stored(call, output):
                saturation.clamp_(output)
        reporter.flag_forward(saturation.happened, caster.profile.name)
    if observers and op.kind and outputs:
        reporter.flops = flops_of(call, outputs[0])
    saturated = saturation is not None and saturation.happened
    if boundary is not None and (observers or saturation is not None):
        hooks = BackwardHooks(reporter, len(operands), len(outputs), observers, saturation)
        hooks.register(boundary, outputs if base is operands[0] else [base])
    with torch.no_grad():
        if observers:
            places = [locate(each) for each in (*operands, *outputs)]
            reporter.forward(operands, outputs, places, saturated=saturated, in_place=call.writes_in_place)
        elif events.observers.get():
            values.inherit(locate(result), [locate(operands[0])], is_whole=True)
    return result


def _as_it_ran(call: Invocation, decision: Decision, outputs: tuple[Tensor, ...]) -> Decision:
    """Return the decision for a call that no policy decided, with the dtype that `torch.autocast` gave it."""
    dtype = NUMPY_FLOATS.get(outputs[0].dtype) if outputs and call.op.role is Role.COMPUTE else None
    if dtype in (None, decision.dtype) or flags.are_all_off(flags.read()):
        return decision
    return Decision(dtype, "torch.autocast chose its dtype", "uncast")


def _is_stored(call: Invocation, output: Tensor) -> bool:
    """Whether the device computed these values. Widening a mask of -inf is no overflow."""
    if call.op.role is Role.CAST:
        return output.dtype in LOW and output.dtype is not call.operands[0].dtype
    return call.op.computes and (call.writes_in_place or all(output is not each for each in call.operands))

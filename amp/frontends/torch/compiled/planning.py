"""What runs for real while Dynamo traces: it takes each answer as a constant of the graph."""

from __future__ import annotations

import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final

import torch
from torch.compiler import assume_constant_result

from amp.frontends.events import observers
from amp.frontends.paths import Frame, running
from amp.frontends.torch import private
from amp.frontends.torch.compiled import dynamo, setting
from amp.frontends.torch.features import COMPILER
from amp.frontends.torch.intercept import flags
from amp.frontends.torch.intercept.dispatch import caster_for, decide_call, wake_at_mixed_product
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import Plan, is_weight_update, make_plan, reads_numbers
from amp.frontends.torch.plan.routes import Graph
from amp.frontends.torch.run.zero_copy import kernels_enabled
from amp.frontends.weights import UPDATES, is_master
from amp.policy import active
from amp.policy.active import Region
from amp.policy.decision import Decision
from amp.support.warnings import PerformanceWarning, warn_once

_EAGER = (
    "amp's observers, recipes, and devices that saturate or flush look at each op's values, so under them "
    "compiled code runs eagerly"
)
NO_SINGLE_GRAPH = f"{_EAGER}; drop fullgraph=True"
constant: Callable[[Any], Any] = assume_constant_result
# The blocks that were entered inside the code being traced. An attempt that is given up takes them along.
_traced_regions: weakref.WeakKeyDictionary[Any, list[Region]] = weakref.WeakKeyDictionary()
# Dynamo takes only literals as constants, but reads any object that a module holds.
PLANS = types.ModuleType("plans")
_plan_names: dict[Plan, str] = {}
_sources: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()


class Treatment:
    """The ways in which a call is traced."""

    AS_IT_IS: Final = "as it is"
    EAGER: Final = "eager"
    COMPOSITE: Final = "composite"
    CHECKPOINT: Final = "checkpoint"
    PLANNED: Final = "planned"
    PLANNED_BY_NUMBERS: Final = "planned by numbers"  # the plan depends on how its numbers fit 16 bits


def traced_regions() -> list[Region]:
    """Return the stack of regions that the code being traced has entered."""
    return _traced_regions.setdefault(dynamo.current_trace(), [])


def region_in_force() -> Region | None:
    """Return the innermost region: one that the traced code has entered, or else the caller's."""
    regions = traced_regions()
    return regions[-1] if regions else active.current.get()


def must_run_eagerly(region: Region | None) -> bool:
    """Return True, and warn once, if compiled code must run eagerly."""
    policy = None if region is None or torch.compiler.is_exporting() else region.policy
    if observers.get() or (
        region and policy and (policy.recipe or region.caster().profile.changes_stored_values)
    ):
        warn_once(_EAGER, PerformanceWarning)
        return True
    return False


@constant
def treatment_of(function: Callable[..., Any], setting_number: int) -> str:
    """Return the `Treatment` of a function. Taking `setting_number` makes Dynamo guard on the setting."""
    if dynamo.compiles_one_higher_order_op():  # PyTorch's way to call one eagerly; its graph comes by again
        return Treatment.AS_IT_IS
    COMPILER.require()
    if function is dynamo.CHECKPOINT_OP:
        return Treatment.CHECKPOINT
    op = describe(function)
    region = region_in_force()
    if op is None:
        return Treatment.AS_IT_IS
    if must_run_eagerly(region):
        return Treatment.EAGER
    if region is None or region.low_dtype is None:
        return Treatment.AS_IT_IS
    if op.role is Role.COMPOSITE:
        return Treatment.COMPOSITE
    return Treatment.PLANNED_BY_NUMBERS if reads_numbers(op) else Treatment.PLANNED


@constant
def python_method_name(function: Any) -> str:
    """Return the function's name if it is a method of tensors that is written in Python, or else ""."""
    name = getattr(function, "__name__", "")
    return name if inspect.isfunction(function) and getattr(torch.Tensor, name, None) is function else ""


@constant
def traceable_copy_of(function: Any) -> str:
    """Put a copy of a composite function in `PLANS`, and return its name there.

    Dynamo traces through the copy, whereas it takes PyTorch's own function as a single op."""
    if not hasattr(PLANS, function.__name__):
        setattr(PLANS, function.__name__, private.copy_function(function, function.__globals__))
    return str(function.__name__)


@constant
def source_of_value() -> str:
    """Return the key in `_sources` of the graph's input behind the caller's `value`, if it has one."""
    if (source := dynamo.guard_input_behind("value", UPDATES)) is not None:
        _sources[str(id(source))] = source
    return "" if source is None else str(id(source))


def _stand_in(description: Any) -> Any:
    """Return a fake argument that fits a description."""
    kind, *facts = description
    if kind == "tensor":
        dtype, ndim, device, source = facts
        tensor = torch.empty((1,) * ndim, dtype=dtype, device=device)
        vars(tensor)["source"] = _sources.get(source)
        return tensor
    return [_stand_in(each) for each in facts] if kind == "list" else facts[0]


def _traced_frame() -> Frame | None:
    """Return the stack of running modules, with those that Dynamo is inside on top."""
    frame = running.get()
    for module in dynamo.guard_traced_modules():
        frame = Frame(module, frame)
    return frame


def _in_16_bits(_: Invocation, decision: Decision) -> Decision:
    """Drop a recipe. Only strict export traces under one, and its graph holds the 16-bit casts alone."""
    return replace(decision, recipe=None)


@constant
def plan_for(function: Callable[..., Any], descriptions: Any, named_descriptions: Any) -> tuple[str, str]:
    """Return the call's device type if amp has decided it, and its plan's name in `PLANS` if it has one."""
    op = describe(function)
    region = region_in_force()
    assert op is not None and region is not None
    with dynamo.without_dispatch_modes(), dynamo.FakeTensorMode():
        args = [_stand_in(description) for description in descriptions]
        kwargs = {name: _stand_in(description) for name, description in named_descriptions}
    call = Invocation(op, function, args, kwargs)
    if not call.operands:
        return "", ""
    device_type = call.location.partition(":")[0]
    decided_on = device_type if device_type in flags.DEVICES else "cpu"
    wake_at_mixed_product(call, region)
    if region.policy is None or (caster := caster_for(call, region, flags.read())) is None:
        return decided_on, ""
    sources = [vars(each)["source"] for each in call.operands]
    may_update = is_weight_update(running.get(), region) and any(map(is_master, sources))
    # A trace does not say if a module was called with gradients on. Asking last lets layers share a graph.
    call.find_masters(sources, may_update and all(each.training for each in dynamo.guard_traced_modules()))
    decision = decide_call(
        call, region, caster, _traced_frame() if caster.scoped else None, sources, _in_16_bits
    )
    setting.note_matched(decision.scoped)
    graph = Graph.EXPORTED if torch.compiler.is_exporting() else Graph.COMPILED
    if (plan := make_plan(call, decision, caster.policy.dtype, graph)) is None:
        return "" if op.role in (Role.VIEW, Role.CAST) else decided_on, ""
    if private.in_function_transform() or not kernels_enabled():
        plan = replace(plan, primitive_operands=())
    if private.in_function_transform():  # which cannot differentiate a custom op
        plan = replace(plan, forces_rounding=False)
    name = _plan_names.setdefault(plan, f"plan_{len(_plan_names)}")
    setattr(PLANS, name, plan)
    return decided_on, name

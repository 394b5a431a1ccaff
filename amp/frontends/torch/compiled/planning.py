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

from amp.frontends.dispatch import decide
from amp.frontends.events import observers
from amp.frontends.paths import Frame, running
from amp.frontends.torch import private
from amp.frontends.torch.compiled import dynamo, setting
from amp.frontends.torch.features import COMPILER
from amp.frontends.torch.intercept import flags
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import (
    dtypes_of,
    exempted,
    is_update,
    location_of,
    make_plan,
    reads_numbers,
    wake_for,
)
from amp.frontends.torch.plan.records import Plan, Target
from amp.frontends.torch.run.zero_copy import is_switched_on
from amp.frontends.torch.tensors import NUMPY_FLOATS, TORCH_FLOATS
from amp.frontends.weights import UPDATES, is_master
from amp.policy import active
from amp.policy.active import Region
from amp.support.warnings import PerformanceWarning, warn_once

_EAGER = (
    "amp's observers, saturating devices and recipes look at each op's values, so under them compiled code "
    "runs eagerly"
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
    AS_IT_IS: Final = "as it is"
    EAGER: Final = "eager"
    OPENED: Final = "opened"
    CHECKPOINT: Final = "checkpoint"
    PLANNED: Final = "planned"
    PLANNED_BY_NUMBERS: Final = "planned by numbers"  # the plan depends on how its numbers fit 16 bits


def traced_regions() -> list[Region]:
    return _traced_regions.setdefault(dynamo.current_trace(), [])


def region_in_force() -> Region | None:
    regions = traced_regions()
    return regions[-1] if regions else active.current.get()


def must_run_eagerly(region: Region | None) -> bool:
    """If so, it says that."""
    policy = None if region is None or torch.compiler.is_exporting() else region.policy
    if observers.get() or (region and policy and (policy.recipe or region.caster().profile.saturates)):
        warn_once(_EAGER, PerformanceWarning)
        return True
    return False


@constant
def treatment_of(function: Callable[..., Any], setting_number: int) -> str:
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
        return Treatment.OPENED
    return Treatment.PLANNED_BY_NUMBERS if reads_numbers(op) else Treatment.PLANNED


@constant
def python_method_name(function: Any) -> str:
    """Empty unless it is a method of tensors that is written in Python."""
    name = getattr(function, "__name__", "")
    return name if inspect.isfunction(function) and getattr(torch.Tensor, name, None) is function else ""


@constant
def open_copy_of(function: Any) -> str:
    """The name in `PLANS` of a copy, which Dynamo traces through. It takes PyTorch's own as a single op."""
    if not hasattr(PLANS, function.__name__):
        setattr(PLANS, function.__name__, private.copy_function(function, function.__globals__))
    return str(function.__name__)


@constant
def source_of_value() -> str:
    """Return the key in `_sources` of the graph's input behind the caller's `value`, if it has one."""
    if (source := dynamo.traced_source("value", UPDATES)) is not None:
        _sources[str(id(source))] = source
    return "" if source is None else str(id(source))


def _stand_in(outline: Any) -> Any:
    kind, *facts = outline
    if kind == "tensor":
        dtype, ndim, device, source = facts
        tensor = torch.empty((1,) * ndim, dtype=dtype, device=device)
        vars(tensor)["source"] = _sources.get(source)
        return tensor
    return [_stand_in(each) for each in facts] if kind == "list" else facts[0]


def _traced_frame() -> Frame | None:
    frame = running.get()
    for module in dynamo.modules_being_traced():
        frame = Frame(module, frame)
    return frame


@constant
def plan_for(function: Callable[..., Any], outlines: Any, named_outlines: Any) -> tuple[str, str]:
    """The device type of the call if amp has decided it, and the name in `PLANS` of its plan, if any."""
    op = describe(function)
    region = region_in_force()
    assert op is not None and region is not None
    with dynamo.without_dispatch_modes(), dynamo.FakeTensorMode():
        args = [_stand_in(outline) for outline in outlines]
        kwargs = {name: _stand_in(outline) for name, outline in named_outlines}
    call = Invocation(op, function, args, kwargs)
    if not call.operands:
        return "", ""
    location = location_of(call)
    device_type = location.partition(":")[0]
    shielded = device_type if device_type in flags.DEVICES else "cpu"
    wake_for(call, region)
    if region.policy is None:
        return shielded, ""
    asked = flags.dtype_asked(flags.read(), location, TORCH_FLOATS[region.policy.dtype])
    if asked is None:
        return shielded, ""
    caster = region.caster_in(NUMPY_FLOATS[asked], location)
    sources = [vars(each)["source"] for each in call.operands]
    may_update = is_update(running.get(), region) and any(map(is_master, sources))
    # A trace does not say if a module was called with gradients on. Asking last lets layers share a graph.
    call.find_masters(sources, may_update and all(each.training for each in dynamo.modules_being_traced()))
    dtypes = dtypes_of(call, caster.policy.dtype)
    frame = _traced_frame() if caster.scoped else None
    decision = decide(
        op.name, dtypes, region, caster, frame, sources, lambda own: exempted(call, own, dtypes)
    )
    setting.note_matched(decision.scoped)
    target = Target.EXPORTED if torch.compiler.is_exporting() else Target.COMPILED
    if (plan := make_plan(call, decision, caster.policy.dtype, target)) is None:
        return "" if op.role in (Role.VIEW, Role.CAST) else shielded, ""
    if private.in_function_transform() or not is_switched_on():
        plan = replace(plan, primitive_operands=())
    name = _plan_names.setdefault(plan, f"plan_{len(_plan_names)}")
    setattr(PLANS, name, plan)
    return shielded, name

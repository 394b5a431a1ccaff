"""One call as Dynamo sees it. All of this is traced, and leaves only the op and its casts in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp.frontends.torch import private
from amp.frontends.torch.compiled import custom_ops, dynamo, planning, setting
from amp.frontends.torch.compiled.planning import NO_SINGLE_GRAPH, PLANS, Treatment
from amp.frontends.torch.plan.invocation import replaced, taken
from amp.frontends.torch.plan.planner import NumberFit, Plan, fit_of
from amp.frontends.torch.plan.routes import Method
from amp.frontends.torch.run import fallback
from amp.frontends.torch.tensors import LOW

_EXAMPLES = {NumberFit.EXACT: 1, NumberFit.ROUNDED: 0.1, NumberFit.TOO_LARGE: 1e9}


def trace_call(
    mode: TorchFunctionMode, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Put one call into the graph, with the casts of its plan."""
    treatment = planning.treatment_of(function, setting.number)
    run = _as_method(name) if (name := planning.python_method_name(function)) else function
    if treatment == Treatment.AS_IT_IS:
        return run(*args, **kwargs)
    if treatment == Treatment.EAGER:
        dynamo.graph_break(msg=NO_SINGLE_GRAPH)  # the call then comes by again, untraced
    if treatment == Treatment.COMPOSITE:
        copy = getattr(PLANS, planning.traceable_copy_of(function))
        with intercepted_by(mode):
            return dynamo.redispatch_function(copy, types, *fallback.composite_arguments(args, kwargs))
    if treatment == Treatment.CHECKPOINT:

        def body(*inner: Any, **named: Any) -> Any:
            with intercepted_by(mode):
                return args[0](*inner, **named)

        return function(body, *args[1:], **kwargs)
    by_numbers = treatment == Treatment.PLANNED_BY_NUMBERS
    descriptions = [_description(value, by_numbers) for value in args]
    named_descriptions = [(name, _description(value, by_numbers)) for name, value in kwargs.items()]
    device_type, plan_name = planning.plan_for(function, descriptions, named_descriptions)
    if not device_type:
        return run(*args, **kwargs)
    # With autocast off, neither it nor this mode decides the op again when the graph runs.
    with torch.autocast(device_type, enabled=False):
        if not plan_name:
            return run(*args, **kwargs)
        return _run(getattr(PLANS, plan_name), run, args, kwargs)


def _as_method(name: str) -> Callable[..., Any]:
    """Return a function that calls a method by name. Dynamo would trace `Tensor.unflatten`'s source."""
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


@contextmanager
def intercepted_by(mode: TorchFunctionMode) -> Iterator[None]:
    """Do as `with mode` does, which Dynamo refuses inside a checkpoint as a side effect."""
    dynamo.with_side_effects(lambda: private.push_function_mode(mode))
    try:
        yield
    finally:
        dynamo.with_side_effects(lambda: private.pop_function_mode())


def _description(value: Any, by_numbers: bool) -> tuple[Any, ...]:
    """Return all of an argument that a plan may depend on, as constants. Sizes can stay symbolic."""
    if isinstance(value, Tensor):
        return "tensor", value.dtype, value.ndim, value.device, planning.source_of_value()
    if isinstance(value, list | tuple):
        return "list", *[
            _description(each, by_numbers) for each in value if not isinstance(each, list | tuple)
        ]
    if isinstance(value, bool):
        return ("setting", True) if value else ("setting", False)
    if isinstance(value, int | float):
        return "setting", _EXAMPLES[fit_of(value)] if by_numbers else 1
    return "setting", value if isinstance(value, str | torch.dtype) else None


def _run(plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace a call by its plan, as the executor runs one eagerly."""
    if plan.masters:
        args, kwargs = fallback.with_masters_rounded(plan, args, kwargs, None)
    if "compare_with_result" in plan.op.facts and plan.dtype in LOW and args and args[0].requires_grad:
        args = [custom_ops.force_rounding(args[0].to(plan.dtype)), *args[1:]]
    if plan.primitive_operands:
        args, kwargs = fallback.converted_arguments(plan, plan.before_primitive, args, kwargs, None)
        result = custom_ops.run_primitive(plan, args, kwargs)
        if result is not None:
            return result
    if not plan.forces_rounding:
        return _run_on_pytorch(plan, function, args, kwargs)
    args, kwargs = fallback.converted_arguments(plan, plan.conversions, args, kwargs, None)
    stored = [_stored(each) for each in taken(args, kwargs, plan.operands)]
    result = _run_on_pytorch(plan, function, *replaced(args, kwargs, zip(plan.operands, stored, strict=True)))
    return tuple(_stored(each) for each in result) if type(result) is tuple else _stored(result)


def _stored(value: Any) -> Any:
    """Return a plain 16-bit tensor really stored, with its gradient, as a device's product reads them."""
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.dtype in LOW
    return custom_ops.force_rounding(value) if is_plain else value


def _run_on_pytorch(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if plan.method is Method.EMULATED:
        args, kwargs = fallback.converted_arguments(plan, plan.conversions, args, kwargs, None)
        return custom_ops.run_rounded(plan, function, args, kwargs)
    return fallback.run_on_pytorch(plan, function, args, kwargs)

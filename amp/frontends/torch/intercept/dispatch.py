"""Taking one PyTorch call through the dispatcher: decide, plan, run and report."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp.frontends import events, values
from amp.frontends.dispatch import Reporter, decide
from amp.frontends.paths import Frame, running
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags, shortcuts
from amp.frontends.torch.intercept.backward import BackwardHooks, Boundary, is_recorded
from amp.frontends.torch.plan.catalog import Role, describe
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import Plan, is_exporting, is_weight_update, make_plan
from amp.frontends.torch.plan.routes import Graph
from amp.frontends.torch.run.executor import runner_of
from amp.frontends.torch.run.fallback import RegisterSaturation, TensorSaturation, flush_subnormals_
from amp.frontends.torch.run.products import flops_of
from amp.frontends.torch.run.recipes import fit_recipe
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, TORCH_FLOATS, locate, tensors_in
from amp.policy import vocabulary
from amp.policy.active import Caster, Region
from amp.policy.decision import RECIPE_OPS, Decision, uncast
from amp.primitives.quantised import Tally
from amp.support.dtypes import BFLOAT16, FLOAT32, widest

_QUANTISED = vocabulary.having("quantised")


def report_narrowing(source: Any, result: Any, region: Region) -> None:
    """Tell the observers of a cast that the model wrote, if it rounded floats or integers to 16 bits."""
    is_narrowing = isinstance(source, Tensor) and getattr(result, "dtype", None) in LOW - {source.dtype}
    if is_narrowing and source.dtype is not torch.bool:
        decision = uncast((NUMPY_FLOATS[result.dtype],), "the model casts it")
        with torch.no_grad():
            reporter = Reporter("cast", decision, region, running.get())
            reporter.forward([source], [result], [locate(source), locate(result)])


def dispatch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], region: Region) -> Any:
    """Decide an op under the region's policy, leave a shortcut for the next call like it, and run it."""
    op, policy = describe(function), region.policy
    assert op is not None and policy is not None
    own_flags = flags.changed_by_model(TORCH_FLOATS[policy.dtype])
    observers = events.observers.get()
    place = shortcuts.Place(function, args, kwargs, region)
    if own_flags is not None and not observers and flags.are_all_off(own_flags):
        place.leave_to_pytorch()
        return function(*args, **kwargs)  # as they are while a compiled graph runs
    call = Invocation(op, function, args, kwargs)
    with private.without_native_autocast():
        is_ours = call.operands and not _retraces_a_graph(call)
        if (caster := caster_for(call, region, own_flags) if is_ours else None) is None:
            if is_ours and observers:
                return run_observed(call, region)
            place.remember(call, None, uncast((), "amp does not decide it"), None, dispatch)
            return _run(call, None)
        sources = list(map(private.owner_of, call.operands))
        call.find_masters(sources, is_weight_update(running.get(), region))
        decision = decide_call(call, region, caster, running.get(), sources, fit_recipe)
        graph = Graph.EXPORTED if is_exporting() else Graph.EAGER
        plan = make_plan(call, decision, caster.policy.dtype, graph)
        if graph is Graph.EAGER and (observers or _is_previewed(call, caster)):
            return _run_reported(call, region, caster, decision, plan)
        # Whether a recipe applies depends on sizes, which a signature leaves out. And fp64 warns each time.
        depends_on_sizes = caster.policy.recipe is not None and op.name in RECIPE_OPS
        if not depends_on_sizes and decision.rule != "float64":
            place.remember(call, plan, decision, caster if own_flags is None else None, dispatch)
        return _run(call, plan)


def run_observed(call: Invocation, region: Region | None) -> Any:
    """Run a call that no policy decides, and report it to the observers."""
    if events.observers.get() == (events.ignore,):
        return _run(call, None)
    return _run_reported(call, region, None, uncast(call.dtypes(), "no policy is in force"), None)


def wake_at_mixed_product(call: Invocation, region: Region) -> None:
    """Make a waiting region start to cast, at a product of mixed dtypes that PyTorch would refuse."""
    if call.op.is_product and len(set(call.dtypes())) > 1:
        region.wake()


def caster_for(call: Invocation, region: Region, own_flags: flags.Flags | None) -> Caster | None:
    """Return the caster for the call's device, or None if the model has switched autocast off there."""
    location = call.location
    caster = region.caster(location)
    if own_flags is None:
        return caster
    asked = flags.dtype_asked(own_flags, location, TORCH_FLOATS[caster.policy.dtype])
    return None if asked is None else region.caster_in(NUMPY_FLOATS[asked], location)


def decide_call(
    call: Invocation, region: Region, caster: Caster, frame: Frame | None, sources: list[Any],
    with_recipe: Callable[[Invocation, Decision], Decision],
) -> Decision:  # fmt: skip
    """Return the policy's decision, or the one that PyTorch's kernels or the call's arguments force.

    `with_recipe` has the last word on whether the call takes the policy's recipe."""
    op, dtypes = call.op, call.dtypes(caster.policy.dtype)

    def refine(decision: Decision) -> Decision:
        if "one_dtype" in op.facts:
            return Decision(widest(set(dtypes)), f"{op.name} takes one dtype: its widest input's", "promote")
        if (forced := _forced_decision(call, decision)) is None:
            return with_recipe(call, decision)
        scoped = frozenset() if forced.rule == "uncast" else decision.scoped
        return replace(forced, scoped=scoped, reads_masters_whole=decision.reads_masters_whole)

    return decide(op.name, dtypes, region, caster, frame, sources, refine)


def _forced_decision(call: Invocation, decision: Decision) -> Decision | None:
    """Return the decision that overrules the policy's for this call, or None if the policy's stands."""
    op, kwargs = call.op, call.kwargs
    if op.role is not Role.COMPUTE and op.role is not Role.IN_PLACE:
        is_right = decision.rule == "uncast" and not call.masters  # a view of a master stays in fp32
        return None if is_right else uncast(call.dtypes(), f"{op.name} computes nothing")
    if call.writes_in_place or (kwargs and kwargs.get("max_norm") is not None):
        return uncast(call.dtypes(), f"{op.name} writes into an existing tensor: never cast")
    if op.name in _QUANTISED:
        return Decision(BFLOAT16, f"{op.name} multiplies 8 bits or fewer: never cast", "uncast")
    given = kwargs.get("dtype") or kwargs.get("out_dtype") if kwargs else None
    if given is None and call.args and type(call.args[-1]) is torch.dtype:
        given = call.args[-1]
    if given is not None:
        return Decision(NUMPY_FLOATS.get(given), f"the call to {op.name} names its dtype", "uncast")
    if "float32_only" in op.facts and TORCH_FLOATS.get(decision.dtype or FLOAT32) in LOW:
        return Decision(FLOAT32, f"PyTorch has no 16-bit kernel for {op.name}", "kernel")
    return None


def _retraces_a_graph(call: Invocation) -> bool:
    """Return True in an exporter's later pass, whose graph has its casts already and no module paths."""
    return isinstance(call.function, private.Overload) and isinstance(
        call.operands[0], private.FakeTensor | private.FunctionalTensor
    )


def _is_previewed(call: Invocation, caster: Caster) -> bool:
    """Return True if amp must go over this call's results, to store them as another device would."""
    return caster.profile.changes_stored_values and call.op.role is not Role.VIEW and call.location == "cpu"


def _saturation_of(call: Invocation, region: Region | None, caster: Caster | None) -> TensorSaturation | None:
    """Return what tells whether this call saturates: a preview's clamping, or a real device's register."""
    if region is None or caster is None or call.op.role is Role.VIEW:
        return None
    if call.location == "cpu":
        return TensorSaturation() if caster.profile.saturates else None
    return None if region.status.register is None else RegisterSaturation(region.status.register.take)


def _run(
    call: Invocation,
    plan: Plan | None,
    saturation: TensorSaturation | None = None,
    tally: Tally | None = None,
) -> Any:
    if plan is None:
        return call.function(*call.args, **call.kwargs)
    return runner_of(plan, call.function).run(call.args, call.kwargs, saturation, tally)


def _run_reported(
    call: Invocation, region: Region | None, caster: Caster | None, decision: Decision, plan: Plan | None
) -> Any:
    """Run a call that has observers or runs on a saturating device, and report both of its passes."""
    op, operands = call.op, call.operands
    saturation = _saturation_of(call, region, caster)
    flushed = (
        decision.dtype if caster is not None and decision.flushes and _is_previewed(call, caster) else None
    )
    # Models cast only where dtypes differ, and runs under any two policies must have the same events.
    observers = () if op.role is Role.CAST else events.observers.get()
    # The tape records a write into a view as a write into the whole of its base.
    base = private.owner_of(operands[0]) if call.writes_in_place and "out" not in call.kwargs else operands[0]
    boundary = Boundary([base, *operands[1:]]) if is_recorded(operands) else None
    reporter = Reporter(op.name, decision, region, running.get())
    result = _run(call, plan, saturation, reporter.tally if observers else None)
    outputs = tensors_in(call.args[0] if result is None and call.args else result)
    if caster is None:
        reporter.decision, reporter.policy = _as_it_ran(call, decision, outputs), None
    elif saturation is not None:
        for output in outputs:
            if _needs_clamping(call, output):
                saturation.clamp_(output)
        reporter.flag_forward(saturation.happened, caster.profile.name)
    for output in outputs:
        if flushed is not None and _needs_clamping(call, output):
            flush_subnormals_(output, flushed)
    if observers and op.kind and outputs:
        reporter.flops = flops_of(call, outputs[0])
    saturated = saturation is not None and saturation.happened
    if boundary is not None and (observers or saturation is not None or flushed is not None):
        hooks = BackwardHooks(reporter, len(operands), len(outputs), observers, saturation, flushed)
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


def _needs_clamping(call: Invocation, output: Tensor) -> bool:
    """Return whether the call computed or narrowed this output, so that a device clamps or flushes it.

    Widening a mask of -inf is no overflow."""
    if call.op.role is Role.CAST:
        return output.dtype in LOW and output.dtype is not call.operands[0].dtype
    return call.op.computes and (call.writes_in_place or all(output is not each for each in call.operands))

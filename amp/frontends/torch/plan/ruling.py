"""The decision for one call. The policy knows ops by name only, and the form of a call can overrule it."""

from __future__ import annotations

from dataclasses import replace

import torch

from amp.frontends.torch.plan.catalog import Role
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.tensors import NUMPY_FLOATS
from amp.policy import Decision, vocabulary
from amp.policy.active import Caster
from amp.policy.decision import uncast
from amp.support.dtypes import BFLOAT16, FLOAT32, LOW, DType, widest

_QUANTISED = vocabulary.having("quantised")


def dtypes_of(call: Invocation) -> tuple[DType, ...]:
    """A 0-d value beside an array does not count."""
    operands = call.operands
    counted = operands if call.op.kind == "norm" else [each for each in operands if each.ndim] or operands
    return tuple([NUMPY_FLOATS[operand.dtype] for operand in counted])


def location_of(call: Invocation) -> str:
    """The device of its data. A 0-d value may stay on the CPU beside them."""
    return next((str(each.device) for each in call.operands if not each.is_cpu), "cpu")


def rule_on(call: Invocation, caster: Caster, module: str | None) -> Decision:
    dtypes = dtypes_of(call)
    decision = caster.decide(call.op.name, dtypes, module)
    exemption = _exemption(call, decision, dtypes)
    return decision if exemption is None else replace(exemption, scoped=decision.scoped)


def _exemption(call: Invocation, decision: Decision, dtypes: tuple[DType, ...]) -> Decision | None:
    op, kwargs = call.op, call.kwargs
    if "one_dtype" in op.facts:
        return Decision(widest(set(dtypes)), f"{op.name} takes one dtype: its widest input's", "promote")
    if op.role is not Role.COMPUTE and op.role is not Role.IN_PLACE:
        return None if decision.rule == "uncast" else uncast(dtypes, f"{op.name} computes nothing")
    if call.writes_in_place or (kwargs and kwargs.get("max_norm") is not None):
        return uncast(dtypes, f"{op.name} writes into an existing tensor: never cast")
    if op.name in _QUANTISED:
        return Decision(BFLOAT16, f"{op.name} multiplies 8 bits or fewer: never cast", "uncast")
    given = kwargs.get("dtype") or kwargs.get("out_dtype") if kwargs else None
    if given is None and call.args and type(call.args[-1]) is torch.dtype:
        given = call.args[-1]
    if given is not None:
        return Decision(NUMPY_FLOATS.get(given), f"the call to {op.name} names its dtype", "uncast")
    if "float32_only" in op.facts and decision.dtype in LOW:
        return Decision(FLOAT32, f"PyTorch has no 16-bit kernel for {op.name}", "kernel")
    return None

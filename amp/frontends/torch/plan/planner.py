"""Deciding a call, and planning how calls of its form run in that precision.

A plan may depend only on what `form_of` records, since it is reused for every such call.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from amp.formats.records import OpPrecision
from amp.frontends.paths import Frame, is_inference
from amp.frontends.torch import private
from amp.frontends.torch.plan import hardware
from amp.frontends.torch.plan.bindings import BINDINGS, operand_slots
from amp.frontends.torch.plan.catalog import Op, Role
from amp.frontends.torch.plan.invocation import Invocation, Slot, tensor_slots
from amp.frontends.torch.plan.records import Conversion, Fit, Method, Plan, Target, fit_of
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, TORCH_FLOATS
from amp.policy import vocabulary
from amp.policy.active import Region
from amp.policy.decision import Decision, uncast
from amp.support.dtypes import BFLOAT16, FLOAT32, DType, widest

_ARITHMETIC = vocabulary.having("arithmetic")
_FILLS = vocabulary.having("fill")
_CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
Changes = dict[Slot, Conversion]


def make_plan(call: Invocation, decision: Decision, low: DType, target: Target = Target.EAGER) -> Plan | None:
    """None where the call runs just as it was written. `low` is the dtype that masters are read in."""
    masters = () if decision.reads_masters_whole else call.masters
    if (plan := _pick(call, decision, masters, TORCH_FLOATS[low], target)) is not None:
        return plan
    if call.op.role is Role.CAST and call.slots[0] in call.masters and _names_float32(call):
        copy = (call.slots[0], Conversion.COPY)
        return Plan(call.op, torch.float32, OpPrecision(FLOAT32), conversions=(copy,))
    if decision.rule in ("uncast", "float64") or decision.dtype is None:
        return _write(call) if call.writes_in_place else None
    # An accelerator rounds by itself, and so does whatever runs an exported graph.
    emulates = call.operands[0].is_cpu and target is not Target.EXPORTED
    emulates = emulates and call.op.spelling != "flex_attention"  # whose kernel is generated
    plan = Plan(
        call.op,
        TORCH_FLOATS[decision.dtype],
        decision.precision if emulates else OpPrecision(decision.dtype),
        operands=tensor_slots(call.args, call.kwargs, any_dtype=True),
        # An op in 16 bits casts them as it does any operand.
        masters=masters if decision.dtype == FLOAT32 and call.op.kind != "norm" else (),
        low=TORCH_FLOATS[low],
    )
    method, changes = _on_pytorch(call, plan, emulates)
    if method is Method.EMULATED and target is not Target.EAGER and plan.precision.operand is None:
        method = Method.WIDENED  # a compiler chooses for itself what to keep for backward
    plan = replace(
        plan,
        method=method,
        conversions=tuple(changes.items()),
        statistics=_updated_statistics(call),
        gradient_rule=_gradient_rule(call) if method is Method.EMULATED else None,
        primitive_operands=operand_slots(call) if emulates and _prefers_primitive(call, plan, target) else (),
    )
    has_work = changes or plan.masters or plan.statistics or plan.primitive_operands
    is_guarded = target is Target.COMPILED and plan.dtype in LOW and "compare_with_result" in call.op.facts
    return plan if method is not Method.NATIVE or has_work or is_guarded else None


def _pick(
    call: Invocation, decision: Decision, masters: tuple[Slot, ...], low: torch.dtype, target: Target
) -> Plan | None:
    """For a lookup, and for any other op that may copy a master's values. `clone` keeps all their bits."""
    op, source = call.op, call.operands[0]
    masters = masters[:1] if call.slots[0] in masters else ()
    if op.role is Role.VIEW and not op.facts & {"one_dtype"}:
        dtype = low if masters and op.spelling != "clone" else source.dtype
    elif decision.rule != "uncast" and "repeat_values" in op.facts:
        dtype = TORCH_FLOATS[decision.dtype or FLOAT32]
    else:
        return None
    sums_narrowly = source.dtype in LOW and "repeat_values" in op.facts and target is not Target.EXPORTED
    rounds = dtype is not source.dtype or (masters and op.role is not Role.VIEW)
    if call.writes_in_place or not (rounds or sums_narrowly):
        return None
    return Plan(
        op, dtype, OpPrecision(NUMPY_FLOATS[dtype]), Method.PICKED, (), tuple(call.slots), masters, low
    )


def _names_float32(call: Invocation) -> bool:
    named = (getattr(value, "dtype", value) for key, value in call.arguments() if key != 0)
    return call.op.spelling == "float" or any(each is torch.float32 for each in named)


def reads_numbers(op: Op) -> bool:
    """Whether its plan depends on how the numbers among its arguments fit 16 bits."""
    return op.name in _ARITHMETIC or op.name in _FILLS


def _write(call: Invocation) -> Plan | None:
    """What is written into an existing tensor takes that tensor's dtype."""
    out = call.kwargs.get("out")
    written = out if out is not None else call.args[0] if call.args else None
    if not isinstance(written, Tensor) or written.dtype not in NUMPY_FLOATS:
        return None
    changes: Changes = {}
    if "writes_in_one_dtype" in call.op.facts:
        changes = {slot: Conversion.CAST for slot, each in call.placed() if each.dtype is not written.dtype}
    if call.op.name in _FILLS and written.dtype in LOW and out is None:
        changes |= {slot: fill for slot, fill in _fills(call).items() if slot != (0, None)}
    if not changes:
        return None
    precision = OpPrecision(NUMPY_FLOATS[written.dtype])
    return Plan(call.op, written.dtype, precision, conversions=tuple(changes.items()))


def _prefers_primitive(call: Invocation, plan: Plan, target: Target) -> bool:
    first = call.operands[0]
    binding = BINDINGS.get(call.op.spelling)
    if binding is None:
        return False
    if any(operand.dtype is torch.float64 for operand in call.operands):
        return False
    if call.op.kind not in ("matmul", "conv"):  # a compiler fuses these with their neighbours
        return target is Target.EAGER and (binding.in_float32 or plan.dtype in LOW or first.dtype in LOW)
    if plan.precision.operand is not None:
        return True
    return plan.dtype in LOW and (
        call.op.name == "attention" or not hardware.pytorch_multiplies_faster(plan.dtype)
    )


def _on_pytorch(call: Invocation, plan: Plan, emulates: bool) -> tuple[Method, Changes]:
    op, dtype = call.op, plan.dtype
    casts = {
        slot: Conversion.CAST for slot, each in call.placed() if each.dtype not in (dtype, torch.float64)
    }
    if op.kind == "norm":
        return _norm(call, dtype, {slot: Conversion.CAST for slot in call.slots[:1] if slot in casts})
    if op.name in _ARITHMETIC:
        return _arithmetic(call, dtype, casts)
    if "one_dtype" in op.facts:
        named = [(key, None) for key, each in call.arguments() if type(each) is torch.dtype]
        casts |= dict.fromkeys(named, Conversion.DTYPE)
    if op.name in _FILLS and dtype in LOW:
        casts |= _fills(call)
    elif op.name == "attention" and dtype in LOW:
        casts |= {
            slot: Conversion.FILL
            for slot, each in call.placed()
            if slot[0] in (3, "attn_mask") and each.dtype != dtype
        }
    if plan.precision.operand is not None:
        return Method.EMULATED, casts
    if dtype not in LOW or not call.operands[0].is_cpu:
        return Method.NATIVE, casts
    if op.kind is None:
        is_native = op.role is Role.VIEW or op.facts & {"sound_in_16_bits", "read_the_format"}
        return Method.NATIVE if is_native else Method.WIDENED, casts
    # Attention and RNNs always widen: they then draw the same dropout masks as in fp32.
    is_fast = op.name not in ("attention", "rnn") and hardware.pytorch_multiplies(dtype)
    is_fast = is_fast and all(each.layout is torch.strided for each in call.operands)
    return Method.EMULATED if emulates and not is_fast else Method.NATIVE, casts


def _norm(call: Invocation, dtype: torch.dtype, cast_input: Changes) -> tuple[Method, Changes]:
    """The input takes the policy's dtype, and weights and statistics are never lowered."""
    (_, x), *weights = call.placed()
    statistics = _updated_statistics(call)
    widen = {
        slot: Conversion.WIDEN for slot, weight in weights if weight.dtype in LOW and slot not in statistics
    }
    if call.op.name in ("batch_norm", "instance_norm") or dtype is torch.float32:
        return Method.NATIVE, cast_input | widen
    if not x.is_cpu and all(weight.dtype is dtype for _, weight in weights):
        return Method.NATIVE, cast_input
    # Accelerators refuse mixed dtypes here, and the CPU's kernel sums the weights' gradients in 16 bits.
    return Method.EMULATED, cast_input


def _updated_statistics(call: Invocation) -> tuple[Slot, ...]:
    if call.op.name not in ("batch_norm", "instance_norm"):
        return ()
    if not call.argument(5, "training", call.kwargs.get("use_input_stats", False)):
        return ()
    positions = (1, 2) if call.function.__module__ == "torch.nn.functional" else (3, 4)
    return tuple(slot for slot in call.slots if slot[0] in (*positions, "running_mean", "running_var"))


def _arithmetic(call: Invocation, dtype: torch.dtype, casts: Changes) -> tuple[Method, Changes]:
    """These promote by themselves, and a 0-d value beside an array keeps its own precision."""
    if not casts and len(call.operands) == 2 and call.operands[0].dtype is call.operands[1].dtype:
        return Method.NATIVE, {}
    arrays = {slot: each for slot, each in call.placed() if each.ndim} or dict(call.placed())
    if dtype is torch.float32 and any(array.dtype is dtype for array in arrays.values()):
        return Method.NATIVE, {}
    widens = dtype in LOW and _rounds_a_scalar(call, len(arrays))
    return Method.WIDENED if widens else Method.NATIVE, {
        slot: cast for slot, cast in casts.items() if slot in arrays
    }


def _rounds_a_scalar(call: Invocation, arrays: int) -> bool:
    """PyTorch's kernels may round a scalar to 16 bits first, which makes `h + 7e4` inf whatever `h` is."""
    if arrays < len(call.operands):
        return True
    if call.op.name in ("mul", "div") and call.slots[0] == (0, None):
        return False  # PyTorch keeps a Python number in fp32 when it multiplies or divides from the right
    scalars = (each for _, each in call.arguments() if isinstance(each, int | float))
    return call.operands[0].is_cpu and any(fit_of(each) is not Fit.EXACT for each in scalars)


def _fills(call: Invocation) -> Changes:
    """A finite fill such as -1e9 becomes the dtype's limit, so that a fully masked row stays free of NaN."""
    changes: Changes = {}
    for key, value in call.arguments()[2 if call.op.name == "index_put" else 0 :]:  # an index is no fill
        if isinstance(value, int | float) and fit_of(value) is Fit.TOO_LARGE:
            changes[key, None] = Conversion.FILL_NUMBER
        elif isinstance(value, Tensor) and not value.ndim and value.is_floating_point() and key != "out":
            changes[key, None] = Conversion.FILL
    return changes


def _gradient_rule(call: Invocation) -> str | None:
    """None where the call has a form that only PyTorch's own derivative covers."""
    spelling, operands = call.op.spelling, call.operands
    if call.slots[:2] != ((0, None), (1, None)) or any(each.layout is not torch.strided for each in operands):
        return None
    if spelling == "linear" and operands[1].ndim == 2:
        return "linear"
    if spelling in ("matmul", "mm", "bmm") and call.function is not Tensor.__rmatmul__:
        return "matmul" if operands[0].ndim > 1 and operands[1].ndim > 1 else None
    if spelling in ("addmm", "baddbmm") and len(call.args) == 3 and not call.kwargs:
        return "addmm"
    if spelling in _CONVOLUTIONS and operands[0].ndim == operands[1].ndim:
        return None if isinstance(call.argument(4, "padding"), str) else "convolution"
    return None


_QUANTISED = vocabulary.having("quantised")


def dtypes_of(call: Invocation, low: DType = FLOAT32) -> tuple[DType, ...]:
    """Masters count as `low`. A 0-d value beside an array does not count."""
    placed = call.placed()
    counted = placed if call.op.kind == "norm" else [each for each in placed if each[1].ndim] or placed
    return tuple([low if slot in call.masters else NUMPY_FLOATS[operand.dtype] for slot, operand in counted])


def is_update(frame: Frame | None, region: Region) -> bool:
    """Whether gradients were switched off in the middle of training, as they are to update weights."""
    return not (torch.is_grad_enabled() or is_inference(frame, region) or private.in_autograd_function())


def wake_for(call: Invocation, region: Region) -> None:
    """A region that is waiting starts to cast at a product which PyTorch would refuse as it stands."""
    if call.op.kind in ("matmul", "conv") and len(set(dtypes_of(call))) > 1:
        region.wake()


def location_of(call: Invocation) -> str:
    """The device of its data. A 0-d value may stay on the CPU beside them."""
    return next((str(each.device) for each in call.operands if not each.is_cpu), "cpu")


def exempted(call: Invocation, decision: Decision, dtypes: tuple[DType, ...]) -> Decision:
    """Return the policy's decision, or the one that PyTorch's kernels or the call's arguments force."""
    if "one_dtype" in call.op.facts:
        return Decision(widest(set(dtypes)), f"{call.op.name} takes one dtype: its widest input's", "promote")
    if (exemption := _exemption(call, decision, dtypes_of(call))) is None:
        return decision
    scoped = frozenset() if exemption.rule == "uncast" else decision.scoped
    return replace(exemption, scoped=scoped, reads_masters_whole=decision.reads_masters_whole)


def _exemption(call: Invocation, decision: Decision, dtypes: tuple[DType, ...]) -> Decision | None:
    op, kwargs = call.op, call.kwargs
    if op.role is not Role.COMPUTE and op.role is not Role.IN_PLACE:
        is_right = decision.rule == "uncast" and not call.masters  # a view of a master stays in fp32
        return None if is_right else uncast(dtypes, f"{op.name} computes nothing")
    if call.writes_in_place or (kwargs and kwargs.get("max_norm") is not None):
        return uncast(dtypes, f"{op.name} writes into an existing tensor: never cast")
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

"""Plans: the casts and the method by which a call runs in the precision that was decided.

A plan is plain data, and is reused for each later call with the same signature. So it may depend only on what
`intercept/shortcuts.py` reads of a call.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from amp.formats.recipes import Recipe
from amp.formats.records import OpPrecision
from amp.frontends.paths import Frame, is_inference
from amp.frontends.torch import private
from amp.frontends.torch.plan import routes
from amp.frontends.torch.plan.bindings import BINDINGS, operand_slots
from amp.frontends.torch.plan.catalog import Role, TorchOp
from amp.frontends.torch.plan.invocation import Invocation, Slot, tensor_slots
from amp.frontends.torch.plan.routes import Graph, Method
from amp.frontends.torch.tensors import LOW, NUMPY_FLOATS, TORCH_FLOATS
from amp.policy import vocabulary
from amp.policy.active import Region
from amp.policy.decision import Decision
from amp.support.dtypes import FLOAT32, DType

_ARITHMETIC = vocabulary.having("arithmetic")
_FILLS = vocabulary.having("fill")


class Conversion(enum.Enum):
    """What is done to one argument before the call."""

    CAST = enum.auto()  # to the plan's dtype
    COPY = enum.auto()  # a master that the model widens itself, so that ops then read it in fp32
    CAST_ONCE = enum.auto()  # likewise, but the block keeps the cast of a weight for its later uses
    CAST_TOGETHER = enum.auto()  # a list of weights, which stay in one buffer if they share one
    DTYPE = enum.auto()  # the plan's dtype is passed, in place of the call's own if it names one
    WIDEN = enum.auto()  # to fp32
    FILL = enum.auto()  # a tensor's finite values are clamped to the dtype's range, and then cast
    FILL_NUMBER = enum.auto()  # a finite number is clamped likewise


Conversions = dict[Slot, Conversion]
_ROUNDINGS = Conversion.CAST, Conversion.FILL


@dataclass(frozen=True, slots=True)
class Plan:
    """How calls of one signature run. It holds no tensor and no function, so a compiler can read it too."""

    op: TorchOp
    dtype: torch.dtype
    precision: OpPrecision
    method: Method = Method.NATIVE
    conversions: tuple[tuple[Slot, Conversion], ...] = ()
    operands: tuple[Slot, ...] = ()  # every tensor among the arguments
    masters: tuple[Slot, ...] = ()  # those that an op in fp32 reads rounded
    low: torch.dtype = torch.float32  # what they are rounded to
    statistics: tuple[Slot, ...] = ()  # running statistics, which a non-finite batch must leave alone
    gradient_rule: str | None = None  # for an emulated product whose gradients `products.py` writes out
    recipe: Recipe | None = None
    # Where each operand of amp's primitive stands, or None if it is absent. With these, tensors that allow it
    # go to the primitive, and `method` and `conversions` are for the rest.
    primitive_operands: tuple[Slot | None, ...] = ()
    # The conversions that round an operand which the primitive would read whole, such as attention's mask.
    before_primitive: tuple[tuple[Slot, Conversion], ...] = ()
    # For a compiled 16-bit product that computes in fp32. A compiler would skip the roundings around it.
    forces_rounding: bool = False


class NumberFit:
    """Whether a Python number is exact, rounded or too large in 16 bits."""

    EXACT: Final = "exact"
    ROUNDED: Final = "rounded"
    TOO_LARGE: Final = "too large"  # for fp16 at least


def fit_of(number: float) -> str:
    """Return the number's `NumberFit`."""
    if -256 <= number <= 256 and not number % 1:  # both formats hold these integers
        return NumberFit.EXACT
    return NumberFit.TOO_LARGE if abs(number) > 65504 else NumberFit.ROUNDED


def is_weight_update(frame: Frame | None, region: Region) -> bool:
    """Return True if gradients were switched off in the middle of training, as they are to update weights."""
    return not (torch.is_grad_enabled() or is_inference(frame, region) or private.in_autograd_function())


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or private.is_jit_tracing()


def make_plan(call: Invocation, decision: Decision, low: DType, graph: Graph = Graph.EAGER) -> Plan | None:
    """Return the plan for a call, or None if it runs as it was written. Masters are read in `low`."""
    op = call.op
    masters = () if decision.reads_masters_whole else call.masters
    if (plan := _plan_lookup(call, decision, masters, TORCH_FLOATS[low], graph)) is not None:
        return plan
    if op.role is Role.CAST and call.slots[0] in call.masters and _names_float32(call):
        return Plan(op, torch.float32, OpPrecision(FLOAT32), conversions=((call.slots[0], Conversion.COPY),))
    if decision.rule in ("uncast", "float64") or decision.dtype is None:
        return _plan_write(call) if call.writes_in_place else None
    dtype = TORCH_FLOATS[decision.dtype]
    precision = decision.precision if routes.emulates_device(call, graph) else OpPrecision(decision.dtype)
    traits = ["recipe"] if decision.recipe else ["rounded-operands"] if precision.operand else []
    if op.name in _ARITHMETIC and dtype in LOW and _rounds_a_scalar(call, dtype):
        traits.append("inexact-scalar")
    tries_primitive, method = routes.choose(call, dtype, graph, traits)
    if method is Method.RECIPE:
        return Plan(op, dtype, precision, method, operands=tuple(call.slots), recipe=decision.recipe)
    conversions = _conversions(call, dtype)
    if graph is Graph.EAGER and routes.is_on_accelerator(call):
        conversions = _with_fewer_copies(call, dtype, conversions)
    primitive_operands = operand_slots(call) if tries_primitive else ()
    unrounded = (
        primitive_operands[BINDINGS[op.spelling].cast :] if primitive_operands and dtype in LOW else ()
    )
    is_compiled_low = graph is Graph.COMPILED and dtype in LOW
    plan = Plan(
        op,
        dtype,
        precision,
        method,
        conversions=tuple(conversions.items()),
        operands=tensor_slots(call.args, call.kwargs, any_dtype=True),
        # An op in 16 bits casts them as it does any operand.
        masters=masters if dtype is torch.float32 and op.kind != "norm" else (),
        low=TORCH_FLOATS[low],
        statistics=_updated_statistics(call),
        gradient_rule=_gradient_rule(call) if method is Method.EMULATED else None,
        primitive_operands=primitive_operands,
        before_primitive=tuple(
            (slot, each) for slot, each in conversions.items() if slot in unrounded and each in _ROUNDINGS
        ),
        forces_rounding=is_compiled_low and op.is_product and method is not Method.NATIVE,
    )
    has_work = plan.conversions or plan.masters or plan.statistics or plan.primitive_operands
    stores_operand = is_compiled_low and "compare_with_result" in op.facts
    return plan if method is not Method.NATIVE or has_work or stores_operand else None


def _plan_lookup(
    call: Invocation, decision: Decision, masters: tuple[Slot, ...], low: torch.dtype, graph: Graph
) -> Plan | None:
    """Return a plan for a lookup, or another op that may copy a master's values, and None for the rest.

    `clone` keeps all the bits of a master."""
    op, source = call.op, call.operands[0]
    masters = masters[:1] if call.slots[0] in masters else ()
    if op.role is Role.VIEW and not op.facts & {"one_dtype"}:
        dtype = low if masters and op.spelling != "clone" else source.dtype
    elif decision.rule != "uncast" and "repeat_values" in op.facts:
        dtype = TORCH_FLOATS[decision.dtype or FLOAT32]
    else:
        return None
    sums_narrowly = source.dtype in LOW and "repeat_values" in op.facts and graph is not Graph.EXPORTED
    rounds = dtype is not source.dtype or (masters and op.role is not Role.VIEW)
    if call.writes_in_place or not (rounds or sums_narrowly):
        return None
    return Plan(
        op, dtype, OpPrecision(NUMPY_FLOATS[dtype]), Method.LOOKUP, (), tuple(call.slots), masters, low
    )


def _names_float32(call: Invocation) -> bool:
    """Return True if a cast that the model wrote is to fp32."""
    named = (getattr(value, "dtype", value) for key, value in call.arguments() if key != 0)
    return call.op.spelling == "float" or any(each is torch.float32 for each in named)


def reads_numbers(op: TorchOp) -> bool:
    """Return True if the op's plan depends on how the numbers among its arguments fit 16 bits."""
    return op.name in _ARITHMETIC or op.name in _FILLS


def _plan_write(call: Invocation) -> Plan | None:
    """Return a plan that gives the values of an in-place write the target's dtype, if they need one."""
    out = call.kwargs.get("out")
    written = out if out is not None else call.args[0] if call.args else None
    if not isinstance(written, Tensor) or written.dtype not in NUMPY_FLOATS:
        return None
    changes: Conversions = {}
    if "writes_in_one_dtype" in call.op.facts:
        changes = {slot: Conversion.CAST for slot, each in call.placed() if each.dtype is not written.dtype}
    if call.op.name in _FILLS and written.dtype in LOW and out is None:
        changes |= {slot: fill for slot, fill in _fills(call).items() if slot != (0, None)}
    if not changes:
        return None
    precision = OpPrecision(NUMPY_FLOATS[written.dtype])
    return Plan(call.op, written.dtype, precision, conversions=tuple(changes.items()))


def _casts(placed: list[tuple[Slot, Tensor]], dtype: torch.dtype) -> Conversions:
    """Return a cast for each of these operands that is neither in `dtype` nor in fp64."""
    return {slot: Conversion.CAST for slot, each in placed if each.dtype not in (dtype, torch.float64)}


def _conversions(call: Invocation, dtype: torch.dtype) -> Conversions:
    """Return what is done to the arguments before PyTorch's kernel runs the call in `dtype`."""
    op, placed = call.op, call.placed()
    if op.kind == "norm":  # the input takes the policy's dtype, and weights and statistics are never lowered
        casts = _casts(placed[:1], dtype)
        if op.name in ("batch_norm", "instance_norm") or dtype is torch.float32:
            statistics = _updated_statistics(call)
            narrow = (slot for slot, each in placed[1:] if each.dtype in LOW and slot not in statistics)
            casts |= dict.fromkeys(narrow, Conversion.WIDEN)
        return casts
    if op.name in _ARITHMETIC:  # which promotes by itself, and a 0-d value beside an array keeps its dtype
        arrays = [each for each in placed if each[1].ndim] or placed
        promotes = dtype is torch.float32 and any(each.dtype is dtype for _, each in arrays)
        return {} if promotes else _casts(arrays, dtype)
    casts = _casts(placed, dtype)
    if "one_dtype" in op.facts:
        casts |= {
            (key, None): Conversion.DTYPE for key, each in call.arguments() if type(each) is torch.dtype
        }
    if op.name in _FILLS and dtype in LOW:
        casts |= _fills(call)
    elif op.name == "attention" and dtype in LOW:
        masks = (slot for slot, each in placed if slot[0] in (3, "attn_mask") and each.dtype != dtype)
        casts |= dict.fromkeys(masks, Conversion.FILL)
    return casts


def _with_fewer_copies(call: Invocation, dtype: torch.dtype, conversions: Conversions) -> Conversions:
    """Return the conversions for an eager call on an accelerator, where each cast is a kernel."""
    op = call.op
    if dtype is torch.float32 and "widen_as_they_read" in op.facts and conversions:
        may_name_dtype = any(each is None for each in call.args)  # by position
        return conversions if may_name_dtype else {("dtype", None): Conversion.DTYPE}
    # Another op may return its operand, and the caller could then write into the block's copy.
    if dtype in LOW and (op.is_product or op.name in _ARITHMETIC) and len(call.operands) > 1:
        # Sharing the copy of a bias that is being trained takes the host longer than casting it again.
        trains = torch.is_grad_enabled()
        vectors = [slot for slot, each in call.placed() if trains and each.requires_grad and each.ndim == 1]
        casts = (
            slot for slot, each in conversions.items() if each is Conversion.CAST and slot not in vectors
        )
        conversions = conversions | dict.fromkeys(casts, Conversion.CAST_ONCE)
    if "weights_in_one_buffer" in op.facts:
        key = "params" if "params" in call.kwargs else call.slots[-1][0]
        if all(slot in conversions for slot in call.slots if slot[0] == key):
            others = {slot: each for slot, each in conversions.items() if slot[0] != key}
            return others | {(key, None): Conversion.CAST_TOGETHER}
    return conversions


def _updated_statistics(call: Invocation) -> tuple[Slot, ...]:
    """Return the slots of the running statistics that a norm in training will update."""
    if call.op.name not in ("batch_norm", "instance_norm"):
        return ()
    if not call.argument(5, "training", call.kwargs.get("use_input_stats", False)):
        return ()
    positions = (1, 2) if call.function.__module__ == "torch.nn.functional" else (3, 4)
    return tuple(slot for slot in call.slots if slot[0] in (*positions, "running_mean", "running_var"))


def _rounds_a_scalar(call: Invocation, dtype: torch.dtype) -> bool:
    """Return True if PyTorch would round a scalar to 16 bits first, which makes `h + 7e4` inf for any `h`."""
    first, *others = call.operands
    if len(others) == 1 and first.dtype is others[0].dtype in (dtype, torch.float64):
        return False
    if len({each.ndim == 0 for each in call.operands}) > 1:
        # An accelerator's kernel takes a scalar from the host in fp32, as it does a Python number.
        return any(not each.ndim and str(each.device) == call.location for each in call.operands)
    if call.op.name in ("mul", "div") and call.slots[0] == (0, None):
        return False  # PyTorch keeps a Python number in fp32 when it multiplies or divides from the right
    scalars = (each for _, each in call.arguments() if isinstance(each, int | float))
    return first.is_cpu and any(fit_of(each) is not NumberFit.EXACT for each in scalars)


def _fills(call: Invocation) -> Conversions:
    """Return the conversions that clamp a finite fill such as -1e9, so that a masked row has no NaN."""
    changes: Conversions = {}
    for key, value in call.arguments()[2 if call.op.name == "index_put" else 0 :]:  # an index is no fill
        if isinstance(value, int | float) and fit_of(value) is NumberFit.TOO_LARGE:
            changes[key, None] = Conversion.FILL_NUMBER
        elif isinstance(value, Tensor) and not value.ndim and value.is_floating_point() and key != "out":
            changes[key, None] = Conversion.FILL
    return changes


def _gradient_rule(call: Invocation) -> str | None:
    """Return the rule by which `products.py` gives the call's gradients, or None if it has none."""
    spelling, operands = call.op.spelling, call.operands
    if call.slots[:2] != ((0, None), (1, None)) or any(each.layout is not torch.strided for each in operands):
        return None
    if spelling == "linear" and operands[1].ndim == 2:
        return "linear"
    if spelling in ("matmul", "mm", "bmm") and call.function is not Tensor.__rmatmul__:
        return "matmul" if operands[0].ndim > 1 and operands[1].ndim > 1 else None
    if spelling in ("addmm", "baddbmm") and len(call.args) == 3 and not call.kwargs:
        return "addmm"
    if spelling in ("conv1d", "conv2d", "conv3d") and operands[0].ndim == operands[1].ndim:
        return None if isinstance(call.argument(4, "padding"), str) else "convolution"
    return None

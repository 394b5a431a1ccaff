"""Running a call on PyTorch's kernels: with casts, widened to fp32, or with another device's numerics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from amp.formats.records import FORMATS
from amp.formats.reference import round_to
from amp.frontends.torch import private
from amp.frontends.torch.plan.invocation import Invocation, Slot, replaced, taken
from amp.frontends.torch.plan.planner import Conversion, Plan
from amp.frontends.torch.plan.routes import Method
from amp.frontends.torch.run.lookups import apply_embedding, is_plain_embedding, may_repeat
from amp.frontends.torch.run.products import is_factor, product_gradients, unread_operands
from amp.frontends.torch.run.weight_casts import cast_once, cast_together
from amp.frontends.torch.tensors import CONVERSIONS, LOW, TORCH_FLOATS, rounded, tensors_in, widened
from amp.kernels import settings
from amp.support.dtypes import DType

_CAST = Conversion.CAST
_CAST_ONCE = Conversion.CAST_ONCE
_DTYPE = Conversion.DTYPE
_NATIVE = Method.NATIVE
_WITH_OUT = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}


def _stored_values(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds a sparse, nested or batched one's numbers, off the tape."""
    values: Tensor = private.whole_batch(tensor).data
    if values.is_sparse:
        return private.sparse_values(values)  # type: ignore[no-any-return]
    return values.values() if values.is_nested or values.layout is not torch.strided else values


class TensorSaturation(settings.Saturation):
    """Clamps one op's tensors as a saturating device does: overflow gives the largest value, and NaN 0."""

    def _overflows(self, tensor: Tensor) -> bool:
        """Return True, and note it, if any value is inf or NaN. The extremes show that in one pass."""
        if not tensor.is_floating_point():
            return False
        with private.without_function_transforms():
            values = _stored_values(tensor)
            extremes = torch.aminmax(values) if values.numel() else ()
            overflows = not all(math.isfinite(each.item()) for each in extremes)
        self.happened |= overflows
        return overflows

    def clamp_(self, tensor: Tensor) -> Tensor:
        """Clamp a fresh result in place, unseen by the tape, so that backward reads the clamped values."""
        if self._overflows(tensor):
            with private.without_function_transforms():
                _stored_values(tensor).nan_to_num_()
        return tensor

    def clamp(self, tensor: Tensor) -> Tensor:
        """Return the tensor, or a clamped copy if it overflows."""
        return self.clamp_(tensor.clone()) if self._overflows(tensor) else tensor


class RegisterSaturation(TensorSaturation):
    """Notes one op's overflow on a real device, which clamps by itself and sets its status register."""

    def __init__(self, take: Callable[[], bool]) -> None:
        super().__init__()
        self._take = take

    def _overflows(self, tensor: Tensor) -> bool:
        self.happened |= self._take()
        return False


def flush_subnormals_(tensor: Tensor, dtype: DType) -> Tensor:
    """Turn the values that are subnormal in `dtype` into zero, in place and unseen by the tape."""
    if tensor.is_floating_point():
        with private.without_function_transforms():
            values = _stored_values(tensor)
            values.masked_fill_(values.abs() < torch.finfo(TORCH_FLOATS[dtype]).smallest_normal, 0)
    return tensor


def cast(tensor: Tensor, dtype: torch.dtype, saturation: TensorSaturation | None) -> Tensor:
    """Return the tensor in `dtype`, clamped if that narrows it on a saturating device."""
    converted = CONVERSIONS[dtype](tensor)
    if saturation is None or dtype not in LOW or converted is tensor:
        return converted
    return saturation.clamp_(converted)


def round_operand(operand: Tensor, arithmetic: str | None, saturation: TensorSaturation | None) -> Tensor:
    """Return the fp32 values that the device's matrix unit would multiply. Gradients pass unchanged."""
    if arithmetic is None or operand.numel() == 0:
        return operand
    format = FORMATS[arithmetic]
    result = operand.clone()
    with private.without_function_transforms():
        values = _stored_values(result)
        if values.numel():
            values.copy_(round_to(values.double(), format, torch))
        if saturation is not None and not format.steps:
            saturation.clamp_(values).clamp_(-format.largest, format.largest)
    return result


def with_masters_rounded(
    plan: Plan, args: Sequence[Any], kwargs: dict[str, Any], saturation: TensorSaturation | None
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the arguments with each master weight rounded to 16 bits, and still stored in fp32."""
    if plan.method is Method.LOOKUP:  # which rounds its result
        return args, kwargs
    values = [cast(each, plan.low, saturation).float() for each in taken(args, kwargs, plan.masters)]
    return replaced(args, kwargs, zip(plan.masters, values, strict=True))


def run_on_pytorch(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: TensorSaturation | None = None,
) -> Any:  # fmt: skip
    """Convert the arguments, and run the call by the plan's method. Dynamo traces this function too."""
    if plan.conversions:
        args, kwargs = converted_arguments(plan, plan.conversions, args, kwargs, saturation)
    method = plan.method
    if plan.statistics:
        return run_guarding_statistics(function, args, kwargs, plan.statistics)
    if method is _NATIVE:
        return function(*args, **kwargs)
    call = Invocation(plan.op, function, args, kwargs, plan.operands)
    if method is Method.LOOKUP:
        return _run_lookup(plan, call, saturation)
    if method is Method.PROMOTED:
        return _run_promoted(plan, call)
    if method is Method.WIDENED:
        return rounded(call.run(list(map(widened, call.operands))), plan.dtype)
    # torch.func cannot transform a Function of this form, and the form that it can costs far more.
    if torch.is_grad_enabled() and not private.in_function_transform():
        return _apply_emulated(plan, call, saturation, *call.operands)
    return _emulate_forward(plan, call, call.operands, saturation)


def _run_promoted(plan: Plan, call: Invocation) -> Any:
    """Run arithmetic on a 16-bit array and a 0-d tensor in fp32, with no fp32 copy of the array.

    PyTorch promotes to the scalar's dtype once that has a dimension. With `out=` it rounds as it stores."""
    operands = call.operands
    if any(each.is_nested or each.layout is not torch.strided for each in operands):
        return rounded(call.run(list(map(widened, operands))), plan.dtype)
    promoted = [each if each.ndim else each.float().view(1) for each in operands]
    function: Any = _WITH_OUT.get(plan.op.spelling)
    records = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    is_plain = len(call.args) == 2 and all(type(each) in (Tensor, private.FakeTensor) for each in promoted)
    if function is None or records or not is_plain or private.is_transforming_ops():
        return rounded(call.run(promoted), plan.dtype)
    return function(*promoted, **{**call.kwargs, "out": promoted[0].new_empty(0, dtype=plan.dtype)})


def composite_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Return the arguments for the body of a composite function.

    With `options`, `linear_cross_entropy` is one kernel that takes one dtype, so its weights are widened."""
    if kwargs.get("options") is None or args[0].dtype is not torch.float32:
        return args, kwargs
    if kwargs.get("linear_bias") is not None:
        kwargs = {**kwargs, "linear_bias": widened(kwargs["linear_bias"])}
    return (args[0], widened(args[1]), *args[2:]), kwargs


def _run_lookup(plan: Plan, call: Invocation, saturation: TensorSaturation | None) -> Any:
    """Run an op that picks values from its first operand, and cast only the values that it picks."""
    source, *others = call.operands
    if call.op.spelling == "embedding_bag":  # which weighs its rows
        others = [each.to(source.dtype) for each in others]
    if source.dtype in LOW and source.requires_grad and torch.is_grad_enabled() and may_repeat(call):
        if is_plain_embedding(call):
            return apply_embedding(source, call.args[0], call.kwargs.get("padding_idx"), plan.dtype)
        source = source.float()
        others = list(map(widened, others))
    result = call.run([source, *others])
    if not isinstance(result, Tensor) or not result.is_floating_point():
        return rounded(result, plan.dtype) if call.op.computes else result
    if not plan.masters:
        return cast(result, plan.dtype, saturation)
    is_master_still = result is source or private.owner_of(result) is not result
    return result if is_master_still else cast(cast(result, plan.low, saturation), plan.dtype, saturation)


def converted_arguments(
    plan: Plan, conversions: Sequence[tuple[Slot, Conversion]], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: TensorSaturation | None,
) -> tuple[list[Any], dict[str, Any]]:  # fmt: skip
    """Return the arguments with these of the plan's conversions applied. A second rounding does nothing."""
    changes: list[tuple[Slot, Any]] = []
    for slot, conversion in conversions:
        if conversion is _DTYPE:
            changes.append((slot, plan.dtype))
            continue
        (value,) = taken(args, kwargs, (slot,))
        if conversion is _CAST_ONCE:
            changes.append((slot, cast_once(value, plan.dtype)))
        elif conversion is _CAST:
            changes.append((slot, cast(value, plan.dtype, saturation)))
        elif conversion is Conversion.CAST_TOGETHER:
            changes.append((slot, cast_together(value, plan.dtype)))
        else:
            changes.append((slot, _converted(value, conversion, plan.dtype)))
    return replaced(args, kwargs, changes)


def _converted(value: Any, conversion: Conversion, dtype: torch.dtype) -> Any:
    """Return one argument after a conversion that copies, widens or clamps it."""
    if conversion is Conversion.COPY:
        return value.clone()
    if conversion is Conversion.WIDEN:
        return value.float()
    largest = torch.finfo(dtype).max
    if conversion is Conversion.FILL_NUMBER:
        return math.copysign(largest, value) if largest < abs(value) < math.inf else value
    if value.dtype is dtype:
        return value
    wide: Tensor = value if value.dtype is torch.float64 and value.is_cpu else value.float()
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype=dtype)


def run_guarding_statistics(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], slots: Sequence[Slot]
) -> Any:
    """Run a norm, but leave its running statistics alone if this batch would make them inf for good."""
    statistics = taken(args, kwargs, slots)
    copies = widened(torch.stack(statistics))
    args, kwargs = replaced(args, kwargs, [(slot, copies.select(0, at)) for at, slot in enumerate(slots)])
    result = function(*args, **kwargs)
    updated = copies.detach().to(dtype=statistics[0].dtype)
    # Chosen on the device, so that the host never waits. The difference is NaN unless the value is finite.
    is_spoilt = (updated - updated).any()
    for old, new in zip(statistics, updated.unbind(), strict=True):
        torch.where(is_spoilt, old.data, new.to(dtype=old.dtype), out=old.data)
    return result


def _as_multiplied(
    plan: Plan, call: Invocation, operands: Sequence[Tensor], saturation: TensorSaturation | None
) -> list[Tensor]:
    """Return the operands in fp32, with the factors rounded as the device's matrix unit would."""
    wide = list(map(widened, operands))
    format_name = plan.precision.operand
    if format_name is None:
        return wide
    return [
        round_operand(each, format_name, saturation) if is_factor(call, key, each) else each
        for (key, _), each in zip(call.slots, wide, strict=True)
    ]


def _emulate_forward(
    plan: Plan, call: Invocation, operands: Sequence[Tensor], saturation: TensorSaturation | None
) -> Any:
    """Compute the call in fp32 from its rounded operands, and round the result once."""
    result = call.run(_as_multiplied(plan, call, operands, saturation))
    return CONVERSIONS[plan.dtype](result) if type(result) is Tensor else rounded(result, plan.dtype)


class Emulated(torch.autograd.Function):
    """Runs both passes of an op in fp32, while the tape holds only its 16-bit operands.

    A boolean mask is an operand too, so that the tape notices if it is overwritten before backward."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, call: Invocation, saturation: TensorSaturation | None, *operands: Tensor
    ) -> Any:
        needed = ctx.needs_input_grad[3:]
        saved: list[Tensor | None] = list(operands)
        for index in unread_operands(plan.gradient_rule, needed):
            saved[index] = None
        ctx.save_for_backward(*saved)
        leaves = {at: (x.shape, x.dtype) for at, x in enumerate(operands) if needed[at] and x.is_leaf}
        is_random = call.op.name == "rnn" or (
            call.op.name == "attention" and call.argument(4, "dropout_p", 0) > 0
        )
        ranks = [operand.ndim for operand in operands]
        ctx.settings = plan, call, saturation, ranks, leaves, torch.get_rng_state() if is_random else None
        call.forget_operands()
        result = _emulate_forward(plan, call, operands, saturation)
        if plan.dtype is torch.float32 and isinstance(result, Tensor):
            return result.detach()  # it may be a view, and one made in here could not be changed in place
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        plan, call, saturation, ranks, leaves, random_state = ctx.settings
        # A rule asks no more of an operand that was not saved than its number of dimensions.
        pairs = zip(ctx.saved_tensors, ranks, strict=True)
        saved = [torch.empty((0,) * rank, device="cpu") if each is None else each for each, rank in pairs]
        with with_random_state(random_state):
            found = gradients_in_float32(
                plan, call, saved, incoming, ctx.needs_input_grad[3:], saturation, plan.gradient_rule
            )
        # Autograd sums over broadcast dimensions and rounds, but would give a `master_grad` fp32 values.
        for index, (shape, dtype) in leaves.items():
            if (grad := found[index]) is not None:
                found[index] = grad.sum_to_size(shape).to(dtype=dtype)
        return None, None, None, *found


_apply_emulated = private.fast_apply(Emulated)


@contextmanager
def with_random_state(random_state: Tensor | None) -> Iterator[None]:
    """Run the block from this state of the CPU's generator, if one is given, and then restore the old."""
    if random_state is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)
        yield


def gradients_in_float32(
    plan: Plan, call: Invocation, saved: Sequence[Tensor], incoming: Sequence[Tensor], needed: Sequence[bool],
    saturation: TensorSaturation | None, rule: str | None,
) -> list[Tensor | None]:  # fmt: skip
    """Return the operands' gradients in fp32: by a written rule, or else by running the op again."""
    # The forward pass has already reported any overflow in rounding these.
    operands = _as_multiplied(plan, call, saved, saturation and TensorSaturation())
    exact = [widened(grad) for grad in incoming]
    grads = [round_operand(grad, plan.precision.gradient, saturation) for grad in exact]
    if rule is not None:
        return product_gradients(rule, call, operands, grads[0], exact[0], needed)
    if private.in_function_transform():
        return _transformed_gradients(call, operands, grads, needed)
    twice = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh handles, so that a tensor given as two operands gets each share once.
        handles = [
            each.view_as(each) if twice and each.requires_grad else each.detach().requires_grad_(need)
            for each, need in zip(operands, needed, strict=True)
        ]
        pairs = [
            pair for pair in zip(tensors_in(call.run(handles)), grads, strict=True) if pair[0].requires_grad
        ]
    wanted = [handle for handle, need in zip(handles, needed, strict=True) if need]
    results, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(results, wanted, seeds, create_graph=twice, allow_unused=True))
    return [next(found) if need else None for need in needed]


def _transformed_gradients(
    call: Invocation, operands: list[Tensor], grads: list[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradients under `torch.vmap`, where no tensor can be told to require a gradient."""

    def run(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
        return tensors_in(call.run([wanted.get(index, each) for index, each in enumerate(operands)]))

    pull_back = torch.func.vjp(run, {index: each for index, each in enumerate(operands) if needed[index]})[1]
    (found,) = pull_back(tuple(grads))
    return [found.get(index) for index in range(len(operands))]

"""Running a call by its plan: on amp's primitive through one `autograd.Function`, or else on PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.plan.bindings import BINDINGS
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import Plan
from amp.frontends.torch.run import fallback, masks
from amp.frontends.torch.run.fallback import TensorSaturation, cast
from amp.frontends.torch.run.recipes import run_recipe
from amp.frontends.torch.run.zero_copy import array_of, can_share_memory, on_pytorch_runtime, tensor_of
from amp.frontends.torch.tensors import LOW
from amp.primitives.attention import Attention
from amp.primitives.base import Primitive, Request, Saved, ShapeError
from amp.primitives.images import MaxPool
from amp.primitives.norms import BatchNormPrimitive
from amp.primitives.pointwise import DropoutPrimitive
from amp.primitives.quantised import Tally
from amp.support.dtypes import NDArray

_NO_SATURATION = nullcontext()


class _BoundPrimitive(NamedTuple):
    """A primitive with the call that it runs and that call's plan."""

    plan: Plan
    primitive: Primitive
    call: Invocation  # whose operands are those of the primitive that are present
    saturation: TensorSaturation | None

    def spread(self, values: Sequence[Any], absent: Any = None) -> list[Any]:
        """Turn one value for each operand that is present into one for each operand of the primitive."""
        remaining = iter(values)
        return [absent if slot is None else next(remaining) for slot in self.plan.primitive_operands]


def execute(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: TensorSaturation | None = None, tally: Tally | None = None,
) -> Any:  # fmt: skip
    """Run a call by its plan. A layer under a recipe counts what it clips and flushes in `tally`."""
    if plan.masters:
        args, kwargs = fallback.with_masters_rounded(plan, args, kwargs, saturation)
    if plan.primitive_operands:
        if (result := _run_primitive(plan, function, args, kwargs, saturation)) is not None:
            return result
    elif plan.recipe is not None:
        return run_recipe(plan, Invocation(plan.op, function, args, kwargs, plan.operands), tally, saturation)
    return fallback.run_on_pytorch(plan, function, args, kwargs, saturation)


def _run_primitive(
    plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any],
    saturation: TensorSaturation | None,
) -> Tensor | None:  # fmt: skip
    """Run the call on amp's primitive. Return None, with nothing done, if the primitive cannot take it."""
    call = Invocation(
        plan.op, function, args, kwargs, [slot for slot in plan.primitive_operands if slot is not None]
    )
    binding = BINDINGS[plan.op.spelling]
    operands = call.operands
    if not can_share_memory(operands) or not all(map(Tensor.is_floating_point, operands[: binding.cast])):
        return None
    try:
        if (primitive := binding.primitive(*args, **kwargs)) is None:
            return None
        bound = _BoundPrimitive(plan, primitive, call, saturation)
        records = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        if plan.dtype in LOW:
            for index, operand in enumerate(operands[: binding.cast]):
                if operand.dtype is not plan.dtype and _is_cast_first(plan, operands, index, records):
                    operands[index] = cast(operand, plan.dtype, saturation)
        if records:
            return _apply_primitive(bound, *operands)  # type: ignore[no-any-return]
        with private.without_function_modes(), on_pytorch_runtime():
            return tensor_of(_forward(bound, operands, bound.spread([False] * len(operands), False))[0])
    except ShapeError:
        return None


def _is_cast_first(plan: Plan, operands: Sequence[Tensor], index: int, records: bool) -> bool:
    """Return True if an operand is cast before the primitive reads it.

    A product rounds as it packs, so only what the tape would keep alive is worth a copy that halves it."""
    if plan.op.kind not in ("matmul", "conv"):
        return True
    if not records or plan.op.name == "attention":
        return records
    if index > 1 or not operands[1 - index].requires_grad or (index == 1 and plan.op.name != "matmul"):
        return False
    owner = private.owner_of(operands[index])
    return not (isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad))


def _forward(
    bound: _BoundPrimitive, operands: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[NDArray, Saved, list[NDArray]]:
    """Run the primitive's forward pass. Return its result, what it saved, and the operands' arrays."""
    primitive = bound.primitive
    arrays = list(map(array_of, operands))
    mask = []
    if isinstance(primitive, DropoutPrimitive):
        mask = [masks.kept_like(operands[0], primitive.p)]
    elif isinstance(primitive, Attention) and primitive.p:
        scores = primitive.scores_shape(*(array.shape for array in arrays[:3]))
        mask = [masks.kept_bits(math.prod(scores), primitive.p)]
    with bound.saturation or _NO_SATURATION:
        return *primitive.forward(Request(bound.plan.precision, needs), *bound.spread(arrays), *mask), arrays


class Primitives(torch.autograd.Function):
    """Puts a primitive on PyTorch's tape with every array that it saves, an operand as its own tensor."""

    @staticmethod
    def forward(ctx: Any, bound: _BoundPrimitive, *operands: Tensor) -> Tensor:
        needs = bound.spread(ctx.needs_input_grad[1:], False)
        drops_scores = isinstance(bound.primitive, Attention) and bound.primitive.p > 0
        ctx.random_state = torch.get_rng_state() if drops_scores else None
        with private.without_function_modes(), on_pytorch_runtime():
            result, saved, arrays = _forward(bound, operands, needs)
            positions = {id(array): index for index, array in enumerate(arrays)}
            tensors: list[Tensor | None] = [None] * len(operands)
            for index in _read_by_pytorch(bound):
                tensors[index] = operands[index]
            ctx.saved, ctx.places = list(saved), {}
            for place, item in enumerate(saved):
                if isinstance(item, np.ndarray):
                    index = positions.get(id(item), len(tensors))
                    if index < len(operands):
                        tensors[index] = operands[index]
                    else:
                        tensors.append(tensor_of(item))
                    ctx.saved[place], ctx.places[place] = None, (index, item.shape)
            ctx.save_for_backward(*tensors)
            ctx.bound, ctx.layouts = bound, [(each.shape, each.dtype) for each in operands]
            bound.call.forget_operands()
            return tensor_of(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bound, tensors = ctx.bound, ctx.saved_tensors
        read = [gradient, *(tensors[index] for index, _ in ctx.places.values())]
        # A hook may hand back another tensor than it was given, and a kernel checks no bounds.
        fits = all(tensors[index].shape == shape for index, shape in ctx.places.values())
        if torch.is_grad_enabled() or not (fits and can_share_memory(read)):
            return None, *_backward_on_pytorch(ctx, tensors, gradient)
        wanted = [node is not None and private.backward_reaches(node) for node, _ in ctx.next_functions]
        saved = list(ctx.saved)
        needs = bound.spread(wanted, False)
        with private.without_function_modes(), on_pytorch_runtime(), bound.saturation or _NO_SATURATION:
            for place, (index, _) in ctx.places.items():
                saved[place] = array_of(tensors[index])
            found = bound.primitive.backward(Request(bound.plan.precision, needs), saved, array_of(gradient))
            gradients: list[Tensor | None] = [None]
            for index, slot in enumerate(bound.plan.primitive_operands):
                if slot is not None:
                    gradients.append(tensor_of(found[index]) if needs[index] else None)
            return tuple(gradients)


_apply_primitive = private.fast_apply(Primitives)


def _read_by_pytorch(bound: _BoundPrimitive) -> Sequence[int]:
    """Return the operands that PyTorch's derivative of the op reads, though the primitive's does not."""
    if isinstance(bound.primitive, MaxPool):
        return (0,)
    count = len(bound.call.slots)
    if isinstance(bound.primitive, BatchNormPrimitive):
        return () if bound.primitive.training else (count - 2, count - 1)
    return range(1, count) if bound.plan.op.name == "cross_entropy" else ()


def _backward_on_pytorch(ctx: Any, tensors: Sequence[Tensor | None], gradient: Tensor) -> list[Tensor | None]:
    """Return the gradients by PyTorch's ops: for a second derivative, a batch of them, or a dispatch mode.

    They do not depend on the operands that were not saved."""
    bound: _BoundPrimitive = ctx.bound
    plan = bound.plan
    needed = ctx.needs_input_grad[1:]
    if isinstance(bound.primitive, DropoutPrimitive):  # the saved mask is all that it takes
        kept = tensors[1]
        assert kept is not None
        return [cast(gradient.float() * (kept * (1 / (1 - bound.primitive.p))), plan.dtype, bound.saturation)]
    operands = [
        torch.zeros(shape, dtype=dtype, device="cpu") if tensor is None else tensor
        for tensor, (shape, dtype) in zip(tensors, ctx.layouts, strict=False)
    ]
    for index in range(min(len(operands), BINDINGS[plan.op.spelling].cast)):
        operands[index] = cast(operands[index], plan.dtype, bound.saturation and TensorSaturation())
    with fallback.with_random_state(ctx.random_state), private.without_native_autocast():
        found = fallback.gradients_in_float32(
            plan, bound.call, operands, [gradient], needed, bound.saturation, None
        )
    for index, share in enumerate(found[: BINDINGS[plan.op.spelling].cast]):
        found[index] = None if share is None else cast(share, plan.dtype, bound.saturation)
    return found

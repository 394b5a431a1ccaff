"""The one `autograd.Function` through which PyTorch's tensors reach amp's primitives."""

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
from amp.frontends.torch.plan.records import Plan
from amp.frontends.torch.run import emulation, masks
from amp.frontends.torch.run.numerics import Saturation, cast
from amp.frontends.torch.run.zero_copy import array_of, can_share_memory, on_pytorch_runtime, tensor_of
from amp.frontends.torch.tensors import LOW
from amp.primitives.attention import Attention
from amp.primitives.base import Primitive, Request, Saved, ShapeError
from amp.primitives.images import MaxPool
from amp.primitives.norms import BatchNormPrimitive
from amp.primitives.pointwise import DropoutPrimitive
from amp.support.dtypes import NDArray

_NO_SATURATION = nullcontext()


class _Job(NamedTuple):
    plan: Plan
    primitive: Primitive
    call: Invocation  # whose operands are those of the primitive that are present
    saturation: Saturation | None

    def spread(self, values: Sequence[Any], absent: Any = None) -> list[Any]:
        """From one for each of the call's operands to one for each of the primitive's."""
        remaining = iter(values)
        return [absent if slot is None else next(remaining) for slot in self.plan.primitive_operands]


def run_primitive(
    plan: Plan,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    saturation: Saturation | None,
) -> Tensor | None:
    """None, with nothing done, if this call is one for PyTorch's kernels."""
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
        job = _Job(plan, primitive, call, saturation)
        records = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        if plan.dtype in LOW:
            for index, operand in enumerate(operands[: binding.cast]):
                if operand.dtype is not plan.dtype and _is_cast_first(plan, operands, index, records):
                    operands[index] = cast(operand, plan.dtype, saturation)
        if records:
            return _record(job, *operands)  # type: ignore[no-any-return]
        with on_pytorch_runtime():
            return tensor_of(_forward(job, operands, job.spread([False] * len(operands), False))[0])
    except ShapeError:
        return None


def _is_cast_first(plan: Plan, operands: Sequence[Tensor], index: int, records: bool) -> bool:
    """A product rounds as it packs. Only what the tape would keep alive is worth a copy that halves it."""
    if plan.op.kind not in ("matmul", "conv"):
        return True
    if not records or plan.op.name == "attention":
        return records
    if index > 1 or not operands[1 - index].requires_grad or (index == 1 and plan.op.name != "matmul"):
        return False
    owner = private.owner_of(operands[index])
    return not (isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad))


def _forward(
    job: _Job, operands: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[NDArray, Saved, list[NDArray]]:
    """Also returns the operands' arrays."""
    primitive = job.primitive
    arrays = list(map(array_of, operands))
    mask = []
    if isinstance(primitive, DropoutPrimitive):
        mask = [masks.kept_like(operands[0], primitive.p)]
    elif isinstance(primitive, Attention) and primitive.p:
        scores = primitive.scores_shape(*(array.shape for array in arrays[:3]))
        mask = [masks.kept_bits(math.prod(scores), primitive.p)]
    with job.saturation or _NO_SATURATION:
        return *primitive.forward(Request(job.plan.precision, needs), *job.spread(arrays), *mask), arrays


class Primitives(torch.autograd.Function):
    """Every array that the primitive saves goes on PyTorch's tape; an operand as the tensor that it was."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *operands: Tensor) -> Tensor:
        needs = job.spread(ctx.needs_input_grad[1:], False)
        drops_scores = isinstance(job.primitive, Attention) and job.primitive.p > 0
        ctx.random_state = torch.get_rng_state() if drops_scores else None
        with on_pytorch_runtime():
            result, saved, arrays = _forward(job, operands, needs)
            positions = {id(array): index for index, array in enumerate(arrays)}
            tensors: list[Tensor | None] = [None] * len(operands)
            for index in _read_by_pytorch(job):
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
            ctx.job, ctx.signatures = job, [(each.shape, each.dtype) for each in operands]
            job.call.forget_operands()
            return tensor_of(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        job, tensors = ctx.job, ctx.saved_tensors
        read = [gradient, *(tensors[index] for index, _ in ctx.places.values())]
        # A hook may hand back another tensor than it was given, and a kernel checks no bounds.
        fits = all(tensors[index].shape == shape for index, shape in ctx.places.values())
        if torch.is_grad_enabled() or not (fits and can_share_memory(read)):
            return None, *_on_pytorch(ctx, tensors, gradient)
        wanted = [node is not None and private.backward_reaches(node) for node, _ in ctx.next_functions]
        saved = list(ctx.saved)
        needs = job.spread(wanted, False)
        with on_pytorch_runtime(), job.saturation or _NO_SATURATION:
            for place, (index, _) in ctx.places.items():
                saved[place] = array_of(tensors[index])
            found = job.primitive.backward(Request(job.plan.precision, needs), saved, array_of(gradient))
            gradients: list[Tensor | None] = [None]
            for index, slot in enumerate(job.plan.primitive_operands):
                if slot is not None:
                    gradients.append(tensor_of(found[index]) if needs[index] else None)
            return tuple(gradients)


_record = private.fast_apply(Primitives)


def _read_by_pytorch(job: _Job) -> Sequence[int]:
    """The operands that PyTorch's derivative of the op reads, though the primitive's does not."""
    if isinstance(job.primitive, MaxPool):
        return (0,)
    count = len(job.call.slots)
    if isinstance(job.primitive, BatchNormPrimitive):
        return () if job.primitive.training else (count - 2, count - 1)
    return range(1, count) if job.plan.op.name == "cross_entropy" else ()


def _on_pytorch(ctx: Any, tensors: Sequence[Tensor | None], gradient: Tensor) -> list[Tensor | None]:
    """For a second derivative, or a batched or watched gradient. Neither depends on what was not saved."""
    job: _Job = ctx.job
    plan = job.plan
    needed = ctx.needs_input_grad[1:]
    if isinstance(job.primitive, DropoutPrimitive):  # the saved mask is all that it takes
        kept = tensors[1]
        assert kept is not None
        return [cast(gradient.float() * (kept * (1 / (1 - job.primitive.p))), plan.dtype, job.saturation)]
    operands = [
        torch.zeros(shape, dtype=dtype, device="cpu") if tensor is None else tensor
        for tensor, (shape, dtype) in zip(tensors, ctx.signatures, strict=False)
    ]
    for index in range(min(len(operands), BINDINGS[plan.op.spelling].cast)):
        operands[index] = cast(operands[index], plan.dtype, job.saturation and Saturation())
    with emulation.replaying(ctx.random_state), private.without_native_autocast():
        found = emulation.gradients(plan, job.call, operands, [gradient], needed, job.saturation, None)
    for index, share in enumerate(found[: BINDINGS[plan.op.spelling].cast]):
        found[index] = None if share is None else cast(share, plan.dtype, job.saturation)
    return found

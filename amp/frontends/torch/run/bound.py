"""A primitive bound to one kind of call, and the `autograd.Function` that puts it on PyTorch's tape."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp import kernels
from amp.frontends.torch import native, private
from amp.frontends.torch.plan.bindings import BINDINGS
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.planner import Plan
from amp.frontends.torch.run import fallback, masks, zero_copy
from amp.frontends.torch.run.fallback import TensorSaturation, cast
from amp.frontends.torch.run.replay import Replayed
from amp.frontends.torch.tensors import LOW
from amp.primitives.attention import Attention
from amp.primitives.base import Primitive, Request
from amp.primitives.images import MaxPool
from amp.primitives.norms import BatchNormPrimitive
from amp.primitives.pointwise import DropoutPrimitive
from amp.support.dtypes import NDArray

_NO_SATURATION = nullcontext()
# A replay is for one thread and one team.
STATE: native.Probes = (*zero_copy.PROBES, threading.get_ident, torch.get_num_threads, torch.is_grad_enabled)


def exact_readers(*of_activations: Any) -> native.Readers:
    """Return readers for all that a primitive's work depends on, but for the values in its operands.

    Reading a tensor that has no strides or no storage raises a RuntimeError."""
    attributes = ("shape",), ("dtype",), ("requires_grad",), ("is_cpu",)
    layout = *attributes, ((Tensor.stride,),), ((Tensor.is_neg,),), ((Tensor.data_ptr,), (bool,))
    known: dict[type, native.Reader] = {Tensor: (*layout, *of_activations), torch.nn.Parameter: layout}
    known |= dict.fromkeys((bool, int, float, str, type(None)), native.AS_IT_IS)
    known |= dict.fromkeys((tuple, list, torch.Size), native.BY_ITEMS)
    return native.Readers(lambda kind: known.get(kind, native.UNKNOWN))


_READERS = exact_readers()


class BoundPrimitive:
    """A primitive with all that its calls have in common while their settings and layouts stay the same."""

    def __init__(self, plan: Plan, primitive: Primitive, call: Invocation) -> None:
        operands = call.operands  # those of the primitive that are present
        self.plan, self.primitive, self.call = plan, primitive, call
        self.records = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        self.draws = isinstance(primitive, DropoutPrimitive | Attention) and primitive.p > 0
        self._needs = self._spread([self.records and operand.requires_grad for operand in operands], False)
        self._cast_first = [
            index
            for index, operand in enumerate(operands[: BINDINGS[plan.op.spelling].cast])
            if plan.dtype in LOW and operand.dtype is not plan.dtype and self._is_cast_first(index)
        ]
        # The casts that a second derivative goes through. Only a function's results are on the tape.
        self.cast_results = [index for index in self._cast_first if operands[index].requires_grad]
        self.layouts = [(each.shape, each.dtype) for each in operands]
        self.forward = Replayed()
        self.backwards: dict[bytes | None, Replayed] = {}
        call.forget_operands()

    def _is_cast_first(self, index: int) -> bool:
        """Return True if an operand is cast before the primitive reads it.

        A product rounds as it packs, so only what the tape would keep alive is worth a 16-bit copy."""
        op, operands = self.plan.op, self.call.operands
        if not op.is_product:
            return True
        if not self.records or op.name == "attention":
            return self.records
        if index > 1 or not operands[1 - index].requires_grad or (index == 1 and op.name != "matmul"):
            return False
        operand = operands[index]
        is_weight = isinstance(private.owner_of(operand), torch.nn.Parameter)
        return not (is_weight or (operand.is_leaf and operand.requires_grad))

    def _spread(self, values: Sequence[Any], absent: Any = None) -> list[Any]:
        """Turn one value for each operand that is present into one for each operand of the primitive."""
        remaining = iter(values)
        return [absent if slot is None else next(remaining) for slot in self.plan.primitive_operands]

    def with_mask(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Return the operands, followed by a fresh dropout mask."""
        primitive: Any = self.primitive
        if isinstance(primitive, DropoutPrimitive):
            return [*operands, masks.kept_like(operands[0], primitive.p)]
        scores = primitive.scores_shape(*(tuple(each.shape) for each in operands[:3]))
        return [*operands, masks.kept_bits(math.prod(scores), primitive.p)]

    def compute_forward(self, given: list[NDArray], saturation: TensorSaturation | None) -> list[Any]:
        """Return the result. For the tape there follow a record of what was saved, and the saved arrays.

        An operand keeps its place among those, with None for one that backward does not read."""
        count, request = len(self.layouts), Request(self.plan.precision, self._needs)
        arrays, mask = given[:count], given[count:]
        with saturation or _NO_SATURATION:
            for index in self._cast_first:
                arrays[index] = kernels.cast(arrays[index], request.precision.result)
            result, saved = self.primitive.forward(request, *self._spread(arrays), *mask)
        if not self.records:
            return [result]
        if self.plan.op.is_product:  # whose kernels then store each gradient in its operand's own dtype
            saved = self.primitive.saved(request, *self._spread(given[:count]), *mask)  # type: ignore[attr-defined]
        positions = {id(each): index for own in (given[:count], arrays) for index, each in enumerate(own)}
        kept: list[NDArray | None] = [None] * count
        for index in (*_read_by_pytorch(self), *self.cast_results):
            kept[index] = arrays[index]
        places = {}
        for place, item in enumerate(saved):
            if isinstance(item, np.ndarray):
                index = positions.get(id(item), len(kept))
                kept[index : index + 1] = [arrays[index] if index < count else item]
                places[place] = index, item.shape
        rest = [None if place in places else item for place, item in enumerate(saved)]
        return [result, _Record(rest, places), *kept]

    def compute_backward(
        self, arrays: list[NDArray], record: _Record, wanted: list[bool], saturation: TensorSaturation | None
    ) -> list[NDArray | None]:
        """Return the gradients, from the incoming one and the saved arrays in the order of their places."""
        saved, needs = list(record.rest), self._spread(wanted, False)
        for place, array in zip(record.places, arrays[1:], strict=True):
            saved[place] = array
        with saturation or _NO_SATURATION:
            found = self.primitive.backward(Request(self.plan.precision, needs), tuple(saved), arrays[0])
        present = (index for index, slot in enumerate(self.plan.primitive_operands) if slot is not None)
        return [found[index] if needs[index] else None for index in present]

    def start_backward(self, key: bytes | None, record: _Record, read: list[Tensor]) -> Replayed | None:
        """Return what runs the backward pass on such tensors, or None if the kernels cannot."""
        # A hook may hand back another tensor than it was given, and a kernel checks no bounds.
        fits = [each.shape for each in read[1:]] == [shape for _, shape in record.places.values()]
        if torch.is_grad_enabled() or not (fits and zero_copy.can_share_memory(read)):
            return None
        return self.backwards.setdefault(key, Replayed())


class _Record:
    """What a primitive saved, but for its arrays, and where each of those is among the saved tensors."""

    def __init__(self, rest: list[Any], places: dict[int, tuple[int, tuple[int, ...]]]) -> None:
        self.rest, self.places = rest, places
        self.indices = [index for index, _ in places.values()]


class Primitives(torch.autograd.Function):
    """Puts a primitive on PyTorch's tape with every array that it saves, an operand as its own tensor."""

    @staticmethod
    def forward(ctx: Any, bound: BoundPrimitive, saturation: TensorSaturation | None, *operands: Any) -> Any:
        random_state = None
        if bound.draws:
            random_state = torch.get_rng_state() if isinstance(bound.primitive, Attention) else None
            operands = tuple(bound.with_mask(operands))
        result, record, *kept = bound.forward.run(operands, bound.compute_forward, saturation)
        ctx.to_save, ctx.materialize_grads = tuple(kept), False
        ctx.settings = bound, saturation, record, random_state
        return result, *map(kept.__getitem__, bound.cast_results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *of_casts: Tensor | None) -> tuple[Tensor | None, ...]:
        bound, saturation, record, _ = ctx.settings
        found: list[Tensor | None] = [None] * len(bound.layouts)
        if gradient is not None:
            tensors = ctx.saved_tensors
            read = [gradient, *map(tensors.__getitem__, record.indices)]
            wanted = private.edges_reached(ctx)
            with private.without_function_modes():
                try:
                    key = native.signature(_READERS, STATE, read + wanted, {})
                    replayed = bound.backwards.get(key) or bound.start_backward(key, record, read)
                except RuntimeError:
                    replayed = None
                if replayed is not None:
                    found = replayed.run(read, bound.compute_backward, record, wanted, saturation)
            if replayed is None:
                found = _backward_on_pytorch(ctx, tensors, gradient)
        for index, share in zip(bound.cast_results, of_casts, strict=True):
            if share is not None:
                found[index] = share if found[index] is None else found[index] + share
        return None, None, *found


apply_primitive = private.fast_apply(Primitives)


def _read_by_pytorch(bound: BoundPrimitive) -> Sequence[int]:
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
    bound, saturation, _, random_state = ctx.settings
    plan = bound.plan
    needed = ctx.needs_input_grad[2:]
    if isinstance(bound.primitive, DropoutPrimitive):  # the saved mask is all that it takes
        kept = tensors[1]
        assert kept is not None
        return [cast(gradient.float() * (kept * (1 / (1 - bound.primitive.p))), plan.dtype, saturation)]
    operands = [
        torch.zeros(shape, dtype=dtype, device="cpu") if tensor is None else tensor
        for tensor, (shape, dtype) in zip(tensors, bound.layouts, strict=False)
    ]
    for index in range(min(len(operands), BINDINGS[plan.op.spelling].cast)):
        operands[index] = cast(operands[index], plan.dtype, saturation and TensorSaturation())
    with fallback.with_random_state(random_state), private.without_native_autocast():
        found = fallback.gradients_in_float32(
            plan, bound.call, operands, [gradient], needed, saturation, None
        )
    for index, share in enumerate(found[: BINDINGS[plan.op.spelling].cast]):
        found[index] = None if share is None else cast(share, plan.dtype, saturation)
    return found

"""amp's matrix products, convolution and attention as ops of PyTorch, for compiled graphs on a CPU.

Each call carries its primitive and formats as text, so a graph that the compiler has cached stands alone.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from amp.formats.records import OpPrecision
from amp.frontends.torch import private
from amp.frontends.torch.compiled.planning import constant
from amp.frontends.torch.plan.bindings import BINDINGS, allows_fused_attention
from amp.frontends.torch.plan.invocation import Invocation, taken
from amp.frontends.torch.plan.planner import Plan
from amp.frontends.torch.run import masks
from amp.frontends.torch.run.fallback import round_operand
from amp.frontends.torch.run.products import is_factor
from amp.frontends.torch.run.zero_copy import array_of, on_pytorch_runtime, tensor_of
from amp.frontends.torch.tensors import LOW, TORCH_FLOATS, rounded, widened
from amp.kernels.layout import dense_strides
from amp.primitives.attention import Attention
from amp.primitives.base import Request
from amp.primitives.images import ConvolutionPrimitive
from amp.primitives.products import LinearPrimitive, MatMul
from amp.support.dtypes import as_dtype

Product = LinearPrimitive | MatMul | ConvolutionPrimitive | Attention
_PRIMITIVES: dict[str, Any] = {
    kind.__name__: kind for kind in (LinearPrimitive, MatMul, ConvolutionPrimitive, Attention)
}
_OPERANDS = "Tensor first, Tensor second, Tensor? third, Tensor? fourth"

constant(allows_fused_attention)  # marked here, since marking imports Dynamo

_library = torch.library.Library("amp", "DEF")  # type: ignore[no-untyped-call]
_library.define(f"product({_OPERANDS}, str spec) -> Tensor")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    f"product_with_dropout({_OPERANDS}, str spec) -> (Tensor, Tensor)", tags=torch.Tag.nondeterministic_seeded
)
_library.define(  # type: ignore[no-untyped-call]
    f"product_backward(Tensor gradient, {_OPERANDS}, Tensor? kept, str spec, bool[] needs) -> Tensor[]"
)


def run_primitive(plan: Plan, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Trace a call as a custom op over its primitive, or return None if PyTorch's kernels must run it."""
    binding = BINDINGS[plan.op.spelling]
    operands = [None if slot is None else taken(args, kwargs, (slot,))[0] for slot in plan.primitive_operands]
    for index, operand in enumerate(operands):
        if operand is None:
            continue
        if type(operand) not in (Tensor, torch.nn.Parameter) or operand.numel() == 0:
            return None
        if index < binding.cast and not operand.is_floating_point():
            return None
    primitive = binding.primitive(*args, **kwargs)
    if primitive is None or (
        isinstance(primitive, Attention) and not _has_one_batch(primitive, *operands[:3])
    ):
        return None
    if plan.dtype in LOW:
        # The compiler fuses these casts into what made the values. A weight is rounded as it is packed.
        for index in range({"attention": 3, "matmul": 2}.get(plan.op.name, 1)):
            if not isinstance(operands[index], torch.nn.Parameter):
                operands[index] = operands[index].to(plan.dtype)  # type: ignore[union-attr]
    formats = plan.dtype, plan.precision.operand, plan.precision.gradient
    spec = _spec_of(type(primitive).__name__, _constants(tuple(primitive)), formats)
    operands += [None] * (4 - len(operands))
    if isinstance(primitive, Attention) and primitive.p:
        return torch.ops.amp.product_with_dropout.default(*operands, spec)[0]  # type: ignore[no-any-return]
    return torch.ops.amp.product.default(*operands, spec)  # type: ignore[no-any-return]


def _has_one_batch(primitive: Attention, *operands: Any) -> bool:
    """Return True if attention's queries, keys and values have four axes and need no broadcasting."""
    end = 1 if primitive.grouped else 2
    return all(each.ndim == 4 and each.shape[:end] == operands[0].shape[:end] for each in operands)


def _constants(value: Any) -> Any:
    """Return a primitive's settings as plain numbers and lists, with a guard on any that was symbolic."""
    if isinstance(value, tuple):
        return [_constants(each) for each in value]
    return None if value is None else guard_scalar(value)


@constant
def _spec_of(name: str, settings: list[Any], formats: tuple[torch.dtype, str | None, str | None]) -> str:
    """Return the text that names a primitive, its settings and its formats."""
    return json.dumps([name, settings, str(formats[0]).removeprefix("torch."), *formats[1:]])


@functools.lru_cache(maxsize=4096)
def _read(spec: str) -> tuple[Product, OpPrecision]:
    """Return the primitive and the precision that `_spec_of` wrote down."""
    name, settings, dtype, *formats = json.loads(spec)
    primitive = _PRIMITIVES[name](*[tuple(each) if isinstance(each, list) else each for each in settings])
    return primitive, OpPrecision(as_dtype(dtype), *formats)


def _axis_order(primitive: Product, ndim: int) -> Sequence[int]:
    """Return the order in memory of the result's axes, which the activations' gradients share."""
    if isinstance(primitive, Attention):
        return primitive.order
    channels_last = isinstance(primitive, ConvolutionPrimitive) and primitive.channels_last
    return (0, 2, 3, 1) if channels_last else range(ndim)


def _laid_out(tensor: Tensor, dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """Return the tensor with the dtype and strides that the compiler expects. It seldom needs a copy."""
    strides = dense_strides(tensor.shape, order, 1)
    if tensor.dtype is dtype and not tensor.storage_offset():
        if tensor.stride() == strides:
            return tensor
        if tensor.permute(*order).is_contiguous():  # they differ only along axes of length 1
            return tensor.as_strided(tensor.shape, strides).detach()
    return tensor.new_empty_strided(tensor.shape, strides, dtype=dtype).copy_(tensor)


def _gradient_order(primitive: Product, index: int, operand: Tensor) -> Sequence[int]:
    """Return the order in memory of the axes of one operand's gradient."""
    activations = 3 if isinstance(primitive, Attention) else 1
    return _axis_order(primitive, operand.ndim) if index < activations else range(operand.ndim)


def _arrays(primitive: Product, operands: Sequence[Tensor | None]) -> list[Any]:
    """Return the primitive's operands as arrays on the tensors' memory."""
    count = 4 if isinstance(primitive, Attention) else 3
    return [None if each is None else array_of(each) for each in operands[:count]]


def _forward(*arguments: Any, kept: Sequence[Any] = ()) -> Tensor:
    """Run the kernel of `amp::product`, whose arguments are four operands and the spec."""
    *operands, spec = arguments
    primitive, precision = _read(spec)
    with private.without_function_modes(), on_pytorch_runtime():
        result, _ = primitive.forward(Request(precision, [False] * 4), *_arrays(primitive, operands), *kept)
        return _laid_out(
            tensor_of(result), TORCH_FLOATS[precision.result], _axis_order(primitive, result.ndim)
        )


def _count_scores(query: Tensor, key: Tensor) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2]


def _forward_with_dropout(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Run attention with dropout, and return the packed mask too."""
    primitive: Any = _read(arguments[-1])[0]
    with private.without_function_modes(), on_pytorch_runtime():
        kept = masks.kept_bits(_count_scores(*arguments[:2]), primitive.p)
        return _forward(*arguments, kept=[array_of(kept)]), kept


def _backward(gradient: Tensor, *arguments: Any) -> list[Tensor]:
    """Run the kernel of `amp::product_backward`, which returns only the gradients that are needed."""
    *operands, kept, spec, needs = arguments
    primitive, precision = _read(spec)
    with private.without_function_modes(), on_pytorch_runtime():
        request = Request(precision, needs)
        arrays = _arrays(primitive, operands)
        saved = primitive.saved(request, *arrays, *([] if kept is None else [array_of(kept)]))
        found: Any = primitive.backward(request, saved, array_of(gradient))
        return [
            _laid_out(tensor_of(found[index]), operand.dtype, _gradient_order(primitive, index, operand))
            for index, operand in enumerate(operands)
            if needs[index]
        ]


def _result_shape(primitive: Product, first: Tensor, second: Tensor, third: Any) -> Sequence[int]:
    if isinstance(primitive, Attention):
        return *first.shape[:-1], third.shape[-1]
    if isinstance(primitive, ConvolutionPrimitive):
        bias = None if third is None else tuple(third.shape)
        size = primitive.output_size(tuple(first.shape), tuple(second.shape), bias)
        channels = second.shape[1] * primitive.groups if primitive.transposed else second.shape[0]
        return first.shape[0], channels, *size[4 - first.ndim :]
    return torch.matmul(
        first.float(), (second.T if isinstance(primitive, LinearPrimitive) else second).float()
    ).shape


def _fake_forward(first: Tensor, second: Tensor, third: Tensor | None, _: Tensor | None, spec: str) -> Tensor:
    """Return an empty result with the shape and strides that `_forward` gives, for the compiler."""
    primitive, precision = _read(spec)
    shape = _result_shape(primitive, first, second, third)
    strides = dense_strides(shape, _axis_order(primitive, len(shape)), 1)
    return first.new_empty_strided(shape, strides, dtype=TORCH_FLOATS[precision.result])


def _fake_forward_with_dropout(*arguments: Any) -> tuple[Tensor, Tensor]:
    length = masks.packed_mask_bytes(_count_scores(*arguments[:2]))
    return _fake_forward(*arguments), arguments[0].new_empty(length, dtype=torch.uint8)


def _fake_backward(gradient: Tensor, *arguments: Any) -> list[Tensor]:
    """Return empty gradients with the shapes and strides that `_backward` gives, for the compiler."""
    *operands, _, spec, needs = arguments
    primitive = _read(spec)[0]
    return [
        each.new_empty_strided(
            each.shape, dense_strides(each.shape, _gradient_order(primitive, index, each), 1)
        )
        for index, each in enumerate(operands)
        if needs[index]
    ]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    """Save for backward the operands that it will read, and any dropout mask."""
    *operands, ctx.spec = inputs
    ctx.needs = [each is not None and each.requires_grad for each in operands]
    if not isinstance(_read(ctx.spec)[0], Attention):  # a factor serves only the other factor's gradient
        for index in (0, 1):
            if not ctx.needs[1 - index]:
                operands[index] = operands[index].new_zeros(()).expand(operands[index].shape)
    ctx.save_for_backward(*operands, output[1] if isinstance(output, tuple) else None)


def _differentiate(ctx: Any, gradient: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    """Return the operands' gradients, from the backward op."""
    found = iter(torch.ops.amp.product_backward.default(gradient, *ctx.saved_tensors, ctx.spec, ctx.needs))
    return *[next(found) if need else None for need in ctx.needs], None


for _name, _kernel, _fake in (
    ("product", _forward, _fake_forward),
    ("product_with_dropout", _forward_with_dropout, _fake_forward_with_dropout),
    ("product_backward", _backward, _fake_backward),
):
    _library.impl(_name, _kernel, "CPU")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"amp::{_name}", _fake, lib=_library)
    if _kernel is not _backward:
        torch.library.register_autograd(f"amp::{_name}", _differentiate, setup_context=_save, lib=_library)


@torch.library.custom_op("amp::round_to", mutates_args=())
def _round_to(values: Tensor, forward: str | None, backward: str | None) -> Tensor:
    """Round as a matrix unit does: the values to one format, and their gradient to the other."""
    return torch.empty_like(values).copy_(round_operand(values, forward, None))


def _remember_format(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.format = inputs[2]


_round_to.register_fake(lambda values, forward, backward: torch.empty_like(values))
_round_to.register_autograd(
    lambda ctx, gradient: (_round_to(gradient, ctx.format, None), None, None), setup_context=_remember_format
)


def force_rounding(values: Tensor) -> Tensor:
    """Trace a copy that really stores the values. A compiler may skip a rounding, in one pass only."""
    return values if torch.compiler.is_exporting() else _round_to(values, None, None)


def run_rounded(plan: Plan, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Trace a product that no primitive covers, on PyTorch's kernel with the device's rounding."""
    call = Invocation(plan.op, function, args, kwargs, plan.operands)
    operands = [
        _round_to(widened(each), plan.precision.operand, None)
        if is_factor(call, key, each)
        else widened(each)
        for (key, _), each in call.placed()
    ]
    result = call.run(operands)
    if isinstance(result, Tensor):
        result = _round_to(result, None, plan.precision.gradient)
    return rounded(result, plan.dtype)

"""The common matrix products: their gradients, written out so that nothing is recomputed, and their FLOPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from amp.frontends.flops import Shape, backward_flops, count_flops
from amp.frontends.torch.plan.invocation import Invocation, Key

_ADD_FIRST = frozenset({"addmm", "addmv", "addr", "addbmm", "baddbmm"})


def is_factor(call: Invocation, key: Key, operand: Tensor) -> bool:
    """Return True if the operand goes through the matrix unit. Biases and masks are added outside it."""
    op = call.op
    if key in ("bias", "attn_mask") or not operand.is_floating_point():
        return False
    if op.spelling in _ADD_FIRST:
        return key not in (0, "input")
    if op.name == "rnn":
        return operand.ndim > 1
    if op.name in ("attention", "bilinear") or op.spelling == "grouped_mm":
        return key != 3
    return key != 2 or not (op.name == "linear" or op.kind == "conv")


def _factor_positions(rule: str) -> tuple[int, int]:
    return (1, 2) if rule == "addmm" else (0, 1)


@functools.cache
def unread_operands(rule: str | None, needed: tuple[bool, ...]) -> list[int]:
    """Return the operands whose values a rule will not read. A factor serves only the other's gradient."""
    if rule is None:
        return []
    first, second = _factor_positions(rule)
    unread = [index for index in range(len(needed)) if index not in (first, second)]
    if rule != "convolution":  # which reads both for their shapes
        unread += [factor for factor, other in ((first, second), (second, first)) if not needed[other]]
    return unread


def _rows(tensor: Tensor) -> Tensor:
    """Return the tensor as a matrix, with all but its last axis flattened."""
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def product_gradients(
    rule: str, call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor,
    needed: Sequence[bool],
) -> list[Tensor | None]:  # fmt: skip
    """Return the gradients of a product's fp32 operands. Autograd then sums each over its broadcast axes.

    `grad` is the result's gradient as the matrix unit rounds it, and `exact` is the same unrounded."""
    if rule == "convolution":
        return _convolution_gradients(call, operands, grad, exact, needed)
    first, second = _factor_positions(rule)
    a, b = operands[first], operands[second]
    found = [exact if need else None for need in needed]  # which is right for the addend
    if needed[first]:
        found[first] = grad @ (b if rule == "linear" else b.mT)
    if needed[second] and rule == "linear":
        found[second] = _rows(grad).T @ _rows(a)
    elif needed[second]:
        found[second] = _rows(a).T @ _rows(grad) if b.ndim == 2 else a.mT @ grad
    return found


def _convolution_gradients(
    call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    x, weight, *bias = operands
    spatial = range(2, x.ndim)

    def setting(position: int, keyword: str, default: int) -> list[int]:
        value = call.argument(position, keyword, default)
        return list(value) if isinstance(value, Sequence) else [value]

    geometry = setting(3, "stride", 1), setting(4, "padding", 0), setting(5, "dilation", 1)
    groups = call.argument(6, "groups", 1)
    wanted = [needed[0], needed[1], False]
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(
        grad, x, weight, None, *geometry, False, [0] * len(spatial), groups, wanted
    )
    return [grad_x, grad_weight, *(exact.sum((0, *spatial)) if needed[2] else None for _ in bias)]


def flops_of(call: Invocation, result: Tensor) -> tuple[int, int]:
    """Return the FLOPs of the forward pass, and of the backward pass to the operands that need gradients."""
    op = call.op
    if op.name == "scaled_matmul":  # whose factors are no floats of ours, and which has no derivative
        return _grouped_flops(call.argument(0, "input"), call.argument(1, "mat2")), 0
    factors = {slot: each for slot, each in call.placed() if is_factor(call, slot[0], each)}
    if not op.is_product or len(factors) < 2 or any(x.is_nested for x in factors.values()):
        return 0, 0
    shapes: list[Shape] = [each.shape for each in factors.values()]
    if op.name == "rnn":  # the hidden state is multiplied by weights that are counted already
        state = 2 if isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point() else 1
        shapes = [each.shape for (key, _), each in factors.items() if key != state]
    elif call.function is Tensor.__rmatmul__:
        shapes.reverse()
    elif op.spelling == "conv_tbc":  # whose weight has its output channels last
        shapes[1] = shapes[1][::-1]
    elif op.spelling in ("addr", "addbmm"):  # an outer product, and one that also sums over the batch
        shapes[0] = (1,) if op.spelling == "addr" else (shapes[0][0] * shapes[0][-1],)
    if op.spelling == "grouped_mm":
        forward = _grouped_flops(*list(factors.values())[:2])
    else:
        equation = call.args[0] if call.args and isinstance(call.args[0], str) else None
        forward = count_flops(op.name, shapes, result.shape, equation)
    return forward, backward_flops(forward, [each.requires_grad for each in factors.values()])


def _grouped_flops(first: Tensor, second: Tensor) -> int:
    """Count a grouped product, in which an operand of two axes holds the groups side by side."""
    groups = len(first) if first.ndim == second.ndim == 3 else 1
    return 2 * groups * math.prod(first.shape[-2:]) * second.shape[-1]

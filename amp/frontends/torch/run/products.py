"""The common matrix products: their gradients, written out so that nothing is recomputed, and their FLOPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.plan.invocation import Invocation, Key

# (call, operands in fp32, the gradient as the matrix unit sees it, the exact one, which are needed)
Rule = Callable[[Invocation, Sequence[Tensor], Tensor, Tensor, Sequence[bool]], Sequence[Tensor | None]]

_ADD_FIRST = frozenset({"addmm", "addmv", "addr", "addbmm", "baddbmm"})


def is_factor(call: Invocation, key: Key, operand: Tensor) -> bool:
    """Whether the operand goes through the matrix unit. Biases and masks are added outside it."""
    op = call.op
    if key in ("bias", "attn_mask") or not operand.is_floating_point():
        return False
    if op.spelling in _ADD_FIRST:
        return key not in (0, "input")
    if op.name == "rnn":
        return operand.ndim > 1
    if op.name in ("attention", "bilinear"):
        return key != 3
    if op.spelling == "grouped_mm":
        return key != 3
    return key != 2 or not (op.name == "linear" or op.kind == "conv")


@functools.cache
def unread_operands(rule: str | None, needed: tuple[bool, ...]) -> list[int]:
    """Those whose values the rule will not read. A factor serves only the other factor's gradient."""
    if rule is None:
        return []
    first, second, addend = (1, 2, 0) if rule == "addmm" else (0, 1, 2)
    unread = [addend] if len(needed) > 2 else []
    if rule != "convolution":  # which reads both for their shapes
        unread += [factor for factor, other in ((first, second), (second, first)) if not needed[other]]
    return unread


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


# Autograd sums each returned gradient over the dimensions that its operand was broadcast along.


def _linear(
    call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    x, weight, *bias = operands
    return [
        grad @ weight if needed[0] else None,
        _rows(grad).T @ _rows(x) if needed[1] else None,
        *(exact if needed[2] else None for _ in bias),
    ]


def _matmul(
    call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    a, b = operands
    grad_a = grad @ b.mT if needed[0] else None
    if not needed[1]:
        return grad_a, None
    return grad_a, _rows(a).T @ _rows(grad) if b.ndim == 2 else a.mT @ grad


def _addmm(
    call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    return [exact if needed[0] else None, *_matmul(call, operands[1:], grad, exact, needed[1:])]


def _convolution(
    call: Invocation, operands: Sequence[Tensor], grad: Tensor, exact: Tensor, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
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


RULES: dict[str, Rule] = {"linear": _linear, "matmul": _matmul, "addmm": _addmm, "convolution": _convolution}


def count_flops(call: Invocation, result: Tensor) -> tuple[int, int]:
    """Of the forward pass, and of the backward pass to the operands that need gradients."""
    op = call.op
    if op.name == "scaled_matmul":  # whose factors are no floats of ours, and which has no derivative
        return 2 * _grouped_multiplications(call.argument(0, "input"), call.argument(1, "mat2")), 0
    pairs = zip(call.slots, call.operands, strict=True)
    factors = [operand for (key, _), operand in pairs if is_factor(call, key, operand)]
    if op.kind not in ("matmul", "conv") or len(factors) < 2 or not all(map(Tensor.numel, factors)):
        return 0, 0
    if any(each.is_nested for each in factors):
        return 0, 0
    forward = 2 * _multiplications(call, factors, result)
    return forward, forward * 2 * sum(each.requires_grad for each in factors) // len(factors)


def _multiplications(call: Invocation, factors: list[Tensor], result: Tensor) -> int:
    name = call.op.name
    spelling = call.op.spelling
    first, second = factors[:2]
    if name == "attention":
        return math.prod(result.shape[:-1]) * second.shape[-2] * (first.shape[-1] + result.shape[-1])
    if spelling == "grouped_mm":
        return _grouped_multiplications(first, second)
    if name == "rnn":  # each weight matrix meets every time step once
        keys = [key for (key, _), each in zip(call.slots, call.operands, strict=True) if each.ndim > 1]
        state = 2 if isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point() else 1
        weights = [each for key, each in zip(keys, factors, strict=True) if key not in (0, state)]
        return math.prod(first.shape[:-1]) * sum(map(Tensor.numel, weights))
    if spelling == "conv_tbc":
        return result.numel() * math.prod(second.shape[:2])
    if call.op.kind == "conv":
        return (first if name == "conv_transpose" else result).numel() * math.prod(second.shape[1:])
    if name == "bilinear":
        return result.numel() * math.prod(factors[2].shape[1:])
    if name == "einsum" and isinstance(call.args[0], str):
        return _einsum_multiplications(call.args[0], factors)
    if name in ("einsum", "tensordot"):  # the contracted size is in both operands and not in the result
        return math.isqrt(first.numel() * second.numel() * result.numel())
    if len(factors) > 2:  # a chain, counted from left to right
        return math.prod(first.shape[:-1]) * sum(map(Tensor.numel, factors[1:]))
    left = second if call.function is Tensor.__rmatmul__ else first
    batches = left.shape[0] if spelling == "addbmm" else 1
    return result.numel() * batches * (1 if spelling == "addr" or not left.ndim else left.shape[-1])


def _grouped_multiplications(first: Tensor, second: Tensor) -> int:
    """An operand of two axes holds the groups side by side, and each of its parts meets one other matrix."""
    groups = len(first) if first.ndim == second.ndim == 3 else 1
    return groups * math.prod(first.shape[-2:]) * second.shape[-1]


def _einsum_multiplications(equation: str, factors: list[Tensor]) -> int:
    sizes: dict[Any, int] = {}
    for term, factor in zip(equation.replace(" ", "").partition("->")[0].split(","), factors, strict=False):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - factor.ndim, 0), *after]
        for label, size in zip(labels, factor.shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 1))
    return math.prod(sizes.values())

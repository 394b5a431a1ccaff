"""Widen, compute in fp32 on PyTorch's kernels and round once, while the tape holds only 16-bit operands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import private
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.plan.records import Plan
from amp.frontends.torch.run.numerics import Saturation, round_operand
from amp.frontends.torch.run.products import RULES, is_factor, unread_operands
from amp.frontends.torch.tensors import CONVERSIONS, rounded, tensors_in, widened


def emulate(plan: Plan, call: Invocation, saturation: Saturation | None) -> Any:
    # torch.func cannot transform a Function of this form, and the form that it can costs far more.
    if torch.is_grad_enabled() and not private.in_function_transform():
        return _record(plan, call, saturation, *call.operands)
    return _compute(plan, call, call.operands, saturation)


def _as_multiplied(
    plan: Plan, call: Invocation, operands: Sequence[Tensor], saturation: Saturation | None
) -> list[Tensor]:
    wide = list(map(widened, operands))
    format_name = plan.precision.operand
    if format_name is None:
        return wide
    return [
        round_operand(each, format_name, saturation) if is_factor(call, key, each) else each
        for (key, _), each in zip(call.slots, wide, strict=True)
    ]


def _compute(plan: Plan, call: Invocation, operands: Sequence[Tensor], saturation: Saturation | None) -> Any:
    result = call.run(_as_multiplied(plan, call, operands, saturation))
    return CONVERSIONS[plan.dtype](result) if type(result) is Tensor else rounded(result, plan.dtype)


class Emulated(torch.autograd.Function):
    """A boolean mask is an operand too, so that the tape notices if it is overwritten before backward."""

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, call: Invocation, saturation: Saturation | None, *operands: Tensor
    ) -> Any:
        needed = ctx.needs_input_grad[3:]
        saved: list[Tensor | None] = list(operands)
        for index in unread_operands(plan.gradient_rule, needed):
            saved[index] = None
        ctx.save_for_backward(*saved)
        leaves = {}
        for index, operand in enumerate(operands):
            if needed[index] and operand.is_leaf:
                leaves[index] = operand.shape, operand.dtype
        is_random = call.op.name == "rnn" or (
            call.op.name == "attention" and call.argument(4, "dropout_p", 0) > 0
        )
        ranks = [operand.ndim for operand in operands]
        ctx.settings = plan, call, saturation, ranks, leaves, torch.get_rng_state() if is_random else None
        call.forget_operands()
        result = _compute(plan, call, operands, saturation)
        if plan.dtype is torch.float32 and isinstance(result, Tensor):
            return result.detach()  # it may be a view, and one made in here could not be changed in place
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        plan, call, saturation, ranks, leaves, random_state = ctx.settings
        # A rule asks no more of an operand that was not saved than its number of dimensions.
        pairs = zip(ctx.saved_tensors, ranks, strict=True)
        saved = [torch.empty((0,) * rank, device="cpu") if each is None else each for each, rank in pairs]
        with replaying(random_state):
            found = gradients(
                plan, call, saved, incoming, ctx.needs_input_grad[3:], saturation, plan.gradient_rule
            )
        # Autograd sums over broadcast dimensions and rounds, but would give a `master_grad` fp32 values.
        for index, (shape, dtype) in leaves.items():
            if (grad := found[index]) is not None:
                found[index] = grad.sum_to_size(shape).to(dtype=dtype)
        return None, None, None, *found


_record = private.fast_apply(Emulated)


@contextmanager
def replaying(random_state: Tensor | None) -> Iterator[None]:
    if random_state is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)
        yield


def gradients(
    plan: Plan, call: Invocation, saved: Sequence[Tensor], incoming: Sequence[Tensor], needed: Sequence[bool],
    saturation: Saturation | None, rule: str | None,
) -> list[Tensor | None]:  # fmt: skip
    """In fp32. They come from a written rule, else from running the op again on PyTorch's own tape."""
    # The forward pass has already reported any overflow in rounding these.
    operands = _as_multiplied(plan, call, saved, saturation and Saturation())
    exact = [widened(grad) for grad in incoming]
    grads = [round_operand(grad, plan.precision.gradient, saturation) for grad in exact]
    if rule is not None:
        return list(RULES[rule](call, operands, grads[0], exact[0], needed))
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
    """For a backward pass under `torch.vmap`, where no tensor can be told to require a gradient."""

    def run(wanted: dict[int, Tensor]) -> tuple[Tensor, ...]:
        return tensors_in(call.run([wanted.get(index, each) for index, each in enumerate(operands)]))

    pull_back = torch.func.vjp(run, {index: each for index, each in enumerate(operands) if needed[index]})[1]
    (found,) = pull_back(tuple(grads))
    return [found.get(index) for index in range(len(operands))]

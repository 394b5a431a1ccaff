"""Widen, compute in fp32 and round once, forward and backward, while the tape holds only 16-bit operands."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from amp.frontends.torch.calls import Call
from amp.frontends.torch.numerics import Saturation, round_operand
from amp.frontends.torch.products import gradient_rule, is_factor, unread_operands
from amp.frontends.torch.tensors import rounded, tensors_in, widened

_INSTRUCTIONS = {torch.float16: ("amx_fp16",), torch.bfloat16: ("amx_bf16", "avx512_bf16")}


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has matrix instructions for `dtype`. Without them PyTorch falls to scalar loops."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(map(capabilities.get, _INSTRUCTIONS[dtype]))  # type: ignore[no-untyped-call]


def run_widened(call: Call, operands: Sequence[Tensor], dtype: torch.dtype) -> Any:
    """On PyTorch's own tape, for ops that save little or nothing."""
    return rounded(call.run([widened(operand) for operand in operands]), dtype)


def emulate(
    call: Call,
    operands: Sequence[Tensor],
    dtype: torch.dtype,
    arithmetic: str | None = None,
    saturation: Saturation | None = None,
) -> Any:
    recorded = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    # torch.func cannot transform a Function of this form, and the form that it can costs far more per call.
    if not recorded or torch._C._are_functorch_transforms_active():
        return rounded(call.run(_as_multiplied(call, operands, arithmetic, saturation)), dtype)
    return Emulated.apply((call, dtype, arithmetic, saturation), *operands)  # type: ignore[no-untyped-call]


def _as_multiplied(
    call: Call, operands: Sequence[Tensor], arithmetic: str | None, saturation: Saturation | None
) -> list[Tensor]:
    wide = [widened(operand) for operand in operands]
    if arithmetic is None:
        return wide
    return [
        round_operand(operand, arithmetic, saturation) if is_factor(call, key, operand) else operand
        for (key, _), operand in zip(call.slots, wide, strict=True)
    ]


class Emulated(torch.autograd.Function):
    """Gradients come from a written rule, else from running the op again on PyTorch's own tape."""

    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Call, torch.dtype, str | None, Saturation | None], *operands: Tensor
    ) -> Any:
        call, dtype, arithmetic, saturation = settings
        rule = gradient_rule(call)
        random_state = torch.get_rng_state() if rule is None and _may_drop_out(call) else None
        ctx.settings = call.without_operands(), arithmetic, saturation, rule, random_state
        saved = list(operands)
        for index in unread_operands(rule, ctx.needs_input_grad[1:]):
            saved[index] = _placeholder(saved[index].ndim)
        ctx.save_for_backward(*saved)
        ctx.forms = [(operand.shape, operand.dtype) for operand in operands]
        result = rounded(call.run(_as_multiplied(call, operands, arithmetic, saturation)), dtype)
        if isinstance(result, Tensor) and result._is_view():
            return result.detach()  # a view made in here could not be changed in place afterwards
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        call, arithmetic, saturation, rule, random_state = ctx.settings
        needed = ctx.needs_input_grad[1:]
        # The forward pass has already reported any overflow in rounding these.
        operands = _as_multiplied(call, ctx.saved_tensors, arithmetic, saturation and Saturation())
        exact = [widened(grad) for grad in incoming]
        grads = [round_operand(grad, arithmetic, saturation) for grad in exact]
        if rule is not None:
            found = rule(call, operands, grads[0], exact[0], needed)
        else:
            with _replaying(random_state):
                found = _differentiate(call, operands, grads, needed)
        # Rounded here: autograd would hand a master gradient the fp32 values, which no device has.
        return None, *(
            None
            if grad is None
            else (grad if grad.shape == shape else grad.sum_to_size(shape)).to(dtype=dtype)
            for grad, (shape, dtype) in zip(found, ctx.forms, strict=True)
        )


@functools.cache
def _placeholder(ndim: int) -> Tensor:
    with unset_fake_temporarily():
        return torch.zeros((0,) * ndim, dtype=torch.float32, device="cpu")


def _may_drop_out(call: Call) -> bool:
    return call.op.name == "rnn" or (call.op.name == "attention" and call.argument(4, "dropout_p", 0) > 0)


@contextmanager
def _replaying(random_state: Tensor | None) -> Iterator[None]:
    if random_state is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(random_state)
        yield


def _differentiate(
    call: Call, operands: list[Tensor], grads: list[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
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

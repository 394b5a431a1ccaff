"""Widen, compute in fp32 and round once, forward and backward, while the tape holds only 16-bit operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.calls import Call, Route, Steps, after
from amp.frontends.torch.numerics import Saturation, round_operand
from amp.frontends.torch.products import gradient_rule, is_factor, unread_operands
from amp.frontends.torch.tensors import CONVERSIONS, rounded, tensors_in, widened

_INSTRUCTIONS = {torch.float16: ("amx_fp16",), torch.bfloat16: ("amx_bf16", "avx512_bf16")}


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has matrix instructions for `dtype`. Without them PyTorch falls to scalar loops."""
    capabilities = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and any(map(capabilities.get, _INSTRUCTIONS[dtype]))  # type: ignore[no-untyped-call]


def plan_widened(call: Call, dtype: torch.dtype) -> Route:
    """On PyTorch's own tape, for ops that save little or nothing."""
    wide = after(dict.fromkeys(call.slots, widened), call.function)
    return lambda *args, **kwargs: rounded(wide(*args, **kwargs), dtype)


class Recipe:
    """How to emulate calls of one form. It holds none of their tensors."""

    def __init__(
        self,
        call: Call,
        dtype: torch.dtype,
        arithmetic: str | None = None,
        saturation: Saturation | None = None,
    ) -> None:
        # A boolean mask goes on the tape too, which notices if it is overwritten before backward.
        call = Call(call.op, call.function, call.args, call.kwargs, any_dtype=True)
        self.call = call.without_operands()
        self.dtype, self.arithmetic, self.saturation = dtype, arithmetic, saturation
        self.convert = CONVERSIONS[dtype]
        self.widen = Tensor.float if all(map(Tensor.is_floating_point, call.operands)) else widened
        self.rule = gradient_rule(call)
        self.ranks = [operand.ndim for operand in call.operands]
        self.is_random = _may_drop_out(call)
        self.rest = self.call.args[len(call.slots) :] if call.leads_with_operands else None

    def route(self, steps: Steps) -> Route:
        slots, leads = self.call.slots, self.rest is not None
        changes = [(slots.index(slot), step) for slot, step in steps.items()]

        def run(*args: Any, **kwargs: Any) -> Any:
            if leads:
                operands = list(args[: len(slots)])
            else:
                operands = []
                for key, index in slots:
                    value = kwargs[key] if isinstance(key, str) else args[key]
                    operands.append(value if index is None else value[index])
            for at, step in changes:
                operands[at] = step(operands[at])
            # torch.func cannot transform a Function of this form, and the form that it can costs far more.
            if torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
                return _record(self, *operands)
            return self.compute(operands)

        return run

    def as_multiplied(self, operands: Sequence[Tensor], saturation: Saturation | None) -> list[Tensor]:
        wide = list(map(self.widen, operands))
        if self.arithmetic is None:
            return wide
        return [
            round_operand(each, self.arithmetic, saturation) if is_factor(self.call, key, each) else each
            for (key, _), each in zip(self.call.slots, wide, strict=True)
        ]

    def compute(self, operands: Sequence[Tensor]) -> Any:
        call = self.call
        if self.arithmetic is not None:
            result = call.run(self.as_multiplied(operands, self.saturation))
        elif self.rest is None:
            result = call.run(list(map(self.widen, operands)))
        else:
            result = call.function(*map(self.widen, operands), *self.rest, **call.kwargs)
        return self.convert(result) if type(result) is Tensor else rounded(result, self.dtype)


class Emulated(torch.autograd.Function):
    """Gradients come from a written rule, else from running the op again on PyTorch's own tape."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *operands: Tensor) -> Any:
        needed = ctx.needs_input_grad[1:]
        saved: list[Tensor | None] = list(operands)
        for index in unread_operands(recipe.rule, needed):
            saved[index] = None
        ctx.save_for_backward(*saved)
        leaves = {}
        for index, operand in enumerate(operands):
            if needed[index] and operand.is_leaf:
                leaves[index] = operand.shape, operand.dtype
        ctx.settings = recipe, leaves, torch.get_rng_state() if recipe.is_random else None
        result = recipe.compute(operands)
        if recipe.dtype is torch.float32 and isinstance(result, Tensor):
            return result.detach()  # it may be a view, and one made in here could not be changed in place
        return result

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        recipe, leaves, random_state = ctx.settings
        needed = ctx.needs_input_grad[1:]
        # A rule asks no more of an operand that was not saved than its number of dimensions.
        pairs = zip(ctx.saved_tensors, recipe.ranks, strict=True)
        saved = [torch.empty((0,) * rank, device="cpu") if each is None else each for each, rank in pairs]
        # The forward pass has already reported any overflow in rounding these.
        operands = recipe.as_multiplied(saved, recipe.saturation and Saturation())
        exact = [widened(grad) for grad in incoming]
        grads = [round_operand(grad, recipe.arithmetic, recipe.saturation) for grad in exact]
        if recipe.rule is not None:
            found = recipe.rule(recipe.call, operands, grads[0], exact[0], needed)
        else:
            with _replaying(random_state):
                found = _differentiate(recipe.call, operands, grads, needed)
        # Autograd sums over broadcast dimensions and rounds, but would give a master gradient fp32 values.
        stored = list(found)
        for index, (shape, dtype) in leaves.items():
            if (grad := stored[index]) is not None:
                stored[index] = grad.sum_to_size(shape).to(dtype=dtype)
        return None, *stored


# `Function.apply` less its Python wrapper, which only serves torch.func.
_record: Callable[..., Any] = super(torch.autograd.Function, Emulated).apply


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

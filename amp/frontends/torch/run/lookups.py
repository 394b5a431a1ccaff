"""Lookups in a 16-bit table, whose gradients are summed in fp32 where a value is picked twice."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from amp.frontends.torch import private
from amp.frontends.torch.plan import routes
from amp.frontends.torch.plan.invocation import Invocation
from amp.frontends.torch.tensors import CONVERSIONS


def may_repeat(call: Invocation) -> bool:
    """Return True if a lookup may pick a value twice, so that its gradients should be summed in fp32.

    Slices and masks pick no value twice, and a cast cannot pass a sparse gradient back."""
    if call.op.spelling != "getitem":
        return not call.kwargs.get("sparse")
    key = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
    has_indices = [each.dtype.itemsize > 1 for each in key if getattr(each, "ndim", 0)]
    return any(has_indices) or any(isinstance(each, list | tuple | range) for each in key)


def is_plain_embedding(call: Invocation) -> bool:
    """Return True if `Embedding` below can run this call."""
    if torch.compiler.is_dynamo_compiling() or call.function is not F.embedding:
        return False
    plain = (Tensor, torch.nn.Parameter, private.FakeTensor)
    if any(type(each) not in plain or each.is_nested for each in call.args[:2]):
        return False
    is_special = call.kwargs.get("scale_grad_by_freq") or private.is_transforming_ops()
    return routes.is_on_accelerator(call) and not is_special


class Embedding(torch.autograd.Function):
    """Picks rows of a 16-bit table, and sums their gradients in fp32, with no fp32 copy of the table."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int | None, dtype: torch.dtype) -> Tensor:
        rows = F.embedding(indices, table, padding)
        ctx.save_for_backward(indices)
        ctx.settings = len(table), -1 if padding is None else padding % len(table), table.dtype
        return CONVERSIONS[dtype](rows).detach()  # a view that was made in here could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        length, padding, dtype = ctx.settings
        (indices,) = ctx.saved_tensors
        sums = torch.ops.aten.embedding_dense_backward(gradient.float(), indices, length, padding, False)
        return sums.to(dtype=dtype), None, None, None


apply_embedding = private.fast_apply(Embedding)

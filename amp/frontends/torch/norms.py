"""Norm layers: the input takes the policy's dtype, and weights and statistics are never lowered."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.calls import Call
from amp.frontends.torch.emulation import Recipe
from amp.frontends.torch.tensors import widened


def run_norm(call: Call, x: Tensor) -> Any:
    weights = call.operands[1:]
    if call.op.name in ("batch_norm", "instance_norm"):
        return _run_with_statistics(call, [x, *map(widened, weights)])
    if x.dtype is torch.float32:
        return call.run([x, *map(widened, weights)])
    if not x.is_cpu and all(weight.dtype is x.dtype for weight in weights):
        return call.run([x, *weights])
    # Accelerators refuse mixed dtypes here, and the CPU's kernel sums the weights' gradients in 16 bits.
    return Recipe(call, x.dtype).run([x, *weights])


def _run_with_statistics(call: Call, operands: list[Tensor]) -> Any:
    """One overflowed batch would leave the running statistics inf for good, so such a batch is left out."""
    if not call.argument(5, "training", call.kwargs.get("use_input_stats", False)):
        return call.run(operands)
    positions = (1, 2) if call.function.__module__ == "torch.nn.functional" else (3, 4)
    keys = (*positions, "running_mean", "running_var")
    tracked = [index for index, (key, _) in enumerate(call.slots) if key in keys]
    for index in tracked:
        operands[index] = operands[index].clone()
    result = call.run(operands)
    if tracked:
        with torch.no_grad():  # chosen on the device, so that the host never waits
            updated = [operands[index].to(dtype=call.operands[index].dtype) for index in tracked]
            healthy = torch.stack(updated).isfinite().all()
            for index, statistic in zip(tracked, updated, strict=True):
                call.operands[index].data.copy_(torch.where(healthy, statistic, call.operands[index]))
    return result

"""Norm layers: the input takes the policy's dtype, and weights and statistics are never lowered."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch.calls import Call, Key, Route, Steps, after
from amp.frontends.torch.emulation import Recipe
from amp.frontends.torch.tensors import LOW


def plan_norm(call: Call, dtype: torch.dtype, cast_input: Steps) -> Route:
    (_, x), *weights = call.placed()
    widen = {slot: Tensor.float for slot, weight in weights if weight.dtype in LOW}
    if call.op.name in ("batch_norm", "instance_norm"):
        tracked = _updated_statistics(call)
        steps = {slot: step for slot, step in widen.items() if slot[0] not in tracked}
        return after({**cast_input, **steps}, _guarding(tracked, call.function) if tracked else call.function)
    if dtype is torch.float32:
        return after({**cast_input, **widen}, call.function)
    if not x.is_cpu and all(weight.dtype is dtype for _, weight in weights):
        return after(cast_input, call.function)
    # Accelerators refuse mixed dtypes here, and the CPU's kernel sums the weights' gradients in 16 bits.
    return Recipe(call, dtype).route(cast_input)


def _updated_statistics(call: Call) -> list[Key]:
    if not call.argument(5, "training", call.kwargs.get("use_input_stats", False)):
        return []
    positions = (1, 2) if call.function.__module__ == "torch.nn.functional" else (3, 4)
    return [key for key, _ in call.slots if key in (*positions, "running_mean", "running_var")]


def _guarding(tracked: list[Key], function: Route) -> Route:
    """One overflowed batch would leave the running statistics inf for good, so such a batch is left out."""

    def run(*given: Any, **kwargs: Any) -> Any:
        args, pairs = list(given), []
        for key in tracked:
            holder: Any = args if type(key) is int else kwargs
            statistic = holder[key]
            holder[key] = statistic.float() if statistic.dtype in LOW else statistic.clone()
            pairs.append((statistic.data, holder[key].detach()))
        result = function(*args, **kwargs)
        updated = [new if new.dtype is old.dtype else new.to(dtype=old.dtype) for old, new in pairs]
        # Chosen on the device, so that the host never waits. NaN fails the comparison too.
        healthy = torch.cat(updated).abs_().lt(math.inf).all()
        for (old, _), new in zip(pairs, updated, strict=True):
            old.copy_(torch.where(healthy, new, old))
        return result

    return run

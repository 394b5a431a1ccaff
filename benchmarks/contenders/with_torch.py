from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import workloads
from torch_models import MODELS


def _step(name: str, dtype: str = "float32") -> Callable[[], float]:
    model, (x, y) = MODELS[name](), map(torch.from_numpy, workloads.batch(name))
    model.load_state_dict({key: torch.from_numpy(value) for key, value in workloads.weights(name).items()})
    optimizer, mixed = (
        torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True),
        dtype != "float32",
    )
    scaler = torch.amp.GradScaler("cpu", workloads.LOSS_SCALE, enabled=mixed)

    def step() -> float:
        with torch.autocast("cpu", getattr(torch, dtype) if mixed else None, mixed):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    return step


def _small_ops(dtype: torch.dtype) -> Callable[[], None]:
    a, b = (torch.ones(4, 4, dtype=dtype, requires_grad=True) for _ in range(2))

    def run() -> None:
        with torch.autocast("cpu", dtype):
            for _ in range(workloads.SMALL_OPS):
                a + b

    return run


def prepare(case: str, **settings: Any) -> Callable[[], Any]:
    if case in workloads.NAMES:
        return _step(case, **settings)
    dtype = getattr(torch, settings["dtype"])
    if case == "small op":
        return _small_ops(dtype)
    wide = [torch.tensor(x) for x in workloads.operands(case, settings["shape"])]
    low, found, inverse = (
        [x.to(dtype) for x in wide],
        torch.zeros(1),
        torch.tensor([1 / workloads.BARELY_A_SCALE]),
    )
    return {
        "narrow": lambda: wide[0].to(dtype),
        "widen": lambda: low[0].float(),
        "unscale": lambda: torch._amp_foreach_non_finite_check_and_unscale_(wide, found, inverse),
        "gemm": lambda: low[0] @ low[1],
    }[case]

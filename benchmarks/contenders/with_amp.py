from __future__ import annotations

from collections.abc import Callable
from typing import Any

import workloads
from amp_models import MODELS

import amp
import amp.nn.functional as F


def _step(
    name: str, dtype: str = "float32", device: str = "cpu", scale: float = 1, scaling: bool | None = None
) -> Callable[[], float]:
    model, (x, y) = MODELS[name](), workloads.batch(name, scale)
    model.load_state_dict(workloads.weights(name))
    optimizer, mixed = amp.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE), dtype != "float32"
    scaler = amp.GradScaler(mixed if scaling is None else scaling, workloads.LOSS_SCALE)

    def step() -> float:
        with amp.auto_cast(mixed, dtype=dtype, device=device):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.skipped:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
        return float(loss.item())

    return step


def _small_ops(dtype: str) -> Callable[[], None]:
    a, b = (
        amp.tensor(workloads.operands("add", (4, 4))[0], requires_grad=True, dtype=dtype) for _ in range(2)
    )

    def run() -> None:
        with amp.auto_cast(dtype=dtype):
            for _ in range(workloads.SMALL_OPS):
                a + b

    return run


def prepare(case: str, **settings: Any) -> Callable[[], Any]:
    if case in workloads.NAMES:
        return _step(case, **settings)
    dtype = settings["dtype"]
    if case == "small op":
        return _small_ops(dtype)
    wide = workloads.operands(case, settings["shape"])
    low = [amp.cast(x, dtype) for x in wide]
    return {
        "narrow": lambda: amp.cast(wide[0], dtype),
        "widen": lambda: amp.cast(low[0], "float32"),
        "unscale": lambda: amp.check_finite_and_unscale(wide, workloads.BARELY_A_SCALE),
    }[case]

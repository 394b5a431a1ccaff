from __future__ import annotations

from collections.abc import Callable
from typing import Any

import real_models
import torch
import torch.nn.functional as F
import workloads
from torch_models import MODELS

import amp


def forward_pass(
    name: str, dtype: str = "float32", caster: str = "torch", compiled: bool = False
) -> tuple[torch.nn.Module, Callable[[], torch.Tensor]]:
    """The model, and what gives its loss. `caster` is whose context casts: `"torch"` or `"amp"`."""
    if name in workloads.REAL_NAMES:
        model, batch = real_models.build(name)
    else:
        model, (x, y) = MODELS[name](), map(torch.from_numpy, workloads.batch(name))
        model.load_state_dict(
            {key: torch.from_numpy(value) for key, value in workloads.weights(name).items()}
        )
    run, mixed = torch.compile(model) if compiled else model, dtype != "float32"
    if caster == "amp":
        context = amp.auto_cast(dtype=dtype, device="cpu")
    else:
        context = torch.autocast("cpu", getattr(torch, dtype) if mixed else None, mixed)

    def loss() -> torch.Tensor:
        with context:
            return run(**batch).loss if name in workloads.REAL_NAMES else F.cross_entropy(run(x), y)

    return model, loss


def _step(
    name: str, dtype: str = "float32", caster: str = "torch", compiled: bool = False
) -> Callable[[], float]:
    model, loss_of = forward_pass(name, dtype, caster, compiled)
    optimizer = torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True)
    if caster == "amp":
        scaler = amp.GradScaler(init_scale=workloads.LOSS_SCALE)
    else:
        scaler = torch.amp.GradScaler("cpu", workloads.LOSS_SCALE, enabled=dtype != "float32")

    def step() -> float:
        loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.is_enabled() and scaler.get_scale() < workloads.LOSS_SCALE:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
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
    if case in (*workloads.NAMES, *workloads.REAL_NAMES):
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
    }[case]

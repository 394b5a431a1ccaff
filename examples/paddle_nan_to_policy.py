"""A Paddle model, from a NaN loss on a Kunlun XPU to a tuned list. It runs on a CPU, and needs no download.

python examples/paddle_nan_to_policy.py
amp tune examples/paddle_nan_to_policy.py:build --device xpu -o policy.toml

The model forecasts a power grid's load from the last hours' readings, in megawatts. Its first layer's sums
are fine in fp32, but pass 65,504, the largest fp16 value.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn

import amp

REGIONS, HOURS, WIDTH = 24, 12, 64


class Forecaster(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.readings, self.norm = nn.Linear(REGIONS, WIDTH), nn.LayerNorm(WIDTH)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0), 2)
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, megawatts: Any) -> Any:
        return self.head(self.encoder(self.norm(self.readings(megawatts)))[:, -1])


def loss_fn(model: Forecaster, batch: Any) -> Any:
    megawatts, target = batch
    return nn.functional.mse_loss(model(megawatts), target)


def build() -> tuple[Forecaster, Any, list[Any]]:
    """Return the model, its loss function and some batches, as `amp diagnose` and `amp tune` take them."""
    paddle.seed(0)
    loads = np.random.default_rng(0).uniform(20_000, 60_000, (4, 32, HOURS, REGIONS)).astype(np.float32)
    targets = (loads[:, :, -1, :1] - loads[:, :, -1, 1:2]) / 16_000
    batches = [(paddle.to_tensor(x), paddle.to_tensor(y)) for x, y in zip(loads, targets, strict=True)]
    return Forecaster(), loss_fn, batches


def train(policy: amp.Policy, steps: int) -> str:
    model, _, batches = build()
    optimizer, scaler = (
        paddle.optimizer.AdamW(1e-3, parameters=model.parameters()),
        amp.GradScaler(policy=policy),
    )
    losses = []
    for step in range(steps):
        with amp.auto_cast(policy=policy):
            loss = loss_fn(model, batches[step % len(batches)])
        scaler.scale(loss).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad()
        losses.append(loss.item())
    return f"the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}"


def main() -> None:
    stock = amp.Policy("xpu")
    print(f"With the XPU's own lists, {train(stock, 2)}")
    print(f"diagnose: {amp.diagnose(*build(), policy=stock).findings[0]}")
    tuned = amp.tune(*build(), policy=stock).policy
    print(f"With {sorted(tuned.custom_black_list)} in fp32, {train(tuned, 41)}")
    print(f"All in fp32, {train(amp.Policy(level='O0'), 41)}")


if __name__ == "__main__":
    main()

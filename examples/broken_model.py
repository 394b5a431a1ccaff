"""A small regression model whose loss is NaN in fp16. It needs no download.

amp diagnose examples/broken_model.py:build
amp tune examples/broken_model.py:build -o policy.toml

The houses' features come in their own units, square feet and dollars. The model normalises them only after
its first layer, which is fine in fp32; but that layer's sums pass 65,504, the largest fp16 value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import amp
import amp.nn.functional as F
from amp import nn

# Rooms, age in years, floor area, plot area, and the district's median income and median car price.
LOWEST = np.array([1, 0, 400, 1_000, 30_000, 20_000], np.float32)
HIGHEST = np.array([9, 120, 5_000, 60_000, 64_000, 60_000], np.float32)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Any) -> Any:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class HousePrices(nn.Module):
    def __init__(self, width: int = 64) -> None:
        self.features = nn.Linear(len(LOWEST), width)
        self.features.load_state_dict({"weight": 2 * self.features.weight.numpy()}, strict=False)
        self.norm = nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(3)))
        self.head = nn.Linear(width, 1)

    def forward(self, houses: Any) -> Any:
        hidden = self.features(houses)
        return self.head(self.blocks(self.norm(hidden)))


def make_batch(seed: int, rows: int = 128) -> tuple[Any, Any]:
    """Return invented houses, and a score that stands for their price."""
    shares = np.random.default_rng(seed).random((rows, len(LOWEST)), np.float32)
    return LOWEST + shares * (HIGHEST - LOWEST), 2 * shares[:, 3:4] - shares[:, 4:5]


def loss_fn(model: Any, batch: tuple[Any, Any]) -> Any:
    houses, prices = batch
    return F.mse_loss(model(houses), prices)


def build() -> tuple[Any, Any, list[Any]]:
    amp.manual_seed(0)
    return HousePrices(), loss_fn, [make_batch(seed) for seed in range(4)]

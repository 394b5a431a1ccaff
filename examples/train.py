"""An ordinary PyTorch script whose loss is NaN in fp16. It knows nothing of amp, and needs no download.

amp diagnose examples/train.py -- --epochs 3
amp tune examples/train.py -o policy.toml -- --epochs 3
amp run --policy policy.toml examples/train.py --epochs 3

The houses' features come in their own units, square feet and dollars. The model normalises them only after
its first layer, which is fine in fp32; but that layer's sums pass 65,504, the largest fp16 value.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

# Rooms, age in years, floor area, plot area, and the district's median income and median car price.
LOWEST = torch.tensor([1, 0, 400, 1_000, 30_000, 20_000])
HIGHEST = torch.tensor([9, 120, 5_000, 60_000, 64_000, 60_000])


class HousePrices(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Linear(len(LOWEST), width)
        nn.init.kaiming_normal_(self.features.weight)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, 1))

    def forward(self, houses: Tensor) -> Tensor:
        return self.head(self.norm(self.features(houses)))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--fp32", action="store_true")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    shares = torch.rand(1024, len(LOWEST))  # invented houses, and a score that stands for their price
    houses = TensorDataset(LOWEST + shares * (HIGHEST - LOWEST), 2 * shares[:, 3:4] - shares[:, 4:5])
    model = HousePrices().to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=not options.fp32)
    for epoch in range(options.epochs):
        for features, prices in DataLoader(houses, batch_size=128):
            with torch.autocast(device, torch.float16, enabled=not options.fp32):
                loss = nn.functional.mse_loss(model(features.to(device)), prices.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        print(f"epoch {epoch}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()

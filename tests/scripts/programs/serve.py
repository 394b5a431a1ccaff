"""A script that only serves: one model runs many times, and a part of another once, at the end."""

import sys

import torch
from torch import nn


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 8)
        self.decoder = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 8))

    def decode(self, x):
        return self.decoder(x)


torch.manual_seed(0)
denoiser, codec = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8)), Codec()
codec.decoder[0].weight.data.mul_(1e5 if "--plant" in sys.argv else 1)
for _ in range(20):
    x = torch.randn(4, 8)
    with torch.inference_mode():
        for _ in range(10):
            x = x - 0.1 * denoiser(x)
        total = codec.decode(x).abs().sum()
print("reached the end", total.item())

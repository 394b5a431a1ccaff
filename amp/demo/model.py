"""The demo's model, written with the public API."""

from __future__ import annotations

from typing import Any

import numpy as np

from amp import nn
from amp.nn import functional as F

BYTES = 256
CONTEXT = 32
WIDTH = 128
HEADS = 4
LAYERS = 2


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Any) -> Any:
        rows, length, _ = x.shape
        q, k, v = self.qkv(self.attention_norm(x)).reshape(rows, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(rows, length, WIDTH))
        return x + self.mlp(self.mlp_norm(x))


class ByteGPT(nn.Module):
    def __init__(self) -> None:
        self.tokens = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(DecoderLayer() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, BYTES)
        # At unit size the embeddings would drown the layers for most of a short run.
        for table in (self.tokens, self.positions):
            table.weight.numpy()[...] *= 0.1

    def forward(self, tokens: Any) -> Any:
        x = self.tokens(tokens) + self.positions(np.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x)))

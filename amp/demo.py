"""What `amp demo` runs: a small byte-level GPT, written with the public API, and its training loop."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from amp import nn, optim
from amp.casting.context import auto_cast
from amp.casting.weights import decorate
from amp.compat.scaler import GradScaler
from amp.frontends.events import Event, observe
from amp.frontends.numpy.random import manual_seed
from amp.frontends.numpy.tape import no_grad
from amp.nn import functional as F
from amp.policy.policy import Policy
from amp.policy.vocabulary import OPS
from amp.support.dtypes import NDArray
from amp.support.files import MEGABYTE, read_text

BYTES = 256
CONTEXT = 16
WIDTH = 128
HEADS = 4
LAYERS = 2
ROWS, PEAK_RATE = 32, 4e-3
_SHORTEST = 10 * (CONTEXT + 1)
_LONGEST = 256 * MEGABYTE
_MOST_HELD_OUT_ROWS = 2048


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


@dataclass(frozen=True)
class TrainingResult:
    held_out_loss: float  # nats a byte
    skipped_steps: int
    loss_scale: float
    step_ms: float  # the median
    op_counts: dict[str, dict[str, int]]  # of one forward pass: by dtype or recipe, then by op


def load_text(path: Path | None) -> NDArray:
    """Return the bytes of a text file, or of the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(topics.values())
    else:
        text = read_text(path, "text file", _LONGEST)
    data = np.frombuffer(text.encode(), np.uint8)
    if not text.strip() or len(data) < _SHORTEST:
        problem = f"too short, at {len(data)} bytes" if text.strip() else "empty"
        raise ValueError(f"text file {path} is {problem}; the demo needs at least {_SHORTEST} bytes")
    return data


def _loss(model: nn.Module, text: NDArray, starts: NDArray) -> Any:
    windows = text[starts[:, None] + np.arange(CONTEXT + 1)]
    return F.cross_entropy(model(windows[:, :-1]).reshape(-1, BYTES), windows[:, 1:].reshape(-1))


def _held_out_loss(model: nn.Module, text: NDArray, casting: auto_cast) -> float:
    starts = np.arange(0, len(text) - CONTEXT, CONTEXT)
    starts = starts[:: -(-len(starts) // _MOST_HELD_OUT_ROWS)]
    with no_grad(), casting:
        parts = np.array_split(starts, -(-len(starts) // ROWS))
        return float(sum(_loss(model, text, part).item() * len(part) for part in parts) / len(starts))


def _count_ops(model: nn.Module, text: NDArray, casting: auto_cast) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = {}

    def count(event: Event) -> None:
        if OPS[event.op].kind != "view":
            counts.setdefault(str(event.decision.recipe or event.decision.dtype), Counter())[event.op] += 1

    with no_grad(), casting, observe(count):
        _loss(model, text, np.zeros(ROWS, np.int64))
    return {dtype: dict(counts[dtype].most_common()) for dtype in sorted(counts)}


def train(text: NDArray, policy: Policy, steps: int, on_step: Callable[[float], None]) -> TrainingResult:
    """Train on the first nine tenths. Every policy gets the same initial weights and the same batches."""
    cut = len(text) - len(text) // 10
    manual_seed(0)
    model = ByteGPT()
    batches = np.random.default_rng(0)
    casting = auto_cast(policy=policy)
    optimizer = optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    decorate(model, optimizer, policy.level, policy.dtype)
    scaler = GradScaler(policy.level != "O0")
    seconds = []
    for step in range(steps):
        started = time.perf_counter()
        warming = (step + 1) / (0.1 * steps)
        cooling = (steps - step) / (0.9 * steps)
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(warming, cooling)
        with casting:
            loss = _loss(model, text, batches.integers(cut - CONTEXT, size=ROWS))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
        on_step(loss.item())
    return TrainingResult(
        _held_out_loss(model, text[cut:], casting),
        scaler.skipped_steps,
        scaler.get_scale(),
        1000 * statistics.median(seconds),
        _count_ops(model, text, casting),
    )

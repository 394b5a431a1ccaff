"""The sizes and the seeded batches of the three workloads, for every contender."""

from __future__ import annotations

from typing import Any

import numpy as np

NAMES = ("mlp", "cnn", "gpt")
VOCABULARY, WIDTH, HEADS, CONTEXT = 256, 256, 4, 128


def batch(name: str, scale: float = 1) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Inputs and targets. `scale` multiplies the number of rows."""
    random = np.random.default_rng(0)
    rows = max(1, round({"mlp": 256, "cnn": 128, "gpt": 8}[name] * scale))
    if name == "gpt":
        tokens = random.integers(VOCABULARY, size=(rows, CONTEXT + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].reshape(-1).copy()
    shape = (rows, 784) if name == "mlp" else (rows, 1, 28, 28)
    return random.standard_normal(shape, dtype=np.float32), random.integers(10, size=rows)

"""The sizes and the seeded batches of the workloads, for every contender."""

from __future__ import annotations

from typing import Any

import numpy as np

NAMES = ("mlp", "cnn", "gpt")
REAL_NAMES = ("llama", "bert", "bert dropout", "resnet")  # of real_models.py
SERVED = ("wide llama", "smollm2", "minilm 1x16", "minilm 32x128")  # of contenders/with_serving.py
ENCODED = {"minilm 1x16": (1, 16), "minilm 32x128": (32, 128)}
PROMPT, NEW_TOKENS = 16, 24
VOCABULARY, WIDTH, HEADS, CONTEXT = 256, 256, 4, 128
# So small that hundreds of steps on one batch do not drive the gradients into the subnormals.
LEARNING_RATE = 1e-5
LOSS_SCALE = 1024.0
# Unscaling by this in place, over and over, leaves values ordinary. At exactly 1 PyTorch skips the product.
BARELY_A_SCALE = 1 + 2.0**-20
SMALL_OPS = 1000


def batch(name: str, scale: float = 1) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Inputs and targets. `scale` multiplies the number of rows."""
    random = np.random.default_rng(0)
    rows = max(1, round({"mlp": 256, "cnn": 128, "gpt": 8}[name] * scale))
    if name == "gpt":
        tokens = random.integers(VOCABULARY, size=(rows, CONTEXT + 1))
        return tokens[:, :-1].copy(), tokens[:, 1:].reshape(-1).copy()
    shape = (rows, 784) if name == "mlp" else (rows, 1, 28, 28)
    return random.standard_normal(shape, dtype=np.float32), random.integers(10, size=rows)


def weights(name: str) -> dict[str, np.ndarray[Any, Any]]:
    """The state that every contender starts from."""
    from amp_models import MODELS

    import amp

    amp.manual_seed(0)
    return MODELS[name]().state_dict()


def operands(case: str, shape: tuple[int, ...]) -> list[np.ndarray[Any, Any]]:
    """fp32 inputs of a kernel: two matrices for an (m, k, n) product, and one array otherwise."""
    random = np.random.default_rng(0)
    shapes = [shape[:2], shape[1:]] if case == "gemm" else [shape]
    return [random.standard_normal(each, dtype=np.float32) for each in shapes]


def adamw(weight: Any, gradient: Any, mean: Any, square: Any, count: Any) -> tuple[Any, Any, Any]:
    """PyTorch's default AdamW, for the libraries that bring no optimizer."""
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient * gradient
    change = mean * (LEARNING_RATE / (1 - 0.9**count)) / ((square / (1 - 0.999**count)) ** 0.5 + 1e-8)
    return weight * (1 - LEARNING_RATE * 0.01) - change, mean, square

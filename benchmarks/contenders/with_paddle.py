"""A training step of Paddle's own models: in its fp32, or under amp."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any

import paddle

import amp

_SCALE = 128.0  # low enough that no step is skipped


def _resnet() -> tuple[Any, Any, Any]:
    model = paddle.vision.models.resnet50(num_classes=10)
    return model, paddle.randn([8, 3, 224, 224]), paddle.randint(0, 10, [8])


def _transformer(dropout: float) -> tuple[Any, Any, Any]:
    nn = paddle.nn
    layer = nn.TransformerEncoderLayer(768, 12, 3072, dropout, activation="gelu")
    model = nn.Sequential(nn.Embedding(1024, 768), nn.TransformerEncoder(layer, 4), nn.Linear(768, 16))
    return model, paddle.randint(0, 1024, [4, 128]), paddle.randint(0, 16, [4, 128])


MODELS: dict[str, Callable[[], tuple[Any, Any, Any]]] = {
    "ResNet-50, 8 images of 224": _resnet,
    "Transformer, 4 layers of 768, 4 × 128 tokens": lambda: _transformer(0.0),
    "The same with dropout": lambda: _transformer(0.1),
}


def prepare(case: str, dtype: str | None, level: str = "O1") -> Callable[[], float]:
    """Paddle takes one thread unless it is told otherwise, so it is given as many as amp."""
    warnings.filterwarnings("ignore", "When training, we now always")
    paddle.base.core.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    paddle.disable_signal_handler()  # which reports the end of a contender as a crash
    paddle.seed(0)
    model, inputs, labels = MODELS[case]()
    optimizer = paddle.optimizer.Momentum(1e-4, parameters=model.parameters())

    def loss_of() -> Any:
        return paddle.nn.functional.cross_entropy(model(inputs), labels)

    def in_fp32() -> float:
        (loss := loss_of()).backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    if dtype is None:
        return in_fp32
    amp.decorate(model, optimizer, level, dtype)
    scaler = amp.GradScaler(dtype == "float16", _SCALE)

    def under_amp() -> float:
        with amp.auto_cast(level=level, dtype=dtype):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad()
        if scaler.skipped:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
        return float(loss)

    return under_amp

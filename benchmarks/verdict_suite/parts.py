"""Models, data, losses and metrics that several cases share. A batch is `(inputs, target)`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import Training
from verdict_suite.truth import train

Pair = tuple[Tensor, Tensor]


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.SiLU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def fixed_linear(weight: Tensor, bias: float = 0.0) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.load_state_dict({"weight": weight, "bias": torch.full((len(weight),), bias)})
    return layer


def rotation(width: int) -> Tensor:
    return torch.linalg.qr(torch.randn(width, width)).Q


def fitted(
    model: nn.Module,
    batch: Callable[[], Any],
    loss: Callable[[Any, Any], Tensor],
    steps: int = 150,
    rate: float = 1e-2,
) -> Any:
    """The model, after training in fp32."""
    train(Training(model, batch, loss, steps=steps, rate=rate))
    return model


def curve(rows: int = 64, noise: float = 0.1) -> Pair:
    """A smooth function of eight inputs, with noise."""
    x = torch.randn(rows, 8)
    return x, torch.tanh(x[:, :1] + x[:, 1:2]) + 0.5 * x[:, 2:3] + noise * torch.randn(rows, 1)


def classes(rows: int = 64, noise: float = 0.3) -> Pair:
    """Four classes of eight inputs, which overlap by the noise."""
    x = torch.randn(rows, 8)
    return x, (x[:, :4] - x[:, 4:] + noise * torch.randn(rows, 4)).argmax(1)


def discs(rows: int = 8, side: int = 12, noise: float = 0.3) -> Pair:
    """Noisy images of one disc each, and the clean ones."""
    grid = torch.arange(float(side))
    across, down = (side * (0.25 + 0.5 * torch.rand(2, rows, 1, 1, 1))).unbind()
    clean = ((grid - across) ** 2 + (grid[:, None] - down) ** 2 < (side / 4) ** 2).float()
    return clean + noise * torch.randn_like(clean), clean


def predict(model: nn.Module, batch: Any) -> Any:
    return model(batch[0])


def squared_error(outputs: Tensor, batch: Any) -> Tensor:
    return F.mse_loss(outputs.float(), batch[-1])


def error_rate(outputs: Tensor, batch: Any) -> Tensor:
    return (outputs != batch[-1]).float().mean()


def regression_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def class_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())

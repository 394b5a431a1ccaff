"""Healthy training of models with routing, sampling, recurrence or a sharp loss."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, healthy
from verdict_suite.parts import Pair, class_loss, classes, mlp, regression_loss


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(mlp(16, 16, 16) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        weight, choice = self.router(x).softmax(1).max(1)
        result = x.float()
        for index, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == index)
            result = result.index_add(0, rows, weight[rows, None] * expert(x[rows]))
        return result


@healthy(BF16)
def routed_experts() -> Training:
    """Each sample goes to one of four experts, and rounding sends a few near ties to another."""
    model = nn.Sequential(nn.Linear(8, 16), Experts(), nn.Linear(16, 4))
    return Training(model, lambda: classes(128, noise=0.6), class_loss, steps=100)


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = mlp(8, 32, 16), mlp(8, 32, 16)

    def forward(self, views: Pair) -> Tensor:
        return F.normalize(self.left(views[0])) @ F.normalize(self.right(views[1])).T / 0.02


@healthy(FP16)
def cold_contrastive_loss() -> Training:
    """Two towers match noisy views of the same thing, at a temperature of 0.02."""

    def batch() -> tuple[Pair, Tensor]:
        x = torch.randn(64, 8)
        return (x, x.flip(1) + 0.6 * torch.randn(64, 8)), torch.arange(64)

    return Training(Towers(), batch, class_loss, steps=120)


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(12, 32, 12), mlp(6, 32, 12)

    def forward(self, x: Tensor) -> Tensor:
        mean, log_variance = self.encoder(x).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn(mean.shape)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
        return ((self.decoder(code) - x).square().sum(1) + divergence).mean()


@healthy(BF16)
def variational_autoencoder() -> Training:
    """A VAE with six latents for data of three, so that half of them collapse to the prior."""
    mixing = torch.randn(3, 12)

    def batch() -> Tensor:
        return torch.randn(64, 3) @ mixing + 0.3 * torch.randn(64, 12)

    return Training(Autoencoder(), batch, lambda model, x: model(x), steps=120)


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 12, batch_first=True), nn.Linear(12, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


@healthy(FP16)
def lstm_forecast() -> Training:
    """An LSTM predicts the next sample of a noisy wave. Gradients fade towards the early steps."""

    def batch() -> Pair:
        wave = torch.sin(0.7 * torch.arange(13) + 7 * torch.rand(32, 1)) + 0.2 * torch.randn(32, 13)
        return wave[:, :-1, None], wave[:, -1:]

    return Training(Forecaster(), batch, regression_loss, steps=100, rate=2e-2)

"""Held out: training that does as well in 16 bits."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, healthy
from verdict_suite.parts import (
    Pair,
    classes,
    curve,
    error_rate,
    mlp,
    regression_loss,
)


@healthy(BF16, held_out=True)
def flow_matching_on_a_ring() -> Training:
    """A velocity field learns to carry noise to a ring. Most of its loss is noise that no model removes."""

    def batch() -> Pair:
        noise, time = torch.randn(128, 2), torch.rand(128, 1)
        data = 3 * F.normalize(torch.randn(128, 2))
        return torch.cat([torch.lerp(noise, data, time), time], 1), data - noise

    return Training(mlp(3, 48, 48, 2), batch, regression_loss)


class Couplings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.nets = nn.ModuleList(mlp(1, 16, 2) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        (a, b), log_slope = x.chunk(2, 1), x.new_zeros(len(x), 1)
        for net in self.nets:
            scale, shift = net(a).chunk(2, 1)
            scale = 2 * scale.tanh()
            a, b, log_slope = b * scale.exp() + shift, a, log_slope + scale
        return 0.5 * (a.square() + b.square()) - log_slope + math.log(2 * math.pi)


@healthy(FP16, held_out=True)
def affine_coupling_flow() -> Training:
    """A normalising flow fits a banana-shaped density, through exponentials of learned scales."""

    def batch() -> Tensor:
        a, b = torch.randn(2, 128, 1)
        return torch.cat([a, a * a + 0.3 * b], 1)

    return Training(Couplings(), batch, lambda model, x: model(x).mean(), steps=100)


@healthy(BF16, held_out=True)
def clipped_policy_gradient() -> Training:
    """PPO's objective on centred advantages: a loss near zero, with ratios that round across the clip."""

    def batch() -> tuple[Tensor, Tensor, Tensor]:
        state, best = classes(256)
        return state, torch.randint(4, (256, 1)), best

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        state, action, best = batch
        reward = (action == best[:, None]).float()
        advantage = (reward - reward.mean()) / reward.std()
        ratio = (model(state).log_softmax(1).gather(1, action) + math.log(4)).exp()
        return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    def metric(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return error_rate(model(batch[0]).argmax(1), batch)

    return Training(mlp(8, 32, 4, activation=nn.Tanh), batch, loss, metric)


@healthy(BF16, held_out=True)
def cox_partial_likelihood() -> Training:
    """A Cox model sums exponentials over risk sets of censored patients. Its last bias has no gradient."""

    def batch() -> tuple[Tensor, Tensor, Tensor]:
        x, risk = curve(256)
        order = (torch.rand(256).log() / risk[:, 0].exp()).argsort()
        return x[order], torch.rand(256) < 0.7, risk[order, 0]

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        risk = model(batch[0])[:, 0]
        return ((risk.exp().cumsum(0).log() - risk) * batch[1]).mean()

    def metric(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        return (model(batch[0])[:, 0].float() - batch[2]).var()

    return Training(mlp(8, 32, 1), batch, loss, metric)


@healthy(FP16, held_out=True)
def summed_ctc_loss() -> Training:
    """A recogniser's CTC loss is summed over the batch, so its first steps overflow until the scale falls."""
    sounds = torch.randn(6, 8)

    def batch() -> Pair:
        labels = (torch.randint(1, 6, (16, 5)).cumsum(1) % 6) + 1
        frames = sounds[labels - 1].repeat_interleave(4, 1) + 1.5 * torch.randn(16, 20, 8)
        return frames.mT, labels

    def loss(model: nn.Module, batch: Pair) -> Tensor:
        scores = model(batch[0]).permute(2, 0, 1).log_softmax(2)
        return F.ctc_loss(scores, batch[1], (20,) * 16, (5,) * 16, reduction="sum")

    model = nn.Sequential(nn.Conv1d(8, 24, 5, padding=2), nn.GELU(), nn.Conv1d(24, 7, 3, padding=1))
    return Training(model, batch, loss, rate=2e-2)


class QuantisedCodec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(16, 32, 3), mlp(3, 32, 16)

    def forward(self, frames: Tensor) -> Tensor:
        code = 3 * self.encoder(frames).tanh()
        return self.decoder(code + (code.round() - code).detach())


@healthy(BF16, held_out=True)
def scalar_quantised_codec() -> Training:
    """An audio codec rounds its latents to seven levels, straight through. Some codes land a level away."""

    def batch() -> Pair:
        phase, loudness = torch.rand(2, 64, 1)
        frames = (0.5 + loudness) * torch.sin(0.7 * torch.arange(16) + 2 * math.pi * phase)
        frames = frames + 0.1 * torch.randn(64, 16)
        return frames, frames

    return Training(QuantisedCodec(), batch, regression_loss)


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(24, 32, 3)

    def forward(self, past: Tensor) -> Tensor:
        level, spread = past.mean(1, keepdim=True), past.std(1, keepdim=True)
        return level + spread * self.net((past - level) / spread)


@healthy(FP16, held_out=True)
def quantiles_of_grid_load() -> Training:
    """Loads near 300,000, beyond fp16, are normalised by window before any layer and restored afterwards."""

    def batch() -> Pair:
        level, phase = torch.rand(2, 64, 1)
        daily = torch.sin(2 * math.pi * (torch.arange(25) / 24 + phase)) + 0.2 * torch.randn(64, 25)
        load = 2e5 * (1 + level) + 5e3 * daily
        return load[:, :24], load[:, 24:]

    def pinball(model: nn.Module, batch: Pair) -> Tensor:
        miss, quantiles = (batch[1] - model(batch[0])) / 5e3, torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(quantiles * miss, (quantiles - 1) * miss).mean()

    return Training(Forecaster(), batch, pinball)

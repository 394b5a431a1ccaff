"""Held out: finished models that do as well in 16 bits."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Serving, healthy
from verdict_suite.parts import (
    Pair,
    class_loss,
    error_rate,
    fitted,
    mlp,
    predict,
    regression_loss,
    squared_error,
)


@healthy(BF16, slack=0.005, held_out=True)
def sampled_text_takes_another_turn() -> Serving:
    """Text is sampled token by token from fixed noise. One flip changes the rest, which is as grammatical."""

    def pairs() -> Pair:
        token = torch.randint(24, (128,))
        return token, (5 * token + torch.randint(3, (128,))) % 24

    def batch() -> Pair:
        return torch.randint(24, (32,)), -(-torch.rand(24, 32, 24).clamp(min=1e-9).log()).log()

    def serve(model: nn.Module, batch: Pair) -> Tensor:
        text = [batch[0]]
        for noise in batch[1]:
            text.append((model(text[-1]) + noise).argmax(1))
        return torch.stack(text, 1)

    def mistakes(text: Tensor, batch: Pair) -> Tensor:
        return ((text[:, 1:] - 5 * text[:, :-1]) % 24 > 2).float().mean()

    model = nn.Sequential(nn.Embedding(24, 16), nn.LayerNorm(16), mlp(16, 32, 24))
    return Serving(fitted(model, pairs, class_loss), batch, serve, mistakes)


class Renderer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.field = mlp(3, 32, 2)

    def forward(self, points: Tensor) -> Tensor:
        density, colour = self.field(points).unbind(-1)
        gaps = torch.cat([torch.full((15,), 2.0), torch.tensor([1e10])])
        opacity = 1 - torch.exp(-F.softplus(density) * gaps)
        light = F.pad((1 - opacity + 1e-10).cumprod(1)[:, :-1], (1, 0), value=1.0)
        return (light * opacity * colour.sigmoid()).sum(1)


@healthy(FP16, held_out=True)
def volume_rendering() -> Serving:
    """Rays are composited with a last gap of 1e10 and a guard of 1e-10, and their light dies away to zero."""

    def batch() -> Pair:
        pixel = 2 * torch.rand(64, 1, 2) - 1
        points = torch.cat([pixel.expand(64, 16, 2), torch.linspace(-1, 1, 16).expand(64, 16)[..., None]], 2)
        return points, torch.exp(-2 * pixel.square().sum((1, 2))) + 0.02 * torch.randn(64)

    return Serving(fitted(Renderer(), batch, regression_loss, rate=3e-2), batch, predict, squared_error)


class SpectralMask(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(33, 48, 33)

    def forward(self, wave: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(wave)
        mask = self.net(torch.log1p(spectrum.abs())).sigmoid()
        return torch.fft.irfft(spectrum * mask.float())


@healthy(FP16, held_out=True)
def speech_enhancement_mask() -> Serving:
    """A mask on the spectrum of a noisy frame keeps its harmonics, and the result goes back to a waveform."""

    def batch() -> Pair:
        angle = torch.randint(3, 10, (32, 1)) * torch.arange(64) * (math.pi / 32) + 6 * torch.rand(32, 1)
        clean = angle.sin() + 0.5 * (2 * angle).sin()
        return clean + 0.5 * torch.randn(32, 64), clean

    return Serving(fitted(SpectralMask(), batch, regression_loss), batch, predict, squared_error)


@healthy(BF16, held_out=True)
def cart_held_by_feedback() -> Serving:
    """A cloned controller balances an unstable plant for 40 steps. Feedback corrects its own rounding."""

    def demonstrations() -> Pair:
        state = torch.randn(64, 2)
        return state, -(3 * state[:, :1] + 2 * state[:, 1:])

    def serve(model: nn.Module, gusts: Tensor) -> Tensor:
        angle, speed, angles = 0.5 * gusts[0], torch.zeros_like(gusts[0]), []
        for gust in gusts:
            speed = speed + 0.15 * (angle.sin() + model(torch.cat([angle, speed], 1)) + gust)
            angle = angle + 0.15 * speed
            angles.append(angle)
        return torch.cat(angles, 1)

    model = fitted(mlp(2, 32, 1, activation=nn.Tanh), demonstrations, regression_loss)
    return Serving(model, lambda: torch.randn(40, 16, 1), serve, lambda angles, _: angles.square().mean())


class Matcher(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.describe = mlp(16, 32, 16)

    def forward(self, views: Pair) -> Tensor:
        left, right = (F.normalize(self.describe(view), dim=-1) for view in views)
        plan = 30 * left @ right.mT
        for _ in range(5):
            plan = plan - plan.logsumexp(1, keepdim=True)
            plan = plan - plan.logsumexp(2, keepdim=True)
        return plan.exp()


@healthy(BF16, held_out=True)
def sinkhorn_keypoint_matches() -> Serving:
    """Keypoints are matched by a sharp Sinkhorn plan, whose entries span dozens of orders of magnitude."""

    def batch() -> tuple[Pair, Tensor]:
        points = torch.randn(8, 24, 16)
        return (points, points + 0.5 * torch.randn_like(points)), torch.arange(24)

    def mismatches(plan: Tensor, batch: tuple[Pair, Tensor]) -> Tensor:
        return error_rate(plan.argmax(2), batch)

    return Serving(Matcher(), batch, predict, mismatches)

"""Models that 16 bits harm when they are served."""

from __future__ import annotations

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Serving, harmed
from verdict_suite.parts import (
    Pair,
    class_loss,
    classes,
    curve,
    error_rate,
    fitted,
    fixed_linear,
    mlp,
    predict,
    regression_loss,
    rotation,
    squared_error,
)


class GatedUnit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(8, 32), nn.Linear(8, 32)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.gate(x)) * self.up(x)


@harmed(FP16, ("mul", "unit"))
def gated_product_overflows() -> Serving:
    """Both factors of a gated unit are in the hundreds. The norm after it comes too late."""
    layers = OrderedDict(unit=GatedUnit(), norm=nn.RMSNorm(32), head=nn.Linear(32, 4))
    model = fitted(nn.Sequential(layers), classes, class_loss, steps=100)
    for weight in model.unit.parameters():
        weight.data *= 300
    return Serving(model, classes, predict, lambda logits, batch: F.cross_entropy(logits.float(), batch[1]))


class Spectrum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(1.0, 9)[:, None] * torch.arange(32) * (2 * math.pi / 32)
        self.register_buffer("basis", torch.cat([angles.cos(), angles.sin()]).T)

    def forward(self, sound: Tensor) -> Tensor:
        real, imaginary = (sound @ self.basis).chunk(2, 1)
        return (real * real + imaginary * imaginary).float().add(1e-14).log()


@harmed(FP16, ("mul", "0"), slack=0.01)
def quiet_tones() -> Serving:
    """The pitch of a very quiet tone is read from its log power, whose squares underflow to zero."""

    def batch() -> Pair:
        pitch = torch.randint(8, (64,))
        phase = (1 + pitch[:, None]) * torch.arange(32) * (2 * math.pi / 32) + 7 * torch.rand(64, 1)
        return 5e-6 * (phase.sin() + 0.5 * torch.randn(64, 32)), pitch

    model = fitted(nn.Sequential(Spectrum(), nn.LayerNorm(8), nn.Linear(8, 8)), batch, class_loss, 80, 3e-2)
    return Serving(model, batch, lambda model, batch: model(batch[0]).argmax(1), error_rate)


class Roughness(nn.Module):
    def forward(self, h: Tensor) -> Tensor:
        return (h * h).mean(1) - h.mean(1).square()


@harmed(BF16, ("mul", "1"))
def variance_by_moments() -> Serving:
    """A variance is the mean square less the squared mean, of readings that sit near 40."""

    def batch() -> Pair:
        readings = 40 + (0.5 + torch.rand(32, 1, 1)) * torch.randn(32, 24, 4)
        return readings, readings.var(1).mean(1, keepdim=True) + 0.1 * torch.randn(32, 1)

    pool = fixed_linear(torch.full((1, 4), 24 / 23 / 4))
    return Serving(nn.Sequential(fixed_linear(rotation(4)), Roughness(), pool), batch, predict, squared_error)


class Codebook(nn.Module):
    def __init__(self, codes: Tensor) -> None:
        super().__init__()
        self.codes = nn.Parameter(codes)

    def forward(self, x: Tensor) -> Tensor:
        distances = x.square().sum(1, keepdim=True) - 2 * (x @ self.codes.T) + self.codes.square().sum(1)
        return distances.argmin(1)


@harmed(BF16, ("matmul", "1"), slack=0.01)
def nearest_code_by_expansion() -> Serving:
    """The id of the nearest code comes from an expanded square, and all codes share a large mean."""
    codes, turn = 20 + torch.randn(32, 16), rotation(16)

    def batch() -> Pair:
        ids = torch.randint(32, (64,))
        return (codes[ids] + 0.3 * torch.randn(64, 16)) @ turn, ids

    return Serving(nn.Sequential(fixed_linear(turn), Codebook(codes)), batch, predict, error_rate)


class Cooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        turn = rotation(4)
        self.encode, self.field = fixed_linear(turn), fixed_linear(-torch.eye(4))
        self.decode = fixed_linear(turn.T)

    def forward(self, x: Tensor) -> Tensor:
        state = self.encode(x)
        for _ in range(200):
            state = state + 0.0015 * self.field(state)
        return self.decode(state)


@harmed(BF16, ("add", ""))
def euler_steps_stall() -> Serving:
    """An integrator takes 200 steps, each too small to move a bf16 state."""

    def batch() -> Pair:
        x = torch.randn(16, 4)
        return x, math.exp(-0.3) * x + 0.02 * torch.randn(16, 4)

    return Serving(Cooling(), batch, predict, squared_error)


class FourierPositions(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 0.6 ** torch.arange(6.0)[None])

    def forward(self, positions: Tensor) -> Tensor:
        angles = positions @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], 1)


@harmed(FP16, ("matmul", "0"))
def late_positions_through_a_product() -> Serving:
    """Positions up to 30,000 become angles in a matrix product, which rounds them by many radians."""

    def batch() -> Pair:
        positions = torch.randint(30_000, (64, 1)).float()
        return positions, torch.sin(0.36 * positions + 1) + 0.1 * torch.randn(64, 1)

    model = fitted(nn.Sequential(FourierPositions(), mlp(12, 16, 1)), batch, regression_loss, steps=100)
    return Serving(model, batch, predict, squared_error)


@harmed(BF16, ("linear", "2"), slack=0.01)
def flood_mask() -> Serving:
    """A mask of the ground below a water line, from heights of 600 ± 1 metres."""
    model = fitted(mlp(8, 32, 1), curve, regression_loss, steps=100)
    model[2].bias.data += 600

    def batch() -> Pair:
        x, y = curve(128)
        return x, y < 0.3

    return Serving(model, batch, lambda model, batch: model(batch[0]).float() < 600.3, error_rate)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = fixed_linear(torch.ones(1, 4))

    def forward(self, inputs: Pair) -> Tensor:
        scores = self.score(inputs[0])
        table = torch.cat([scores, inputs[1].to(scores.dtype)], 2)
        return table[torch.arange(len(table)), scores[..., 0].argmax(1)]


@harmed(FP16, ("cast", ""), slack=0.01)
def ids_packed_with_scores() -> Serving:
    """The best candidate comes back as a row of score and catalogue id, with the id cast to fit the row."""

    def batch() -> tuple[Pair, Tensor]:
        features, ids = torch.randn(32, 10, 4), torch.randint(20_000, (32, 10, 1))
        return (features, ids), ids[torch.arange(32), features.sum(2).argmax(1), 0]

    return Serving(Detector(), batch, predict, lambda rows, batch: error_rate(rows[:, 1].long(), batch))


@harmed(BF16, ("tanh", "1"), slack=0.01)
def ranking_by_squashed_scores() -> Serving:
    """Candidates are ranked after a tanh, which rounds all the good ones to a tie at 1."""

    def batch() -> Pair:
        features = torch.randn(32, 20, 4)
        return features, (features.sum(2) + 0.1 * torch.randn(32, 20)).argmax(1)

    model = nn.Sequential(fixed_linear(torch.full((1, 4), 0.3), bias=3.0), nn.Tanh())
    return Serving(model, batch, lambda model, batch: model(batch[0])[..., 0].argmax(1), error_rate)

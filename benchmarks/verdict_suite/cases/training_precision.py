"""Training that 16 bits harm because they round away a small difference between large values."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, harmed
from verdict_suite.parts import Pair, class_loss, curve, mlp, regression_loss


@harmed(BF16, ("linear", "0"))
def raw_coordinates() -> Training:
    """Latitudes and longitudes within one city reach a linear layer before they are normalised."""

    def batch() -> Pair:
        place = torch.randn(64, 2)
        district = (place[:, 0] > 0) + 2 * (place[:, 1] > 0)
        return torch.tensor([41.0, 29.0]) + 0.06 * place, district

    norm = nn.BatchNorm1d(16, track_running_stats=False)
    model = nn.Sequential(nn.Linear(2, 16), norm, nn.SiLU(), nn.Linear(16, 4))
    return Training(model, batch, class_loss, rate=2e-2)


class Weekdays(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.head = nn.Linear(4, 8), mlp(10, 32, 1)

    def forward(self, inputs: Pair) -> Tensor:
        h = self.features(inputs[0])
        angle = inputs[1].to(h.dtype).float() * (2 * math.pi / 7)
        return self.head(torch.cat([h, angle.sin(), angle.cos()], 1))


@harmed(BF16, ("cast", ""))
def day_number_cast_by_the_model() -> Training:
    """A weekly cycle is read from a day number near 3,000, which the model casts to its hidden dtype."""

    def batch() -> tuple[Pair, Tensor]:
        x, day = torch.randn(64, 4), torch.randint(2_000, 4_000, (64, 1))
        return (x, day), x[:, :1] + (day % 7 >= 5) + 0.1 * torch.randn(64, 1)

    return Training(Weekdays(), batch, regression_loss, rate=2e-2)


@harmed(BF16, ("linear", "*"), (None, "*"))
def finite_difference_loss() -> Training:
    """A differential equation is solved with a slope from two points 0.002 apart."""

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        slope = (model(x + 1e-3) - model(x - 1e-3)) / 2e-3
        return F.mse_loss(slope, 2 * torch.cos(2 * x)) + (model(x.new_zeros(1, 1)) - 1).square().mean()

    def metric(model: nn.Module, x: Tensor) -> Tensor:
        return F.mse_loss(model(x), 1 + torch.sin(2 * x))

    return Training(mlp(1, 32, 1), lambda: 2 * torch.rand(64, 1) - 1, loss, metric, rate=5e-2)


class RecencyAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.value, self.head = nn.Linear(2, 8), nn.Linear(8, 1)
        self.sharpness = nn.Parameter(torch.tensor([4.0]))

    def forward(self, inputs: Pair) -> Tensor:
        events, times = inputs
        query = self.sharpness.expand(len(events), 1, 1, 1)
        values = self.value(events)[:, None]
        return self.head(F.scaled_dot_product_attention(query, times[:, None], values).flatten(1))


@harmed(FP16, ("attention", ""))
def attention_to_the_latest_event() -> Training:
    """The keys are times near 10,000 and one apart, so attention's logits are huge and differ little."""

    def batch() -> tuple[Pair, Tensor]:
        events, order = torch.randn(32, 6, 2), torch.rand(32, 6).argsort(1)
        times = torch.randint(9_000, 12_000, (32, 1)) + order
        return (events, times[..., None].float()), events[order == 5][:, :1] + 0.1 * torch.randn(32, 1)

    return Training(RecencyAttention(), batch, regression_loss, rate=2e-2)


class Altimeter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(*mlp(8, 16, 1), nn.BatchNorm1d(1, affine=False))
        self.level = nn.Parameter(torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) + 100 * self.level


@harmed(BF16, ("add", ""))
def learned_level_swamps_the_signal() -> Training:
    """A learned level climbs from 0 to 300 in training. Only then does adding it round the signal away."""

    def batch() -> Pair:
        x, y = curve(256)
        return x, 300 + 1.1 * y

    def loss(model: Altimeter, batch: Pair) -> Tensor:
        return F.smooth_l1_loss(model(batch[0]), batch[1])

    return Training(Altimeter(), batch, loss, steps=250, rate=5e-2)

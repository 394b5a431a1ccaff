"""Held out: training that 16 bits harm."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, harmed
from verdict_suite.parts import (
    Pair,
    classes,
    curve,
    fixed_linear,
    mlp,
    regression_loss,
)


class LinearAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(h).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        memory = torch.einsum("bnd,bne->bde", k, v)
        total = torch.einsum("bnd,bd->bn", q, k.sum(1))
        return torch.einsum("bnd,bde->bne", q, memory) / total[..., None]


class PointLabeller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.attention, self.head = nn.Linear(2, 16), LinearAttention(16), nn.Linear(16, 1)

    def forward(self, points: Tensor) -> Tensor:
        h = self.embed(points)
        return self.head(h + self.attention(h))


@harmed(FP16, ("einsum", "attention"), ("div", "attention"), held_out=True)
def linear_attention_over_a_scan() -> Training:
    """Linear attention finds heights above the ground in 5,000 points, and its normaliser overflows."""

    def batch() -> Pair:
        local = torch.randn(2, 5000, 2)
        return local + torch.randn(2, 1, 2), local[..., :1] + 0.1 * torch.randn(2, 5000, 1)

    return Training(PointLabeller(), batch, regression_loss, steps=30, rate=3e-2)


class DuelingQ(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.value, self.advantage = mlp(8, 32, 1), mlp(8, 32, 4)

    def forward(self, state: Tensor) -> Tensor:
        return self.value(state) + self.advantage(state)


@harmed(BF16, ("add", ""), ("linear", "value.2"), ("linear", "advantage.2"), held_out=True)
def q_values_outgrow_their_gaps() -> Training:
    """Q-learning with a bonus for staying alive. Values climb to hundreds, and then all actions tie."""

    def batch() -> Pair:
        state = torch.randn(128, 8)
        return state, 30 + 0.3 * state[:, :4]

    def loss(model: nn.Module, batch: Pair) -> Tensor:
        q = model(batch[0])
        return F.mse_loss(q, batch[1] + 0.9 * q.detach().amax(1).mean())

    def regret(model: nn.Module, batch: Pair) -> Tensor:
        return (batch[1].amax(1) - batch[1].gather(1, model(batch[0]).argmax(1, True))[:, 0]).mean()

    return Training(DuelingQ(), batch, loss, regret, steps=250, rate=6e-2)


class Retention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(8, 32, 1)
        nn.init.constant_(self.net[2].bias, 6.0)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.net(x)) ** (90 * torch.arange(1.0, 9.0))


@harmed(BF16, ("sigmoid", ""), held_out=True)
def daily_survival_compounded() -> Training:
    """Survival curves over two years are powers of a daily chance near 0.998, which bf16 cannot resolve."""

    def batch() -> Pair:
        x, risk = curve(noise=0.1)
        return x, torch.exp(-1.5e-3 * risk.exp() * 90 * torch.arange(1.0, 9.0))

    return Training(Retention(), batch, regression_loss)


class PairDistances(nn.Module):
    def forward(self, z: Tensor) -> Tensor:
        gaps = z[:, None] - z
        return (torch.einsum("ijd,ijd->ij", gaps, gaps) + 1e-12).sqrt()


@harmed(FP16, ("sqrt", "1"), ("add", "1"), held_out=True)
def distance_guard_vanishes() -> Training:
    """A metric is learned from all pairs. The 1e-12 under the root is lost, so some slopes are infinite."""

    def loss(model: nn.Module, batch: Pair) -> Tensor:
        distances, same = model(batch[0]), batch[1][:, None] == batch[1]
        return torch.where(same, distances, F.relu(2 - distances)).square().mean()

    return Training(nn.Sequential(mlp(8, 32, 4), PairDistances()), lambda: classes(48, 0.1), loss)


class Warp(nn.Module):
    def forward(self, rows: Tensor, shift: Tensor) -> Tensor:
        columns = torch.arange(rows.shape[-1]).to(shift.dtype)
        across = (columns.float() + shift) * (2 / (rows.shape[-1] - 1)) - 1
        grid = torch.stack([across, torch.zeros_like(across)], -1)
        return F.grid_sample(rows[:, None], grid, padding_mode="border", align_corners=True)[:, 0]


class Stereo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.disparity = nn.Sequential(
            nn.Conv1d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv1d(8, 1, 3, padding=1)
        )
        self.warp = Warp()

    def forward(self, views: Tensor) -> Tensor:
        return self.warp(views[:, :1], self.disparity(views))


@harmed(BF16, ("cast", "warp"), held_out=True)
def stereo_columns_cast_to_match() -> Training:
    """One view is warped onto another, 1,280 pixels wide, with column numbers cast to the shift's dtype."""

    def batch() -> Pair:
        scene = 2 * F.avg_pool1d(torch.randn(4, 1, 1284), 4, 1)
        left, right = scene[..., :-1], scene[..., 1:]
        return torch.cat([left, right], 1), right + 0.1 * torch.randn_like(right)

    return Training(Stereo(), batch, regression_loss, steps=80)


class PosedField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pose, self.field = fixed_linear(torch.eye(2)), mlp(40, 48, 1)
        self.pose.requires_grad_(False)

    def forward(self, points: Tensor) -> Tensor:
        angles = (self.pose(points)[..., None] * 2.0 ** torch.arange(10)).flatten(1)
        return self.field(torch.cat([angles.sin(), angles.cos()], 1))


@harmed(BF16, ("linear", "pose"), held_out=True)
def neural_field_behind_a_pose() -> Training:
    """A neural field's points pass through a camera pose, whose rounding scrambles the finest octaves."""

    def batch() -> Pair:
        points = 4 * torch.rand(128, 2) - 2
        colour = torch.sin(2 * points[:, :1]) + 0.5 * torch.sin(512 * points[:, 1:])
        return points, colour + 0.1 * torch.randn(128, 1)

    return Training(PosedField(), batch, regression_loss)


class Funnel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk, self.stages = mlp(8, 32, 16), nn.Linear(16, 3)
        nn.init.constant_(self.stages.bias, -6.0)

    def forward(self, x: Tensor) -> Tensor:
        click, cart, purchase = torch.sigmoid(self.stages(self.trunk(x))).chunk(3, 1)
        return click * cart * purchase


@harmed(FP16, ("mul", ""), held_out=True)
def funnel_of_rare_events() -> Training:
    """Sales per billion impressions come from a product of three small chances, which underflows."""

    def batch() -> Pair:
        x, appeal = curve()
        return x, torch.poisson(10 * appeal.exp())

    def deviance(model: nn.Module, batch: Pair) -> Tensor:
        expected, sales = 1e9 * model(batch[0]).float() + 1e-3, batch[1]
        return (expected - sales + sales * ((sales + 1e-3) / expected).log()).mean()

    return Training(Funnel(), batch, deviance)

"""Training that 16 bits harm because values, gradients or updates overflow or vanish."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, harmed
from verdict_suite.parts import Pair, class_loss, classes, curve, fitted, mlp, regression_loss


class Gram(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        rows = maps.flatten(2)
        return (rows @ rows.mT / rows.shape[-1]).flatten(1)


@harmed(FP16, ("matmul", "gram"))
def texture_gram_matrix() -> Training:
    """Textures with pixels up to 255 are classed by a Gram matrix, which overflows before its division."""

    def batch() -> Pair:
        channel = torch.randint(3, (16,))
        strength = 0.7 + 0.3 * F.one_hot(channel, 3)[..., None, None]
        return 255 * strength * torch.rand(16, 3, 12, 12), channel

    layers = OrderedDict(conv=nn.Conv2d(3, 6, 3), gram=Gram(), norm=nn.LayerNorm(36), head=nn.Linear(36, 3))
    return Training(nn.Sequential(layers), batch, class_loss, steps=100)


class Prices(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(8, 32, 1)

    def forward(self, x: Tensor) -> Tensor:
        return 20_000 * self.net(x).float()


@harmed(FP16, ("linear", "net.*"), ("cast", ""))
def loss_in_currency() -> Training:
    """A squared error of prices near 20,000 sends back gradients that overflow even with no loss scale."""

    def batch() -> Pair:
        x, y = curve()
        return x, 20_000 * y

    return Training(Prices(), batch, regression_loss)


class Beam(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stress, self.strain = mlp(8, 16, 1), mlp(8, 16, 1)

    def forward(self, x: Tensor) -> Pair:
        return 150 * self.stress(x).float(), 2e-4 * self.strain(x).float()


@harmed(FP16, ("linear", "strain.*"), ("cast", ""))
def stress_and_strain() -> Training:
    """Two outputs in physical units share a loss. The large one sets the scale, and the small underflows."""

    def strain_error(model: Beam, batch: Pair) -> Tensor:
        return F.mse_loss(model(batch[0])[1] / 2e-4, batch[1])

    def loss(model: Beam, batch: Pair) -> Tensor:
        stress, strain = model(batch[0])
        return F.mse_loss(stress, 150 * batch[1]) + F.mse_loss(strain, 2e-4 * batch[1])

    return Training(Beam(), lambda: curve(128), loss, strain_error, rate=2e-2)


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())
        self.head = nn.Linear(4, 1)
        nn.init.constant_(self.gate[0].bias, 9.0)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gate(x[:, 4:]) * x[:, :4])


@harmed(BF16, ("sigmoid", "gate.1"))
def gates_start_wide_open() -> Training:
    """Gates with a bias of 9 round to exactly 1, get no gradient, and never learn to close."""

    def batch() -> Pair:
        x = torch.randn(64, 8)
        return x, (x[:, :4] * (x[:, 4:] > 0)).sum(1, keepdim=True)

    return Training(Gated(), batch, regression_loss, steps=200, rate=0.1)


@harmed(BF16, ("update", "*"))
def fine_tuning_bf16_weights() -> Training:
    """A classifier with bf16 weights and no masters is fine-tuned on shifted inputs, at a low rate."""

    def shifted() -> Pair:
        x, label = classes()
        return x + torch.tensor([1.0, -1.0, 0.5, 0.0, -0.5, 0.5, 0.0, 0.0]), label

    model = fitted(mlp(8, 64, 4), classes, class_loss, steps=80, rate=5e-2)
    return Training(model, shifted, class_loss, steps=300, rate=1e-3, stores_16_bits=True)


@harmed(FP16, ("update", "*"))
def refreshing_fp16_embeddings() -> Training:
    """Embeddings stored in fp16 are to follow a small drift, in steps below their spacing."""
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16).requires_grad_(False))
    with torch.no_grad():
        model[0].weight.mul_(2)
        wanted = model[1](model[0].weight + 0.02 * torch.randn(20, 16))

    def batch() -> Pair:
        items = torch.randint(20, (64,))
        return items, wanted[items]

    return Training(model, batch, regression_loss, steps=250, rate=3e-4, stores_16_bits=True)


class Populations(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(8, 16, 1)
        self.log_gain = nn.Parameter(torch.tensor(6.0))

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.net(x)) * self.log_gain.exp()


@harmed(FP16, ("mul", ""))
def gain_outgrows_fp16() -> Training:
    """A learned gain starts at 400, and takes the outputs past 65,504 only after tens of steps."""

    def batch() -> Pair:
        x, y = curve()
        return x, 400_000 * torch.sigmoid(y)

    def loss(model: Populations, batch: Pair) -> Tensor:
        return F.mse_loss(model(batch[0]).log1p(), batch[1].log1p())

    return Training(Populations(), batch, loss, steps=250, rate=0.1)


@harmed(FP16, ("linear", "*"), ("cast", ""))
def forces_from_tiny_energies() -> Training:
    """Forces are the gradient of an energy near 1e-7. That pass underflows, and the next overflows."""
    unit = 1e-7

    def batch() -> Pair:
        x = torch.randn(64, 3)
        return x, -torch.tanh(x)

    def loss(model: nn.Module, batch: Any) -> Tensor:
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            energy = unit * model(x).float()
            (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        return F.mse_loss(-slope / unit, batch[1])

    return Training(mlp(3, 32, 1), batch, loss, steps=120, rate=3e-2)

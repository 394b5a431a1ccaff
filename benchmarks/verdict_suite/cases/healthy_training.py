"""Healthy training whose gradients are zero, tiny or noisy, so that a relative error in them says little."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Training, healthy
from verdict_suite.parts import (
    Pair,
    class_loss,
    classes,
    curve,
    discs,
    fitted,
    fixed_linear,
    mlp,
    regression_loss,
)


@healthy(BF16)
def converged_regression() -> Training:
    """A model at its optimum goes on training on large batches, whose gradients all but cancel."""
    weight = torch.randn(4, 8)

    def batch() -> Pair:
        x = torch.randn(1024, 8)
        return x, x @ weight.T + 0.05 * torch.randn(1024, 4)

    return Training(nn.Sequential(fixed_linear(weight)), batch, regression_loss, steps=100, rate=1e-3)


@healthy(BF16)
def chaotic_batch_norm_stack() -> Training:
    """Twelve layers of BatchNorm and ReLU with no skips, in which one rounding turns the gradient."""
    layers: list[nn.Module] = [nn.Linear(8, 24)]
    for _ in range(12):
        layers += [nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 24, bias=False)]
    model = nn.Sequential(*layers, nn.Linear(24, 4))
    return Training(model, lambda: classes(noise=1.0), class_loss, steps=100, rate=3e-2)


@healthy(FP16)
def biases_before_batch_norm() -> Training:
    """Convolutions keep their biases before BatchNorm, where the true gradient is zero."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        nn.Conv2d(6, 1, 1),
    )
    return Training(model, lambda: discs(noise=0.6), regression_loss, steps=100, rate=2e-2)


class LowRank(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


@healthy(BF16)
def zero_initialised_lora() -> Training:
    """Low-rank adapters start at zero on a frozen model, so half of them get no gradient at first."""
    model = fitted(mlp(8, 32, 4), classes, class_loss, steps=60).requires_grad_(False)
    model[0], model[2] = LowRank(model[0]), LowRank(model[2])

    def relabelled() -> Pair:
        x, label = classes()
        return x, (label + 1) % 4

    return Training(model, relabelled, class_loss, rate=2e-2)


class ScaledBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.net = nn.LayerNorm(16), mlp(16, 32, 16)
        self.scale = nn.Parameter(torch.full((16,), 1e-6))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.net(self.norm(x))


@healthy(FP16)
def tiny_layer_scales() -> Training:
    """Residual branches start scaled by 1e-6. Their gradients are tiny until the scales grow."""
    model = nn.Sequential(nn.Linear(8, 16), ScaledBlock(), ScaledBlock(), nn.Linear(16, 1))
    return Training(model, lambda: curve(noise=0.2), regression_loss, steps=120)


@healthy(BF16)
def mostly_dead_relus() -> Training:
    """Three quarters of the hidden units never fire, or fire on the odd sample."""
    model = mlp(8, 64, 64, 4, activation=nn.ReLU)
    model[0].bias.data[16:] = -2.0
    model[2].bias.data[16:] = -1.0
    return Training(model, lambda: classes(noise=0.6), class_loss)


@healthy(FP16)
def rare_tokens() -> Training:
    """A bigram model over a steep Zipf law: most of its 500 tokens are seldom seen, and very unlikely."""
    frequencies = torch.arange(1.0, 501) ** -2

    def batch() -> Pair:
        tokens, others = torch.multinomial(frequencies, 128, replacement=True).chunk(2)
        return tokens, torch.where(torch.rand(64) < 0.6, (tokens + 1) % 500, others)

    model = nn.Sequential(nn.Embedding(500, 16), nn.Linear(16, 500))
    model[1].bias.data = frequencies.log()
    return Training(model, batch, class_loss, steps=120, rate=2e-2)


@healthy(BF16)
def bf16_weights_at_a_high_rate() -> Training:
    """Weights stored in bf16 with no masters train from scratch, in steps far above their spacing."""
    return Training(mlp(8, 32, 4), lambda: classes(noise=0.6), class_loss, rate=2e-2, stores_16_bits=True)


@healthy(BF16)
def critic_loss_near_zero() -> Training:
    """A Wasserstein critic sees two close distributions: its loss is a difference of nearly equal means."""

    def batch() -> Pair:
        return torch.randn(256, 4) + 0.25, torch.randn(256, 4)

    def loss(model: nn.Module, batch: Pair) -> Tensor:
        real, fake = model(batch[0]), model(batch[1])
        return fake.mean() - real.mean() + 0.1 * (real.square().mean() + fake.square().mean())

    def misordered_pairs(model: nn.Module, batch: Pair) -> Tensor:
        return (model(batch[0]) <= model(batch[1]).T).float().mean()

    return Training(mlp(4, 32, 1), batch, loss, misordered_pairs, steps=100)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(12, 16), nn.Parameter(torch.randn(8, 16))
        self.query, self.key, self.value = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 12)
        self.register_buffer("mask", torch.full((8, 8), -math.inf).triu(1))

    def forward(self, tokens: Tensor) -> Tensor:
        h = self.tokens(tokens) + self.positions
        weights = (self.query(h) @ self.key(h).mT / 4 + self.mask).softmax(-1)
        return self.head(self.norm(h + weights @ self.value(h)))


@healthy(FP16)
def causal_attention_with_key_bias() -> Training:
    """Attention under a mask of -inf learns to copy the first token. Its key bias has no true gradient."""

    def batch() -> Pair:
        tokens = torch.randint(12, (16, 8))
        return tokens, torch.where(torch.rand(16, 8) < 0.8, tokens[:, :1], torch.randint(12, (16, 8)))

    return Training(Attention(), batch, class_loss, steps=120, rate=2e-2)

"""Models that serve as well in 16 bits as in fp32."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from verdict_suite.case import BF16, FP16, Serving, healthy
from verdict_suite.parts import (
    Pair,
    class_loss,
    classes,
    curve,
    discs,
    error_rate,
    fitted,
    fixed_linear,
    mlp,
    predict,
    regression_loss,
    rotation,
    squared_error,
)


def small_convnet() -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))


@healthy(BF16)
def denoised_pixels() -> Serving:
    """A denoiser returns whole-number pixels from 0 to 255, channels last. Many move by one level."""

    def serve(model: nn.Module, batch: Pair) -> Tensor:
        return (255 * model(batch[0]).clamp(0, 1)).round().to(torch.uint8).permute(0, 2, 3, 1)

    def metric(pixels: Tensor, batch: Pair) -> Tensor:
        return squared_error(pixels.permute(0, 3, 1, 2) / 255, batch)

    return Serving(fitted(small_convnet(), discs, regression_loss, steps=80), discs, serve, metric)


@healthy(BF16, slack=0.002)
def disc_segmentation() -> Serving:
    """A boolean mask for each image, in which a few pixels on the boundary can flip."""

    def loss(model: nn.Module, batch: Pair) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    model = fitted(small_convnet(), discs, loss, steps=80, rate=3e-2)
    return Serving(model, discs, lambda model, batch: model(batch[0]) > 0, error_rate)


@healthy(BF16, slack=0.01)
def separated_retrieval() -> Serving:
    """The ids and scores of the best three of 64 items, which lie well apart."""
    items = rotation(64)

    def batch() -> Pair:
        best = torch.rand(16, 64).argsort(1)[:, :3]
        return torch.tensor([1.0, 0.7, 0.4]) @ items[best] + 0.03 * torch.randn(16, 64), best

    def serve(model: nn.Module, batch: Pair) -> Pair:
        scores, ids = model(batch[0]).topk(3)
        return scores, ids

    model = nn.Sequential(fixed_linear(items))
    return Serving(model, batch, serve, lambda outputs, batch: error_rate(outputs[1], batch))


@healthy(FP16)
def room_temperature() -> Serving:
    """Forecasts of 21 ± 1 degrees: an offset that fp16 has bits to spare for."""
    model = fitted(mlp(8, 32, 1), curve, regression_loss)
    model[2].bias.data += 21

    def batch() -> Pair:
        x, y = curve()
        return x, 21 + y

    return Serving(model, batch, predict, squared_error)


@healthy(BF16, slack=0.005)
def labels_with_near_ties() -> Serving:
    """The labels of overlapping classes. Near ties flip, and are as often right as before."""
    model = fitted(mlp(8, 32, 32, 4), classes, class_loss)
    return Serving(model, lambda: classes(512), lambda model, batch: model(batch[0]).argmax(1), error_rate)


class PaddedPooling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.score, self.head = nn.Linear(4, 16), nn.Linear(16, 1), mlp(16, 16, 3)

    def forward(self, x: Tensor) -> Tensor:
        h = torch.tanh(self.embed(x))
        scores = self.score(h).masked_fill((x == 0).all(-1, keepdim=True), -math.inf)
        return self.head((scores.softmax(1).mT @ h).squeeze(1))


@healthy(FP16)
def padding_and_banned_class() -> Serving:
    """Attention pools padded sets under a mask of -inf, and the logits come back with one class at -inf."""

    def batch() -> Pair:
        x = torch.randn(32, 10, 4) * (torch.arange(10) < torch.randint(2, 11, (32, 1)))[..., None]
        return x, (x[..., 0].sum(1) + 0.5 * torch.randn(32) > 0).long()

    def serve(model: nn.Module, batch: Pair) -> Tensor:
        return model(batch[0]).masked_fill(torch.arange(3) == 2, -math.inf)

    model = fitted(PaddedPooling(), batch, class_loss, steps=100)
    return Serving(model, batch, serve, lambda logits, batch: F.cross_entropy(logits.float(), batch[1]))


class LeakyFilter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.Linear(9, 8), nn.Linear(8, 1)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), 8)
        for sample in x.unbind(1):
            state = torch.tanh(self.cell(torch.cat([sample, state], 1)))
        return self.head(state)


@healthy(BF16)
def long_forgetful_recurrence() -> Serving:
    """A recurrent filter runs for 120 steps. It forgets, so its rounding errors do not pile up."""

    def batch(length: int = 120) -> Pair:
        level = 0.5 * torch.randn(32, 1)
        return level[:, None] + 0.4 * torch.randn(32, length, 1), level

    model = fitted(LeakyFilter(), lambda: batch(8), regression_loss, steps=80, rate=2e-2)
    return Serving(model, batch, predict, squared_error)


@healthy(FP16)
def large_activations_in_range() -> Serving:
    """Activations reach about 20,000 before a LayerNorm: near the limit of fp16, and never over it."""

    def batch() -> Pair:
        x, label = classes()
        return 5_000 * x.clamp(-2, 2), label

    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 4))
    fitted(model, batch, class_loss)
    model[0].weight.data *= 4 / model[0].weight.data.abs().sum(1).max()
    return Serving(model, batch, predict, lambda logits, batch: F.cross_entropy(logits.float(), batch[1]))

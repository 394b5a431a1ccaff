"""ResNet18, ResNet50 and ResNet50_vd on amp.nn, under the weight names of timm's resnet18, 50 and 50d."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import amp
import amp.nn.functional as F
from amp import nn


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    with amp.no_grad():  # He's variance, 2 / fan-out, in place of the default 1 / (3 fan-in)
        conv.weight.mul_(math.sqrt(6 * inputs / outputs))
    return conv


def _closing_norm(channels: int) -> nn.BatchNorm2d:
    """Return a norm layer whose weight is zero, so that each residual block begins as the identity."""
    norm = nn.BatchNorm2d(channels)
    norm.weight = nn.Parameter(np.zeros(channels, np.float32))
    return norm


def _shortcut(inputs: int, outputs: int, stride: int, pooled: bool) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    if not pooled:
        return nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
    # A strided 1×1 convolution ignores three pixels of four, so the vd variant averages first.
    pool = nn.AvgPool2d(2, stride, ceil_mode=True, count_include_pad=False) if stride > 1 else nn.Identity()
    return nn.Sequential(pool, _conv(inputs, outputs, 1), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, pooled: bool) -> None:
        self.conv1 = _conv(inputs, width, 3, stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3)
        self.bn2 = _closing_norm(width)
        self.downsample = _shortcut(inputs, width, stride, pooled)

    def forward(self, x: Any) -> Any:
        y = F.relu(self.bn1(self.conv1(x)))
        return F.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, pooled: bool) -> None:
        self.conv1 = _conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = _conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = _conv(width, 4 * width, 1)
        self.bn3 = _closing_norm(4 * width)
        self.downsample = _shortcut(inputs, 4 * width, stride, pooled)

    def forward(self, x: Any) -> Any:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    def __init__(
        self,
        block: type[BasicBlock | Bottleneck],
        depths: tuple[int, ...],
        classes: int = 1000,
        vd: bool = False,
    ) -> None:
        self.conv1: nn.Module = (
            nn.Sequential(
                *(_conv(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()),
                *(_conv(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
                _conv(32, 64, 3),
            )
            if vd
            else _conv(3, 64, 7, 2)
        )
        self.bn1 = nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            layer = nn.Sequential()
            width = 64 << stage
            for position in range(depth):
                layer.append(block(channels, width, 2 if stage and not position else 1, vd))
                channels = width * block.expansion
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: Any) -> Any:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for name, stage in self.named_children():
            if name.startswith("layer"):
                x = stage(x)
        return self.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


# Each takes the number of classes.
MODELS: dict[str, Callable[..., ResNet]] = {
    "ResNet18": partial(ResNet, BasicBlock, (2, 2, 2, 2)),
    "ResNet50": partial(ResNet, Bottleneck, (3, 4, 6, 3)),
    "ResNet50_vd": partial(ResNet, Bottleneck, (3, 4, 6, 3), vd=True),
}

"""What a case is, and the registry of them.

A case is a function that returns a `Training` or a `Serving`, under `@harmed(...)` or `@healthy(...)`, in any
module of `cases/`. It is called with PyTorch's generator seeded, and draws all its random numbers from that.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

import amp
from verdict_suite import cases

FP16, BF16 = "float16", "bfloat16"
Truth = Literal["harmed", "healthy", "unclear"]
# An op and a glob of module paths, in which "" is the root. The op None stands for "no single op".
Culprit = tuple[str | None, str]


@dataclass(frozen=True)
class Training:
    """A model to train. `metric(model, batch)` is lower for a better model, and by default is the loss."""

    model: nn.Module
    batch: Callable[[], Any]
    loss: Callable[[Any, Any], Tensor]
    metric: Callable[[Any, Any], Tensor] | None = None
    steps: int = 150
    rate: float = 1e-2
    stores_16_bits: bool = False

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([each for each in self.model.parameters() if each.requires_grad], self.rate)


@dataclass(frozen=True)
class Serving:
    """A finished model. `metric(outputs, batch)` is lower for better outputs of `serve(model, batch)`."""

    model: nn.Module
    batch: Callable[[], Any]
    serve: Callable[[Any, Any], Any]
    metric: Callable[[Any, Any], Tensor]


Task = Training | Serving
Builder = Callable[[], Task]


@dataclass(frozen=True)
class Case:
    """A task, and what 16 bits are expected to do to it. `slack` is a change of metric too small to count."""

    name: str
    builder: Builder
    dtype: str
    expected: Truth
    culprits: tuple[Culprit, ...] = ()
    slack: float = 0.0
    held_out: bool = False

    def build(self, seed: int) -> Task:
        torch.manual_seed(seed)
        task = self.builder()
        task.model.train(isinstance(task, Training))
        return task

    def policy(self, task: Task) -> amp.Policy:
        stores_16_bits = isinstance(task, Training) and task.stores_16_bits
        return amp.Policy("gpu", self.dtype, level="O2" if stores_16_bits else "O1")

    def is_culprit(self, op: str | None, module: str | None) -> bool:
        return any(op == named and fnmatchcase(module or "", glob) for named, glob in self.culprits)


_REGISTRY: dict[str, Case] = {}


def harmed(
    dtype: str, *culprits: Culprit, slack: float = 0.0, held_out: bool = False
) -> Callable[[Builder], Builder]:
    """Register a case that `dtype` harms. Naming any one of `culprits` is a right answer."""
    return _registering(dtype, "harmed", culprits, slack, held_out)


def healthy(dtype: str, *, slack: float = 0.0, held_out: bool = False) -> Callable[[Builder], Builder]:
    """Register a case that does as well in `dtype` as in fp32."""
    return _registering(dtype, "healthy", (), slack, held_out)


def _registering(
    dtype: str, expected: Truth, culprits: tuple[Culprit, ...], slack: float, held_out: bool
) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        name = builder.__name__
        if name in _REGISTRY:
            raise ValueError(f"two cases are named {name}")
        _REGISTRY[name] = Case(name, builder, dtype, expected, culprits, slack, held_out)
        return builder

    return register


def all_cases() -> dict[str, Case]:
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    return dict(_REGISTRY)

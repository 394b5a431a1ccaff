"""SGD, Adam and AdamW: their settings, turned into the arguments of `amp.kernels.updates`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from amp.frontends.numpy.tensor import Tensor
from amp.optim.base import Group, Optimizer
from amp.support.dtypes import Array


def _require_settings(group: Group, *non_negative: str) -> None:
    for name in non_negative:
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {group[name]!r}")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"{name} is not supported; use torch.optim with a PyTorch model")


class SGD(Optimizer):
    _kernel, _moments = "sgd", ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov})

    def _validate(self, group: Group) -> None:
        _require_settings(group, "lr", "momentum", "dampening", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum and no dampening")

    def _plan(self, parameter: Tensor, group: Group) -> tuple[tuple[Array, ...], tuple[float, ...]]:
        momentum = group["momentum"]
        if not momentum:
            return (), (group["lr"], 0.0, 0.0, group["weight_decay"], 1.0, 0.0, 0.0)
        intake = 1 - group["dampening"] if "momentum_buffer" in self.state.get(parameter, ()) else 1.0
        shares = (1.0, momentum) if group["nesterov"] else (0.0, 1.0)
        return (self._moment(parameter, "momentum_buffer"),), (
            group["lr"],
            momentum,
            intake,
            group["weight_decay"],
            *shares,
            0.0,
        )


class Adam(Optimizer):
    _kernel, _moments = "adam", ("exp_avg", "exp_avg_sq")
    _decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def _validate(self, group: Group) -> None:
        _require_settings(group, "lr", "eps", "weight_decay")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']!r}")

    def _plan(self, parameter: Tensor, group: Group) -> tuple[tuple[Array, ...], tuple[float, ...]]:
        moments = self._moment(parameter, "exp_avg"), self._moment(parameter, "exp_avg_sq")
        state, lr, (first, second), decay = (
            self.state[parameter],
            group["lr"],
            group["betas"],
            group["weight_decay"],
        )
        step = state["step"] = state.get("step", 0) + 1
        l2, shrink = (0.0, 1 - lr * decay) if self._decoupled else (decay, 1.0)
        return moments, (
            lr / (1 - first**step),
            1 - first,
            1 - second,
            (1 - second**step) ** -0.5,
            group["eps"],
            l2,
            shrink,
        )


class AdamW(Adam):
    _decoupled = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)

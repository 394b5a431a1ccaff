"""SGD, Adam and AdamW: their settings, turned into the arguments of `amp.kernels.updates.formulas`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from amp.frontends.numpy.frontend import is_stochastic
from amp.frontends.numpy.tensor import Tensor
from amp.kernels.updates import formulas
from amp.optim.base import Optimizer, ParamGroup


def _require_valid_settings(group: ParamGroup, *non_negative: str) -> None:
    """Raise if a named setting is negative or not finite, or if an unsupported option is on."""
    for name in non_negative:
        if not 0 <= group[name] < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, not {group[name]!r}")
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"{name} is not supported; use torch.optim with a PyTorch model")


class SGD(Optimizer):
    """Gradient descent with optional momentum, by the formulas of `torch.optim.SGD`."""

    _kernel = "sgd"
    _moments = ("momentum_buffer",)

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

    def _validate(self, group: ParamGroup) -> None:
        _require_valid_settings(group, "lr", "momentum", "dampening", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov needs a momentum and no dampening")

    def _moments_used(self, group: ParamGroup) -> tuple[str, ...]:
        return self._moments if group["momentum"] else ()

    def _begin_step(self, parameter: Tensor, group: ParamGroup) -> tuple[float, ...]:
        if is_stochastic(parameter):  # the rounding's random bits depend on the step count
            self._count_step(parameter)
        return formulas.sgd_settings(group, is_first="momentum_buffer" not in self.state.get(parameter, ()))


class Adam(Optimizer):
    """Adam, by the formulas of `torch.optim.Adam`: weight decay is added to the gradient."""

    _kernel = "adam"
    _moments = ("exp_avg", "exp_avg_sq")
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

    def _validate(self, group: ParamGroup) -> None:
        _require_valid_settings(group, "lr", "eps", "weight_decay")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']!r}")

    def _begin_step(self, parameter: Tensor, group: ParamGroup) -> tuple[float, ...]:
        return formulas.adam_settings(group, self._count_step(parameter), decoupled=self._decoupled)


class AdamW(Adam):
    """Adam with weight decay that shrinks the weights directly, as in `torch.optim.AdamW`."""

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

"""The optimizers' arithmetic, as NumPy expressions that give a new weight and two new moments."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# What a kernel gets for each parameter: the weight, its gradient and two moments; numbers.
ARRAYS = 4
SETTINGS = 7


def _root(x: Any) -> Any:
    return x.sqrt() if hasattr(x, "sqrt") else np.sqrt(x)  # NumPy's cannot take an accelerator's tensor


def adam_step(
    weight: Any, gradient: Any, mean: Any, square: Any,
    step_size: Any, mean_rate: Any, square_rate: Any, correction: Any, eps: Any, l2: Any, shrink: Any,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """Return Adam's new weight and moments. The rates are 1 - beta, which fp32 holds far better than beta."""
    gradient = gradient + l2 * weight
    mean = mean + mean_rate * (gradient - mean)
    square = square * (1 - square_rate) + square_rate * gradient * gradient
    return weight * shrink - step_size * mean / (_root(square) * correction + eps), mean, square


def sgd_step(
    weight: Any, gradient: Any, velocity: Any, unused: Any,
    lr: Any, momentum: Any, intake: Any, l2: Any, gradient_share: Any, velocity_share: Any, _: Any,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """Return SGD's new weight and velocity.

    The two shares are (1, 0) for plain descent, (0, 1) with momentum and (1, momentum) for Nesterov's."""
    gradient = gradient + l2 * weight
    velocity = momentum * velocity + intake * gradient
    return weight - lr * (gradient_share * gradient + velocity_share * velocity), velocity, unused


STEPS: dict[str, Callable[..., tuple[Any, Any, Any]]] = {"adam": adam_step, "sgd": sgd_step}


def adam_settings(group: Mapping[str, Any], step: int, *, decoupled: bool) -> tuple[float, ...]:
    """Return the last arguments of `adam_step`, from a parameter group."""
    lr, decay = group["lr"], group["weight_decay"]
    first, second = group["betas"]
    l2, shrink = (0.0, 1 - lr * decay) if decoupled else (decay, 1.0)
    correction = (1 - second**step) ** -0.5
    return lr / (1 - first**step), 1 - first, 1 - second, correction, group["eps"], l2, shrink


def sgd_settings(group: Mapping[str, Any], *, is_first: bool) -> tuple[float, ...]:
    """Return the last arguments of `sgd_step`. The first gradient enters the velocity undamped."""
    momentum = group["momentum"]
    if not momentum:
        return group["lr"], 0.0, 0.0, group["weight_decay"], 1.0, 0.0, 0.0
    intake = 1.0 if is_first else 1 - group["dampening"]
    shares = (1.0, momentum) if group["nesterov"] else (0.0, 1.0)
    return group["lr"], momentum, intake, group["weight_decay"], *shares, 0.0


def rounding_keys(group: dict[str, Any], step: int, position: int, notes: dict[str, Any]) -> tuple[int, ...]:
    """Return the keys for the stochastic rounding of a weight and two moments.

    They come from what a checkpoint holds, and from no generator, as replicas that are seeded differently
    must still round alike.

    `notes` are the weight's attributes. A new optimizer counts from 1 again, so it takes another seed."""
    if step == 1 and "amp_rounding_seed" in notes:
        group["rounding_seed"] = max(group.get("rounding_seed", 0), notes["amp_rounding_seed"] + 1)
    notes["amp_rounding_seed"] = seed = group.get("rounding_seed", 0)
    text = f"{seed}:{step}:{position}"
    return struct.unpack("<3q", hashlib.blake2b(text.encode(), digest_size=24).digest())

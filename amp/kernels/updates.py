"""The optimizers' arithmetic, as NumPy expressions from a weight, its gradient and two moments to new
ones."""

from __future__ import annotations

from typing import Any

import numpy as np


def adam_step(
    weight: Any, gradient: Any, mean: Any, square: Any,
    step_size: Any, mean_rate: Any, square_rate: Any, correction: Any, eps: Any, l2: Any, shrink: Any,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """The rates are 1 - beta, which fp32 holds far better than beta itself."""
    gradient = gradient + l2 * weight
    mean = mean + mean_rate * (gradient - mean)
    square = square * (1 - square_rate) + square_rate * gradient * gradient
    return weight * shrink - step_size * mean / (np.sqrt(square) * correction + eps), mean, square


def sgd_step(
    weight: Any, gradient: Any, velocity: Any, unused: Any,
    lr: Any, momentum: Any, intake: Any, l2: Any, gradient_share: Any, velocity_share: Any, _: Any,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """The two shares are (1, 0) for plain descent, (0, 1) with momentum and (1, momentum) for Nesterov's."""
    gradient = gradient + l2 * weight
    velocity = momentum * velocity + intake * gradient
    return weight - lr * (gradient_share * gradient + velocity_share * velocity), velocity, unused

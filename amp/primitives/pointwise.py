"""Elementwise ops. Their values and gradients are the rules of `amp.kernels.pointwise.formulas`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from amp import kernels
from amp.kernels.pointwise.formulas import RULES, gradient_name, parameters, unchanged
from amp.primitives.base import Gradients, Request, Saved, wide
from amp.support.dtypes import DType, NDArray

# For each rule and differentiable operand: its gradient's kernel, and where in (*operands, y) that
# kernel's arguments after `g` are. None stands for the incoming gradient as it is.
_GRADIENTS = {
    name: [
        (
            None if gradient is unchanged else gradient_name(name, position),
            [(*parameters(rule.value), "y").index(each) for each in parameters(gradient)[1:]],
        )
        for position, gradient in enumerate(rule.gradients)
    ]
    for name, rule in RULES.items()
}


def _gradient(
    gradient: NDArray, kernel: str | None, arguments: list[Any], shape: tuple[int, ...], dtype: DType
) -> NDArray:
    """Return one operand's gradient from its kernel, summed over the axes that it was broadcast along."""
    if kernel is None:
        return gradient if shape == gradient.shape else kernels.sum_to(gradient, shape, dtype)
    if shape == gradient.shape or shape == kernels.broadcast_shape(gradient.shape, *map(np.shape, arguments)):
        return kernels.elementwise(kernel, dtype, gradient, *arguments)
    return kernels.sum_to(kernels.elementwise(kernel, wide(dtype), gradient, *arguments), shape, dtype)


class Elementwise(NamedTuple):
    """An elementwise op on arrays and numbers. It saves only the values that a needed gradient reads."""

    rule: str

    def forward(self, request: Request, *operands: Any) -> tuple[NDArray, Saved]:
        result = kernels.elementwise(self.rule, request.precision.result, *operands)
        known = (*operands, result)
        targets = {}
        read: list[Any] = [None] * len(known)
        for position, (_, places) in enumerate(_GRADIENTS[self.rule]):
            if request.needs[position]:
                targets[position] = operands[position].shape, operands[position].dtype
                for place in places:
                    read[place] = known[place]
        return result, (*read, targets)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        targets = saved[-1]
        return [
            _gradient(gradient, kernel, [saved[place] for place in places], *targets[position])
            if position in targets
            else None
            for position, (kernel, places) in enumerate(_GRADIENTS[self.rule])
        ]


class DropoutPrimitive(NamedTuple):
    """Dropout by the boolean mask `kept`. Without one the mask follows from `key`, and none is saved."""

    p: float
    key: int = 0

    def apply(self, x: NDArray, kept: NDArray | None, dtype: DType) -> NDArray:
        mask = kernels.keep_mask(x.shape, self.p, self.key) if kept is None else kept
        return kernels.elementwise("dropout", dtype, x, mask, 1 / (1 - self.p) if self.p < 1 else 0.0)

    def forward(self, request: Request, x: NDArray, kept: NDArray | None = None) -> tuple[NDArray, Saved]:
        return self.apply(x, kept, request.precision.result), (kept, x.dtype)

    def backward(self, request: Request, saved: Saved, gradient: NDArray) -> Gradients:
        return (self.apply(gradient, *saved),)

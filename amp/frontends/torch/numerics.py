"""A device's own numerics, reproduced on CPU tensors: operand rounding and saturation."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_DROPPED_BITS = {"tf32": 13, "hf32": 12}  # of fp32's 23 mantissa bits
_INT16_MAX = 32767.0


def is_finite(tensor: Tensor) -> bool:
    """One read-only pass: the extremes are inf or NaN if any value is."""
    values = tensor.detach()
    if values.is_sparse:
        values = values._values()
    return values.numel() == 0 or all(math.isfinite(extreme.item()) for extreme in torch.aminmax(values))


class Saturation:
    """The stores of one op on a device where overflow gives the largest value, and NaN gives 0."""

    def __init__(self) -> None:
        self.overflowed = False

    def _overflows(self, tensor: Tensor) -> bool:
        overflows = tensor.is_floating_point() and not is_finite(tensor)
        self.overflowed |= overflows
        return overflows

    def clamp_(self, tensor: Tensor) -> Tensor:
        """Change a fresh result behind the tape's back, so that backward reads what the device stored."""
        if self._overflows(tensor):
            tensor.data.nan_to_num_()
        return tensor

    def clamp(self, tensor: Tensor) -> Tensor:
        return tensor.nan_to_num() if self._overflows(tensor) else tensor


def round_operand(operand: Tensor, arithmetic: str | None, saturation: Saturation | None) -> Tensor:
    """The fp32 values that the device's matrix unit would multiply. Gradients pass straight through."""
    if arithmetic is None or operand.numel() == 0 or operand.layout is not torch.strided:
        return operand
    values = operand.detach()
    if arithmetic == "float16":
        values = values.half()
        values = (values if saturation is None else saturation.clamp_(values)).float()
    elif arithmetic == "int16":
        values = _quantised(values)
    else:
        values = _shortened(values, _DROPPED_BITS[arithmetic])
    if operand.requires_grad and torch.is_grad_enabled():
        connected = operand.clone()
        connected.detach().copy_(values)
        return connected
    return values


def _shortened(values: Tensor, dropped: int) -> Tensor:
    bits = values.view(torch.int32)
    # Just under half a unit, plus the last kept bit, carries exactly when nearest-even rounds up.
    nearest = (bits >> dropped).bitwise_and_(1).add_(bits).add_((1 << dropped - 1) - 1)
    nearest = nearest.bitwise_and_(-1 << dropped).view(torch.float32)
    return nearest if is_finite(values) else torch.where(values.isnan(), values, nearest)


def _quantised(values: Tensor) -> Tensor:
    """One scale for the tensor, from its largest finite magnitude; inf and NaN come through as they are."""
    finite = values if is_finite(values) else values.nan_to_num(0.0, 0.0, 0.0)
    largest = max(abs(extreme.item()) for extreme in torch.aminmax(finite))
    if largest == 0:
        return values
    # In fp64, as 32767 / largest can overflow fp32 and a product in fp32 can land on the wrong side of a tie.
    steps = values.double().mul_(_INT16_MAX / largest).round_()
    return steps.mul_(largest / _INT16_MAX).float()

"""A device's own numerics, reproduced on CPU tensors: operand rounding and saturation."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from amp.formats.records import FORMATS
from amp.formats.reference import round_to
from amp.frontends.torch import private
from amp.frontends.torch.tensors import CONVERSIONS, LOW
from amp.kernels import settings


def _stored_values(tensor: Tensor) -> Tensor:
    """The plain tensor that holds a sparse, nested or batched one's numbers, off the tape."""
    values: Tensor = private.whole_batch(tensor).data
    if values.is_sparse:
        return private.sparse_values(values)  # type: ignore[no-any-return]
    return values.values() if values.is_nested or values.layout is not torch.strided else values


def is_finite(tensor: Tensor) -> bool:
    """One read-only pass: the extremes are inf or NaN if any value is."""
    with private.without_function_transforms():
        values = _stored_values(tensor)
        return values.numel() == 0 or all(math.isfinite(extreme.item()) for extreme in torch.aminmax(values))


class Saturation(settings.Saturation):
    """The stores of one op on a device where overflow gives the largest value, and NaN gives 0."""

    def _overflows(self, tensor: Tensor) -> bool:
        overflows = tensor.is_floating_point() and not is_finite(tensor)
        self.happened |= overflows
        return overflows

    def clamp_(self, tensor: Tensor) -> Tensor:
        """Change a fresh result behind the tape's back, so that backward reads what the device stored."""
        if self._overflows(tensor):
            with private.without_function_transforms():
                _stored_values(tensor).nan_to_num_()
        return tensor

    def clamp(self, tensor: Tensor) -> Tensor:
        return self.clamp_(tensor.clone()) if self._overflows(tensor) else tensor


def cast(tensor: Tensor, dtype: torch.dtype, saturation: Saturation | None) -> Tensor:
    converted = CONVERSIONS[dtype](tensor)
    return (
        converted
        if saturation is None or dtype not in LOW or converted is tensor
        else saturation.clamp_(converted)
    )


def round_operand(operand: Tensor, arithmetic: str | None, saturation: Saturation | None) -> Tensor:
    """The fp32 values that the device's matrix unit would multiply. Gradients pass straight through."""
    if arithmetic is None or operand.numel() == 0:
        return operand
    format = FORMATS[arithmetic]
    result = operand.clone()
    with private.without_function_transforms():
        values = _stored_values(result)
        if values.numel():
            values.copy_(round_to(values.double(), format, torch))
        if saturation is not None and not format.steps:
            saturation.clamp_(values).clamp_(-format.largest, format.largest)
    return result

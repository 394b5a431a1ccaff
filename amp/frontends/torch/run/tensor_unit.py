"""A recipe's matrix unit in PyTorch's own ops: for accelerators, and for tensors that no kernel can read."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from amp.formats.recipes import BLOCK_SCALE_FORMAT, HADAMARD_SIGNS, TENSOR, Counts, Quantiser, Scale
from amp.formats.records import FORMATS, Format
from amp.formats.reference import on_grid, scale_of
from amp.frontends.torch.run.scaled_products import FLOAT8, ScaledMatrix, constant, native_product
from amp.frontends.torch.tensors import TORCH_FLOATS
from amp.primitives.matrix_unit import Factor
from amp.support.warnings import PerformanceWarning, warn_once

_SIGN = 128
# A native product's result against the emulated one. Hopper's accumulator and the rounding stay well under.
_MOST_DISAGREEMENT = 0.02
_problems: dict[Hashable, str | None] = {}  # by kind of native product: what is wrong with it here


@functools.cache
def _magnitudes(format: Format) -> tuple[float, ...]:
    """Return a format's finite values from 0 up."""
    candidates = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    return tuple(np.unique(on_grid(candidates[candidates <= format.largest], format)).tolist())


@functools.cache
def _byte_values(format: Format) -> tuple[float, ...]:
    """Return the value that each byte stands for, which is NaN beyond the format's largest."""
    positive = (*_magnitudes(format), *[math.nan] * (_SIGN - len(_magnitudes(format))))
    return *positive, *(-each for each in positive)


def _float8_of(quantiser: Quantiser, device: torch.device) -> torch.dtype | None:
    """Return PyTorch's 8-bit dtype for the elements, or None. Devices such as Apple's may have none."""
    is_usable = quantiser.saturates and device.type in ("cpu", "cuda")
    return FLOAT8.get(quantiser.element.name) if is_usable else None


def _group_shape(x: Tensor, quantiser: Quantiser) -> tuple[int, int]:
    """Return the rows and the columns of one scale group."""
    return quantiser.group.across or x.shape[0], quantiser.group.along or x.shape[1]


def _group_amaxes(x: Tensor, quantiser: Quantiser) -> Tensor:
    """Return the largest magnitude in each scale group."""
    height, width = _group_shape(x, quantiser)
    padded = F.pad(x.abs(), (0, -x.shape[1] % width, 0, -x.shape[0] % height))
    return padded.reshape(len(padded) // height, height, -1, width).amax((1, 3))


def _spread(of_groups: Tensor, x: Tensor, quantiser: Quantiser) -> Tensor:
    """Repeat one number for each scale group, so that it broadcasts against the values."""
    for axis, side in enumerate(_group_shape(x, quantiser)):
        if side > 1 and of_groups.shape[axis] > 1:
            of_groups = of_groups.repeat_interleave(side, axis).narrow(axis, 0, x.shape[axis])
    return of_groups


def _group_scales(x: Tensor, quantiser: Quantiser, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's multiplier before rounding, and the one by which its elements are read back."""
    amaxes = _group_amaxes(x, quantiser)
    if quantiser.scale is not Scale.TWO_LEVEL:
        scales = scale_of(amaxes, quantiser, torch)
        return scales, 1 / scales
    wanted = amaxes.clamp(min=quantiser.least_amax) * (tensor_scale * (1 / quantiser.element.largest))
    group_scales = on_grid(wanted, BLOCK_SCALE_FORMAT, torch).clamp(max=BLOCK_SCALE_FORMAT.largest)
    multipliers = (tensor_scale / group_scales).clamp(max=FORMATS["float32"].largest)
    return torch.where(group_scales == 0, 0.0, multipliers), group_scales


def _elements(scaled: Tensor, quantiser: Quantiser) -> Tensor:
    """Round scaled values to the element format: in PyTorch's 8-bit dtype if it has one, or else in fp32."""
    format = quantiser.element
    float8 = _float8_of(quantiser, scaled.device)
    if float8 is not None and not quantiser.stochastic:
        return scaled.clamp(-format.largest, format.largest).to(float8)
    chance = torch.rand_like(scaled) if quantiser.stochastic else None
    limit = format.largest * (1 if quantiser.saturates else 2)
    elements: Tensor = on_grid(scaled.clamp(-limit, limit), format, torch, chance)
    elements = torch.where(elements.abs() > format.largest, elements * math.inf, elements)
    return elements if float8 is None else elements.to(float8)


def _counts(x: Tensor, scaled: Tensor, elements: Tensor, format: Format) -> Counts:
    """Count the values, and those that quantising clipped or flushed to zero."""
    nearest = on_grid(scaled.abs().clamp(max=2 * format.largest), format, torch)
    clipped, flushed = (nearest > format.largest) & x.isfinite(), (elements.float() == 0) & (x != 0)
    return Counts(x.numel(), int(clipped.sum()), int(flushed.sum()))


def _to_bytes(elements: Tensor, format: Format) -> Tensor:
    """Return the elements as one byte each, as the kernels store them."""
    if elements.dtype in FLOAT8.values():
        return elements.view(torch.uint8)
    ranks = torch.bucketize(elements.abs().contiguous(), constant(_magnitudes(format), elements))
    return (torch.where(elements.isfinite(), ranks, _SIGN - 1) + _SIGN * elements.signbit()).to(torch.uint8)


def _from_bytes(codes: Tensor, quantiser: Quantiser) -> Tensor:
    """Return the elements that `_to_bytes` encoded."""
    if (float8 := _float8_of(quantiser, codes.device)) is not None:
        return codes.view(float8)
    return constant(_byte_values(quantiser.element), codes)[codes.int()]


def _on_device(number: Any, beside: Tensor) -> Tensor:
    """Return a number in fp32 on a tensor's device. Filling, unlike copying, does not wait for the device."""
    if isinstance(number, Tensor):
        return number.to(beside.device, torch.float32)
    with np.errstate(over="ignore"):
        rounded = np.float32(number).item()  # `full` refuses a number that overflows
    return torch.full((), rounded, dtype=torch.float32, device=beside.device)


def _tensor_factor(x: Factor) -> Tensor:
    """Return the number that undoes the scale of the whole tensor."""
    return 1 / _on_device(x.tensor_scale, x.values)


def widened_values(x: Factor) -> Tensor:
    """Return each element times its group's scale, in fp32."""
    values: Tensor = x.values.float()
    return (
        values if x.scales is None or x.quantiser is None else values * _spread(x.scales, values, x.quantiser)
    )


class TensorUnit(NamedTuple):
    """A matrix unit that gives the same elements and bytes as the kernels, so backward can take over.

    Only counting, delayed scaling and the first product of a kind wait for the device."""

    dtype: torch.dtype
    recipe_name: str
    counting: bool = False

    def cast(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def rotate(self, x: Tensor) -> Tensor:
        """Apply the random Hadamard transform to each run of values."""
        size = len(HADAMARD_SIGNS)
        signs = constant(tuple(sign / size**0.5 for sign in HADAMARD_SIGNS), x)
        runs: Tensor = x.float().reshape(-1, size) * signs
        for distance in (1, 2, 4, 8):
            first, second = runs.reshape(-1, 2, distance).unbind(1)
            runs = torch.stack([first + second, first - second], 1)
        return runs.reshape(x.shape).to(x.dtype if x.dtype is torch.bfloat16 else torch.float32)

    def amax(self, x: Tensor) -> Tensor:
        return x.abs().max().float()

    def quantise(self, x: Tensor, quantiser: Quantiser, amax: Any, to_keep: bool) -> Factor:
        """Return `x` as elements and scales. With `to_keep`, the elements are bytes for the tape."""
        x = x.float()
        scales = None
        tensor_scale = x.new_ones(()) if amax is None else scale_of(_on_device(amax, x), quantiser, torch)
        if quantiser.group == TENSOR:
            scaled = x * tensor_scale
        else:
            multipliers, scales = _group_scales(x, quantiser, tensor_scale)
            scaled = x * _spread(multipliers, x, quantiser)
        elements = _elements(scaled, quantiser)
        counts = _counts(x, scaled, elements, quantiser.element) if self.counting else None
        if to_keep:
            return Factor(_to_bytes(elements, quantiser.element), scales, tensor_scale, counts)
        return Factor(elements, scales, tensor_scale, counts, quantiser)

    def restore(self, kept: Factor, quantiser: Quantiser) -> Factor:
        """Return a factor that was kept as bytes, ready to multiply."""
        scales = None if kept.scales is None else kept.scales.float()
        return Factor(_from_bytes(kept.values, quantiser), scales, kept.tensor_scale, None, quantiser)

    def multiply(self, left: Factor, right: Factor, stored: Any, bias: Tensor | None = None) -> Tensor:
        """Return `left @ right.T + bias`, in the dtype `stored` if one is given."""
        bias = None if bias is None else self.cast(bias)
        out = self._natively(left, right, bias)
        out = self._emulated(left, right, bias) if out is None else out
        return out if stored is None else out.to(TORCH_FLOATS.get(stored, stored))

    def _emulated(self, left: Factor, right: Factor, bias: Tensor | None) -> Tensor:
        """Return the product computed in fp32 from the quantised values."""
        out = (widened_values(left) @ widened_values(right).T) * (
            _tensor_factor(left) * _tensor_factor(right)
        )
        return self.cast(out if bias is None else out + bias)

    def _natively(self, left: Factor, right: Factor, bias: Tensor | None) -> Tensor | None:
        """Return the product from the device's own low-bit kernel, or None if it has none that works.

        Layouts of scales differ between GPUs and releases, so each kind is first checked by emulating."""
        device = left.values.device
        if left.quantiser is None and right.quantiser is None:
            return F.linear(left.values, right.values, bias) if device.type != "cpu" else None
        factors = [
            ScaledMatrix(each.values, each.scales, _tensor_factor(each), each.quantiser)
            for each in (left, right)
            if each.quantiser is not None
        ]
        product = native_product(*factors) if len(factors) == 2 else None
        kind = device, left.quantiser, right.quantiser, self.dtype, bias is None
        sized = kind, left.values.shape, right.values.shape  # a refusal may be of these sizes alone
        problem = _problems.get(kind) or _problems.get(sized)
        if product is None:
            problem = "PyTorch has no product for it there"
        if product is not None and problem is None:
            try:
                out = product(factors[0], factors[1], bias, self.dtype)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError) as error:
                problem = _problems[sized] = f"PyTorch refused its product ({error!s:.120})"
            else:
                if kind in _problems or self._agrees(kind, out, self._emulated(left, right, bias)):
                    return out
                problem = _problems[kind]
        if product is not None or device.type not in ("cpu", "meta"):
            warn_once(
                f"{self.recipe_name} is emulated on {device.type}, with the recipe's rounding and none of "
                f"its speed: {problem}",
                PerformanceWarning,
                key=f"emulating {self.recipe_name}",
            )
        return None

    @staticmethod
    def _agrees(kind: Hashable, native: Tensor, emulated: Tensor) -> bool:
        """Return True unless the native product is wrong. Zeros or an overflow leave that to a later call."""
        if type(native) is not Tensor:  # it is being traced
            return True
        size = float(emulated.float().norm())
        if 0 < size < math.inf:
            agrees = float((native.float() - emulated).norm()) <= _MOST_DISAGREEMENT * size
            _problems[kind] = None if agrees else "PyTorch's product gave other values"
        return _problems.get(kind) is None

    def bias_gradient(self, gradient: Tensor, stored: Any) -> Tensor:
        return self.cast(gradient.sum(0, dtype=torch.float32)).to(TORCH_FLOATS.get(stored, stored))

"""Quantised factors on a GPU's own 8-bit and 4-bit products, in the layouts that PyTorch takes them in."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from amp.formats.recipes import ROW, TENSOR, Group, Quantiser, Scale
from amp.frontends.torch import private

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_ALIGNMENT = 16  # of the product's sizes, in bytes
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class ScaledMatrix(NamedTuple):
    """A matrix whose values are `elements` times their group's scale, times `factor`."""

    elements: Tensor
    scales: Tensor | None
    factor: Tensor
    quantiser: Quantiser


Product = Callable[[ScaledMatrix, ScaledMatrix, Tensor | None, torch.dtype], Tensor]


def capability_of(device: torch.device) -> tuple[int, int]:
    """Return the compute capability of an NVIDIA GPU, and zeros for all else: AMD's may have another E4M3."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return 0, 0
    return torch.cuda.get_device_capability(device)


@functools.cache
def _kept_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def constant(values: tuple[float, ...], beside: Tensor) -> Tensor:
    """Return the values in fp32 on a tensor's device. They are copied there once, since a copy waits."""
    if type(beside) is Tensor:
        return _kept_constant(values, beside.device)
    return torch.tensor(values, dtype=torch.float32, device=beside.device)  # a fake one serves only its trace


def _padded(x: Tensor, rows: int, columns: int) -> Tensor:
    """Return the matrix row-major, padded with zeros to multiples of these sizes."""
    if any(padding := (0, -x.shape[1] % columns, 0, -len(x) % rows)):
        x = F.pad(x.view(torch.uint8) if x.itemsize == 1 else x, padding).view(x.dtype)
    return x.contiguous()


def _finished(sums: Tensor, factor: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scale the fp32 sums, add the bias, and round to `dtype`."""
    out = sums * factor
    return (out if bias is None else out + bias).to(dtype)


def _by_tensors_or_rows(
    left: ScaledMatrix, right: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiply factors that have a scale for each tensor or each row.

    PyTorch takes two tensors' scales, or two rows' for a bf16 result. Any others are applied after the
    sum."""
    a = _padded(left.elements, 1, _ALIGNMENT)
    b = _padded(right.elements, 1, _ALIGNMENT).T
    a_scale = left.factor if left.scales is None else (left.scales * left.factor).contiguous()
    b_scale = right.factor if right.scales is None else (right.scales * right.factor).reshape(1, -1)
    if a_scale.ndim == b_scale.ndim and (not a_scale.ndim or dtype is torch.bfloat16):
        return private.scaled_mm(a, b, a_scale, b_scale, bias, dtype)
    one = a_scale.new_ones(())
    return _finished(private.scaled_mm(a, b, one, one, None, torch.float32), a_scale * b_scale, bias, dtype)


def _scales_by_128(x: ScaledMatrix, groups: int) -> Tensor:
    """Lay scales out for Hopper, with a multiple of `groups` in a row: by column for runs, else by row."""
    assert x.scales is not None
    scales = _padded(x.scales, 1, groups)
    return scales.T.contiguous().T if x.quantiser.group.across == 1 else scales


def _by_groups_of_128(
    left: ScaledMatrix, right: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Multiply factors whose scale groups are runs or squares of 128.

    cuBLAS wants the rows of squares' scales a multiple of 4 apart, and PyTorch wants no gap between them."""
    groups = 1 if left.quantiser.group.across == right.quantiser.group.across == 1 else 4
    a = _padded(left.elements, 1, 128 * groups)
    b = _padded(right.elements, 1, 128 * groups).T
    a_scales, b_scales = _scales_by_128(left, groups), _scales_by_128(right, groups)
    sums = private.scaled_mm(a, b, a_scales, b_scales.T, None, torch.float32)
    return _finished(sums, left.factor * right.factor, bias, dtype)


def _tiled_scales(x: ScaledMatrix, dtype: torch.dtype) -> Tensor:
    """Lay scales out for Blackwell: in tiles of 128 rows by 4, where rows 32 apart are neighbours."""
    assert x.scales is not None
    by_row = x.scales.repeat_interleave(x.quantiser.group.across, 0)[: len(x.elements)]
    raw = _padded(by_row.to(dtype).view(torch.uint8), 128, 4)
    tiles = raw.view(len(raw) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.flatten().view(dtype)


def _microscaled(left: ScaledMatrix, right: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiply MXFP8 factors, which have a power-of-two scale for each run of 32."""
    a = _padded(left.elements, 1, 32)
    b = _padded(right.elements, 1, 32).T
    a_scales, b_scales = (_tiled_scales(each, torch.float8_e8m0fnu) for each in (left, right))
    return private.scaled_mm(a, b, a_scales, b_scales, bias, dtype)


def _in_pairs(elements: Tensor) -> Tensor:
    """Pack two E2M1 values in a byte, the first in its low half. NaN has no code, but `factor` has it."""
    ranks = torch.bucketize(elements.abs().contiguous(), constant(_E2M1_MIDPOINTS, elements))
    codes = _padded((ranks + 8 * elements.signbit()).to(torch.uint8), 1, 2 * _ALIGNMENT)
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.float4_e2m1fn_x2)


def _in_four_bits(left: ScaledMatrix, right: ScaledMatrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Multiply NVFP4 factors."""
    a_scales, b_scales = (_tiled_scales(each, torch.float8_e4m3fn) for each in (left, right))
    a = _in_pairs(left.elements)
    b = _in_pairs(right.elements).T
    sums = private.scaled_mm(a, b, a_scales, b_scales, None, torch.float32)
    return _finished(sums, left.factor * right.factor, bias, dtype)


def native_product(left: ScaledMatrix, right: ScaledMatrix) -> Product | None:
    """Return the function that multiplies these factors on the device, or None if it has none."""
    capability = capability_of(left.elements.device)
    both = (left.quantiser, right.quantiser)
    if capability < (8, 9) or len(right.elements) % _ALIGNMENT:
        return None
    groups, rules = {each.group for each in both}, {each.scale for each in both}
    if rules == {Scale.TWO_LEVEL}:
        is_nvfp4 = all(each.element.name == "e2m1" and each.group.along == 16 for each in both)
        return _in_four_bits if is_nvfp4 and capability >= (10, 0) else None
    dtypes = {left.elements.dtype, right.elements.dtype}
    if not dtypes <= {*FLOAT8.values()} or FLOAT8["e4m3"] not in dtypes or Scale.TWO_LEVEL in rules:
        return None
    if groups <= {TENSOR, ROW}:
        return _by_tensors_or_rows
    if groups == {Group(1, 32)} and Scale.AMAX not in rules and capability >= (10, 0):
        return _microscaled
    if Group(1, 128) in groups and groups <= {Group(1, 128), Group(128, 128)} and capability[0] == 9:
        return _by_groups_of_128
    return None

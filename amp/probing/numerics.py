"""Measuring what holds for a whole device: its dtypes, its products' rounding, subnormals and overflow."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp.formats.records import FORMATS
from amp.formats.reference import round_to
from amp.frontends.torch import private
from amp.policy import devices
from amp.policy.profile_files import ARITHMETICS
from amp.probing.cases import CASES
from amp.probing.results import Identity, Rounding
from amp.support.messages import first_line

REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)  # by which backends say that they cannot
_SUM_NOISE = 5e-6  # of a convolution that sums in another basis. The nearest formats are 1e-5 apart and more


def identify(location: str | None) -> Identity:
    """Return the device that PyTorch calls so, or with None its accelerator or else the CPU."""
    at_hand = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.ones(1, device=location or at_hand or "cpu").add(1).device
        if device.type == "meta":
            raise RuntimeError("it holds no values")
    except (*REFUSALS, ImportError) as error:
        choices = f"cpu and {at_hand.type}" if at_hand else "only cpu"
        raise ValueError(
            f"PyTorch cannot run on {location!r} ({first_line(error, 120)}). This machine has "
            f"{choices}; a profile's name goes after --profile"
        ) from None
    name, mark = (device.type != "cpu" and devices.identify(str(device))) or ("this CPU", "")
    profile = devices.profile_of_location(str(device)).source
    return Identity(str(device), name, mark, profile, f"PyTorch {torch.__version__}", tuple(CASES))


def has_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device computes in the dtype by itself. An old CUDA card only emulates bf16."""
    if device.type == "cuda" and dtype is torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        return False
    try:
        return torch.ones(64, dtype=dtype, device=device).add(1).float().sum().item() == 128
    except REFUSALS:
        return False


def _through_product(kind: str, values: Tensor, device: torch.device) -> Tensor:
    """Return a square matrix times the identity, in a shape that a matrix unit takes."""
    if kind == "matmul":
        return (values.to(device) @ torch.eye(len(values), dtype=values.dtype).to(device)).cpu()
    filters = F.pad(torch.eye(64, dtype=values.dtype)[..., None, None], (1, 1, 1, 1))
    return (
        F.conv2d(values.view(-1, 64, 16, 16).to(device), filters.to(device), padding=1).cpu().view_as(values)
    )


def _rounded(values: Tensor, rounding: Rounding) -> Tensor:
    if rounding.mode == "exact":
        return values
    format = FORMATS[str(rounding.mode)]
    if rounding.toward_zero:
        return (values.view(torch.int32) & -(1 << 23 - format.mantissa_bits)).view(values.dtype)
    rounded: Tensor = round_to(values.double(), format, torch)
    return rounded.to(values.dtype)


def rounding_of(device: torch.device, dtype: torch.dtype, kind: str) -> Rounding:
    """Return the rounding that explains what the device makes of some operands, under its default settings.

    Small values tell fp16 from TF32, which has the same digits. None is a tie, since on one GPU cuDNN rounds
    those away from zero and cuBLAS to even."""
    generator = torch.Generator().manual_seed(0)
    usual = torch.exp2(-8 * torch.rand(512, 512, generator=generator)).to(dtype)
    candidates = [Rounding("exact"), Rounding("int16")]
    samples = [usual]
    if dtype is torch.float32:
        candidates += [Rounding(mode) for mode in ARITHMETICS]
        candidates += [Rounding(mode, toward_zero=True) for mode in ("tf32", "hf32", "bfloat16")]
        odd = (usual.view(torch.int32) | 1).view(dtype)
        samples = [odd, odd * 2.0**-14]
    results = [_through_product(kind, each, device).double() for each in samples]

    def distance(rounding: Rounding) -> float:
        pairs = zip(samples, results, strict=True)
        return max(float((found - _rounded(x, rounding)).norm() / x.double().norm()) for x, found in pairs)

    nearest = min(candidates, key=distance)
    allowed = _SUM_NOISE if dtype is torch.float32 else torch.finfo(dtype).eps / 32
    return nearest if distance(nearest) <= allowed else Rounding(None)


def flushes_subnormals(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether arithmetic gives zero where its result is subnormal."""
    least = torch.full((64,), torch.finfo(dtype).smallest_normal, dtype=dtype).to(device)
    return not (least * 0.25).cpu().view(torch.uint8).any()


def _overflowed(device: torch.device, dtype: torch.dtype) -> Tensor:
    largest = torch.full((64,), torch.finfo(dtype).max, dtype=dtype).to(device)
    return largest + largest


def overflow_of(device: torch.device, dtype: torch.dtype) -> str:
    return "saturate" if _overflowed(device, dtype).cpu().isfinite().all() else "inf_nan"


def finite_check_of(device: torch.device, dtype: torch.dtype) -> dict[str, bool] | None:
    """Return what PyTorch's fused check sees: inf or NaN from the host, and an overflow on the device."""

    def sees(values: Tensor) -> bool:
        found = torch.zeros(1, device=device)
        private.check_and_unscale_([values.to(device)], found, torch.ones(1, device=device))
        return bool(found)

    def planted(bad: Any) -> Tensor:
        return torch.ones(1000, dtype=dtype).index_fill(0, torch.tensor(777), bad)

    try:
        sees(planted(1))  # which clears a status register
        if sees(planted(1)):
            return None
        seen = {name: sees(planted(bad)) for name, bad in (("inf", math.inf), ("nan", math.nan))}
        return seen | {"overflow": sees(_overflowed(device, dtype))}
    except REFUSALS:
        return None

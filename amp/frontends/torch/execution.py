"""Planning how calls of one form run in the dtype that the policy chose.

A plan may depend only on what `shortcuts.form_of` records, since it is reused for every such call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import emulation
from amp.frontends.torch.calls import Call, Route, Slot, Steps, after
from amp.frontends.torch.norms import plan_norm
from amp.frontends.torch.numerics import Saturation
from amp.frontends.torch.shortcuts import Fit, fit_of
from amp.frontends.torch.tensors import CONVERSIONS, LOW

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
FILLS = frozenset({"where", "masked_fill", "clip", "index_put"})
_REFUSALS = ("Half", "BFloat16", "float or double")  # how PyTorch says that it has no 16-bit kernel


def plan(call: Call, dtype: torch.dtype, arithmetic: str | None, saturation: Saturation | None) -> Route:
    """`arithmetic` and `saturation` are None unless a device is being emulated."""
    op, function, cast = call.op, call.function, _conversion(dtype, saturation)
    steps = {slot: cast for slot, each in call.placed() if each.dtype not in (dtype, torch.float64)}
    if op.kind == "norm":
        return plan_norm(call, dtype, {slot: cast for slot in call.slots[:1] if slot in steps})
    if op.name in _ARITHMETIC:
        return _plan_arithmetic(call, dtype, steps)
    if op.name == "embedding" and steps and call.argument(6, "sparse"):
        # A cast cannot pass a sparse gradient back.
        return lambda *args, **kwargs: cast(function(*args, **kwargs))
    if op.name in FILLS and dtype in LOW:
        steps |= fills_in_range(call, dtype)
    elif op.name == "attention" and dtype in LOW:
        masks = [slot for slot, each in call.placed() if slot[0] in (3, "attn_mask") and each.dtype != dtype]
        steps |= dict.fromkeys(masks, functools.partial(_in_range, dtype))
    if arithmetic is None and (dtype not in LOW or not call.operands[0].is_cpu):
        return after(steps, function)
    if _is_emulated(call, dtype, arithmetic):
        return emulation.Recipe(call, dtype, arithmetic, saturation).route(steps)
    return after(steps, _native_or(function, emulation.plan_widened(call, dtype)))


def _native_or(function: Route, fallback: Route) -> Route:
    """On the CPU some ops refuse a 16-bit dtype, and some only for certain sizes."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if not any(words in str(error) for words in _REFUSALS):
                raise
        return fallback(*args, **kwargs)

    return run


def _is_emulated(call: Call, dtype: torch.dtype, arithmetic: str | None) -> bool:
    if call.op.kind is None or arithmetic is not None:
        return arithmetic is not None
    # Attention and RNNs always widen: they then draw the same dropout masks as in fp32.
    return call.op.name in ("attention", "rnn") or not emulation.cpu_multiplies(dtype)


def _conversion(dtype: torch.dtype, saturation: Saturation | None) -> Callable[[Tensor], Tensor]:
    convert = CONVERSIONS[dtype]
    if saturation is None or dtype not in LOW:
        return convert
    return lambda tensor: saturation.clamp_(convert(tensor))


def _plan_arithmetic(call: Call, dtype: torch.dtype, casts: Steps) -> Route:
    """These promote by themselves, and a 0-d value beside an array keeps its own precision."""
    if not casts and len(call.operands) == 2 and call.operands[0].dtype is call.operands[1].dtype:
        return call.function
    arrays = {slot: each for slot, each in call.placed() if each.ndim} or dict(call.placed())
    if dtype is torch.float32 and any(array.dtype is dtype for array in arrays.values()):
        return call.function
    widens = dtype in LOW and _rounds_a_scalar(call, len(arrays))
    steps = {slot: cast for slot, cast in casts.items() if slot in arrays}
    return after(steps, emulation.plan_widened(call, dtype) if widens else call.function)


def _rounds_a_scalar(call: Call, arrays: int) -> bool:
    """PyTorch's kernels may round a scalar to 16 bits first, which makes `h + 7e4` inf whatever `h` is."""
    if arrays < len(call.operands):
        return True
    if call.op.name in ("mul", "div") and call.slots[0] == (0, None):
        return False  # PyTorch keeps a Python number in fp32 when it multiplies or divides from the right
    scalars = (each for _, each in call.arguments() if isinstance(each, int | float))
    return call.operands[0].is_cpu and any(fit_of(each) is not Fit.EXACT for each in scalars)


def fills_in_range(call: Call, dtype: torch.dtype) -> Steps:
    """A finite fill such as -1e9 becomes the dtype's limit, so that a fully masked row stays free of NaN."""
    steps: dict[Slot, Callable[[Any], Any]] = {}
    for key, value in call.arguments()[2 if call.op.name == "index_put" else 0 :]:  # an index is no fill
        if isinstance(value, int | float) and fit_of(value) is Fit.TOO_LARGE:
            steps[key, None] = functools.partial(_number_in_range, torch.finfo(dtype).max)
        elif isinstance(value, Tensor) and not value.ndim and value.is_floating_point() and key != "out":
            steps[key, None] = functools.partial(_in_range, dtype)
    return steps


def _number_in_range(largest: float, value: float) -> float:
    return math.copysign(largest, value) if largest < abs(value) < math.inf else value


def _in_range(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    largest = torch.finfo(dtype).max
    wide = tensor if tensor.dtype is torch.float64 and tensor.is_cpu else tensor.float()
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype=dtype)

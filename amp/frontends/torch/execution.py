"""Running one call in the dtype that the policy chose."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from amp.frontends.torch import emulation
from amp.frontends.torch.calls import Call
from amp.frontends.torch.norms import run_norm
from amp.frontends.torch.numerics import Saturation
from amp.frontends.torch.shortcuts import Shortcut, as_it_is
from amp.frontends.torch.tensors import CONVERSIONS, LOW

_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
FILLS = frozenset({"where", "masked_fill", "clip", "index_put"})
_SPECIAL = FILLS | {"attention", "rnn", "embedding"}
_EXACT_INTEGERS = 256  # in both 16-bit formats


def execute(call: Call, dtype: torch.dtype, arithmetic: str | None, saturation: Saturation | None) -> Any:
    """`arithmetic` and `saturation` are None unless a device is being emulated."""
    op, operands = call.op, call.operands
    if op.kind == "norm":
        return run_norm(call, _cast(operands[0], dtype, saturation))
    if op.name in _ARITHMETIC:
        return _run_arithmetic(call, dtype, saturation)
    if op.name == "embedding" and call.argument(6, "sparse"):  # a cast cannot pass a sparse gradient back
        return _cast(call.run(operands), dtype, saturation)
    if op.name in FILLS and dtype in LOW:
        call = with_scalars_in_range(call, dtype)
        operands = call.operands
    elif op.name == "attention" and dtype in LOW:
        masks = [key in (3, "attn_mask") for key, _ in call.slots]
        operands = [
            _in_range(each, dtype) if mask else each for each, mask in zip(operands, masks, strict=True)
        ]
    for operand in operands:
        if operand.dtype is not dtype:
            operands = [_cast(each, dtype, saturation) for each in operands]
            break
    if arithmetic is None and (dtype not in LOW or not operands[0].is_cpu):
        return call.run(operands)
    if _is_emulated(call, dtype, arithmetic):
        return emulation.Recipe(call, dtype, arithmetic, saturation).run(operands)
    try:
        return call.run(operands)
    except RuntimeError as error:
        if not lacks_kernel(error):
            raise
    return emulation.run_widened(call, operands, dtype)


def lacks_kernel(error: RuntimeError) -> bool:
    """Whether PyTorch refused a 16-bit dtype. On the CPU some ops do, and some only for certain sizes."""
    return "Half" in str(error) or "BFloat16" in str(error)


def _is_emulated(call: Call, dtype: torch.dtype, arithmetic: str | None) -> bool:
    if call.op.kind is None or arithmetic is not None:
        return arithmetic is not None
    # Attention and RNNs always widen: they then draw the same dropout masks as in fp32.
    widens = dtype in LOW and call.operands[0].is_cpu
    return widens and (call.op.name in ("attention", "rnn") or not emulation.cpu_multiplies(dtype))


def shortcut_for(call: Call, dtype: torch.dtype, arithmetic: str | None) -> Shortcut | None:
    """What `execute` does with any call of this form, where that is no more than to cast and to run."""
    op, function, count = call.op, call.function, len(call.operands)
    as_given = all(operand.dtype is dtype for operand in call.operands)
    if op.name in _SPECIAL or op.name in ("batch_norm", "instance_norm"):
        return None
    if op.kind == "norm":
        return as_it_is(function) if as_given and dtype is torch.float32 else None
    if op.name in _ARITHMETIC:
        promotes = dtype is torch.float32 and any(each.dtype is dtype and each.ndim for each in call.operands)
        is_exact = dtype not in LOW or count == 2 or _keeps_factor_in_fp32(call)
        return as_it_is(function) if promotes or (as_given and is_exact) else None
    if not call.leads_with_operands or any(operand.dtype is torch.float64 for operand in call.operands):
        return None
    convert = CONVERSIONS[dtype]
    if _is_emulated(call, dtype, arithmetic):
        if any(isinstance(each, Tensor) for each in (*call.args[count:], *call.kwargs.values())):
            return None  # a recipe would keep it
        run = emulation.Recipe(call, dtype, arithmetic).run
        return lambda args, _: run([*map(convert, args[:count])])
    if as_given:
        return as_it_is(function)
    if len(call.args) == 1 and not call.kwargs:
        return lambda args, _: function(convert(args[0]))
    return lambda args, kwargs: function(*map(convert, args[:count]), *args[count:], **kwargs)


def _cast(tensor: Tensor, dtype: torch.dtype, saturation: Saturation | None) -> Tensor:
    if tensor.dtype is dtype or tensor.dtype is torch.float64:
        return tensor
    result = tensor.to(dtype=dtype)
    return saturation.clamp_(result) if saturation is not None and dtype in LOW else result


def _run_arithmetic(call: Call, dtype: torch.dtype, saturation: Saturation | None) -> Any:
    """These promote by themselves, and a 0-d value beside an array keeps its own precision."""
    operands = call.operands
    if len(operands) == 2 and operands[0].dtype is dtype and operands[1].dtype is dtype:
        return call.run(operands)
    arrays = [operand for operand in operands if operand.ndim] or operands
    if dtype is torch.float32 and any(array.dtype is dtype for array in arrays):
        return call.run(operands)
    if any(array.dtype is not dtype for array in arrays):
        operands = [
            _cast(each, dtype, saturation) if each.ndim or arrays is operands else each for each in operands
        ]
    if dtype in LOW and _rounds_a_scalar(call, len(arrays)):
        return emulation.run_widened(call, operands, dtype)
    return call.run(operands)


def _keeps_factor_in_fp32(call: Call) -> bool:
    """PyTorch does for a Python number that multiplies or divides a tensor from the right."""
    return call.op.name in ("mul", "div") and call.slots[0] == (0, None)


def _rounds_a_scalar(call: Call, arrays: int) -> bool:
    """PyTorch's kernels may round a scalar to 16 bits first, which makes `h + 7e4` inf whatever `h` is."""
    if arrays < len(call.operands):
        return True
    if _keeps_factor_in_fp32(call):
        return False
    scalars = (each for each in (*call.args, *call.kwargs.values()) if isinstance(each, int | float))
    return call.operands[0].is_cpu and any(abs(each) > _EXACT_INTEGERS or each % 1 for each in scalars)


def with_scalars_in_range(call: Call, dtype: torch.dtype) -> Call:
    """A finite fill such as -1e9 becomes the dtype's limit, so that a fully masked row stays free of NaN."""
    largest = torch.finfo(dtype).max

    def limited(value: Any) -> Any:
        if isinstance(value, int | float) and largest < abs(value) < math.inf:
            return math.copysign(largest, value)
        is_scalar = isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
        return _in_range(value, dtype) if is_scalar else value

    kept = 2 if call.op.name == "index_put" else 0  # an index is no fill
    args = [*call.args[:kept], *map(limited, call.args[kept:])]
    return Call(call.op, call.function, args, {key: limited(value) for key, value in call.kwargs.items()})


def _in_range(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    largest = torch.finfo(dtype).max
    wide = tensor if tensor.dtype is torch.float64 and tensor.is_cpu else tensor.float()
    return torch.where(wide.isinf(), wide, wide.clamp(-largest, largest)).to(dtype=dtype)

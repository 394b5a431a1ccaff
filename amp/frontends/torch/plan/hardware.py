"""Whose kernels are faster on this CPU. It is a rule, never a timing, so that results can be reproduced."""

from __future__ import annotations

import functools

import llvmlite.binding
import torch

_AMX = {torch.float16: "amx_fp16", torch.bfloat16: "amx_bf16"}


@functools.cache
def _has(capability: str) -> bool:
    """Return True if the CPU has these instructions. LLVM is asked, since PyTorch 2.9 cannot tell."""
    try:
        features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot read them on some Arm systems
        return False
    return any(features.get(capability.replace("_", joint)) for joint in ("", "-"))


def suits_our_kernels() -> bool:
    """They are tuned on x86-64 with AVX2 or more. Elsewhere PyTorch's BLAS is the safer choice."""
    return _has("avx2")


def pytorch_multiplies(dtype: torch.dtype) -> bool:
    """Whether PyTorch has matrix instructions for `dtype` here. Without them it falls to scalar loops."""
    has_instructions = _has(_AMX[dtype]) or (dtype is torch.bfloat16 and _has("avx512_bf16"))
    return has_instructions and bool(torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]


def pytorch_multiplies_faster(dtype: torch.dtype) -> bool:
    """amp has no AMX path, and uses AVX512-BF16 only on AMD's cores, which alone have SSE4a."""
    return pytorch_multiplies(dtype) and (_has(_AMX[dtype]) or not _has("sse4a"))

"""The bare matrix product of each library, and a loop of nothing but multiply-adds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import workloads
from numba import types
from numba.core import cgutils

from amp import kernels
from amp.kernels import settings
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.lanes import INT64
from amp.kernels.native.language import Floats, ir_function
from amp.kernels.native.tile import TILE, multiply_floats
from amp.support.dtypes import as_dtype

_SUMS = TILE.rows * TILE.columns // LANES


@ir_function(types.none)
def _multiply_in_registers(out: Any, steps: Any, paired: Any) -> None:
    builder = out.builder
    factor = out.load(INT64(_SUMS * LANES))
    sums = [cgutils.alloca_once_value(builder, out.load(INT64(i * LANES)).value) for i in range(_SUMS)]
    for pairs, multiply in enumerate([multiply_floats, *([TILE.pairs.multiply] if TILE.pairs else [])]):
        with (
            builder.if_then(builder.icmp_signed("==", paired, INT64(pairs))),
            cgutils.for_range(builder, steps),
        ):
            for slot in sums:
                builder.store(multiply(factor.wrap(builder.load(slot)), factor, factor).value, slot)
    for i, slot in enumerate(sums):
        out.store(INT64(i * LANES), factor.wrap(builder.load(slot)))


@kernel
def _multiply_add_peak(task: int, scratch: Floats, steps: int, paired: int) -> None:
    _multiply_in_registers(scratch, steps, paired)


def _peak(dtype: str, shape: tuple[int, ...]) -> Callable[[], Any]:
    """As many multiply-adds as the product has, on values that never leave the registers."""
    paired, tasks = dtype == "bfloat16" and TILE.pairs is not None, 8 * settings.get_num_threads()
    steps = math.prod(shape) // (tasks * _SUMS * LANES << paired)
    return lambda: _multiply_add_peak(tasks, (_SUMS + 1) * LANES, steps, paired)


def prepare(case: str, library: str, dtype: str, shape: tuple[int, ...]) -> Callable[[], Any]:
    """`case` has "N" for each operand that is row-major, and "T" for one that is column-major."""
    if library == "peak":
        return _peak(dtype, shape)
    pairs = zip(workloads.operands("gemm", shape), case, strict=True)
    a, b = (np.asfortranarray(x) if layout == "T" else x for x, layout in pairs)
    if library == "openblas":
        return lambda: a @ b
    if library == "amp":
        a, b = (x.astype(as_dtype(dtype)) for x in (a, b))
        return lambda: kernels.matmul(a, b, a.dtype)
    import torch

    left, right = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in (a, b))
    if library == "onednn" and dtype == "float32":  # which PyTorch would give to MKL
        return lambda: torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return lambda: left @ right

"""Reductions of views that are far larger than their memory."""

import tracemalloc

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, randn
from numpy.lib.stride_tricks import sliding_window_view

import amp
from amp import kernels
from amp.kernels import memory

ORACLES = {
    "sum": np.sum,
    "sum_of_squares": lambda x, *args, **kwargs: np.sum(x * x, *args, **kwargs),
    "max": np.max,
    "min": np.min,
    "peak": lambda x, *args, **kwargs: np.max(np.abs(x), *args, **kwargs),
}
VIEWS = {
    "broadcast": lambda dtype: np.broadcast_to(randn(5, 1, 7).astype(dtype), (5, 6, 7)),
    "broadcast twice": lambda dtype: np.broadcast_to(randn(12, 1).astype(dtype)[::2], (5, 6, 7)),
    "windows": lambda dtype: sliding_window_view(randn(3, 1400).astype(dtype), 500, 1),
    "reversed": lambda dtype: randn(3, 901, 500).astype(dtype)[:, ::-1],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", ORACLES)
@pytest.mark.parametrize("dtype", [BF16, FP32, FP64])
def test_a_view_is_reduced_like_its_copy(view, kind, dtype):
    x = VIEWS[view](dtype)
    exact = x.astype(FP64)
    for axes in [(0,), (1,), (2,), (0, 2), (0, 1, 2)]:
        found, expected = kernels.reduce(kind, x, axes), ORACLES[kind](exact, axes, keepdims=True)
        assert found.shape == expected.shape and found.flags.writeable
        assert (np.abs(found - expected) <= 1e-6 * ORACLES[kind](np.abs(exact), axes, keepdims=True)).all()


@pytest.mark.parametrize("name", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("windows", [False, True])
def test_a_huge_view_is_not_copied(name, dtype, axis, windows, monkeypatch):
    values, shape = np.full(8192 + 16383, 2.0**-14, dtype), (8192, 16384)
    x = sliding_window_view(values, 16384) if windows else np.broadcast_to(values[:16384], shape)
    reduction = getattr(amp, name)
    reduction(x[:128], axis)  # compiling allocates too
    monkeypatch.setattr(memory, "POOL", memory.BufferPool())  # tracemalloc does not see its pages
    tracemalloc.start()
    try:
        found = reduction(x, axis)
        peak = tracemalloc.get_traced_memory()[1] + memory.POOL.peak
    finally:
        tracemalloc.stop()
    count = x.size // found.size
    assert (found == 2.0**-14 * (count if name == "sum" else 1)).all()
    assert peak < x.nbytes / 16

import os
import subprocess
import sys

import ml_dtypes
import numpy as np

import amp
import amp.nn.functional as F

BF16 = np.dtype(ml_dtypes.bfloat16)
FP16, FP32, FP64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
PROFILES = ["cpu", "gpu-ampere", "gpu-volta", "xpu2", "xpu3", "npu-910", "npu-a2"]
WITH_BF16 = ["cpu", "gpu-ampere", "xpu3", "npu-a2"]
TARGETS = [(device, FP16) for device in PROFILES] + [(device, BF16) for device in WITH_BF16]
# The spacing of each format at 1.
EPS = {FP16: 2.0**-10, BF16: 2.0**-7, FP32: 2.0**-23, FP64: 2.0**-52}


def randn(*shape, seed=0, dtype=FP32):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(FP32).astype(dtype)


def assert_rounds_to(actual, exact, noise=1e-5):
    """`actual` is `exact` rounded once, give or take fp32 noise relative to the largest value."""
    exact = np.asarray(exact, FP64)
    assert actual.shape == exact.shape
    scale = max(1.0, np.abs(exact[np.isfinite(exact)]).max(initial=0))
    np.testing.assert_allclose(actual.astype(FP64), exact, rtol=EPS[actual.dtype] / 2, atol=noise * scale)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def run_python(code, *, check=True, timeout=240, **environment):
    here = os.path.dirname(__file__)
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([here, os.path.dirname(here)]), **environment}
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def small_model(dropout=0.0):
    nn = amp.nn
    return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 4))


def train_step(model, optimizer, scaler, step, rows=16, **casting):
    x = randn(rows, 8, seed=step)
    with amp.auto_cast(**casting):
        loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss.item()

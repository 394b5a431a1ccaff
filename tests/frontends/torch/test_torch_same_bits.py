"""Each primitive gives the same bits on both front ends, under every profile."""

import warnings

import numpy as np
import pytest
import torch
from cpus import ran_on_amp_kernels
from helpers import FP32, TARGETS, assert_same_bits, randn
from primitive_cases import CASES

import amp
from amp.formats.records import FORMATS
from amp.formats.reference import round_to
from amp.frontends.protocol import frontend_of

pytestmark = pytest.mark.usefixtures("amp_kernels")
LEFT_TO_PYTORCH_IN_FP32 = {"gelu", "silu", "max_pool2d", *(name for name in CASES if name.endswith("_norm"))}
FRONT_ENDS = [
    (frontend_of(amp.tensor(0.0)), amp.nn.functional),
    (frontend_of(torch.ones(())), torch.nn.functional),
]


def both_passes(frontend, functional, function, arrays, **settings):
    tensors = [frontend.from_numpy(array.copy(order="K")).requires_grad_() for array in arrays]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning), amp.auto_cast(**settings):
        result = function(functional, frontend.from_numpy, *tensors)
    result.backward(frontend.from_numpy(randn(*result.shape, seed=9, dtype=frontend.dtype(result))))
    return result, [frontend.to_numpy(each) for each in (result, *(tensor.grad for tensor in tensors))]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("device", "dtype"), TARGETS)
def test_values_and_gradients(name, device, dtype):
    function, shapes = CASES[name]
    for level, first, others in (
        ("O1", FP32, FP32),
        ("O1", dtype, FP32),
        ("O2", dtype, dtype),
        ("OD", dtype, FP32),
    ):
        if first is FP32 and name in LEFT_TO_PYTORCH_IN_FP32:
            continue
        arrays = [randn(*shape, seed=i, dtype=others if i else first) for i, shape in enumerate(shapes)]
        runs = [
            both_passes(*each, function, arrays, device=device, dtype=dtype, level=level)
            for each in FRONT_ENDS
        ]
        (_, ours), (result, theirs) = runs
        assert ran_on_amp_kernels(result)
        for left, right in zip(ours, theirs, strict=True):
            assert_same_bits(left, right)


@pytest.mark.parametrize("intruder", [0.5, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("size", [1e-38, 1.0, 1e30])
def test_int16_steps_come_from_the_largest_finite_value(size, intruder, either_kernels):
    x = np.append(randn(999) * size, intruder * size).astype(FP32)[:, None]
    step = np.abs(x[np.isfinite(x)]).max().astype(float) / 32767
    expected = (np.rint(x.astype(float) / step) * step).astype(FP32)
    for frontend, _ in FRONT_ENDS:
        with amp.auto_cast(device="xpu2", custom_black_list={"matmul"}):
            product = frontend.from_numpy(x) @ frontend.from_numpy(np.ones((1, 1), FP32))
        np.testing.assert_array_equal(frontend.to_numpy(product), expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "tf32", "hf32", "int16"])
def test_the_reference_rounding_is_that_of_the_kernels(name):
    every_exponent = np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)
    ties = every_exponent[:9000] >> 11 << 11
    x = np.concatenate([every_exponent, ties]).view(FP32)
    x = x[~np.isnan(x)]
    expected = round_to(x.astype(float), FORMATS[name]).astype(FP32)
    np.testing.assert_array_equal(
        round_to(torch.from_numpy(x).double(), FORMATS[name], torch).float(), expected
    )
    np.testing.assert_array_equal(
        amp.kernels.matmul(x[:, None], np.ones((1, 1), FP32), FP32, arithmetic=name)[:, 0], expected
    )
    if "float" in name:
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(x.astype(name).astype(FP32), expected)


def test_a_saturating_device_clamps_alike():
    function, shapes = CASES["linear"]
    arrays = [randn(*shape, seed=i) * 100 for i, shape in enumerate(shapes)]
    (_, ours), (result, theirs) = (
        both_passes(*each, function, arrays, device="npu-910") for each in FRONT_ENDS
    )
    assert ran_on_amp_kernels(result) and ours[0].max() == 65504
    for left, right in zip(ours, theirs, strict=True):
        assert_same_bits(left, right)

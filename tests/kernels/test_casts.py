"""Casts, bit for bit against NumPy and ml_dtypes."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, ROOT, run_python

import amp

both_formats = pytest.mark.parametrize("low", [FP16, BF16])


def every_value(low):
    return np.arange(2**16, dtype=np.uint16).view(low)


def assert_casts_like_numpy(values, dtype):
    with np.errstate(all="ignore"):
        actual, expected = amp.cast(values, dtype), values.astype(dtype)
        nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(actual), nan)
    bits = f"u{dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


@both_formats
def test_all_65536_values_widen_narrow_and_cross(low):
    assert_casts_like_numpy(every_value(low), FP32)
    assert_casts_like_numpy(every_value(low).astype(FP32), low)
    assert_casts_like_numpy(every_value(low), BF16 if low == FP16 else FP16)


@both_formats
def test_every_tie_and_its_neighbours(low):
    with np.errstate(all="ignore"):
        grid = every_value(low)[: 2**15].astype(FP64)
        grid = grid[np.isfinite(grid)]
        grid = np.append(grid, 2 * grid[-1] - grid[-2])  # the last tie is where overflow begins
    ties = ((grid[:-1] + grid[1:]) / 2).astype(FP32)
    for values in (ties, np.nextafter(ties, FP32.type(0)), np.nextafter(ties, FP32.type(np.inf))):
        assert_casts_like_numpy(np.concatenate([values, -values]), low)


@both_formats
def test_random_bits_subnormals_and_nan_payloads(low):
    bits = np.random.default_rng(0).integers(2**32, size=300_001, dtype=np.uint32)
    edges = np.array(
        [1, 0x7FFFFF, 0x7F7FFFFF, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x33000000, 0x33000001], np.uint32
    )
    assert_casts_like_numpy(np.concatenate([bits, edges, bits >> 9]).view(FP32), low)


@pytest.mark.parametrize(("low", "half_step"), [(FP16, 2.0**-11), (BF16, 2.0**-8)])
def test_float64_is_rounded_once(low, half_step):
    values = np.array([1 + half_step + 2.0**-30, 1 + half_step, 1 + 3 * half_step - 2.0**-40, -1e300, 1e-300])
    assert amp.cast(values, low).astype(FP64).tolist() == [
        1 + 2 * half_step,
        1,
        1 + 2 * half_step,
        -np.inf,
        0,
    ]


@both_formats
@pytest.mark.parametrize(
    "view", [np.s_[::-1], np.s_[1::3, ::2], np.s_[:0], np.s_[2, 3, ...], np.s_[:, None, 1:18]]
)
def test_strided_and_empty_arrays(low, view):
    values = np.random.default_rng(0).standard_normal((37, 41)).astype(FP32)
    assert_casts_like_numpy(values[view], low)
    assert_casts_like_numpy(values.T[view], low)


def test_unaligned_and_byte_swapped_arrays():
    packed = np.zeros(40, [("flag", "u1"), ("value", "f4")])
    packed["value"] = np.arange(40) / 7
    assert_casts_like_numpy(packed["value"], FP16)
    assert_casts_like_numpy(packed["value"].astype(">f4"), FP16)


def test_a_cpu_without_conversion_instructions_gets_the_same_bits():
    code = f"""
import sys
sys.path.append({str(ROOT / "tests" / "kernels")!r})
import test_casts as t
from amp.kernels.native import host
assert not (host.IS_X86 and host.CONVERTS_HALF)
for low in (t.FP16, t.BF16):
    t.test_all_65536_values_widen_narrow_and_cross(low)
    t.test_every_tie_and_its_neighbours(low)
    t.test_random_bits_subnormals_and_nan_payloads(low)
print("compared")
"""
    assert run_python(code, NUMBA_CPU_NAME="generic").stdout == "compared\n"

"""Each profile's matrix unit against NumPy in fp64, forward and backward."""

from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, FP16, FP32, FP64, PROFILES, assert_rounds_to, assert_same_bits, floats, randn

import amp
import amp.nn.functional as F


def with_mantissa(bits):
    def rounded(x):
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.rint(np.ldexp(fraction, bits + 1)), exponent - bits - 1)

    return rounded


def int16(x):
    step = np.abs(x).max() / 32767
    return np.rint(x / step) * step


ROUNDINGS = {
    "exact": lambda x: x,
    "fp16": lambda x: x.astype(FP16).astype(FP64),
    "tf32": with_mantissa(10),
    "hf32": with_mantissa(11),
    "bf16": with_mantissa(7),
    "int16": int16,
}
# For fp32 operands: matrix products, then convolutions.
UNITS = {
    "cpu": ("exact", "exact"),
    "gpu-ampere": ("exact", "tf32"),
    "gpu-volta": ("exact", "exact"),
    "xpu2": ("int16", "int16"),
    "xpu3": ("tf32", "tf32"),
    "npu-910": ("fp16", "fp16"),
    "npu-a2": ("exact", "hf32"),
    str(DATA / "format-3" / "profile.toml"): ("bf16", "bf16"),
}


def convolution_table():
    """Return a table with 1 where input i and tap k meet in output o, for 5 inputs and 3 taps."""
    i, k, o = np.ogrid[:5, :3, :3]
    return (i == k + o).astype(FP64)


# Each op as an einsum of its two operands and any constant tables.
OPS = {
    "matmul": (amp.matmul, ["bij", "bjk", "bik"], [(2, 5, 7), (2, 7, 3), (2, 5, 3)], []),
    "linear": (F.linear, ["ij", "kj", "ik"], [(5, 7), (3, 7), (5, 3)], []),
    "conv2d": (
        F.conv2d,
        ["nchw", "fckl", "nfop"],
        [(2, 2, 5, 5), (4, 2, 3, 3), (2, 4, 3, 3)],
        ["hko", "wlp"],
    ),
}


def oracle(op, arrays, rounding):
    """Return the result and both gradients: each is the product of the two other arrays."""
    _, labels, _, tables = OPS[op]
    rounded = [ROUNDINGS[rounding](array.astype(FP64)) for array in arrays]
    products = []
    for wanted, left, right in ((2, 0, 1), (0, 1, 2), (1, 0, 2)):
        equation = f"{','.join([labels[left], labels[right], *tables])}->{labels[wanted]}"
        products.append(
            np.einsum(equation, rounded[left], rounded[right], *[convolution_table()] * len(tables))
        )
    return products


def run(op, arrays, **casting):
    a, b = (amp.tensor(array, requires_grad=True) for array in arrays[:2])
    with amp.auto_cast(**casting):
        out = OPS[op][0](a, b)
    out.backward(arrays[2])  # after the block, which must not matter
    return [each.numpy() for each in (out, a.grad, b.grad)]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", UNITS, ids=lambda device: Path(device).stem)
def test_fp32_operands_are_rounded_as_the_device_does(device, op):
    arrays = [randn(*shape, seed=seed) for seed, shape in enumerate(OPS[op][2])]
    arrays[1] *= 2.0**-14  # among fp16's subnormals, where it differs from TF32
    unit = UNITS[device][op == "conv2d"]
    results = run(op, arrays, device=device, custom_black_list={op})
    assert {result.dtype for result in results} == {FP32}

    def errors(rounding):
        pairs = zip(results, oracle(op, arrays, rounding), strict=True)
        return [np.abs(result - exact).max() / np.abs(exact).max() for result, exact in pairs]

    assert [rounding for rounding in ROUNDINGS if max(errors(rounding)) < 1e-6] == [unit]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("device", PROFILES)
def test_fp16_products_are_rounded_once_and_quantised_only_on_xpu2(device, op):
    arrays = [randn(*shape, seed=seed, dtype=FP16) for seed, shape in enumerate(OPS[op][2])]
    for array in arrays:
        array.flat[0] = 201  # one outlier makes the int16 steps coarse
    expected = oracle(op, arrays, "int16" if device == "xpu2" else "exact")
    for result, exact in zip(run(op, arrays, device=device), expected, strict=True):
        assert result.dtype == FP16
        assert_rounds_to(result, exact, noise=1e-8)


@pytest.mark.parametrize("off", [{"enable": False}, {"level": "O0"}])
@pytest.mark.parametrize("device", ["xpu2", "xpu3", "npu-910"])
def test_a_plain_run_stays_exact(device, off):
    a, b = randn(4, 8) * 1e5, randn(8, 4)
    plain = amp.matmul(a, b)
    amp.set_device(device)
    assert_same_bits(amp.matmul(a, b), plain)
    with amp.auto_cast(), amp.auto_cast(**off):
        assert_same_bits(amp.matmul(a, b), plain)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("black", [True, False])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("device", ["xpu2", "xpu3"])
def test_rounding_never_hides_an_inf_or_nan(device, bad, black, op):
    for position in range(3):
        arrays = [randn(*shape) for shape in OPS[op][2]]
        arrays[position].flat[3] = bad
        results = run(op, arrays, device=device, custom_black_list=[op] * black)
        # Only the gradient of the bad operand itself is free of it.
        assert [bool(np.isfinite(result).all()) for result in results] == [
            i == (position + 1) % 3 for i in range(3)
        ]


def test_int16_takes_an_operand_of_zeros():
    with amp.auto_cast(device="xpu2"):
        assert amp.matmul(floats([0, 0]), floats([1], [2])).item() == 0

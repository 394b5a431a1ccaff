"""Elements and scales, against gfloat, en-dtypes, torchao and the slow rules."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from en_dtypes import hifloat8
from helpers import BF16, FP16, FP32, FP64, randn
from layer_runs import RECIPES, spread
from numpy.testing import assert_array_equal
from slow_recipes import ALL, E2M1, E4M3, E5M2, RULES, Rule, rotated

import amp
from amp import kernels
from amp.formats.recipes import ROW, Counts, Group, Quantiser, Scale
from amp.formats.records import ELEMENT_FORMATS
from amp.frontends.torch.run.tensor_unit import TensorUnit, widened_values
from amp.frontends.torch.tensors import from_numpy, to_numpy
from amp.primitives.matrix_unit import Factor, Kernels

EVERY_BF16 = np.arange(1 << 16, dtype=np.uint16).view(BF16)
FINITE = EVERY_BF16[np.isfinite(EVERY_BF16.astype(FP32))]
UNITS = ["kernels", "torch ops"]
DTYPES = {"e4m3": E4M3, "e5m2": E5M2, "e2m1": E2M1}


def quantised(unit_name, x, quantiser, through_bytes=False):
    """Return the quantised values in float64, and the counts."""
    is_torch = unit_name == "torch ops"
    unit = TensorUnit(torch.bfloat16, "", True) if is_torch else Kernels(BF16, lambda: 7, True)
    x = from_numpy(x) if is_torch else x
    made = unit.quantise(x, quantiser, unit.amax(x) if quantiser.reads_tensor_amax else None, through_bytes)
    assert not through_bytes or made.values.itemsize == 1
    factor = unit.restore(made, quantiser) if through_bytes else made
    values = widened_values(factor).numpy() if is_torch else factor.values
    return values.astype(FP64) / float(factor.tensor_scale), made.counts


def assert_same_bits(actual, expected):
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual), np.signbit(expected))


@pytest.mark.parametrize("through_bytes", [False, True])
@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e3m2", "e2m3", "e2m1"])
def test_every_bf16_value_rounds_as_in_gfloat(name, unit, through_bytes):
    info = getattr(gfloat.formats, f"format_info_ocp_{name}")
    expected = gfloat.round_ndarray(info, FINITE.astype(FP64), sat=True)
    quantiser = Quantiser(ELEMENT_FORMATS[name], scale=Scale.NONE)
    assert_same_bits(quantised(unit, FINITE[None], quantiser, through_bytes)[0][0], expected)
    assert_same_bits(amp.quantize(FINITE, name), expected)


@pytest.mark.parametrize("unit", UNITS)
def test_every_bf16_value_rounds_as_in_hifloat8(unit):
    quantiser = Quantiser(ELEMENT_FORMATS["hif8"], scale=Scale.NONE, saturates=False)
    with np.errstate(all="ignore"):
        expected = EVERY_BF16.astype(FP32).astype(hifloat8).astype(FP64)
        assert_array_equal(quantised(unit, EVERY_BF16[None], quantiser)[0][0], expected)
        kept = quantised(unit, EVERY_BF16[None], quantiser, through_bytes=True)[0][0]
    assert_array_equal(kept, np.where(np.isinf(expected), np.nan, expected))
    assert amp.quantize([40959.0, 40960.0, 2.0**-23, 0.99 * 2.0**-23], "hif8").tolist() == [
        2.0**15, np.inf, 2.0**-22, 0.0
    ]  # fmt: skip


def test_fp32_values_beside_a_tie_are_rounded_once():
    ties = np.array([17.0, 19.0, 2.0**-10, 3 * 2.0**-10], FP32)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, 99)])
    expected = gfloat.round_ndarray(gfloat.formats.format_info_ocp_e4m3, x.astype(FP64))
    assert_array_equal(amp.quantize(x, "e4m3"), expected)


def test_a_plain_cast_saturates_but_hides_no_inf():
    x = [1e9, -465.0, np.inf, -np.inf, np.nan, 1.0]
    assert_array_equal(amp.quantize(x, "e4m3"), [448, -448, np.nan, np.nan, np.nan, 1])


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_the_kept_bytes_are_the_formats_own(name):
    codes = kernels.quantise(FINITE[None], Quantiser(ELEMENT_FORMATS[name]), 1.0, to_bytes=True).values
    assert_same_bits(codes[0].view(DTYPES[name]).astype(FP32), amp.quantize(FINITE, name))


GROUPINGS = [
    ("e4m3", Group(0, 0), "amax"),
    ("e5m2", Group(0, 0), "power-of-two"),
    ("e4m3", Group(0, 0), "ocp-floor"),
    ("e4m3", ROW, "power-of-two"),
    ("e4m3", ROW, "amax"),
    ("e4m3", Group(1, 32), "power-of-two"),
    ("e2m1", Group(1, 32), "ocp-floor"),
    ("e4m3", Group(1, 128), "amax"),
    ("e4m3", Group(128, 128), "power-of-two"),
    ("e4m3", Group(16, 48), "power-of-two"),
    ("e2m1", Group(1, 16), "two-level"),
    ("e2m1", Group(16, 16), "two-level"),
]


def both(name, group, scale):
    slow = {"power-of-two": "ceil", "ocp-floor": "floor"}.get(scale, scale)
    rule = Rule(DTYPES[name], group.across or ALL, group.along or ALL, slow)
    return Quantiser(ELEMENT_FORMATS[name], group, Scale(scale)), rule


@pytest.mark.parametrize(("name", "group", "scale"), GROUPINGS)
def test_groups_follow_the_slow_rules_in_any_layout(name, group, scale):
    quantiser, rule = both(name, group, scale)
    for shape, dtype in [
        ((1, 1), FP32),
        ((1, 40), BF16),
        ((37, 1), FP16),
        ((21, 75), FP16),
        ((150, 300), BF16),
    ]:
        x = spread(*shape, dtype=dtype)
        expected = rule(x)
        for laid in (x, np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2]):
            for unit, through_bytes in [("kernels", False), ("kernels", True), ("torch ops", True)]:
                found = quantised(unit, laid, quantiser, through_bytes)[0]
                np.testing.assert_allclose(found, expected, rtol=2e-7 if scale == "amax" else 1e-15)


@pytest.mark.parametrize("group", [ROW, Group(1, 32), Group(128, 128)])
@pytest.mark.parametrize("shape", [(3, 40000), (530, 700)])
def test_a_matrix_of_many_tiles(group, shape):
    quantiser, x = both("e4m3", group, "power-of-two")[0], spread(*shape, dtype=BF16)
    expected, counts = quantised("torch ops", x, quantiser)
    for laid in (x, np.asfortranarray(x)):
        for through_bytes in (False, True):
            found = quantised("kernels", laid, quantiser, through_bytes)
            assert_array_equal(found[0], expected)
            assert found[1] == counts


@pytest.mark.parametrize("special", [0.0, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(("name", "group", "scale"), GROUPINGS)
def test_zero_inf_and_nan_blocks(name, group, scale, special):
    quantiser, rule = both(name, group, scale)
    x = spread(32, 160, dtype=BF16)
    x[:16, :128] = 0
    x[3, 5], x[17] = special, 0
    for matrix in (x, np.zeros_like(x)):
        expected = rule(matrix)
        assert np.isnan(expected).any() == (matrix is x and special != 0)
        for unit in UNITS:
            for laid, through_bytes in [(matrix, False), (np.asfortranarray(matrix), True)]:
                np.testing.assert_allclose(quantised(unit, laid, quantiser, through_bytes)[0], expected, 2e-7)


@pytest.mark.parametrize("size", [1e-44, 1e-37, 1e-20, 1e37])
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "hif8"])
def test_extreme_sizes_stay_finite(recipe, size):
    x = (randn(4, 64).astype(FP64) * size).astype(FP32)
    found = amp.quantize(x, recipe)
    assert np.isfinite(found).all()
    assert np.abs(found - x).max() <= np.abs(x).max() * (0.2 if size > 1 else 1)


@pytest.mark.parametrize("name", ["e4m3", "e2m1"])
@pytest.mark.parametrize(("scale", "mode"), [("power-of-two", "RCEIL"), ("ocp-floor", "FLOOR")])
def test_mx_blocks_are_torchaos(name, scale, mode):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    x, element = spread(64, 128, dtype=BF16), {"e4m3": torch.float8_e4m3fn, "e2m1": torch.float4_e2m1fn_x2}
    theirs = MXTensor.to_mx(from_numpy(x), element[name], 32, ScaleCalculationMode[mode])
    ours = quantised("kernels", x, both(name, Group(1, 32), scale)[0])[0]
    assert_array_equal(ours, to_numpy(theirs.dequantize(torch.float32)))


def test_nvfp4_blocks_are_torchaos():
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x = torch.from_numpy(randn(128, 128))
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    torch.testing.assert_close(amp.quantize(x, "nvfp4"), theirs.dequantize(torch.float32), rtol=3e-7, atol=0)


@pytest.mark.parametrize("unit", UNITS)
def test_stochastic_rounding_picks_a_neighbour_without_bias(unit):
    torch.manual_seed(0)
    values, below, above = [0.1, -0.75, 2.2, 5.5, 3.0, 7.5], [0, -1, 2, 4, 3, 6], [0.5, -0.5, 3, 6, 3, 6]
    quantiser = Quantiser(ELEMENT_FORMATS["e2m1"], scale=Scale.NONE, stochastic=True)
    found = quantised(unit, np.tile(np.array(values, FP32), (40000, 1)), quantiser)[0]
    assert ((found == below) | (found == above)).all()
    np.testing.assert_allclose(found.mean(0), np.minimum(values, 6), atol=0.02)
    assert abs(np.corrcoef(found[:, 0], found[:, 1])[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_the_rotation_is_the_signed_hadamard_matrix(dtype):
    x = np.round(randn(300, 48) * 16).astype(dtype)  # whole numbers, whose sums are exact in any order
    assert_array_equal(kernels.rotate(x), rotated(x))
    assert_array_equal(to_numpy(TensorUnit(torch.bfloat16, "").rotate(from_numpy(x))), rotated(x))


@pytest.mark.parametrize("unit", UNITS)
def test_clipped_and_flushed_values_are_counted(unit):
    x = np.array([[448, 460, -470, 1e9, 0, 2.0**-10, -(2.0**-11), 2.0**-9, 1]], FP32)
    assert quantised(unit, x, Quantiser(ELEMENT_FORMATS["e4m3"], scale=Scale.NONE))[1] == Counts(9, 2, 2)


def test_the_units_read_each_others_bytes():
    x = spread(32, 64, dtype=BF16)
    for name, group, scale in GROUPINGS:
        quantiser = both(name, group, scale)[0]
        kept = Kernels(BF16, int).quantise(x, quantiser, float(np.abs(x).max()), to_keep=True)
        arrays = [None if each is None else from_numpy(each) for each in kept[:2]]
        theirs = TensorUnit(torch.bfloat16, "").restore(Factor(*arrays), quantiser)
        assert_array_equal(widened_values(theirs), kernels.from_bytes(*kept[:2], quantiser).astype(FP32))


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantize_takes_any_axis_and_either_front_end(recipe):
    x = spread(6, 200).reshape(2, 3, 200)
    expected = RULES[recipe][0](x.reshape(6, 200)).reshape(x.shape).astype(FP32)
    assert_array_equal(amp.quantize(x, recipe), expected)
    assert_array_equal(amp.quantize(x.transpose(2, 0, 1), recipe, axis=0), expected.transpose(2, 0, 1))
    assert_array_equal(amp.quantize(amp.tensor(x), recipe.upper()), expected)
    assert torch.equal(amp.quantize(torch.from_numpy(x).requires_grad_(), recipe), torch.from_numpy(expected))


def test_quantize_takes_odd_input_and_refuses_bad_input():
    assert amp.quantize(np.zeros((0, 32)), "mxfp8").shape == (0, 32)
    assert amp.quantize(17.5, "e4m3") == 18
    assert amp.quantize([1, 17], "mxfp8").dtype == FP32
    with pytest.raises(ValueError, match="did you mean 'mxfp8'"):
        amp.quantize([1.0], "mxfp")
    with pytest.raises(np.exceptions.AxisError):
        amp.quantize([1.0], "mxfp8", axis=1)
    with pytest.raises(TypeError, match="real numbers"):
        amp.quantize(np.array([1j]), "mxfp8")

"""The way to a GPU's own products. Without one, a stand-in reads its operands as torchao lays them out."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, FP16, randn
from layer_runs import RECIPES, assert_same_sums, operands, relative_error, run
from slow_recipes import RULES, products
from torch._subclasses.fake_tensor import FakeTensorMode
from torchao.prototype.mx_formats import kernels as mx_kernels
from torchao.prototype.mx_formats.utils import from_blocked

import amp
from amp.frontends.torch import private
from amp.frontends.torch.run import scaled_products, tensor_unit
from amp.frontends.torch.tensors import from_numpy, to_numpy

pytestmark = pytest.mark.filterwarnings("error:.*is emulated")
ADA = {"fp8-tensorwise", "fp8-delayed", "fp8-rowwise"}
NATIVE = {(8, 0): set(), (8, 9): ADA, (9, 0): {*ADA, "fp8-blockwise"}, (10, 0): {*ADA, "mxfp8", "nvfp4"}}


def values_of(x, scales):
    """Return the fp32 values of a row-major, block-scaled operand."""
    is_fp4 = x.dtype is torch.float4_e2m1fn_x2
    x = mx_kernels.f4_unpacked_to_f32(mx_kernels.unpack_uint4(x.view(torch.uint8))) if is_fp4 else x.float()
    if scales.dtype is not torch.float32:
        length = 16 if is_fp4 else 32
        return x * from_blocked(scales, len(x), x.shape[1] // length).float().repeat_interleave(length, 1)
    if len(scales) == len(x):
        assert scales.stride(0) == 1
    else:
        assert scales.is_contiguous() and scales.shape[1] % 4 == 0  # as PyTorch and cuBLAS ask
        scales = scales.repeat_interleave(128, 0)[: len(x)]
    return x * scales.repeat_interleave(128, 1)


@pytest.fixture
def gpu(monkeypatch):
    """Return a function that fakes a GPU of a given capability, and returns the list of its products."""
    on_cpu, calls = private.scaled_mm, []

    def scaled_mm(a, b, a_scale, b_scale, bias, dtype):
        with FakeTensorMode():  # PyTorch's own checks of a CUDA call
            fakes = (
                torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cuda")
                for each in (a, b, a_scale, b_scale)
            )
            on_cpu(*fakes, None, dtype)
        calls.append(a.dtype)
        if a_scale.ndim == 0 or (a_scale.ndim == 2 and dtype is torch.bfloat16):
            return on_cpu(a, b, a_scale, b_scale, bias, dtype)
        out = values_of(a, a_scale) @ values_of(b.T, b_scale.t()).T
        return (out if bias is None else out + bias).to(dtype)

    def become(capability):
        monkeypatch.setattr(private, "scaled_mm", scaled_mm)
        monkeypatch.setattr(scaled_products, "capability_of", lambda device: capability)
        monkeypatch.setattr(tensor_unit, "_problems", {})
        return calls

    return become


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("capability", NATIVE, ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gpu_gets_the_products_that_it_has(recipe, capability, dtype, gpu):
    tokens = {"fp8-delayed": 40, "nvfp4": 144}.get(recipe, 160)
    arguments = "torch ops", recipe, *operands(tokens, 288, 160, dtype), randn(160)
    torch.manual_seed(0)
    emulated, calls = run(*arguments), gpu(capability)
    torch.manual_seed(0)
    assert_same_sums(run(*arguments), emulated, dtype)
    assert len(calls) == 3 * (recipe in NATIVE[capability])


@pytest.mark.parametrize("recipe", ["fp8-rowwise", "mxfp8", "nvfp4"])
def test_a_gpus_product_hides_no_inf(recipe, gpu):
    x, weight, gradient = operands(32, 32, 32)
    gpu((10, 0))
    run("torch ops", recipe, x, weight, gradient)
    gradient[3, 5] = np.inf
    assert [np.isfinite(each).all() for each in run("torch ops", recipe, x, weight, gradient)] == [1, 0, 0]


def refuse(*arguments):
    raise RuntimeError("Invalid scaling configuration")


def garble(a, b, *rest):
    return torch.ones(len(a), b.shape[1], dtype=rest[-1])


@pytest.mark.parametrize(("product", "cause"), [(refuse, "Invalid scaling"), (garble, "gave other values")])
def test_a_product_that_fails_is_emulated_with_a_warning(product, cause, gpu, monkeypatch):
    gpu((10, 0))
    monkeypatch.setattr(private, "scaled_mm", product)
    with pytest.warns(UserWarning, match=f"mxfp8 is emulated.*{cause}"):
        for _ in range(2):
            assert_same_sums(run("torch ops", "mxfp8", *operands()), products(RULES["mxfp8"], *operands()))


def test_a_refused_product_is_not_tried_again(gpu, monkeypatch):
    gpu((10, 0))
    tries = []
    monkeypatch.setattr(private, "scaled_mm", lambda *arguments: tries.append(1) or refuse())
    with warnings.catch_warnings(action="ignore"):
        run("torch ops", "mxfp8", *operands())
        first = len(tries)
        run("torch ops", "mxfp8", *operands())
    assert len(tries) == first > 0


def test_an_accelerator_says_what_it_emulates():
    with FakeTensorMode(), torch.no_grad():
        x, weight = torch.empty(32, 64, device="cuda"), torch.empty(32, 64, device="cuda")
        with amp.auto_cast(device="gpu-blackwell", recipe="nvfp4"), pytest.warns(match="emulated on cuda"):
            out = F.linear(x, weight)
        assert (out.dtype, out.device.type) == (torch.float16, "cuda")
        with amp.auto_cast(recipe="nvfp4"), pytest.raises(ValueError, match="gpu-ampere lacks the recipe"):
            F.linear(x, weight)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "nvfp4"])
def test_on_a_gpu(recipe):
    x, weight, gradient = operands()
    leaves = [from_numpy(each).cuda().requires_grad_() for each in (x, weight)]
    is_native = recipe in NATIVE.get(torch.cuda.get_device_capability(), ())
    with warnings.catch_warnings(), amp.auto_cast(dtype="bf16", device="cpu", recipe=recipe):
        warnings.filterwarnings("error" if is_native else "ignore", ".*is emulated")
        out = F.linear(*leaves)
        out.backward(from_numpy(gradient).cuda())
    expected = products(RULES[recipe], x, weight, gradient)
    for ours, exact in zip((out, *(leaf.grad for leaf in leaves)), expected, strict=True):
        assert relative_error(to_numpy(ours), exact) < 2.0**-8


@pytest.mark.parametrize("recipe", ["fp8-tensorwise", "mxfp8"])
def test_a_device_without_8_bit_dtypes_gets_the_same_values(recipe, monkeypatch):
    monkeypatch.setattr(tensor_unit, "FLOAT8", {})
    assert_same_sums(run("torch ops", recipe, *operands()), products(RULES[recipe], *operands()))

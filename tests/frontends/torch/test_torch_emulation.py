"""Emulated ops and device numerics, against fp64 and NumPy."""

import math
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cpus import cpu_with, ran_on_amp_kernels

import amp
from amp.frontends.events import observe

PRODUCTS = {
    "linear": (F.linear, [(2, 3, 8), (5, 8), (5,)]),
    "linear of a vector": (F.linear, [(8,), (5, 8), (5,)]),
    "linear by keyword": (lambda x, w, b: F.linear(bias=b, weight=w, input=x), [(3, 8), (5, 8), (5,)]),
    "broadcast matmul": (torch.matmul, [(2, 1, 3, 8), (4, 8, 5)]),
    "matmul by a matrix": (torch.matmul, [(2, 3, 8), (8, 5)]),
    "matmul by a vector": (torch.matmul, [(3, 8), (8,)]),
    "addmm": (torch.addmm, [(5,), (3, 8), (8, 5)]),
    "scaled baddbmm": (lambda *xs: torch.baddbmm(*xs, beta=0.5, alpha=2), [(2, 3, 5), (2, 3, 8), (2, 8, 5)]),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 8), (2, 5, 8)]),
    "conv1d": (lambda *xs: F.conv1d(*xs, dilation=2), [(2, 4, 9), (6, 4, 3), (6,)]),
    "conv2d": (lambda *xs: F.conv2d(*xs, 2, (1, 0), 1, 2), [(2, 4, 7, 7), (6, 2, 3, 3), (6,)]),
    "same conv2d": (lambda *xs: F.conv2d(*xs, padding="same"), [(4, 7, 7), (6, 4, 3, 3)]),
    "conv_transpose": (F.conv_transpose2d, [(2, 4, 5, 5), (4, 3, 3, 3), (3,)]),
    "attention": (lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True), [(2, 2, 6, 8)] * 3),
    "masked attention": (F.scaled_dot_product_attention, [(2, 2, 6, 8)] * 3 + [(6, 6)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), [(3000, 8), (8,), (8,)]),
}
NO_PRIMITIVE = {"scaled baddbmm", "einsum", "same conv2d"}  # whose image has no batch axis


def assert_rounded_once(got, exact, dtype):
    """Assert that the error is half a unit in the last place, plus that of summing in fp32."""
    half_unit = torch.finfo(dtype).eps / 2
    torch.testing.assert_close(got.double(), exact, rtol=half_unit, atol=1e-5 * exact.abs().max().item())


@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_gradients_are_rounded_once(name, dtype, frozen, either_kernels):
    function, shapes = PRODUCTS[name]
    inputs = [torch.randn(shape).to(dtype).requires_grad_(at != frozen) for at, shape in enumerate(shapes)]
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    with amp.auto_cast(dtype=dtype):
        result = function(*inputs)
    exact, seed = function(*exact_inputs), torch.randn(result.shape).to(dtype)
    assert result.dtype == dtype
    assert ran_on_amp_kernels(result) == (either_kernels == "amp" and name not in NO_PRIMITIVE)
    assert_rounded_once(result, exact, dtype)
    result.mul_(1).backward(seed)  # the result may be changed in place, as any other
    exact.backward(seed.double())
    for ours, theirs in zip(inputs, exact_inputs, strict=True):
        if ours.requires_grad:
            assert_rounded_once(ours.grad, theirs.grad, dtype)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_tape_holds_only_16_bit_values(name, amp_kernels):
    function, shapes = PRODUCTS[name]
    inputs, saved = [torch.randn(shape).half().requires_grad_() for shape in shapes], []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), amp.auto_cast():
        function(*inputs)
    if name == "layer_norm":  # each row's mean and deviation
        assert saved.pop().shape == (3000, 2)
    assert {each.dtype for each in saved if each.numel()} == {torch.float16}


@pytest.mark.parametrize(
    ("capabilities", "node"),
    [
        ({"avx2", "avx512_bf16", "amx_bf16"}, "MmBackward0"),
        ({"avx2", "avx512_bf16"}, "MmBackward0"),
        ({"avx2", "avx512_bf16", "sse4a"}, "PrimitivesBackward"),
        ({"avx2"}, "PrimitivesBackward"),
        (set(), "EmulatedBackward"),
    ],
)
def test_the_cpu_decides_whose_kernel_multiplies(capabilities, node):
    x = torch.randn(4, 4, requires_grad=True)
    with cpu_with(*capabilities), amp.auto_cast(dtype="bfloat16"):
        assert (x @ x).grad_fn.name() == node


@pytest.mark.parametrize("device", ["cpu", "xpu2"])
@pytest.mark.parametrize("product", [torch.matmul, lambda a, b: torch.einsum("ij,jk", a, b)])
def test_second_derivatives_and_function_transforms(product, device):
    x = torch.full((1, 1), 2.0, requires_grad=True)
    with amp.auto_cast(device=device):
        cube = product(product(x, x), x).sum()
        assert torch.func.grad(lambda y: product(y, y).sum())(x).item() == 4
    (slope,) = torch.autograd.grad(cube, x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (12, 12)


def keep_bits(values, bits):
    mantissa, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(mantissa * 2 ** (bits + 1)), exponent - bits - 1)


def int16(values):
    largest = float(np.abs(values).max())
    return np.rint(values.astype(np.float64) * 32767 / largest) / 32767 * largest


@pytest.mark.parametrize(
    ("device", "oracle"),
    [
        ("gpu", lambda values: keep_bits(values, 10)),
        ("npu", lambda values: keep_bits(values, 11)),
        ("npu-910", lambda values: values.astype(np.float16)),
        ("xpu2", int16),
        ("cpu", lambda values: values),
    ],
)
def test_fp32_operands_are_rounded_as_the_device_does(device, oracle, either_kernels):
    ties = 1 + torch.arange(16) * 2.0**-12
    x = torch.cat([torch.randn(1000), ties, -ties]).reshape(1, 1, -1).requires_grad_()
    seed = torch.randn(x.shape)
    with amp.auto_cast(device=device, custom_black_list={"conv1d"}):
        y = F.conv1d(x, torch.ones(1, 1, 1))
    assert ran_on_amp_kernels(y) == (either_kernels == "amp" and device != "cpu")  # which rounds nothing
    y.backward(seed)
    np.testing.assert_array_equal(y.detach(), oracle(x.detach().numpy()).astype(np.float32))
    np.testing.assert_array_equal(x.grad, oracle(seed.numpy()).astype(np.float32))
    with amp.auto_cast(device=device, level="O0"):
        assert torch.equal(F.conv1d(x, torch.ones(1, 1, 1)), x)


@pytest.mark.parametrize("device", ["xpu2", "xpu3"])
def test_operand_rounding_hides_no_inf_or_nan(device):
    x = torch.tensor([[math.inf], [math.nan], [-2.0]])
    with amp.auto_cast(device=device, custom_black_list={"matmul"}):
        torch.testing.assert_close(x @ torch.ones(1, 1), x, equal_nan=True)


def test_saturation_clamps_results_and_leaves_masks_alone():
    x = torch.tensor([12.0, -1.0]).half()
    with warnings.catch_warnings(action="error"), amp.auto_cast(device="npu-910"):
        assert x.masked_fill(x < 0, -math.inf).view(1, 2).softmax(-1).tolist() == [[1, 0]]
    assert amp.check_finite(x, device="npu-910")
    with pytest.warns(RuntimeWarning), amp.auto_cast(device="npu-910", custom_white_list={"exp"}):
        assert x.exp()[0] == 65504 and x.sqrt()[1] == 0
        assert torch.tensor([-1e6]).half().item() == x.clone().mul_(-1e4)[0].item() == -65504


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x @ x.mT, 0.5),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_dropout_draws_the_masks_of_fp32_in_both_passes(function, dtype):
    x, runs = torch.randn(2, 2, 8, 8, requires_grad=True), []
    for enable in (False, True):
        torch.manual_seed(1)
        with amp.auto_cast(enable, dtype=dtype):
            y = function(x).float()
        runs.append((y, torch.autograd.grad(y.sum(), x)[0], torch.rand(1)))
    for exact, low in zip(*runs, strict=True):
        assert (exact - low).norm() <= 2 * torch.finfo(getattr(torch, dtype)).eps * exact.norm()


@pytest.mark.parametrize("device", ["cpu", "xpu2", "xpu3"])
@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
def test_a_remembered_plan_gives_the_bits_of_the_full_dispatcher(level, device):
    """An observer makes every call go through the dispatcher."""
    others = [(torch.exp, [(4,)]), (torch.add, [(4,), (4,)]), (torch.cdist, [(3, 4), (3, 4)])]
    others += [(lambda x: x * 0.1 + 0.1, [(4,)]), (lambda x, y: x.half() / y, [(4,), ()])]
    others += [
        (lambda x, w, stride=stride: F.conv1d(x, w, None, stride), [(1, 2, 9), (2, 2, 3)])
        for stride in (1, 2)
    ]
    for function, shapes in [*PRODUCTS.values(), *others]:
        for dtype in (torch.float32, torch.float16):
            inputs, runs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes], []
            for watch in (nullcontext(), nullcontext(), observe(lambda event: None)):
                with watch, amp.auto_cast(level=level, device=device):
                    result = function(*inputs)
                runs.append([result, *torch.autograd.grad(result.sum(), inputs)])
            torch.testing.assert_close(runs[:2], [runs[2]] * 2, rtol=0, atol=0)

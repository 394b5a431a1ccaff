"""Paddle's ops on 16-bit CPU tensors, against Paddle's own fp32 kernels on the same values."""

import contextlib
import warnings

import numpy as np
import pytest
from adapters import ADAPTERS
from helpers import BF16, FP16, FP32, assert_same_bits, randn, run_python

import amp

paddle = pytest.importorskip("paddle")
F = paddle.nn.functional
end = ADAPTERS["paddle"]()
pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always")

ROWS, MASK = paddle.to_tensor([2, 0, 2]), paddle.to_tensor(randn(4, 6) > 0)


def written(x, index, value):
    x = x * 1
    x[index] = value
    return x


def into(x, y):
    out = paddle.empty_like(x)
    result = paddle.matmul(x[:, :4], y, out=out)
    assert out.tolist() == result.tolist()
    return result


def images(x):
    return x.reshape([1, 2, 3, 4])


# Each takes two matrices of 4 by 6.
CALLS = {
    **{
        name: lambda x, y, name=name: getattr(F, name)(x)
        for name in ("relu", "relu6", "gelu", "silu", "hardswish", "softmax", "log_softmax", "normalize")
    },
    **{
        name: lambda x, y, name=name: getattr(paddle, name)(x)
        for name in ("exp", "mean", "sum", "max", "cumsum", "std", "tril", "clone", "flatten", "logsumexp")
    },
    "operators": lambda x, y: (2 - x) * y / 3 + (-x) ** 2,
    "keywords": lambda x, y: paddle.matmul(x=x, y=y, transpose_y=True),
    "PyTorch's keywords": lambda x, y: paddle.matmul(input=x, other=y.T),
    "out": into,
    "transposed left": lambda x, y: paddle.matmul(x, y, True),
    "vectors": lambda x, y: x[0] @ y[1] + x @ y[0],
    "bmm": lambda x, y: paddle.bmm(x.reshape([2, 2, 6]), y.reshape([2, 6, 2])),
    "addmm": lambda x, y: paddle.addmm(x[:, :4], x, y.T),
    "einsum": lambda x, y: paddle.einsum("ij,kj->ik", x, y),
    "linear": lambda x, y: F.linear(x, y.T, y[0, :4]),
    "empty": lambda x, y: paddle.concat([x[:0] @ y.T, x[:, :4] * 2]),
    "attention": lambda x, y: F.scaled_dot_product_attention(*map(images, (x, y, x)), is_causal=True),
    "concat": lambda x, y: paddle.concat([x, y], 1),
    "stack": lambda x, y: paddle.stack([x, y]),
    "split": lambda x, y: paddle.split(x, 3, 1)[1] * paddle.chunk(y, 3, 1)[0],
    "unbind": lambda x, y: x.unbind(0)[2],
    "views": lambda x, y: x.T.unsqueeze(0).squeeze(0)[1::2, ::-1].contiguous().view([-1]),
    "expand": lambda x, y: x[:1].expand([3, 6]) + y[:1].tile([3, 1]),
    "rows": lambda x, y: x[ROWS] + y[ROWS, 1:2],
    "pairs": lambda x, y: x[ROWS, ROWS],
    "mask": lambda x, y: x[MASK],
    "write rows": lambda x, y: written(x, ROWS[:2], y[:2]),
    "write a slice": lambda x, y: written(x, np.s_[1:, 2], y[0, :3]),
    "write a mask": lambda x, y: written(x, MASK, 0.5),
    "in place": lambda x, y: F.relu_((x * 2).add_(y).reshape_([6, 4])),
    "where": lambda x, y: paddle.where(x > y, x, y.masked_fill(MASK, -2.0)),
    "gather": lambda x, y: paddle.gather(x, ROWS) + F.embedding(ROWS, y),
    "topk": lambda x, y: x.topk(2)[0] * y.argmax(1, keepdim=True).astype(x.dtype),
    "named dtype": lambda x, y: x.sum(0, dtype=x.dtype) + paddle.full_like(y, 3) + paddle.ones([6], x.dtype),
    "layer_norm": lambda x, y: F.layer_norm(x, 6, y[0], y[1]),
    "batch_norm": lambda x, y: F.batch_norm(x, *paddle.ones([2, 6]).unbind(), y[0], y[1], training=True),
    "group_norm": lambda x, y: F.group_norm(images(x), 2, weight=y[0, :2], bias=y[1, :2]),
    "pools": lambda x, y: F.max_pool2d(images(x), 2) + F.adaptive_avg_pool2d(images(y), 1),
    "interpolate": lambda x, y: F.interpolate(images(x), scale_factor=2, mode="bilinear"),
    "conv3d": lambda x, y: F.conv3d(images(x)[None], y.reshape([3, 1, 2, 2, 2])),
    "cross_entropy": lambda x, y: F.cross_entropy(x[:3], ROWS) + F.mse_loss(x, y),
    "solve": lambda x, y: paddle.linalg.solve(x[:, :4] / 8 + paddle.eye(4, dtype=x.dtype), y),
}


def result_and_gradients(call, *arrays, block=None):
    operands = [end.tensor(each).requires_grad_() for each in arrays]
    with block or contextlib.nullcontext():
        result = call(*operands)
    result.backward(end.tensor(np.asarray(randn(*result.shape, seed=5)).astype(BF16)).astype(result.dtype))
    return [end.numpy(each) for each in (result, *(x.grad for x in operands if x.grad is not None))]


def assert_near(found, expected, dtype, roundings=4):
    eps = 2.0**-8 if dtype == BF16 else 2.0**-11
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        assert np.linalg.norm(ours.astype(FP32) - exact) <= roundings * eps * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_an_op_works_on_16_bits_after_a_block(name, dtype):
    arrays = [randn(4, 6, seed=seed).astype(dtype) for seed in (0, 1)]
    found = result_and_gradients(CALLS[name], *arrays)
    assert {each.dtype for each in found} == {dtype}
    assert_near(found, result_and_gradients(CALLS[name], *(x.astype(FP32) for x in arrays)), dtype)


@pytest.mark.parametrize("device", ["xpu2", "npu-910"])
@pytest.mark.parametrize("name", CALLS)
def test_an_op_is_previewed_and_reported(name, device):
    arrays, events = [randn(4, 6, seed=seed).astype(FP16).astype(FP32) for seed in (0, 1)], []
    block = amp.auto_cast(device=device, level="O2", use_promote=False)
    with amp.observe(events.append):
        found = result_and_gradients(CALLS[name], *arrays, block=block)
    assert_near(found, result_and_gradients(CALLS[name], *arrays), FP16)
    backward = [each.call for each in events if each.phase == "backward"]
    assert len(set(backward)) == len(backward)
    assert set(backward) <= {each.call for each in events if each.phase == "forward"}


@pytest.mark.parametrize(
    ("function", "weight", "settings"),
    [
        ("conv2d", (6, 4, 3, 2), {"stride": 2, "padding": [1, 0, 2, 1], "dilation": (1, 2)}),
        ("conv2d", (6, 2, 2, 3), {"stride": (2, 3), "padding": "SAME", "groups": 2}),
        ("conv2d", (8, 1, 3, 3), {"padding": "VALID", "groups": 4, "dilation": 2}),
        ("conv2d", (4, 1, 3, 3), {"padding": 1, "groups": 4, "data_format": "NHWC"}),
        ("conv2d", (6, 4, 3, 3), {"padding": 1, "stride": 2, "data_format": "NHWC"}),
        ("conv1d", (6, 4, 3), {"padding": 2, "stride": 2}),
        ("conv2d_transpose", (4, 3, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ("conv2d_transpose", (4, 3, 3, 3), {"stride": 3, "output_padding": 2, "data_format": "NHWC"}),
        ("conv2d_transpose", (4, 1, 3, 2), {"stride": 2, "groups": 4, "output_size": [16, 17]}),
        ("conv2d_transpose", (4, 3, 3, 3), {"stride": 2, "padding": "SAME"}),
    ],
    ids=str,
)
def test_convolutions_take_each_of_paddles_settings(function, weight, settings):
    x = randn(2, 4, 7, 8)[:, :, 0] if function == "conv1d" else randn(2, 4, 7, 8)
    x = x.transpose(0, 2, 3, 1) if settings.get("data_format") else x
    arrays = [each.astype(FP16).astype(FP32) for each in (x, randn(*weight, seed=1))]

    def call(*operands):
        return getattr(F, function)(*operands, **settings)

    found = result_and_gradients(call, *arrays, block=amp.auto_cast())
    assert found[0].dtype == FP16
    assert_near(found, result_and_gradients(call, *arrays), FP16, roundings=1)


@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu2", "npu-910"])
@pytest.mark.parametrize("recipe", [None, "fp8-tensorwise"])
def test_products_have_the_same_bits_on_every_front_end(device, recipe):
    if recipe and device != "cpu":
        device, recipe = "gpu-hopper", recipe if device == "gpu" else None
    arrays = randn(4, 3, 6, 6), randn(8, 3, 3, 3, seed=1), randn(128, 32, seed=2) / 8, randn(16, 32, seed=3)

    def run(end):
        x, filters, first, second = operands = [end.tensor(each).requires_grad_() for each in arrays]
        with amp.auto_cast(device=device, recipe=recipe, custom_black_list=["conv2d"] * (device == "xpu2")):
            rows = end.functional.conv2d(x, filters).reshape([4, 128])
            result = end.functional.linear(end.tensor(randn(16, 4, seed=4)) @ rows @ first, second)
        result.backward(end.tensor(randn(16, 16, seed=5).astype(FP16)))
        return [end.numpy(each) for each in (result, *(x.grad for x in operands))]

    with warnings.catch_warnings(action="ignore"), amp_kernels_for_pytorch():
        ours, *others = (run(ADAPTERS[name]()) for name in ("paddle", "numpy", "torch"))
    for other in others:
        for found, expected in zip(ours, other, strict=True):
            assert_same_bits(found, expected)


def amp_kernels_for_pytorch():
    pytest.importorskip("torch")
    from cpus import whose_kernels

    return whose_kernels("amp")


@pytest.mark.parametrize(
    "narrow",
    [
        lambda x: x.astype("float16"),
        lambda x: x.half(),
        lambda x: x.to(paddle.float16),
        lambda x: paddle.cast(x, paddle.base.core.VarDesc.VarType.FP16),
        lambda x: paddle.cast_(x, "float16"),
        lambda x: paddle.full([1], x.item(), "float16"),
        lambda x: paddle.full_like(x, x.item(), "float16"),
        lambda x: x.sum(dtype="float16"),
    ],
)
def test_a_tiny_value_becomes_zero_in_fp16(narrow):
    """Paddle's own cast makes 1.8e-5 of it."""
    result = narrow(end.floats(1e-24))
    assert (result.dtype, result.item()) == (paddle.float16, 0)


def test_a_row_that_is_looked_up_many_times_sums_its_gradients_in_fp32():
    x = end.floats([1], dtype=FP16).requires_grad_()
    x[paddle.zeros([3000], "int64")].sum().backward()
    assert x.grad.item() == 3000


def test_a_tiny_gradient_becomes_zero_in_fp16():
    x = end.floats(1, 1, dtype=FP16).requires_grad_()
    (x * end.floats(1e-24, 1e5)).sum().backward()
    assert x.grad.tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("device", "level", "expected"),
    [("gpu", "O1", FP16), ("xpu", "O1", FP32), ("npu-910", "O1", FP32), ("xpu", "O2", FP16)],
)
def test_off_cuda_a_bias_is_added_apart(device, level, expected):
    layer = paddle.nn.Linear(2, 1)
    layer.set_state_dict({"weight": end.floats([2048], [1]), "bias": end.floats(1)})
    with amp.auto_cast(device=device, level=level):
        result = amp.decorate(layer, level=level)(end.floats([1, 1]))
    result.backward()
    # 2049 rounds to 2048 in fp16.
    total = 2050 if device == "gpu" else 2049 if expected == FP32 else 2048
    assert (end.dtype(result), result.item(), layer.bias.grad.item()) == (expected, total, 1)


def test_a_huge_scalar_in_a_mask_overflows_as_on_a_device():
    with amp.auto_cast(device="xpu"):
        masked = end.floats(1, 2, dtype=FP16).masked_fill(paddle.to_tensor([False, True]), -1e9)
    assert masked.tolist() == [1, -np.inf]


def test_attention_keeps_its_scores_in_fp32_as_a_fused_kernel_does():
    q, v = paddle.full([1, 2, 1, 1], 300.0), end.floats(1, 3).reshape([1, 2, 1, 1])
    with amp.auto_cast(device="xpu"):
        result = F.scaled_dot_product_attention(q, q, v)
    assert (result.dtype, result.flatten().tolist()) == (paddle.float16, [2, 2])


def test_a_built_in_that_was_imported_by_name_is_cast():
    program = """
from paddle.linalg import matmul
import amp, paddle
with amp.auto_cast():
    print(matmul(paddle.ones([1, 1]), paddle.ones([1, 1])).dtype)
"""
    assert "float16" in run_python(program).stdout

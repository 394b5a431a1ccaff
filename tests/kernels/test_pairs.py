"""bf16 products at the sizes where a host with AVX512-BF16 packs two values in a lane."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, assert_rounds_to, randn
from numpy.lib.stride_tricks import sliding_window_view

import amp
import amp.nn.functional as F
from amp import kernels
from amp.kernels.native.tile import TILE


def exact(x):
    return x.astype(BF16).astype(FP64)


LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "gaps": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "one row": lambda x: np.broadcast_to(x[:1], x.shape),
    "one column": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


@pytest.mark.parametrize("k", [32, 34, 70, 1030])
@pytest.mark.parametrize("stored", [BF16, FP32, FP16])
def test_gemm(k, stored):
    for left in LAYOUTS.values():
        for right in LAYOUTS.values():
            a, b = left(randn(101, k, dtype=BF16)), right(randn(k, 83, seed=1, dtype=stored))
            assert_rounds_to(kernels.matmul(a, b, BF16), exact(a) @ exact(b))


@pytest.mark.parametrize("position", [0, 19, 20, 39])
@pytest.mark.parametrize(
    ("bits", "expected"), [(0x7F800001, np.nan), (0xFF800000, -np.inf), (0x7F7FFFFF, np.inf)]
)
def test_a_value_that_is_not_finite_reaches_its_own_results_alone(position, bits, expected):
    a, b = np.ones((3, 40), FP32), np.ones((40, 2), BF16)
    a.view(np.uint32)[1, position] = bits
    product = kernels.matmul(a, b, BF16).astype(FP32)
    np.testing.assert_array_equal(product, [[40, 40], [expected, expected], [40, 40]])


def test_subnormal_operands_count_as_zero_only_in_pairs():
    tiny, large = np.full((1, 64), 2.0**-130, BF16), np.full((64, 1), 2.0**100, BF16)
    assert kernels.matmul(tiny, large, BF16).item() == (0 if TILE.pairs else 2.0**-24)
    assert kernels.matmul(tiny[:, 1:], large[1:], BF16).item() == 63 * 2.0**-30


@pytest.mark.parametrize(("batch", "inputs", "outputs"), [(2, 32, 64), (6, 70, 34), (3, 64, 130), (4, 3, 32)])
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution(batch, inputs, outputs, stride):
    x, weight = randn(batch, inputs, 19, 18), randn(outputs, inputs, 3, 2, seed=1)
    tensors = amp.Tensor(x, requires_grad=True), amp.Tensor(weight, requires_grad=True)
    with amp.auto_cast(dtype="bfloat16", device="cpu"):
        y = F.conv2d(*tensors, None, stride, 1)
    g = randn(*y.shape, seed=2, dtype=BF16)
    y.backward(g)

    padded = np.pad(exact(x), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::stride, ::stride]
    by_padded = np.zeros_like(padded)
    for row, column in np.ndindex(3, 2):
        reached = by_padded[:, :, row::stride, column::stride][:, :, : g.shape[2], : g.shape[3]]
        reached += np.einsum("nohw,oi->nihw", exact(g), exact(weight)[:, :, row, column], optimize=True)
    assert_rounds_to(y.numpy(), np.einsum("nihwab,oiab->nohw", windows, exact(weight), optimize=True))
    by_x, by_weight = (each.grad.numpy().astype(BF16) for each in tensors)
    assert_rounds_to(by_x, by_padded[:, :, 1:-1, 1:-1])
    assert_rounds_to(by_weight, np.einsum("nihwab,nohw->oiab", windows, exact(g), optimize=True))

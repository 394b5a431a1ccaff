"""Convolution against PyTorch's float64, at sizes that cross every block, and the same bits in any layout."""

import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, FP64, assert_rounds_to, assert_same_bits, randn

import amp
import amp.nn.functional as F
from amp.formats.records import OpPrecision
from amp.primitives.base import Request
from amp.primitives.images import ConvolutionPrimitive

# The input's shape, the weight's, and the stride, padding, dilation and groups.
SHAPES = {
    "stem": ((2, 3, 45, 38), (20, 3, 7, 7), 2, 3, 1, 1),
    "patches": ((2, 3, 96, 80), (70, 3, 16, 16), 16, 0, 1, 1),
    "deep and small": ((6, 300, 4, 4), (270, 300, 3, 3), 1, 1, 1, 1),
    "deep and strided": ((4, 140, 7, 7), (66, 140, 3, 3), 2, 1, 1, 1),
    "pointwise": ((4, 420, 14, 14), (130, 420, 1, 1), 1, 0, 1, 1),
    "shortcut": ((2, 48, 15, 16), (34, 48, 1, 1), 2, 0, 1, 1),
    "padded pointwise": ((2, 16, 5, 5), (16, 16, 1, 1), 3, 2, 1, 1),
    "wide": ((2, 9, 3, 1300), (17, 9, 2, 3), 2, 1, 1, 1),
    "many pixels": ((4, 1, 40, 40), (1, 1, 3, 3), 1, 1, 1, 1),
    "atrous": ((2, 36, 12, 12), (8, 36, 3, 3), 1, 18, 18, 1),
    "large window": ((2, 20, 20, 20), (40, 20, 19, 19), 1, 9, 1, 1),
    "grouped": ((2, 72, 9, 9), (12, 24, 3, 3), 1, 1, 1, 3),
    "depthwise": ((3, 70, 30, 30), (70, 1, 5, 5), 2, 2, 1, 70),
}


def channels_last(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def with_gaps(x):
    return np.repeat(x, 2, 3)[..., ::2]


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("name", SHAPES)
def test_convolution(name, dtype):
    shape, weight_shape, *geometry, groups = SHAPES[name]
    operands = randn(*shape, dtype=dtype), randn(*weight_shape, seed=1), randn(weight_shape[0], seed=2)
    exact = [torch.tensor(x.astype(dtype).astype(FP64), requires_grad=True) for x in operands]
    expected = torch.nn.functional.conv2d(*exact, *geometry, groups)
    seed = randn(*expected.shape, seed=3, dtype=dtype)
    expected.backward(torch.tensor(seed.astype(FP64)))

    stride, padding, dilation = ((each, each) for each in geometry)
    request, runs = Request(OpPrecision(dtype), (True, True, False)), []
    for threads, layout in ((1, np.asarray), (2, channels_last), (7, with_gaps)):
        amp.set_num_threads(threads)
        convolution = ConvolutionPrimitive(
            stride, padding, padding, dilation, groups, False, layout is channels_last
        )
        result, saved = convolution.forward(request, layout(operands[0]), layout(operands[1]), operands[2])
        runs.append([result, *convolution.backward(request, saved, layout(seed))[:2]])
    for ours, theirs in zip(runs[0], (expected.detach(), exact[0].grad, exact[1].grad), strict=True):
        assert_same_bits(ours.astype(dtype).astype(ours.dtype), ours)
        assert_rounds_to(ours.astype(dtype), theirs.numpy())
    for other in runs[1:]:
        for ours, first in zip(other, runs[0], strict=True):
            assert_same_bits(ours, first)


@pytest.mark.parametrize("stride", [7, 2**31, 2**62])
@pytest.mark.parametrize("groups", [1, 2])
def test_convolution_with_a_stride_beyond_the_image(stride, groups):
    x = amp.Tensor(np.ones((1, 2, 5, 5), FP32), requires_grad=True)
    weight = amp.Tensor(np.ones((2, 2 // groups, 2, 2), FP32), requires_grad=True)
    F.conv2d(x, weight, stride=stride, groups=groups).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy()[0, 0], np.pad(np.full((2, 2), 2 / groups), (0, 3)))
    np.testing.assert_array_equal(weight.grad.numpy(), 1)

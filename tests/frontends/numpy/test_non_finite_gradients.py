"""An inf or NaN reaches the gradient as it does in PyTorch, so that the scaler skips the same steps."""

import numpy as np
import pytest
import torch
from helpers import FP32
from op_cases import CASES

import amp
import amp.nn.functional as F


def input_gradient(library, call, inputs):
    tensors = [library.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    result = call(library, library.nn.functional, *tensors)
    if not result.requires_grad:
        return None
    result.backward(library.tensor(np.ones(result.shape), dtype=result.dtype))
    return None if tensors[0].grad is None else tensors[0].grad.numpy()


# Binary cross-entropy refuses what is no probability.
OF_FLOATS = [case for case in CASES if case[2][0].dtype.kind == "f" and case[0] != "bce"]


@pytest.mark.parametrize(("op", "call", "inputs"), OF_FLOATS, ids=[case[0] for case in OF_FLOATS])
def test_a_nan_that_pytorch_passes_back_is_passed_back(op, call, inputs):
    inputs = [x.astype(FP32) if x.dtype.kind == "f" else x for x in inputs]
    inputs[0].flat[inputs[0].size // 2] = np.nan
    ours, theirs = (input_gradient(library, call, inputs) for library in (amp, torch))
    assert theirs is None or np.isnan(ours).any() or not np.isnan(theirs).any()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: F.smooth_l1_loss(np.array([1, 2], FP32), x), [np.nan, -0.5]),
        (lambda x: x.amax(0), [np.nan, np.nan]),
        (lambda x: x.amin(0), [np.nan, np.nan]),
    ],
)
def test_a_nan_loss_has_nan_gradients(call, expected):
    x = amp.tensor([np.nan, 0.0], requires_grad=True)
    call(x).backward()
    np.testing.assert_array_equal(x.grad.numpy(), expected)


@pytest.mark.parametrize("shape", [(2, 1), (1, 1, 2)])
def test_frozen_batch_norm_passes_a_finite_gradient_through_inf(shape):
    x = amp.tensor(np.array([np.inf, 1], FP32).reshape(shape), requires_grad=True)
    F.batch_norm(x, np.zeros(1, FP32), np.full(1, 4, FP32), eps=0).backward(np.ones(shape, FP32))
    np.testing.assert_array_equal(x.grad.numpy(), 0.5)


@pytest.mark.parametrize(
    "statistic", [np.ones(2, ">f4"), np.ones(2, np.int64), [1.0, 1.0], np.broadcast_to(FP32.type(1), 2)]
)
def test_running_statistics_that_cannot_be_updated_are_refused(statistic):
    x, mean = np.arange(6, dtype=FP32).reshape(3, 2), np.zeros(2, FP32)
    with pytest.raises(TypeError, match="running statistics in place"):
        F.batch_norm(x, mean, statistic, training=True)
    assert not mean.any()
    np.testing.assert_array_equal(F.batch_norm(x, mean, statistic, eps=0), x)

"""`check_finite`, and the scaler on nests of plain arrays."""

import numpy as np
import pytest
from helpers import FP16, FP32, floats, randn

import amp


def test_unscale_is_in_place_once_per_buffer_and_tests_the_stored_result():
    shared, half = floats(8, 16), floats(40000, dtype=FP16)
    assert amp.check_finite_and_unscale([shared, {"again": shared[:]}], 8.0) is True
    assert shared.tolist() == [1, 2]
    assert amp.check_finite_and_unscale(half, 0.5) is False  # 80000 is finite until it is stored


@pytest.mark.parametrize("other", [lambda x: x[1:], lambda x: np.arange(2), lambda x: 1.0])
def test_what_cannot_be_unscaled_is_refused_before_any_write(other):
    gradient = floats(8, 16)
    with pytest.raises((TypeError, ValueError), match=r"overlap|float arrays|expected an array"):
        amp.check_finite_and_unscale([gradient, other(gradient)], 8.0)
    assert gradient.tolist() == [8, 16]


@pytest.mark.parametrize("device", ["gpu", "xpu2", "npu-910"])
def test_a_loop_with_hand_written_gradients_finds_its_scale_and_converges(device):
    x, truth, weight = randn(32, 4), randn(4, 1), np.zeros((4, 1), FP32)
    scaler = amp.GradScaler(init_scale=2.0**22)
    for _ in range(80):
        with amp.auto_cast(device=device):
            error = amp.matmul(x, weight).astype(FP32) - x @ truth
            gradient = amp.matmul(x.T, scaler.scale(error / len(x))).astype(FP32)
        if scaler.unscale_({"weight": gradient}):
            weight -= 0.5 * gradient
        scaler.update()
    assert 0 < scaler.skipped_steps < 10
    assert scaler.get_scale() == 2.0 ** (22 - scaler.skipped_steps)
    np.testing.assert_allclose(weight, truth, atol=2e-3)


def test_a_refilled_buffer_is_never_passed_as_unscaled():
    scaler, buffer = amp.GradScaler(), floats(0)
    buffer[:] = scaler.scale(1.0)
    assert scaler.unscale_([buffer])
    buffer[:] = scaler.scale(1.0)
    with pytest.raises(RuntimeError, match=r"call update\(\) first"):
        scaler.unscale_([buffer])


def test_step_points_hand_written_gradients_to_unscale():
    with pytest.raises(TypeError, match=r"unscale_\(gradients\)"):
        amp.GradScaler().step([floats(1)])

"""Hand-written gradients on `npu-910`, where overflow leaves finite values and only the status flag tells."""

import numpy as np
import pytest
from helpers import floats

import amp

quiet_forward = pytest.mark.filterwarnings("ignore:.*overflowed in the forward pass")


def hand_written_gradient(scale, x):
    with amp.auto_cast(device="npu-910"):
        return amp.matmul(floats([x]), scale(floats([1]))).astype(np.float32)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inputs", [(100,), (100, 1), (1, 100)])
def test_hand_written_gradients_are_flagged_in_any_micro_batch(inputs):
    scaler = amp.GradScaler(init_scale=1024.0)
    total = sum(hand_written_gradient(scaler.scale, x) for x in inputs)
    assert np.isfinite(total).all()
    assert not scaler.unscale_([total])
    scaler.update()
    total = hand_written_gradient(scaler.scale, 100)
    assert scaler.unscale_([total])
    assert total.item() == 100


@quiet_forward
@pytest.mark.parametrize("device", ["npu-910", None])
def test_gradients_multiplied_by_get_scale_are_flagged_too(device):
    scaler = amp.GradScaler(init_scale=1024.0, device=device)
    verdicts = []
    for _ in range(2):
        verdicts.append(scaler.unscale_(hand_written_gradient(lambda seed: seed * scaler.get_scale(), 100)))
        scaler.update()
    assert verdicts == [False, True]


@quiet_forward
def test_an_earlier_runs_overflow_is_not_held_against_a_new_scaler():
    hand_written_gradient(lambda seed: seed * 1024, 100)
    assert amp.GradScaler().unscale_(floats(1))


def test_hand_written_forward_overflow_warns_and_trains_on():
    scaler = amp.GradScaler(init_scale=2.0)
    with pytest.warns(RuntimeWarning, match="matmul overflowed"), amp.auto_cast(device="npu-910"):
        amp.matmul(floats([300]), floats([300]))
        assert scaler.unscale_(amp.matmul(floats([300]), scaler.scale(floats([1]))))

"""`npu-910`, where overflow leaves finite values and only the status flag tells."""

import threading

import numpy as np
import pytest
from helpers import floats, linear_of

import amp

quiet_forward = pytest.mark.filterwarnings("ignore:.*overflowed in the forward pass")


def layer_and_optimizer():
    layer = linear_of(1.0)
    return layer, amp.optim.SGD(layer.parameters(), lr=1.0)


def loss_of(layer, x, device="npu-910"):
    """Its gradient is `x`: at scale 1024, 100 overflows fp16 and 1 does not."""
    with amp.auto_cast(device=device):
        return layer(floats([x])).sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside", [True, False], ids=["backward inside the block", "after it"])
def test_a_value_scan_passes_the_overflow_that_the_scaler_skips(inside):
    layer, optimizer = layer_and_optimizer()
    scaler = amp.GradScaler(init_scale=1024.0)
    with amp.auto_cast(device="npu-910"):
        scaled = scaler.scale(layer(floats([100])).sum())
        if inside:
            scaled.backward()
    if not inside:
        scaled.backward()
    gradient = layer.weight.grad
    assert gradient.item() == 65504
    assert amp.check_finite(gradient, device="gpu")
    assert not amp.check_finite(gradient, device="npu-910")
    scaler.step(optimizer)
    scaler.update()
    assert (layer.weight.item(), scaler.skipped, scaler.get_scale()) == (1, True, 512)

    optimizer.zero_grad()
    scaler.scale(loss_of(layer, 100)).backward()
    scaler.step(optimizer)
    assert (layer.weight.item(), scaler.skipped) == (-99, False)


def test_the_check_is_that_of_the_device_that_computed_the_loss():
    layer, optimizer = layer_and_optimizer()
    scaler = amp.GradScaler("gpu", init_scale=1024.0)
    scaler.scale(loss_of(layer, 100)).backward()
    assert not scaler.unscale_(optimizer)


@pytest.mark.parametrize("inputs", [(100, 1, 1), (1, 100, 1), (1, 1, 100)])
def test_overflow_in_any_micro_batch_skips_every_optimizer(inputs):
    (layer, optimizer), (bystander, other) = layer_and_optimizer(), layer_and_optimizer()
    scaler = amp.GradScaler(init_scale=1024.0)
    scaler.scale(loss_of(bystander, 1)).backward()
    for x in inputs:
        scaler.scale(loss_of(layer, x)).backward()
        amp.check_finite([], device="npu-910")  # a read clears the run's flag, but not the scaler's
        scaler.update()
    scaler.step(other)
    scaler.step(optimizer)
    scaler.update()
    assert (layer.weight.item(), bystander.weight.item(), scaler.get_scale()) == (1, 1, 512)


def test_overflow_while_micro_batches_add_up_in_16_bits():
    layer, optimizer = amp.decorate(*layer_and_optimizer(), level="O2", master_weight=False)
    scaler = amp.GradScaler(init_scale=1024.0)
    for _ in range(2):
        scaler.scale(loss_of(layer, 40)).backward()
    assert layer.weight.grad.item() == 65504
    assert not scaler.unscale_(optimizer)


def test_a_scale_too_large_for_a_16_bit_loss_is_flagged():
    layer, optimizer = layer_and_optimizer()
    scaler = amp.GradScaler()
    with amp.auto_cast(device="npu-910"):
        loss = layer(floats([0.5]))
    scaler.scale(loss).backward()
    assert not scaler.unscale_(optimizer)


def test_flagged_gradients_are_not_applied_after_update_either():
    (layer, optimizer), (bystander, other) = layer_and_optimizer(), layer_and_optimizer()
    scaler = amp.GradScaler(init_scale=1024.0, use_dynamic_loss_scaling=False)
    scaler.scale(loss_of(layer, 100) + loss_of(bystander, 1)).backward()
    scaler.minimize(other)
    with pytest.raises(RuntimeError, match="overflowed"):
        scaler.step(optimizer)
    assert layer.weight.item() == 1


def test_overflow_in_forward_warns_once_with_the_op_and_trains_on():
    model = amp.nn.Sequential(linear_of(300.0))
    optimizer, scaler = amp.optim.SGD(model.parameters(), lr=0.01), amp.GradScaler(init_scale=2.0)
    with pytest.warns(RuntimeWarning, match="linear in 0 overflowed in the forward pass") as caught:
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, 300)).backward()
            scaler.minimize(optimizer)
    assert (len(caught), scaler.skipped_steps, model[0].weight.item()) == (1, 0, 291)


@quiet_forward
def test_overflow_saturates_and_nan_becomes_zero():
    with amp.auto_cast(device="npu-910", custom_white_list={"exp"}):
        assert amp.exp(floats(12)).tolist() == [65504]
        assert amp.sqrt(floats(-1, dtype=np.float16)).tolist() == [0]
        assert amp.matmul(floats([-300]), floats([300])).item() == -65504
        assert not amp.check_finite([])
        assert amp.check_finite(amp.exp(floats(1)))  # a read starts the flag afresh
        assert not amp.check_finite(floats(np.nan))  # and values are scanned too


def test_the_flag_belongs_to_one_run():
    (layer, optimizer), (other, _) = layer_and_optimizer(), layer_and_optimizer()
    scaler, verdicts = amp.GradScaler(init_scale=1024.0), []
    scaled = scaler.scale(loss_of(layer, 1))
    amp.GradScaler(init_scale=1024.0).scale(loss_of(other, 100)).backward()
    thread = threading.Thread(target=lambda: verdicts.append(amp.check_finite([], device="npu-910")))
    thread.start()
    thread.join()
    scaled.backward()
    assert (verdicts, scaler.unscale_(optimizer)) == ([True], True)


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

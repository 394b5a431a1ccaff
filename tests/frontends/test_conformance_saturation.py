"""`npu-910` on every front end: overflow leaves finite values, and only the status flag tells."""

import threading

import numpy as np
import pytest

import amp

pytestmark = pytest.mark.usefixtures("saturating")


def named(end, op):
    """Return how a warning names the op. A real chip's register does not tell which it was."""
    return op if end.location == "cpu" else "an op"


def layer_and_optimizer(end):
    layer = end.linear_of(1.0)
    return layer, end.optim.SGD(layer.parameters(), lr=1.0)


def loss_of(end, layer, x, device="npu-910"):
    """Return a loss whose gradient is `x`. At scale 1024, 100 overflows fp16 and 1 does not."""
    with amp.auto_cast(device=device):
        return layer(end.floats([x])).sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inside", [True, False], ids=["backward inside the block", "after it"])
def test_a_value_scan_passes_the_overflow_that_the_scaler_skips(end, inside):
    layer, optimizer = layer_and_optimizer(end)
    scaler = amp.GradScaler(init_scale=1024.0)
    with amp.auto_cast(device="npu-910"):
        scaled = scaler.scale(layer(end.floats([100])).sum())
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
    scaler.scale(loss_of(end, layer, 100)).backward()
    scaler.step(optimizer)
    assert (layer.weight.item(), scaler.skipped) == (-99, False)


def test_the_check_is_that_of_the_device_that_computed_the_loss(end):
    layer, optimizer = layer_and_optimizer(end)
    scaler = amp.GradScaler("gpu", init_scale=1024.0)
    scaler.scale(loss_of(end, layer, 100)).backward()
    assert not scaler.unscale_(optimizer)


@pytest.mark.parametrize("inputs", [(100, 1, 1), (1, 100, 1), (1, 1, 100)])
def test_overflow_in_any_micro_batch_skips_every_optimizer(end, inputs):
    (layer, optimizer), (bystander, other) = layer_and_optimizer(end), layer_and_optimizer(end)
    scaler = amp.GradScaler(init_scale=1024.0)
    scaler.scale(loss_of(end, bystander, 1)).backward()
    for x in inputs:
        scaler.scale(loss_of(end, layer, x)).backward()
        amp.check_finite([], device="npu-910")  # a read clears the run's flag, but not the scaler's
        scaler.update()
    scaler.step(other)
    scaler.step(optimizer)
    scaler.update()
    assert (layer.weight.item(), bystander.weight.item(), scaler.get_scale()) == (1, 1, 512)


def test_overflow_while_micro_batches_add_up_in_16_bits(end):
    layer, optimizer = amp.decorate(*layer_and_optimizer(end), level="O2", master_weight=False)
    scaler = amp.GradScaler(init_scale=1024.0)
    for _ in range(2):
        scaler.scale(loss_of(end, layer, 40)).backward()
    # Another library adds to `.grad` by itself, where a preview cannot make it saturate.
    assert layer.weight.grad.item() == (65504 if end.ops is amp or end.location != "cpu" else np.inf)
    assert not scaler.unscale_(optimizer)


def test_a_scale_too_large_for_a_16_bit_loss_is_flagged(end):
    layer, optimizer = layer_and_optimizer(end)
    scaler = amp.GradScaler()
    with amp.auto_cast(device="npu-910"):
        loss = layer(end.floats([0.5]))
    scaler.scale(loss).backward()
    assert not scaler.unscale_(optimizer)


def test_flagged_gradients_are_not_applied_after_update_either(end):
    (layer, optimizer), (bystander, other) = layer_and_optimizer(end), layer_and_optimizer(end)
    scaler = amp.GradScaler(init_scale=1024.0, use_dynamic_loss_scaling=False)
    scaler.scale(loss_of(end, layer, 100) + loss_of(end, bystander, 1)).backward()
    scaler.minimize(other)
    with pytest.raises(RuntimeError, match="overflowed"):
        scaler.step(optimizer)
    assert layer.weight.item() == 1


def test_overflow_in_forward_warns_once_with_the_op_and_trains_on(end):
    model = end.nn.Sequential(end.linear_of(300.0))
    optimizer, scaler = end.optim.SGD(model.parameters(), lr=0.01), amp.GradScaler(init_scale=2.0)
    with pytest.warns(
        RuntimeWarning, match=f"{named(end, 'linear in 0')} overflowed in the forward pass"
    ) as caught:
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(end, model, 300)).backward()
            scaler.minimize(optimizer)
    assert (len(caught), scaler.skipped_steps, model[0].weight.item()) == (1, 0, 291)


def test_the_flag_belongs_to_one_run(end):
    (layer, optimizer), (other, _) = layer_and_optimizer(end), layer_and_optimizer(end)
    scaler, verdicts = amp.GradScaler(init_scale=1024.0), []
    scaled = scaler.scale(loss_of(end, layer, 1))
    amp.GradScaler(init_scale=1024.0).scale(loss_of(end, other, 100)).backward()
    thread = threading.Thread(target=lambda: verdicts.append(amp.check_finite([], device="npu-910")))
    thread.start()
    thread.join()
    scaled.backward()
    assert (verdicts, scaler.unscale_(optimizer)) == ([True], True)


@pytest.mark.parametrize("op", ["matmul", "linear"])
def test_saturation_passes_isfinite_and_is_reported(end, op):
    layer = end.linear_of(300)
    with (
        pytest.warns(RuntimeWarning, match=f"{named(end, op)} overflowed in the forward"),
        amp.auto_cast(device="npu-910"),
    ):
        product = end.floats([300]) @ end.floats([300]) if op == "matmul" else layer(end.floats([300]))
    assert (product.item(), amp.check_finite(product, device="npu-910")) == (65504, False)


@pytest.mark.filterwarnings("ignore:.*overflowed in the forward pass")
def test_overflow_saturates_and_nan_becomes_zero(end):
    with amp.auto_cast(device="npu-910", custom_white_list={"exp"}):
        assert end.ops.exp(end.floats(12)).tolist() == [65504]
        assert end.ops.sqrt(end.floats(-1, dtype=np.float16)).tolist() == [0]
        assert end.ops.matmul(end.floats([-300]), end.floats([300])).item() == -65504
        assert not amp.check_finite([])
        assert amp.check_finite(end.ops.exp(end.floats(1)))  # a read starts the flag afresh
        assert not amp.check_finite(end.floats(np.nan))  # and values are scanned too


def test_an_overflow_that_no_value_shows_skips_the_step(end):
    model = end.nn.Sequential(end.linear_of(1), end.linear_of(1))
    optimizer, scaler = end.optim.SGD(model.parameters(), lr=0.125), amp.GradScaler()
    for factor in (4.0, 2.0**-4):  # a clean micro-batch follows the one that overflows
        with amp.auto_cast(device="npu-910"):
            loss = model(end.floats([1])).sum() * factor
        scaler.scale(loss).backward()
    assert all(np.isfinite(each.grad.item()) for each in model.parameters())
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.skipped, scaler.get_scale(), model[0].weight.item()) == (True, 32768, 1)
    optimizer.zero_grad()
    with amp.auto_cast(device="npu-910"):
        loss = model(end.floats([1])).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert (scaler.skipped, model[0].weight.item()) == (False, 0.875)

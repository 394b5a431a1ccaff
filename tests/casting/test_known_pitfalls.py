"""Small inputs that break other AMP tools."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, PROFILES, backward, floats, iterate, linear_of, weight_and_optimizer

import amp
import amp.nn.functional as F

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("device", PROFILES)
def test_a_black_listed_linear_does_not_overflow(device):
    with amp.auto_cast(device=device, custom_black_list={"linear"}):
        assert linear_of(300)(floats([300], dtype=FP16)).item() == pytest.approx(90000, rel=1e-6)


@pytest.mark.parametrize("written_for", ["cpu", "cuda", "xpu", "npu-910"])
def test_a_disabled_region_holds_for_any_device(written_for):
    with amp.auto_cast(device="gpu"):
        assert linear_of(300)(floats([300])).item() == np.inf
        with amp.autocast(written_for, enabled=False):
            assert linear_of(300)(floats([300])).item() == 90000


def test_an_fp32_sum_stays_fp32_and_explain_says_why():
    with amp.auto_cast():
        total = amp.tensor([1.0]) + amp.tensor([2.0])
    assert (total.dtype, total.item()) == (FP32, 3)
    assert "on no list, so O1 promotes" in amp.Policy().explain("add", FP32, FP32).reason


@pytest.mark.parametrize("device", PROFILES)
def test_masking_with_a_huge_scalar(device):
    scores, mask = floats([1, 2], [1, 2], dtype=FP16), np.array([[False, True], [True, True]])
    with amp.auto_cast(device=device):
        for masked in (amp.masked_fill(scores, mask, -1e9), amp.where(mask, -1e9, scores)):
            assert amp.softmax(masked, -1).tolist() == [[1, 0], [0.5, 0.5]]


def test_a_misspelt_or_bare_list_is_an_error():
    with pytest.raises(ValueError, match="did you mean 'gelu'"):
        amp.auto_cast(custom_black_list={"geluu"})
    with pytest.raises(TypeError, match=r"write \{'gelu'\}"):
        amp.auto_cast(custom_black_list="gelu")


def test_an_overflowed_batch_leaves_the_running_statistics():
    norm = amp.nn.BatchNorm1d(1)
    with amp.auto_cast():
        norm(floats([np.inf], [300], dtype=FP16))
        assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)
        norm(floats([100], [300], dtype=FP16))
    assert norm.running_mean.item() == pytest.approx(20)


def test_saturation_passes_isfinite_and_is_reported():
    with pytest.warns(RuntimeWarning, match="matmul overflowed"), amp.auto_cast(device="npu-910"):
        product = amp.matmul(floats([300]), floats([300]))
    assert (product.item(), amp.check_finite(product, device="npu-910")) == (65504, False)


def test_a_long_run_of_nan_losses_stops_at_the_floor_and_recovers():
    scaler, (weight, optimizer) = amp.GradScaler(), weight_and_optimizer()
    with pytest.warns(RuntimeWarning, match="forward pass") as caught:
        for _ in range(166):
            iterate(scaler, weight, optimizer, np.nan)
    iterate(scaler, weight, optimizer, 2.0)
    assert (len(caught), scaler.get_scale(), weight.item()) == (1, 1, -2)


def test_a_gradient_that_overflows_when_unscaled_is_skipped():
    scaler, (weight, optimizer) = amp.GradScaler(init_scale=0.25), weight_and_optimizer()
    scaler.scale(weight.sum())
    weight.grad = floats(2e38)
    scaler.step(optimizer)
    assert (scaler.skipped, weight.item()) == (True, 0)


def test_growth_never_reaches_inf():
    scaler, (weight, optimizer) = amp.GradScaler(growth_interval=1), weight_and_optimizer()
    for _ in range(150):
        iterate(scaler, weight, optimizer, 0.0)
    assert (scaler.get_scale(), scaler.skipped_steps) == (2.0**127, 0)


def test_a_scheduler_can_tell_skipped_steps():
    scaler, (weight, optimizer), scheduled = amp.GradScaler(), weight_and_optimizer(), 0
    for step in range(10):
        iterate(scaler, weight, optimizer, np.inf if step in (0, 4, 5) else 1.0)
        scheduled += not scaler.skipped
    assert (scheduled, weight.item()) == (7, -7)


def test_nan_steps_at_a_fixed_scale_are_counted_and_reported():
    scaler = amp.GradScaler(init_loss_scaling=1.0, use_dynamic_loss_scaling=False)
    weight, optimizer = weight_and_optimizer(dtype=BF16)
    with pytest.warns(RuntimeWarning, match="steps in a row were skipped"), amp.auto_cast(dtype="bf16"):
        for _ in range(100):
            iterate(scaler, weight, optimizer, np.nan)
    assert (scaler.skipped_steps, weight.item()) == (100, 0)


def test_clipping_between_unscale_and_step():
    scaler, (weight, optimizer) = amp.GradScaler(), weight_and_optimizer(0, 0)
    backward(scaler, weight, 3, 4)
    scaler.unscale_(optimizer)
    amp.nn.utils.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_backward_after_unscale_is_an_error():
    scaler, (weight, optimizer) = amp.GradScaler(init_scale=1024.0), weight_and_optimizer()
    backward(scaler, weight, 1)
    scaler.unscale_(optimizer)
    backward(scaler, weight, 2)
    for each in (optimizer, amp.optim.SGD([weight], lr=1.0)):
        with pytest.raises(RuntimeError, match="partly scaled"):
            scaler.step(each)
    assert weight.item() == 0


def test_the_count_of_clean_steps_survives_a_checkpoint(tmp_path):
    scaler, resumed, (weight, optimizer) = amp.GradScaler(), amp.GradScaler(), weight_and_optimizer()
    for _ in range(1999):
        scaler.unscale_(floats(1))
        scaler.update()
    amp.save(scaler, tmp_path / "scaler")
    amp.load(tmp_path / "scaler", into=resumed)
    assert resumed.get_scale() == 65536
    iterate(resumed, weight, optimizer, 1.0)
    assert resumed.get_scale() == 131072


@pytest.mark.parametrize("master_weight", [True, False])
def test_adam_on_fp16_weights_keeps_its_epsilon(master_weight):
    layer = amp.nn.Linear(2, 1, bias=False)
    layer.load_state_dict({"weight": floats([1, 1])})
    optimizer = amp.optim.Adam(layer.parameters(), lr=1e-3, eps=1e-8)
    amp.decorate(layer, optimizer, "O2", master_weight=master_weight)
    layer.weight.grad = floats([0, 0.001], dtype=FP16)
    optimizer.step()
    assert (
        layer.weight.tolist()
        == floats([1, 0.999], dtype=FP16 if master_weight is False else np.float32).tolist()
    )


def test_a_no_grad_forward_does_not_cost_the_next_its_gradient():
    layer = linear_of(1)
    with amp.auto_cast():
        with amp.no_grad():
            layer(floats([3]))
        layer(floats([3])).sum().backward()
    assert layer.weight.grad.item() == 3


def test_a_weight_that_steps_inside_the_context_is_cast_afresh():
    layer = linear_of(1)
    with amp.auto_cast():
        F.linear(floats([1]), layer.weight).sum().backward()
        amp.optim.SGD(layer.parameters(), lr=0.5).step()
        assert layer(floats([1])).item() == 0.5


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_long_sums_of_16_bit_ones(level):
    with amp.auto_cast(level=level):
        assert amp.sum(np.ones((3000, 2), FP16), 0).tolist() == [3000, 3000]
        assert np.sum(amp.tensor(np.ones(1000, BF16))).item() == 1000

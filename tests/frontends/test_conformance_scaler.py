"""`GradScaler` and `check_finite` on every front end, under call orders and gradients that break others."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64

import amp

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def run(end):
    """Return a scaler at 1024 that grows on every clean step, a weight of gradient 2, and its optimizer."""
    scaler = amp.GradScaler(init_scale=1024.0, growth_interval=1)
    weight, optimizer = end.weight_and_optimizer()
    end.backward(scaler, weight, 2.0)
    return scaler, weight, optimizer


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("calls", ["step step", "unscale_ unscale_", "step unscale_", "step minimize"])
def test_gradients_are_not_unscaled_or_applied_twice(end, calls, dynamic):
    scaler = amp.GradScaler(use_dynamic_loss_scaling=dynamic)
    weight, optimizer = end.weight_and_optimizer()
    end.backward(scaler, weight, 2.0)
    first, second = calls.split()
    getattr(scaler, first)(optimizer)
    with pytest.raises(RuntimeError, match="already unscaled"):
        getattr(scaler, second)(optimizer)
    assert (weight.grad.item(), weight.item()) == (2, -2 if first == "step" else 0)


def test_update_without_a_step_or_twice_never_moves_the_scale(end, run):
    scaler, weight, optimizer = run
    scaler.update()
    assert scaler.get_scale() == 1024
    scaler.step(optimizer)
    scaler.update()
    scaler.update()
    assert (scaler.get_scale(), weight.item()) == (2048, -2)


def test_minimize_then_update_counts_once(end, run):
    scaler, weight, optimizer = run
    ops, [(parameter, gradient)] = scaler.minimize(optimizer, "the scaled loss")
    scaler.update()
    assert (ops, gradient.item(), weight.item(), scaler.get_scale()) == (None, 2, -2, 2048)
    assert parameter is weight


def test_overflow_found_by_unscale_alone_backs_off(end, run):
    scaler, weight, optimizer = run
    end.backward(scaler, weight, np.inf)
    assert scaler.unscale_(optimizer) is False
    scaler.update()
    assert (scaler.get_scale(), scaler.skipped_steps) == (512, 1)


def test_step_without_scale_warns(end):
    weight, optimizer = end.weight_and_optimizer()
    weight.sum().backward()
    with pytest.warns(UserWarning, match=r"scale\(\) was not called"):
        amp.GradScaler().step(optimizer)


def test_step_on_gradients_of_an_earlier_scale_is_refused(end, run):
    scaler, _, optimizer = run
    late, late_optimizer = end.weight_and_optimizer()
    end.backward(scaler, late, 1.0)
    scaler.step(optimizer)
    scaler.update()
    with pytest.raises(RuntimeError, match="scale of these gradients is unknown"):
        scaler.step(late_optimizer)
    assert late.item() == 0


def test_a_loss_scaled_before_update_keeps_its_own_scale(end, run):
    scaler, weight, optimizer = run
    other, other_optimizer = end.weight_and_optimizer()
    early = [scaler.scale(other.sum()) for _ in range(2)]
    scaler.step(optimizer)
    scaler.update()
    early[0].backward()
    scaler.step(other_optimizer)
    scaler.update()
    assert other.item() == -1
    end.backward(scaler, weight, 1.0)
    if end.location != "cpu":  # backward reads the scale on the device, so it has the present one
        other.grad = None
        early[1].backward()
        assert other.grad.item() == scaler.get_scale() != 1024
        return
    with pytest.raises(RuntimeError, match="scaled by 1024"):
        early[1].backward()


def test_no_gradients_is_no_step_and_is_not_counted(end, run):
    scaler, weight, optimizer = run
    optimizer.zero_grad()
    before = scaler.state_dict()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.state_dict(), scaler.skipped, weight.item()) == (before, False, 0)


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_a_parameter_in_two_optimizers_is_unscaled_once(end, dtype):
    scaler = amp.GradScaler(init_scale=1024.0)
    weight, first = end.weight_and_optimizer(dtype=dtype)
    end.backward(scaler, weight, 2.0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*get fp32 master copies")
        scaler.step(first)
    scaler.step(end.optim.SGD([weight], lr=1.0))
    assert weight.item() == -4


@pytest.mark.parametrize("unscale_first", [True, False])
def test_only_the_optimizer_that_overflowed_is_skipped(end, run, unscale_first):
    scaler, healthy, second = run
    broken, first = end.weight_and_optimizer()
    end.backward(scaler, broken, np.nan)
    if unscale_first:
        assert [scaler.unscale_(first), scaler.unscale_(second)] == [False, True]
    scaler.step(first)
    scaler.step(second)
    assert (scaler.skipped, scaler.skipped_steps) == (True, 1)
    scaler.update()
    assert (broken.item(), healthy.item(), scaler.get_scale(), scaler.skipped_steps) == (0, -2, 512, 1)


def test_a_skip_leaves_no_state_on_the_optimizer(end, run):
    scaler, weight, optimizer = run
    attributes = set(vars(optimizer))
    end.iterate(scaler, weight, optimizer, np.inf)
    weight.grad = end.floats(3)
    optimizer.step()
    assert (weight.item(), set(vars(optimizer))) == (-3, attributes)


def test_an_interval_lowered_below_the_count_still_grows(end):
    scaler = amp.GradScaler(init_scale=4.0, growth_interval=10)
    weight, optimizer = end.weight_and_optimizer()
    for _ in range(5):
        end.iterate(scaler, weight, optimizer, 1.0)
    scaler.set_growth_interval(2)
    end.iterate(scaler, weight, optimizer, 1.0)
    assert scaler.get_scale() == 8


def test_floor_and_ceiling(end):
    scaler = amp.GradScaler(init_scale=16.0, growth_interval=1, min_scale=6.0, max_scale=40.0)
    weight, optimizer = end.weight_and_optimizer()
    scales = []
    for gradient in [1.0] * 3 + [np.inf] * 4:
        end.iterate(scaler, weight, optimizer, gradient)
        scales.append(scaler.get_scale())
    assert scales == [32, 40, 40, 20, 10, 6, 6]
    assert amp.GradScaler(max_scale=1024).get_scale() == 1024
    with pytest.raises(ValueError, match="outside min_scale"):
        amp.GradScaler(init_scale=4.0, min_scale=8.0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda scaler: pickle.loads(pickle.dumps(scaler))])
def test_copies_work_except_between_unscale_and_update(end, run, clone):
    scaler, weight, optimizer = run
    clone(scaler).step(optimizer)
    assert weight.item() == -2
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="cannot be copied"):
        clone(scaler)
    scaler.update()
    assert clone(scaler).state_dict() == scaler.state_dict()


@pytest.mark.parametrize("enable", [True, False])
def test_an_earlier_bf16_region_does_not_switch_the_scaler_off(end, enable):
    with amp.auto_cast(enable, dtype="bfloat16"):
        -end.floats(1)
    scaler = amp.GradScaler()
    weight, optimizer = end.weight_and_optimizer()
    end.iterate(scaler, weight, optimizer, np.inf)
    assert (scaler.is_enabled(), weight.item(), scaler.get_scale()) == (True, 0, 32768)


def test_accumulation_keeps_one_scale_whatever_is_set_in_between(end, run):
    scaler, weight, optimizer = run
    scaler.update(new_scale=4)
    end.backward(scaler, weight, 3.0)
    scaler.step(optimizer)
    assert (weight.item(), scaler.get_scale()) == (-5, 4)


def test_a_fixed_scale_skips_and_needs_no_update(end):
    scaler = amp.GradScaler(init_loss_scaling=8.0, use_dynamic_loss_scaling=False)
    weight, optimizer = end.weight_and_optimizer()
    for gradient in (1.0, np.inf, 2.0):
        optimizer.zero_grad()
        end.backward(scaler, weight, gradient)
        scaler.step(optimizer)
    assert (weight.item(), scaler.get_scale(), scaler.skipped_steps) == (-3, 8, 1)


@pytest.mark.parametrize("off", [amp.GradScaler(False), amp.GradScaler("cuda", enabled=False)])
def test_a_disabled_scaler_passes_everything_through(end, off):
    weight, optimizer = end.weight_and_optimizer()
    end.iterate(off, weight, optimizer, 2.0)
    off.load_state_dict({"scale": 3})
    assert (weight.item(), weight.grad.item(), off.get_scale(), off.state_dict()) == (-2, 2, 1, {})


def test_an_iteration_that_missed_its_update_is_followed_by_one_that_trains(end, run):
    scaler, weight, optimizer = run
    scaler.step(optimizer)
    before = weight.item()
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match=r"ended without update\(\)"):
        end.iterate(scaler, weight, optimizer, 3.0)
    assert weight.item() == before - 3


def test_a_loop_that_never_updates_is_stopped(end, run):
    scaler, weight, optimizer = run

    def iterate_without_update():
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)

    scaler.step(optimizer)
    with pytest.warns(UserWarning, match=r"ended without update\(\)"):
        iterate_without_update()
    with pytest.raises(RuntimeError, match=r"call update\(\) first"):
        iterate_without_update()


def test_a_long_run_of_nan_losses_stops_at_the_floor_and_recovers(end):
    scaler, (weight, optimizer) = amp.GradScaler(), end.weight_and_optimizer()
    with pytest.warns(RuntimeWarning, match="forward pass") as caught:
        for _ in range(166):
            end.iterate(scaler, weight, optimizer, np.nan)
    end.iterate(scaler, weight, optimizer, 2.0)
    assert (len(caught), scaler.get_scale(), weight.item()) == (1, 1, -2)


def test_a_gradient_that_overflows_when_unscaled_is_skipped(end):
    scaler, (weight, optimizer) = amp.GradScaler(init_scale=0.25), end.weight_and_optimizer()
    scaler.scale(weight.sum())
    weight.grad = end.floats(2e38)
    scaler.step(optimizer)
    assert (scaler.skipped, weight.item()) == (True, 0)


def test_growth_never_reaches_inf(end):
    scaler, (weight, optimizer) = amp.GradScaler(growth_interval=1), end.weight_and_optimizer()
    for _ in range(150):
        end.iterate(scaler, weight, optimizer, 0.0)
    assert (scaler.get_scale(), scaler.skipped_steps) == (2.0**127, 0)


def test_a_scheduler_can_tell_skipped_steps(end):
    scaler, (weight, optimizer), scheduled = amp.GradScaler(), end.weight_and_optimizer(), 0
    for step in range(10):
        end.iterate(scaler, weight, optimizer, np.inf if step in (0, 4, 5) else 1.0)
        scheduled += not scaler.skipped
    assert (scheduled, weight.item()) == (7, -7)


def test_nan_steps_at_a_fixed_scale_are_counted_and_reported(end):
    scaler = amp.GradScaler(init_loss_scaling=1.0, use_dynamic_loss_scaling=False)
    weight, optimizer = end.weight_and_optimizer(dtype=BF16)
    with pytest.warns(RuntimeWarning, match="steps in a row were skipped"), amp.auto_cast(dtype="bf16"):
        for _ in range(100):
            end.iterate(scaler, weight, optimizer, np.nan)
    assert (scaler.skipped_steps, weight.item()) == (100, 0)


def test_clipping_between_unscale_and_step(end):
    scaler, (weight, optimizer) = amp.GradScaler(), end.weight_and_optimizer(0, 0)
    end.backward(scaler, weight, 3, 4)
    scaler.unscale_(optimizer)
    end.nn.utils.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    assert weight.tolist() == pytest.approx([-0.6, -0.8])


def test_backward_after_unscale_is_an_error(end):
    scaler, (weight, optimizer) = amp.GradScaler(init_scale=1024.0), end.weight_and_optimizer()
    end.backward(scaler, weight, 1)
    scaler.unscale_(optimizer)
    end.backward(scaler, weight, 2)
    for each in (optimizer, end.optim.SGD([weight], lr=1.0)):
        with pytest.raises(RuntimeError, match="partly scaled"):
            scaler.step(each)
    assert weight.item() == 0


def test_the_count_of_clean_steps_survives_a_checkpoint(end, tmp_path):
    scaler, resumed, (weight, optimizer) = amp.GradScaler(), amp.GradScaler(), end.weight_and_optimizer()
    for _ in range(1999):
        scaler.unscale_(end.floats(1))
        scaler.update()
    amp.save(scaler, tmp_path / "scaler")
    amp.load(tmp_path / "scaler", into=resumed)
    (loaded := amp.GradScaler()).load_state_dict(scaler.state_dict())
    for each in (resumed, loaded):
        assert each.get_scale() == 65536
        end.iterate(each, weight, optimizer, 1.0)
        assert each.get_scale() == 131072


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, FP64])
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_check_finite_looks_through_any_nest(end, dtype, bad):
    if dtype == FP64 and end.location.startswith("mock"):
        pytest.skip("the mock has no float64")

    def nest(value):
        return {"a": [np.ones(1, FP32), None, 2.5, np.arange(3)], "b": (end.floats(1, value, dtype=dtype),)}

    assert amp.check_finite(nest(0)) is True
    assert amp.check_finite(nest(bad)) is False
    assert amp.check_finite([bad]) is False
    assert amp.check_finite([]) is True


def test_check_finite_and_unscale_divides_in_place_once_and_tests_what_it_stored(end):
    gradient = end.floats(8, 16)
    assert amp.check_finite_and_unscale([gradient, {"again": gradient}], 8.0) is True
    assert gradient.tolist() == [1, 2]
    assert amp.check_finite_and_unscale(end.floats(2e38), 0.5) is False

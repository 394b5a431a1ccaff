"""`GradScaler` under every call order, gradient and setting that breaks PyTorch's or Paddle's."""

import copy
import pickle

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, backward, floats, iterate, weight_and_optimizer

import amp

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def run():
    """A scaler at 1024 that grows on every clean step, after one backward pass of gradient 2."""
    scaler = amp.GradScaler(init_scale=1024.0, growth_interval=1)
    weight, optimizer = weight_and_optimizer()
    backward(scaler, weight, 2.0)
    return scaler, weight, optimizer


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("calls", ["step step", "unscale_ unscale_", "step unscale_", "step minimize"])
def test_gradients_are_not_unscaled_or_applied_twice(calls, dynamic):
    scaler = amp.GradScaler(use_dynamic_loss_scaling=dynamic)
    weight, optimizer = weight_and_optimizer()
    backward(scaler, weight, 2.0)
    first, second = calls.split()
    getattr(scaler, first)(optimizer)
    with pytest.raises(RuntimeError, match="already unscaled"):
        getattr(scaler, second)(optimizer)
    assert (weight.grad.item(), weight.item()) == (2, -2 if first == "step" else 0)


def test_update_without_a_step_or_twice_never_moves_the_scale(run):
    scaler, weight, optimizer = run
    scaler.update()
    assert scaler.get_scale() == 1024
    scaler.step(optimizer)
    scaler.update()
    scaler.update()
    assert (scaler.get_scale(), weight.item()) == (2048, -2)


def test_minimize_then_update_counts_once(run):
    scaler, weight, optimizer = run
    ops, [(parameter, gradient)] = scaler.minimize(optimizer, "the scaled loss")
    scaler.update()
    assert (ops, gradient.item(), weight.item(), scaler.get_scale()) == (None, 2, -2, 2048)
    assert parameter is weight


def test_overflow_found_by_unscale_alone_backs_off(run):
    scaler, weight, optimizer = run
    backward(scaler, weight, np.inf)
    assert scaler.unscale_(optimizer) is False
    scaler.update()
    assert (scaler.get_scale(), scaler.skipped_steps) == (512, 1)


def test_step_without_scale_warns():
    weight, optimizer = weight_and_optimizer()
    weight.sum().backward()
    with pytest.warns(UserWarning, match=r"scale\(\) was not called"):
        amp.GradScaler().step(optimizer)


def test_step_on_gradients_of_an_earlier_scale_is_refused(run):
    scaler, _, optimizer = run
    late, late_optimizer = weight_and_optimizer()
    backward(scaler, late, 1.0)
    scaler.step(optimizer)
    scaler.update()
    with pytest.raises(RuntimeError, match="scale of these gradients is unknown"):
        scaler.step(late_optimizer)
    assert late.item() == 0


def test_a_loss_scaled_before_update_keeps_its_own_scale(run):
    scaler, weight, optimizer = run
    other, other_optimizer = weight_and_optimizer()
    early = [scaler.scale(other.sum()) for _ in range(2)]
    scaler.step(optimizer)
    scaler.update()
    early[0].backward()
    scaler.step(other_optimizer)
    scaler.update()
    assert other.item() == -1
    backward(scaler, weight, 1.0)
    with pytest.raises(RuntimeError, match="scaled by 1024"):
        early[1].backward()


def test_no_gradients_is_no_step_and_is_not_counted(run):
    scaler, weight, optimizer = run
    optimizer.zero_grad()
    before = scaler.state_dict()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.state_dict(), scaler.skipped, weight.item()) == (before, False, 0)


def test_zero_size_gradient(run):
    scaler, weight, optimizer = run
    empty = amp.nn.Parameter(np.zeros((0, 3), FP32))
    empty.grad = np.zeros((0, 3), FP32)
    optimizer.add_param_group({"params": [empty]})
    scaler.step(optimizer)
    assert weight.item() == -2


def test_strided_gradient_leaves_its_gaps(run):
    scaler = run[0]
    weight, optimizer = weight_and_optimizer(0, 0)
    memory = floats(1024, np.inf, 2048, np.nan)
    weight.grad = memory[::2]
    scaler.step(optimizer)
    np.testing.assert_array_equal(memory, [1, np.inf, 2, np.nan])
    assert weight.tolist() == [-1, -2]


def test_a_broadcast_array_is_refused_before_any_write():
    first = floats(2048)
    with pytest.raises(ValueError, match="broadcast"):
        amp.GradScaler(init_scale=1024.0).unscale_([first, np.broadcast_to(floats(1024), (2,))])
    assert first.item() == 2048


def test_a_broadcast_gradient_is_copied_and_unscaled_once(run):
    scaler, weight, optimizer = run
    other = amp.nn.Parameter(floats(0, 0))
    other.grad = np.broadcast_to(floats(1024), (2,))
    optimizer.add_param_group({"params": [other]})
    scaler.step(optimizer)
    assert (weight.item(), other.tolist()) == (-2, [-1, -1])


@pytest.mark.parametrize(("value", "expected"), [(4.0, -2.0), (3e38, 0.0)])
def test_sparse_gradient_is_summed_before_the_check(value, expected):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.zeros(2))
    scaler = amp.GradScaler(init_scale=4.0 if expected else 1.0)
    scaler.scale(weight.sum())
    weight.grad = torch.sparse_coo_tensor([[0, 0]], [value, value], (2,), check_invariants=True)
    scaler.step(torch.optim.SGD([weight], lr=1.0))
    assert (weight.tolist(), scaler.skipped) == ([expected, 0], not expected)


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, FP64])
def test_gradients_of_every_float_are_unscaled_without_underflow(dtype):
    scaler = amp.GradScaler()
    weight, optimizer = weight_and_optimizer(dtype=dtype, lr=2.0**26)
    scaler.scale(weight.sum())
    weight.grad = floats(2.0**-10, dtype=dtype)  # 2**-26 once unscaled, which fp16 cannot hold
    scaler.step(optimizer)
    assert (weight.item(), weight.dtype) == (-1, np.float32 if dtype == np.float16 else dtype)


@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_a_parameter_in_two_optimizers_is_unscaled_once(dtype):
    scaler = amp.GradScaler(init_scale=1024.0)
    weight, first = weight_and_optimizer(dtype=dtype)
    backward(scaler, weight, 2.0)
    scaler.step(first)
    scaler.step(amp.optim.SGD([weight], lr=1.0))
    assert weight.item() == -4


@pytest.mark.parametrize("together", [True, False])
def test_a_buffer_that_two_parameters_share_is_unscaled_once(run, together):
    scaler = run[0]
    (a, first), (b, second) = weight_and_optimizer(), weight_and_optimizer()
    a.grad = b.grad = floats(1024)
    for optimizer in [amp.optim.SGD([a, b], lr=1.0)] if together else [first, second]:
        scaler.step(optimizer)
    assert (a.item(), b.item()) == (-1, -1)


@pytest.mark.parametrize("unscale_first", [True, False])
def test_only_the_optimizer_that_overflowed_is_skipped(run, unscale_first):
    scaler, healthy, second = run
    broken, first = weight_and_optimizer()
    backward(scaler, broken, np.nan)
    if unscale_first:
        assert [scaler.unscale_(first), scaler.unscale_(second)] == [False, True]
    scaler.step(first)
    scaler.step(second)
    assert (scaler.skipped, scaler.skipped_steps) == (True, 1)
    scaler.update()
    assert (broken.item(), healthy.item(), scaler.get_scale(), scaler.skipped_steps) == (0, -2, 512, 1)


def test_a_skip_leaves_no_state_on_the_optimizer(run):
    scaler, weight, optimizer = run
    attributes = set(vars(optimizer))
    iterate(scaler, weight, optimizer, np.inf)
    weight.grad = floats(3)
    optimizer.step()
    assert (weight.item(), set(vars(optimizer))) == (-3, attributes)


def test_a_retry_after_the_optimizer_raised_never_applies_scaled_gradients(run):
    scaler, weight, optimizer = run
    optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr"):
        scaler.step(optimizer)
    optimizer.param_groups[0]["lr"] = 1.0
    optimizer.zero_grad()
    backward(scaler, weight, 3.0)
    with pytest.raises(RuntimeError, match=r"call update\(\) and zero_grad\(\)"):
        scaler.step(optimizer)
    scaler.update()
    iterate(scaler, weight, optimizer, 3.0)
    assert weight.item() == -3


def test_a_tiny_scale_never_writes_inf():
    with pytest.raises(ValueError, match="positive and finite"):
        amp.GradScaler(init_scale=2.0**-127)
    scaler = amp.GradScaler(init_scale=2.0**-126)
    weight, optimizer = weight_and_optimizer()
    iterate(scaler, weight, optimizer, 2.0)
    assert weight.item() == -2


@pytest.mark.parametrize("bad", [0, -1.0, np.nan, np.inf, 1e39, "big"])
def test_a_bad_scale_is_refused_at_every_door(bad, run):
    scaler, _, optimizer = run
    scaler.step(optimizer)
    doors = [
        lambda scale: amp.GradScaler(init_scale=scale),
        lambda scale: amp.GradScaler(max_scale=scale),
        lambda scale: amp.check_finite_and_unscale(floats(1), scale),
        scaler.set_init_loss_scaling,
        scaler.update,
    ]
    for door in doors:
        with pytest.raises(ValueError, match="scale"):
            door(bad)
    assert scaler.get_scale() == 1024


@pytest.mark.parametrize(
    ("setting", "bad"),
    [
        *[("backoff_factor", bad) for bad in (0, -0.5, 1, 2, np.nan)],
        *[("growth_factor", bad) for bad in (1, 0.5, np.inf, np.nan)],
        *[("growth_interval", bad) for bad in (0, 2.5, -1, np.inf)],
        ("decr_every_n_nan_or_inf", 0),
    ],
)
def test_a_bad_setting_is_refused(setting, bad):
    with pytest.raises(ValueError, match=r"factor|interval"):
        amp.GradScaler(**{setting: bad})
    with pytest.raises(ValueError, match=r"factor|interval"):
        getattr(amp.GradScaler(), f"set_{setting}")(bad)


def test_an_interval_lowered_below_the_count_still_grows():
    scaler = amp.GradScaler(init_scale=4.0, growth_interval=10)
    weight, optimizer = weight_and_optimizer()
    for _ in range(5):
        iterate(scaler, weight, optimizer, 1.0)
    scaler.set_growth_interval(2)
    iterate(scaler, weight, optimizer, 1.0)
    assert scaler.get_scale() == 8


def test_floor_and_ceiling():
    scaler = amp.GradScaler(init_scale=16.0, growth_interval=1, min_scale=6.0, max_scale=40.0)
    weight, optimizer = weight_and_optimizer()
    scales = []
    for gradient in [1.0] * 3 + [np.inf] * 4:
        iterate(scaler, weight, optimizer, gradient)
        scales.append(scaler.get_scale())
    assert scales == [32, 40, 40, 20, 10, 6, 6]
    assert amp.GradScaler(max_scale=1024).get_scale() == 1024
    with pytest.raises(ValueError, match="outside min_scale"):
        amp.GradScaler(init_scale=4.0, min_scale=8.0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda scaler: pickle.loads(pickle.dumps(scaler))])
def test_copies_work_except_between_unscale_and_update(run, clone):
    scaler, weight, optimizer = run
    clone(scaler).step(optimizer)
    assert weight.item() == -2
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="cannot be copied"):
        clone(scaler)
    scaler.update()
    assert clone(scaler).state_dict() == scaler.state_dict()


@pytest.mark.parametrize("enable", [True, False])
def test_an_earlier_bf16_region_does_not_switch_the_scaler_off(enable):
    with amp.auto_cast(enable, dtype="bfloat16"):
        amp.neg(floats(1))
    scaler = amp.GradScaler()
    weight, optimizer = weight_and_optimizer()
    iterate(scaler, weight, optimizer, np.inf)
    assert (scaler.is_enabled(), weight.item(), scaler.get_scale()) == (True, 0, 32768)


def test_scale_takes_numbers_arrays_and_nests():
    scaler = amp.GradScaler()
    assert scaler.scale(1.0) == 65536
    scaled = scaler.scale({"a": (floats(0, 2, dtype=FP16), None), "b": [amp.tensor(np.float16(1))]})
    assert (scaled["a"][0].tolist(), scaled["a"][0].dtype, scaled["a"][1]) == ([0, 131072], FP32, None)
    assert (scaled["b"][0].shape, scaled["b"][0].item()) == ((), 65536)
    with pytest.raises(TypeError, match="not str"):
        scaler.scale("loss")


def test_accumulation_keeps_one_scale_whatever_is_set_in_between(run):
    scaler, weight, optimizer = run
    scaler.update(new_scale=4)
    backward(scaler, weight, 3.0)
    scaler.step(optimizer)
    assert (weight.item(), scaler.get_scale()) == (-5, 4)


def test_a_new_scale_applies_at_once_while_no_gradient_has_the_old_one():
    scaler, one = amp.GradScaler(), amp.tensor(1.0)
    scaler.scale(one)
    scaler.update(new_scale=floats(8))
    assert scaler.scale(one).item() == 8


def test_a_fixed_scale_skips_and_needs_no_update():
    scaler = amp.GradScaler(init_loss_scaling=8.0, use_dynamic_loss_scaling=False)
    weight, optimizer = weight_and_optimizer()
    for gradient in (1.0, np.inf, 2.0):
        optimizer.zero_grad()
        backward(scaler, weight, gradient)
        scaler.step(optimizer)
    assert (weight.item(), scaler.get_scale(), scaler.skipped_steps) == (-3, 8, 1)


@pytest.mark.parametrize("off", [amp.GradScaler(False), amp.GradScaler("cuda", enabled=False)])
def test_a_disabled_scaler_passes_everything_through(off):
    weight, optimizer = weight_and_optimizer()
    iterate(off, weight, optimizer, 2.0)
    off.load_state_dict({"scale": 3})
    assert (weight.item(), weight.grad.item(), off.get_scale(), off.state_dict()) == (-2, 2, 1, {})


def test_both_peers_constructors_and_accessors():
    paddle, torch = (
        amp.GradScaler(True, 8.0, 3.0, 0.25, 7, 1, True),
        amp.GradScaler("cuda", 8.0, 3.0, 0.25, 7),
    )
    assert paddle.state_dict() == torch.state_dict()
    names = ("init_loss_scaling", "incr_ratio", "decr_ratio", "incr_every_n_steps", "decr_every_n_nan_or_inf")
    assert [getattr(torch, f"get_{name}")() for name in names] == [8, 3, 0.25, 7, 1]
    for name, value in zip(names, (16, 4, 0.125, 9, 2), strict=True):
        getattr(paddle, f"set_{name}")(**{f"new_{name}": value})
    names = ("scale", "growth_factor", "backoff_factor", "growth_interval", "decr_every_n_nan_or_inf")
    assert [getattr(paddle, f"get_{name}")() for name in names] == [16, 4, 0.125, 9, 2]
    assert paddle.is_enable()
    assert paddle.is_use_dynamic_loss_scaling()
    assert (amp.AmpScaler().get_scale(), amp.AmpScaler().get_growth_interval()) == (32768, 1000)


def test_a_scale_may_come_first_as_in_the_scaler_of_torch_cuda():
    scaler = amp.GradScaler(4096.0, 4.0, 0.25, 7)
    assert (scaler.get_scale(), scaler.get_growth_factor(), scaler.get_growth_interval()) == (4096, 4, 7)
    assert not amp.GradScaler(0).is_enabled()


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {"enable": 1024.0}, "init_scale="),
        ((), {"scale": 2}, "no argument 'scale'"),
        ((True, 2.0), {"init_scale": 2}, "mean the same"),
    ],
)
def test_a_misspelt_constructor_call_is_explained(args, kwargs, cause):
    with pytest.raises(TypeError, match=cause):
        amp.GradScaler(*args, **kwargs)


def test_an_iteration_that_missed_its_update_is_followed_by_one_that_trains(run):
    scaler, weight, optimizer = run
    scaler.step(optimizer)
    before = weight.item()
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match=r"ended without update\(\)"):
        iterate(scaler, weight, optimizer, 3.0)
    assert weight.item() == before - 3


def test_a_loop_that_never_updates_is_stopped(run):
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

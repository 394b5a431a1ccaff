"""The settings of `GradScaler`, and gradients of unusual layouts and dtypes."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, backward, floats, iterate, weight_and_optimizer

import amp

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def run():
    """Return a scaler at 1024 that grows on every clean step, a weight of gradient 2, and its optimizer."""
    scaler = amp.GradScaler(init_scale=1024.0, growth_interval=1)
    weight, optimizer = weight_and_optimizer()
    backward(scaler, weight, 2.0)
    return scaler, weight, optimizer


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


@pytest.mark.parametrize("together", [True, False])
def test_a_buffer_that_two_parameters_share_is_unscaled_once(run, together):
    scaler = run[0]
    (a, first), (b, second) = weight_and_optimizer(), weight_and_optimizer()
    a.grad = b.grad = floats(1024)
    for optimizer in [amp.optim.SGD([a, b], lr=1.0)] if together else [first, second]:
        scaler.step(optimizer)
    assert (a.item(), b.item()) == (-1, -1)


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


def test_scale_takes_numbers_arrays_and_nests():
    scaler = amp.GradScaler()
    assert scaler.scale(1.0) == 65536
    scaled = scaler.scale({"a": (floats(0, 2, dtype=FP16), None), "b": [amp.tensor(np.float16(1))]})
    assert (scaled["a"][0].tolist(), scaled["a"][0].dtype, scaled["a"][1]) == ([0, 131072], FP32, None)
    assert (scaled["b"][0].shape, scaled["b"][0].item()) == ((), 65536)
    with pytest.raises(TypeError, match="not str"):
        scaler.scale("loss")


def test_a_new_scale_applies_at_once_while_no_gradient_has_the_old_one():
    scaler, one = amp.GradScaler(), amp.tensor(1.0)
    scaler.scale(one)
    scaler.update(new_scale=floats(8))
    assert scaler.scale(one).item() == 8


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

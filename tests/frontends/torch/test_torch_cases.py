"""Small inputs that break other AMP tools."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp


def unit(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


def sgd(*values):
    weight = nn.Parameter(torch.tensor(values))
    return weight, torch.optim.SGD([weight], lr=1.0)


def train(scaler, optimizer, loss):
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


X = torch.tensor([[300.0]])


def test_a_black_listed_linear_does_not_overflow():
    with amp.auto_cast():
        assert unit(300)(X).item() == math.inf
    with amp.auto_cast(custom_black_list={"linear"}):
        assert unit(300)(X.half()).item() == 90000


@pytest.mark.parametrize(
    "disabled",
    [
        lambda: amp.auto_cast(False),
        lambda: amp.autocast("cuda", enabled=False),
        lambda: torch.autocast("cpu", enabled=False),
        lambda: torch.autocast("cuda", enabled=False),
    ],
)
def test_a_disabled_region_holds_whatever_device_it_names(disabled):
    with amp.auto_cast(device="npu"):
        with disabled():
            assert unit(300)(X).item() == 90000
            with amp.auto_cast():
                assert unit(1)(X).dtype == torch.float16
            assert unit(300)(X).item() == 90000
        assert unit(1)(X).dtype == torch.float16


def test_fp32_addition_stays_fp32():
    with amp.auto_cast():
        total = torch.ones(1) + torch.full((1,), 2.0)
    assert (total.dtype, total.item()) == (torch.float32, 3)


@pytest.mark.parametrize(
    "fill",
    [
        lambda scores, mask: scores.masked_fill(mask, -1e9),
        lambda scores, mask: scores.masked_fill_(mask, torch.finfo(torch.float32).min),
        lambda scores, mask: scores.masked_fill(mask, torch.tensor(-1e9)),
        lambda scores, mask: torch.where(mask, -1e9, scores),
        lambda scores, mask: torch.where(mask, torch.tensor(-1e9), scores),
        lambda scores, mask: (scores.__setitem__(mask, -1e9), scores)[1],
    ],
)
def test_a_large_fill_clamps(fill):
    scores = torch.tensor([[1.0, 2.0], [1.0, 2.0]]).half()
    with amp.auto_cast():
        filled = fill(scores, torch.tensor([[False, True], [True, True]]))
        assert filled.dtype == torch.float16
        assert filled.softmax(-1).tolist() == [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("affine", [True, False])
def test_an_overflowed_batch_leaves_running_statistics_alone(affine):
    norm, reference = nn.BatchNorm1d(1, affine=affine), nn.BatchNorm1d(1)
    with amp.auto_cast():
        norm(torch.tensor([[math.inf], [300]]).half())
        assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)
        norm(torch.tensor([[100.0], [300]]).half())
    reference(torch.tensor([[100.0], [300]]))
    torch.testing.assert_close(norm.running_var, reference.running_var)
    torch.testing.assert_close(norm.running_mean, reference.running_mean)


def test_saturation_is_reported():
    with (
        pytest.warns(RuntimeWarning, match="linear overflowed in the forward"),
        amp.auto_cast(device="npu-910"),
    ):
        y = unit(300)(X)
    assert y.item() == 65504
    assert not amp.check_finite(y, device="npu-910")


def test_the_scale_stops_at_its_floor_and_training_resumes():
    (weight, optimizer), scaler = sgd(1.0), amp.GradScaler()
    with pytest.warns(RuntimeWarning, match="forward pass") as caught:
        for _ in range(166):
            train(scaler, optimizer, weight.sum() * math.nan)
    assert (len(caught), scaler.get_scale()) == (1, 1)
    train(scaler, optimizer, weight.sum() * 0.25)
    assert weight.item() == 0.75


def test_a_gradient_that_overflows_in_unscaling_skips_the_step():
    (weight, optimizer), scaler = sgd(1.0), amp.GradScaler(init_scale=0.25, min_scale=0.25)
    scaler.scale(weight.sum()).backward()
    weight.grad.fill_(2e38)
    scaler.step(optimizer)
    assert scaler.skipped and weight.item() == 1


def test_the_scale_never_reaches_infinity():
    (weight, optimizer), scaler = sgd(1.0), amp.GradScaler(growth_interval=1)
    for _ in range(150):
        train(scaler, optimizer, weight.sum() * 0)
    assert 65536 < scaler.get_scale() < torch.finfo(torch.float32).max


def test_a_scheduler_can_follow_the_steps_taken():
    (weight, optimizer), scaler = sgd(1.0), amp.GradScaler()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for step in range(10):
        train(scaler, optimizer, weight.sum() * (math.inf if step in (0, 4, 5) else 1))
        if not scaler.skipped:
            scheduler.step()
    assert scheduler.last_epoch == 7


def test_skips_at_a_fixed_scale_are_counted():
    (weight, optimizer), scaler = sgd(1.0), amp.GradScaler(init_scale=1.0, use_dynamic_loss_scaling=False)
    with pytest.warns(RuntimeWarning, match="skipped"):
        for _ in range(100):
            train(scaler, optimizer, weight.bfloat16().sum() * math.nan)
    assert scaler.skipped_steps == 100


def test_clipping_after_unscaling():
    (weight, optimizer), scaler = sgd(0.0, 0.0), amp.GradScaler()
    scaler.scale(weight @ torch.tensor([3.0, 4.0])).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_([weight], 1.0)
    scaler.step(optimizer)
    torch.testing.assert_close(weight.data, torch.tensor([-0.6, -0.8]))


def test_backward_after_unscaling_is_refused():
    (weight, optimizer), scaler = sgd(0.0), amp.GradScaler(init_scale=1024.0)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.scale(weight.sum() * 2).backward()
    with pytest.raises(RuntimeError, match="partly scaled"):
        scaler.step(optimizer)
    assert weight.item() == 0


def test_a_loaded_scaler_keeps_its_count():
    (weight, optimizer), scaler, loaded = sgd(0.0), amp.GradScaler(), amp.GradScaler()
    for _ in range(1999):
        train(scaler, optimizer, weight.sum())
    loaded.load_state_dict(scaler.state_dict())
    train(loaded, optimizer, weight.sum())
    assert loaded.get_scale() == 2 * 65536


@pytest.mark.parametrize("master_weight", [None, False])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_adam_on_fp16_weights(options, master_weight):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3, eps=1e-8, **options)
    amp.decorate(layer, optimizer, level="O2", master_weight=master_weight)
    layer.weight.grad = torch.tensor([[0, 0.001]]).to(
        dtype := torch.half if master_weight is False else torch.float
    )
    optimizer.step()
    assert torch.equal(layer.weight, torch.tensor([[1, 0.999]]).to(dtype))


def test_no_cast_is_cached():
    layer = unit(1)
    with amp.auto_cast():
        with torch.no_grad():
            layer(X)
        layer(X).backward()
        assert layer.weight.grad.item() == 300
        layer.weight.data.fill_(0.5)
        assert layer(torch.ones(1, 1)).item() == 0.5


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sums_accumulate_in_fp32(level):
    with amp.auto_cast(level=level):
        assert torch.ones(3000, 2).half().sum(0).tolist() == [3000, 3000]
        assert torch.ones(1000).bfloat16().sum().item() == 1000


def test_scalars_are_not_rounded_first():
    small, large = torch.tensor([2.0**-10]).half(), torch.tensor([-60000.0]).half()
    with amp.auto_cast():
        results = [small * 65536.0, torch.tensor(65536.0) * small, large + 70000.0, 10000 - (-large) - 1e4]
    assert [each.dtype for each in results] == [torch.float16] * 4
    assert [each.item() for each in results[:3]] == [64, 64, 10000]


def test_in_place_out_and_dtype_calls_are_left_alone():
    x, out = torch.full((2, 2), 300.0), torch.empty(2, 2)
    with amp.auto_cast(level="O2", use_promote=False):
        assert torch.mm(x, x, out=out) is out
        assert F.relu(x, inplace=True) is x and x.add_(1) is x
        assert torch.softmax(x, 0, torch.float32).dtype == x.sum(dtype=torch.float32).dtype == torch.float32
        for view in (x.view_as(x), x.T, x[0], x.detach(), x.diagonal(), torch.zeros_like(x), x.new_ones(1)):
            assert view.dtype == torch.float32
        assert torch.lerp(x, x, 0.5).dtype == torch.float16  # outside the vocabulary, so on no list
    assert out[0, 0] == 180000

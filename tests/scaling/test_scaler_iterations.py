"""Iterations that are not one backward pass and one step: closures, uneven optimizers, a missing `update`."""

import copy

import numpy as np
import pytest
import torch
from helpers import backward, weight_and_optimizer

import amp

pytestmark = pytest.mark.filterwarnings("error")


def test_a_hand_written_loop_without_update_is_stopped():
    scaler = amp.GradScaler()
    with pytest.raises(RuntimeError, match=r"scaler\.update\(\)"):
        for _ in range(50):
            scaler.unscale_([scaler.scale(np.ones(1, np.float32))])
    scaler.update()
    assert scaler.unscale_([scaler.scale(np.ones(1, np.float32))])


def torch_weight_and_optimizer():
    return (weight := torch.zeros(1, requires_grad=True)), torch.optim.SGD([weight], lr=1.0)


@pytest.mark.parametrize("make", [weight_and_optimizer, torch_weight_and_optimizer])
@pytest.mark.parametrize("change", ["grows", "overflow", "forced"])
@pytest.mark.parametrize("order", [1, -1])
def test_gradients_that_are_carried_over_follow_the_scale(make, change, order):
    scaler = amp.GradScaler(init_scale=8.0, growth_interval=1 if change == "grows" else 100)
    (first, often), (second, seldom) = make(), make()
    for step in range(4):
        often.zero_grad()
        for loss in [
            second.sum(),
            *(first.sum() * (np.inf if change == "overflow" else 1) for _ in range(3)),
        ][::order]:
            scaler.scale(loss).backward()
        scaler.step(often)
        if step % 2:
            scaler.step(seldom)
            seldom.zero_grad()
        scaler.update(3.0 + step if change == "forced" else None)
    assert second.item() == pytest.approx(-4, rel=1e-6)


def least_squares(scaler, scales=True, **options):
    torch.manual_seed(0)
    x, y, layer = torch.randn(64, 3), torch.randn(64, 1), torch.nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.LBFGS(layer.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        with amp.auto_cast():
            loss = 100 * torch.nn.functional.mse_loss(layer(x), y)
        (scaler.scale(loss) if scales else loss).backward()
        return loss

    return layer, optimizer, closure, torch.linalg.lstsq(x, y).solution.T


@pytest.mark.parametrize("options", [{}, {"line_search_fn": "strong_wolfe"}, {"scales": False}], ids=str)
def test_lbfgs_finds_the_minimum_in_one_step_though_the_first_scale_overflows(options):
    scaler = amp.GradScaler()
    layer, optimizer, closure, expected = least_squares(scaler, **options)
    assert scaler.step(optimizer, closure) > 0
    scaler.update()
    torch.testing.assert_close(layer.weight, expected, rtol=0, atol=2e-3)
    assert not scaler.skipped and (scaler.get_scale() < 65536) == ("scales" not in options)


def test_a_step_whose_closure_fails_half_way_is_undone():
    scaler = amp.GradScaler(init_scale=4.0)
    layer, optimizer, closure, _ = least_squares(scaler, max_iter=3, lr=0.1)
    scaler.step(optimizer, closure)
    scaler.update()
    before, factors = layer.weight.clone(), iter([1, 1, torch.nan])
    state = copy.deepcopy(optimizer.state[layer.weight])

    def failing():
        loss = closure() * (factor := next(factors))
        layer.weight.grad *= factor
        return loss

    scaler.step(optimizer, closure=failing)
    scaler.update()
    assert scaler.skipped and scaler.get_scale() == 2 and torch.equal(layer.weight, before)
    torch.testing.assert_close(optimizer.state[layer.weight], state, rtol=0, atol=0)


def test_a_closure_may_add_to_earlier_micro_batches():
    scaler, (weight, optimizer) = amp.GradScaler(init_scale=8.0), weight_and_optimizer()
    backward(scaler, weight, 1.0)
    scaler.step(optimizer, lambda: backward(scaler, weight, 2.0))
    assert weight.item() == -3


def test_a_gradient_that_is_a_lazy_conjugate():
    weight, scaler = torch.tensor([1 + 2j], requires_grad=True), amp.GradScaler()
    scaler.scale((weight.conj() * 1j).real.sum()).backward()
    assert amp.check_finite(weight.grad)
    scaler.step(torch.optim.SGD([weight], lr=1.0))
    assert weight.item() == 1 + 1j


def test_closures_at_a_fixed_scale_need_no_update():
    scaler = amp.GradScaler(init_scale=8.0, use_dynamic_loss_scaling=False)
    weight, optimizer = weight_and_optimizer()
    for _ in range(3):
        scaler.step(optimizer, lambda: optimizer.zero_grad() or backward(scaler, weight, 2.0))
    assert weight.item() == -6

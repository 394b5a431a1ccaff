"""Small inputs that break other AMP tools, in spellings that only PyTorch has."""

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


X = torch.tensor([[300.0]])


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


def test_float_power_keeps_an_fp32_exponent_and_its_gradient():
    base, exponent = torch.tensor([8.0]).half(), torch.tensor(7.001, requires_grad=True)
    with amp.auto_cast():
        power = torch.float_power(base, exponent)
    power.backward()
    assert power.item() == pytest.approx(8 ** exponent.item())
    assert exponent.grad.item() == pytest.approx(power.item() * math.log(8))

"""What the lists and levels cast, on every front end, and small inputs that break other AMP tools."""

from collections import OrderedDict

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, PROFILES

import amp

pytestmark = pytest.mark.filterwarnings("error", "ignore:When training, we now always")  # Paddle's norms


@pytest.mark.parametrize("low", [FP16, BF16], ids=str)
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"level": "O0"}, "fp32 low low fp32"),
        ({"level": "OD"}, "low fp32 fp32 fp32"),
        ({"level": "O1"}, "low fp32 low fp32"),
        ({"level": "O2"}, "low low low fp32"),
        ({"level": "O2", "use_promote": False}, "low low low low"),
        ({"custom_white_list": ["exp", "add"]}, "low low low low"),
        ({"custom_black_list": ["matmul", "relu"]}, "fp32 fp32 fp32 fp32"),
    ],
    ids=str,
)
def test_a_white_a_black_and_two_unlisted_ops(end, settings, expected, low):
    """`exp` is on the black list of every level but O2."""
    wide, narrow = end.floats([1]), end.floats([1], dtype=low)
    with amp.auto_cast(device="gpu", dtype=low, **settings):
        results = [wide @ wide, narrow.exp(), end.functional.relu(narrow), narrow + wide]
    assert list(map(end.dtype, results)) == [low if each == "low" else FP32 for each in expected.split()]


@pytest.mark.parametrize("device", PROFILES)
def test_a_black_listed_linear_does_not_overflow(end, device):
    with amp.auto_cast():
        assert end.linear_of(300)(end.floats([300])).item() == np.inf
    with amp.auto_cast(device=device, custom_black_list={"linear"}):
        product = end.linear_of(300)(end.floats([300], dtype=FP16)).item()
    assert product == pytest.approx(90000, rel=0 if device == "cpu" else 1e-6)


def test_an_fp32_sum_stays_fp32_and_explain_says_why(end):
    with amp.auto_cast():
        total = end.floats(1) + end.floats(2)
    assert (end.dtype(total), total.item()) == (FP32, 3)
    assert "on no list, so O1 promotes" in amp.Policy().explain("add", FP32, FP32).reason


@pytest.mark.parametrize("device", PROFILES)
def test_masking_with_a_huge_scalar(end, device):
    end.skip_without("clamped fills")
    scores, mask = end.floats([1, 2], [1, 2], dtype=FP16), end.tensor(np.array([[False, True], [True, True]]))
    with amp.auto_cast(device=device):
        for masked in (scores.masked_fill(mask, -1e9), end.ops.where(mask, -1e9, scores)):
            assert end.dtype(masked) == FP16
            assert end.ops.softmax(masked, -1).tolist() == [[1, 0], [0.5, 0.5]]


@pytest.mark.parametrize("affine", [True, False])
def test_an_overflowed_batch_leaves_the_running_statistics(end, affine):
    norm = end.nn.BatchNorm1d(1, affine=affine)
    with amp.auto_cast():
        norm(end.floats([np.inf], [300], dtype=FP16))
        assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)
        norm(end.floats([100], [300], dtype=FP16))
    variance = 10000 if "unbiased variance" in end.lacks else 20000
    assert (norm.running_mean.item(), norm.running_var.item()) == pytest.approx((20, 0.9 + variance / 10))


def test_no_cast_of_a_weight_is_cached(end):
    layer = end.linear_of(1)
    with amp.auto_cast():
        with end.no_grad():
            layer(end.floats([3]))
        layer(end.floats([3])).sum().backward()
        assert layer.weight.grad.item() == 3
        end.optim.SGD(layer.parameters(), lr=0.25).step()
        assert layer(end.floats([1])).item() == 0.25
        layer.weight.data[...] = 0.5
        assert layer(end.floats([1])).item() == 0.5


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_long_sums_of_16_bit_ones(end, level):
    with amp.auto_cast(level=level):
        assert end.tensor(np.ones((3000, 2), FP16)).sum(0).tolist() == [3000, 3000]
        assert end.tensor(np.ones(1000, BF16)).sum().item() == 1000


def tree(end):
    encoder = end.nn.Sequential(OrderedDict(wi=end.linear_of(1), wo=end.linear_of(1)))
    return end.nn.Sequential(OrderedDict(encoder=encoder, head=end.linear_of(1)))


def layers_in_fp32(end, called, **arguments):
    events = []
    with amp.observe(events.append), amp.auto_cast(**arguments):
        called(end.floats([1]))
    return [event.module for event in events if end.dtype(event.outputs[0]) == FP32]


@pytest.mark.parametrize(
    ("white", "black", "expected"),
    [
        ([], ["linear@*.wo"], ["encoder.wo"]),
        ([], ["*@encoder"], ["encoder.wi", "encoder.wo"]),
        (["linear@encoder.wi"], ["linear"], ["encoder.wo", "head"]),
    ],
)
def test_scoped_entries_reach_their_modules(end, white, black, expected):
    assert layers_in_fp32(end, tree(end), custom_white_list=white, custom_black_list=black) == expected


def test_paths_start_at_model_which_a_nested_context_inherits(end):
    model = tree(end)
    assert layers_in_fp32(end, model[0], custom_black_list=["*@wo"]) == ["wo"]
    with amp.auto_cast(model=model):
        assert layers_in_fp32(end, model[0], custom_black_list=["*@encoder.wo"]) == ["encoder.wo"]


def test_a_scoped_entry_that_never_matched_warns(end):
    with pytest.warns(UserWarning, match="'linear@decoder' matched no op") as caught:
        layers_in_fp32(end, tree(end), custom_black_list=["linear@decoder", "linear@head"])
    assert len(caught) == 1

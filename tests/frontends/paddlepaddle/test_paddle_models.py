"""Idioms of other people's Paddle models, each of which once went wrong."""

import math

import pytest

import amp

paddle = pytest.importorskip("paddle")
nn, F = paddle.nn, paddle.nn.functional


class Doubling(paddle.autograd.PyLayer):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, gradient: gradient * 2)


HANDING_ON = {
    "adaptive pooling": lambda x: F.adaptive_avg_pool1d(x[None], 2),
    "contiguous": lambda x: x.T.contiguous(),
    "PyLayer": Doubling.apply,
    "recompute": lambda x: paddle.distributed.fleet.utils.recompute(nn.Tanh(), x),
    "data": lambda x: x.data,
    "detach": lambda x: x.detach(),
    "as_tensor": paddle.as_tensor,
    "copy_": lambda x: paddle.empty_like(x).copy_(x),
    "assign": lambda x: paddle.assign(x, paddle.empty_like(x)),
}


@pytest.mark.parametrize("hand_on", HANDING_ON.values(), ids=HANDING_ON)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_an_operand_is_traced_to_the_op_that_made_it(hand_on):
    layer, x, events = nn.Linear(4, 4), paddle.ones([4, 4]), []
    with amp.auto_cast(device="gpu"), amp.observe(events.append):
        hand_on(layer(x)).exp()
    assert [each.sources[0].call for each in events[1:]] == [each.call for each in events[:-1]]


def test_an_overflow_is_not_blamed_on_the_pooling_after_it():
    model = nn.Sequential(nn.Conv2D(1, 2, 1, bias_attr=False), nn.AdaptiveAvgPool2D(1))
    model[0].weight.set_value(paddle.full([2, 1, 1, 1], 300.0))
    images = paddle.to_tensor([[[[300.0, 1.0], [1.0, 1.0]]]])
    report = amp.diagnose(model, lambda model, x: model(x).mean(), [images], policy=amp.Policy(device="gpu"))
    assert [(each.op, each.module) for each in report.findings] == [("conv2d", "0")]


MASKING = {
    "masked_fill": lambda x, mask: x.masked_fill(mask < 0, -math.inf),
    "masked_fill_": lambda x, mask: x.masked_fill_(mask < 0, -math.inf),
    "where": lambda x, mask: paddle.where(mask < 0, mask, x),
    "triu": lambda _, mask: paddle.triu(mask, 1),
    "concat": lambda x, mask: paddle.concat([x, mask], 1),
    "pad": lambda x, _: F.pad(x, [0, 0, 1, 1], value=-math.inf),
    "expand": lambda _, mask: mask.expand([2, 1, 2]),
}


@pytest.mark.filterwarnings("error::amp.OverflowWarning")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("masked", MASKING.values(), ids=MASKING)
def test_a_mask_is_no_overflow_on_a_device_that_saturates(masked, dtype):
    x, mask = paddle.ones([1, 2], dtype), paddle.to_tensor([[0.0, -math.inf]], dtype)
    with amp.auto_cast(device="npu-910"):
        result = masked(x, mask)
        assert F.softmax(result).sum().item() == pytest.approx(result.size / result.shape[-1], rel=1e-3)
    assert result.dtype == x.dtype and result.numpy().min() == -math.inf

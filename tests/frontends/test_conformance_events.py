"""What observers are told on every front end: ops, module paths, dtypes, FLOPs and saturation."""

import numpy as np
import pytest
from helpers import FP16, FP32, assert_same_bits, randn

import amp


def record(run):
    """Return the events of `run()` in the forward phase, and those in the backward phase."""
    events = []
    with amp.observe(events.append):
        run()
    return [[each for each in events if each.phase == phase] for phase in ("forward", "backward")]


def test_observers_see_both_phases_with_paths_and_flops(end):
    model, events = (
        end.nn.Sequential(end.nn.Linear(4, 5), end.nn.Sequential(end.nn.ReLU(), end.nn.Linear(5, 2))),
        [],
    )
    with amp.observe(events.append):
        with amp.auto_cast(custom_black_list={"linear@1"}):
            loss = model(end.tensor(randn(3, 4))).sum()
        loss.backward()
    forward = [
        ("linear", "0", FP16, 120),
        ("relu", "1.0", FP16, 0),
        ("linear", "1.1", FP32, 60),
        ("sum", None, FP32, 0),
    ]
    backward = [
        ("sum", None, FP32, 0),
        ("linear", "1.1", FP32, 120),
        ("relu", "1.0", FP16, 0),
        ("linear", "0", FP16, 120),
    ]
    assert [(e.op, e.module, e.decision.dtype, e.flops) for e in events] == forward + backward
    assert [e.call for e in events[:4]] == [e.call for e in events[:3:-1]]


def test_an_event_holds_the_operands_before_casting_and_their_gradients(end):
    layer, x = end.nn.Linear(4, 6), end.tensor(randn(5, 4))
    ones = np.ones((5, 6), FP16)
    run = amp.auto_cast()(lambda: layer(x).backward(end.tensor(ones)))
    ([forward], [backward]) = record(run)
    assert [id(each) for each in forward.inputs] == [id(x), id(layer.weight), id(layer.bias)]
    assert (end.dtype(forward.outputs[0]), forward.decision.rule, forward.policy) == (
        FP16,
        "white",
        amp.Policy(),
    )
    assert (forward.flops, backward.flops) == (2 * 5 * 4 * 6, 2 * 5 * 4 * 6)
    assert_same_bits(end.numpy(backward.inputs[0]), ones)
    assert backward.outputs[0] is None
    assert (
        backward.outputs[1].tolist() == layer.weight.grad.tolist() and backward.outputs[2].tolist() == [5] * 6
    )


def test_saturation_is_marked_in_the_op_and_phase_where_it_happens(end, saturating):
    x, w = end.floats([300]), end.floats([2]).requires_grad_()
    forward, backward = record(amp.auto_cast(device="npu-910")(lambda: ((x @ w).float() * 1000).backward()))
    assert [(each.op, each.saturated) for each in forward + backward if each.op != "cast"] == [
        *[("matmul", False), ("mul", False)],
        *[("mul", False), ("matmul", True)],
    ]


@pytest.mark.parametrize(
    ("name", "shapes", "multiplications"),
    [
        ("linear", [(2, 3, 8), (5, 8), (5,)], 6 * 5 * 8),
        ("conv1d", [(2, 4, 9), (6, 4, 3)], 2 * 6 * 7 * 4 * 3),
        ("conv2d", [(2, 4, 7, 7), (6, 4, 3, 3)], 2 * 6 * 25 * 4 * 9),
        ("conv_transpose2d", [(2, 4, 5, 5), (4, 3, 3, 3)], 2 * 4 * 25 * 3 * 9),
        ("scaled_dot_product_attention", [(1, 2, 6, 8), (1, 2, 7, 8), (1, 2, 7, 4)], 2 * 6 * 7 * (8 + 4)),
        ("gelu", [(3, 8)], 0),
    ],
)
def test_flops_are_two_for_each_multiplication_and_twice_as_many_in_backward(
    end, name, shapes, multiplications
):
    operands = [end.tensor(randn(*shape)).requires_grad_() for shape in shapes]
    run = amp.auto_cast()(lambda: getattr(end.functional, name)(*operands).sum().backward())
    assert [sum(each.flops for each in phase) for phase in record(run)] == [
        2 * multiplications,
        4 * multiplications,
    ]

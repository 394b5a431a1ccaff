import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import amp
from amp.frontends.events import observe
from amp.frontends.protocol import frontend_of


def record(run):
    events = []
    with observe(events.append):
        run()
    return [[each for each in events if each.phase == phase] for phase in ("forward", "backward")]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, x):
        x = self.norm(F.relu(self.up(x), inplace=True))
        if x.dtype != torch.float32:  # as T5 does
            x = x.float()
        return self.down(x * x).transpose(0, 1).exp().mean()


@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu2", "npu-910"])
@pytest.mark.parametrize("level", ["O0", "OD", "O1", "O2"])
def test_any_policy_gives_the_events_of_a_plain_run(level, device):
    model, x = Mixed(), torch.randn(5, 4)
    expected = [("linear", "up"), ("relu", ""), ("layer_norm", "norm"), ("mul", ""), ("linear", "down")]
    expected += [("transpose", ""), ("exp", ""), ("mean", "")]
    for function in (model, amp.auto_cast(level=level, device=device)(lambda x: model(x))):
        forward, backward = record(lambda: function(x).backward())  # noqa: B023
        assert [(each.op, each.module) for each in forward] == expected
        assert [(each.op, each.module, each.call) for each in reversed(backward)] == [
            (each.op, each.module, each.call) for each in forward
        ]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(2, 1, 3, 8), (4, 8, 5)]),
        (torch.addmm, [(5,), (3, 8), (8, 5)]),
        (lambda a, b: torch.einsum("...ik,...jk->...ij", a, b), [(2, 3, 8), (2, 5, 8)]),
        (lambda a, b: torch.tensordot(a, b, 2), [(2, 3, 8), (3, 8, 5)]),
        (lambda x, w: F.conv2d(x, w, groups=2), [(2, 4, 7, 7), (6, 2, 3, 3)]),
        (F.conv_transpose2d, [(2, 4, 5, 5), (4, 3, 3, 3)]),
        (F.scaled_dot_product_attention, [(2, 6, 8), (2, 7, 8), (2, 7, 4)]),
    ],
)
def test_flops_agree_with_pytorchs_counter(function, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    ([event], _) = record(lambda: function(*inputs))
    assert event.flops == counter.get_total_flops() > 0


def test_a_backward_pass_to_some_operands_is_reported():
    a, b = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    _, [event] = record(amp.auto_cast()(lambda: torch.autograd.grad(a @ b, a, torch.ones(2, 2).half())))
    assert event.outputs[0].tolist() == [[2, 2], [2, 2]] and event.outputs[1] is None


def test_the_tape_is_freed_without_the_collector():
    model = Mixed()
    gc.disable()
    try:
        seen = []
        with observe(lambda e: seen.append(weakref.ref(e.outputs[0]))), amp.auto_cast(device="npu-910"):
            loss = model(torch.randn(5, 4))
        del loss
        assert seen and all(each() is None for each in seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int64])
def test_numpy_shares_the_values(dtype):
    tensor = torch.arange(6).to(dtype).reshape(2, 3).T
    frontend = frontend_of(tensor)
    array = frontend.to_numpy(tensor)
    assert array.dtype == frontend.dtype(tensor) and array.astype(float).tolist() == tensor.tolist()
    assert frontend.from_numpy(array).data_ptr() == tensor.data_ptr()


def test_random_state_round_trips():
    frontend = frontend_of(torch.ones(1))
    state, first = frontend.random_state(), torch.rand(3)
    frontend.set_random_state(state)
    assert torch.equal(torch.rand(3), first)


def test_a_write_into_a_view_is_reported_in_its_place():
    x = torch.ones(3, requires_grad=True)

    def run():
        y = x.exp() + 1
        y[1:].mul_(2)
        y.sum().backward()

    _, backward = record(run)
    assert [each.op for each in backward] == ["sum", "mul", "add", "exp"]
    assert backward[1].outputs[0].tolist() == [1, 2, 2]


def test_backward_reaches_only_observers_that_saw_the_forward_and_remain():
    x, early, late = torch.ones(2, requires_grad=True), [], []
    with observe(early.append):
        y = x.sum()
    with observe(late.append):
        y.backward()
    assert ([each.phase for each in early], late) == (["forward"], [])


@torch.library.custom_op("amp_tests::opaque_product", mutates_args=())
def opaque_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


@pytest.mark.parametrize("product", [torch.mm, opaque_product], ids=["listed", "foreign"])
def test_inference_mode_is_observed_with_gradients_switched_on(product):
    """Nothing is recorded there, whatever `is_grad_enabled` says."""
    x, weight = torch.ones(2, 3), torch.ones(3, 4, requires_grad=True)
    with torch.inference_mode(), torch.enable_grad():
        forward, backward = record(lambda: product(x, weight))
    assert [each.flops + each.unseen_flops for each in forward] == [2 * 2 * 3 * 4]
    assert backward == []

"""Master weights, unscaling, and both under DistributedDataParallel."""

import copy
import io
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amp

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def setup(device="cpu", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return amp.decorate(model, optimizer, level="O2", **options)


def train(model, optimizer, steps, set_to_none=True):
    device, scaler = next(model.parameters()).device, amp.GradScaler(init_scale=1024.0)
    x, y = torch.linspace(-1, 1, 16, device=device).reshape(4, 4), torch.tensor([0, 1, 1, 0], device=device)
    for _ in range(steps):
        with amp.auto_cast(level="O2"):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none)
    return loss.item()


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def one_weight(value, make_optimizer, **options):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return amp.decorate(layer, make_optimizer(layer.parameters()), level="O2", **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("master_grad", [False, True])
def test_o2_trains_with_16_bit_weights_and_fp32_state(master_grad, device):
    model, optimizer = setup(device, master_weight=False, master_grad=master_grad, save_dtype="float32")
    assert train(model, optimizer, 1) > 4 * train(model, optimizer, 100)
    assert [layer.weight.dtype for layer in (model[0], model[1])] == [torch.half, torch.float]
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert {optimizer.state[each]["exp_avg"].dtype for each in model.parameters()} == {torch.float}
    assert {each.dtype for each in model.state_dict().values()} == {torch.float}


@pytest.mark.parametrize("master_weight", [None, False])
def test_unscaling_keeps_a_gradient_too_small_for_fp16(master_weight):
    layer, optimizer = one_weight(
        0.0, lambda weights: torch.optim.SGD(weights, lr=2.0**30), master_weight=master_weight
    )
    scaler = amp.GradScaler()
    scaler.scale(layer.weight.float().sum() * 2.0**-30).backward()
    scaler.step(optimizer)
    assert layer.weight.item() == -1


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("master_weight", [None, False])
def test_a_resumed_run_is_bit_identical(master_weight, optimizer_first):
    (model, optimizer), (resumed, resumed_optimizer) = (setup(master_weight=master_weight) for _ in range(2))
    file = io.BytesIO()
    train(model, optimizer, 5)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    loads = list(zip((resumed, resumed_optimizer), torch.load(file), strict=True))
    for owner, state in loads[:: -1 if optimizer_first else 1]:
        owner.load_state_dict(state)
    assert train(model, optimizer, 20) == train(resumed, resumed_optimizer, 20)
    assert same_weights(model, resumed)


def test_masters_of_another_model_are_refused_before_anything_changes():
    (model, optimizer), (_, fresh) = setup(), setup()
    train(model, optimizer, 1)
    state = copy.deepcopy(optimizer.state_dict())
    state["master_weights"] = {0: torch.ones(3)}
    with pytest.raises(ValueError, match="fits no parameter"):
        fresh.load_state_dict(state)
    assert not fresh.state


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_may_come_before_or_after_decorate(scheduler_first):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    if not scheduler_first:
        amp.decorate(layer, optimizer, level="O2")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    amp.decorate(layer, optimizer, level="O2")
    for _ in range(3):
        layer.weight.grad = torch.ones(1, 1)
        optimizer.step()
        scheduler.step()
    assert layer.weight.item() == -1.75


@pytest.mark.parametrize("master_weight", [None, False])
def test_closures_see_the_updated_weights_and_errors_restore_the_optimizer(master_weight):
    layer, optimizer = one_weight(0.0, torch.optim.LBFGS, master_weight=master_weight)

    def closure():
        optimizer.zero_grad()
        loss = (layer.weight.float() - 3).square().sum()
        loss.backward()
        return loss

    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert optimizer.param_groups[0]["params"][0] is layer.weight
    optimizer.step(closure)
    assert layer.weight.item() == 3


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("factor", "expected"), [(1.0, -2.0), (2e38, 0.0)])
def test_sparse_gradients_are_summed_before_the_check(factor, expected, level):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    optimizer, scaler = torch.optim.SGD(table.parameters(), lr=1.0), amp.GradScaler(init_scale=1.0)
    amp.decorate(table, optimizer, level=level, dtype="bfloat16")
    with amp.auto_cast(level=level, dtype="bfloat16"):
        loss = table(torch.tensor([1, 1])).float().sum() * factor
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert table.weight.flatten().tolist() == [0, expected, 0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double, torch.complex64])
@pytest.mark.parametrize("bad", [None, math.inf, -math.inf, math.nan])
def test_check_and_unscale(bad, dtype, device):
    whole = torch.full((100, 2), 8.0, dtype=dtype, device=device)
    column, other = whole[:, 0], whole[:3].clone()
    column[77] = bad or 8.0
    nest = {"a": [column, whole[:, 0], torch.empty(0)], "b": (other, other.view(-1))}
    assert amp.check_finite(nest) == amp.check_finite_and_unscale(nest, 4.0) == (bad is None)
    assert (whole[0].tolist(), other[0, 0].item()) == ([2, 8], 2)


def test_a_broadcast_gradient_is_refused_before_any_write():
    first = torch.ones(2)
    with pytest.raises(ValueError, match="broadcast"):
        amp.check_finite_and_unscale([first, torch.ones(1).expand(3)], 2.0)
    assert first.tolist() == [1, 1]


def test_a_step_reads_from_the_device_once_and_uses_no_fp64():
    kernels, dtypes = [], set()

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            kernels.append(func.__name__.partition(".")[0])
            dtypes.add(getattr(result, "dtype", None))
            return result

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    optimizer, scaler = torch.optim.SGD(model.parameters(), momentum=0.9), amp.GradScaler(init_scale=8.0)
    amp.decorate(model, optimizer, level="O2")
    with Kernels():
        with amp.auto_cast(level="O2"):
            loss = model(torch.randn(4, 4)).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert kernels.count("_local_scalar_dense") + kernels.count("is_nonzero") == 1
    assert kernels.count("_amp_foreach_non_finite_check_and_unscale_") == 1
    assert torch.float64 not in dtypes


@pytest.mark.parametrize(
    "options", [{}, {"master_weight": False}, {"master_weight": False, "master_grad": True}]
)
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_ddp_trains_as_the_bare_model_does(process_group, set_to_none, bucket_view, options):
    (model, optimizer), (inner, inner_optimizer) = setup(**options), setup(**options)
    wrapped = nn.parallel.DistributedDataParallel(inner, gradient_as_bucket_view=bucket_view)
    with pytest.warns(UserWarning, match="master_grad") if "master_grad" in options else nullcontext():
        assert train(model, optimizer, 5) == train(wrapped, inner_optimizer, 5, set_to_none)
    assert same_weights(model, inner)


def test_collectives_are_not_taken_for_the_ops_of_the_same_name(process_group):
    received = torch.zeros(2).half()
    with amp.auto_cast(level="O2"):
        torch.distributed.scatter(received, [torch.ones(2).half()])
    assert received.tolist() == [1, 1]


@pytest.mark.parametrize("master_weight", [None, False])
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_foreach_and_fused_adam_on_fp16_weights(options, master_weight):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.Adam(layer.parameters(), lr=1e-3, eps=1e-8, **options)
    amp.decorate(layer, optimizer, level="O2", master_weight=master_weight)
    layer.weight.grad = torch.tensor([[0, 0.001]]).to(
        dtype := torch.half if master_weight is False else torch.float
    )
    optimizer.step()
    assert torch.equal(layer.weight, torch.tensor([[1, 0.999]]).to(dtype))


def test_a_pytorch_model_without_values_can_be_decorated():
    layer = nn.Linear(2, 2, device="meta")
    assert str(amp.decorate(layer, level="O2", master_weight=False).weight.dtype) == "torch.float16"

"""Master weights under what only PyTorch's models and optimizers can do."""

import copy
import io

import numpy as np
import pytest
import torch
from adapters import TorchAdapter
from helpers import run_python
from master_runs import as_read, master, through_torch_save, train
from torch import nn

import amp

layer_of = TorchAdapter().linear_of


def test_nothing_of_pytorchs_optimizers_and_parameters_is_patched():
    code = """
import copy, torch
from torch.optim import optimizer as module
classes = torch.optim.Optimizer, torch.nn.Parameter
before = [dict(vars(each)) for each in classes]
import amp
for options in {}, {"master_weight": False}, {"updates": "stochastic"}:
    layer = torch.nn.Linear(1, 1)
    optimizer, scaler = torch.optim.SGD(layer.parameters()), amp.GradScaler()
    amp.decorate(layer, optimizer, level="O2", dtype="bfloat16", **options)
    with amp.auto_cast(level="O2", dtype="bfloat16"):
        scaler.scale(layer(torch.ones(1))).backward()
        assert [dict(vars(each)) for each in classes] == before
    scaler.step(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert [dict(vars(each)) for each in classes] == before
    hooks = module._global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks
    print(any(hooks) or any(optimizer._optimizer_step_post_hooks))
"""
    assert run_python(code).stdout.split() == ["False", "True", "True"]


def test_conversions_and_initialisers_act_as_in_fp32():
    layer = amp.decorate(layer_of(1.003), level="O2", dtype="bfloat16")
    assert master(layer.float()) == np.float32(1.003)
    assert abs(nn.init.orthogonal_(layer.weight).item()) == 1


@pytest.mark.parametrize(("start", "options"), [(torch.half, {}), (torch.float, {"master_weight": False})])
def test_parameters_that_share_memory_still_do_in_another_dtype(start, options):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)).to(start)
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    amp.decorate(model, level="O2", **options)
    model[0].weight.detach().add_(1)
    assert model[0].weight.dtype != start and torch.equal(model[1].weight, model[0].weight.T)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_keeps_fp32_gradients(duplicate):
    layer = duplicate(amp.decorate(layer_of(1.0), level="O2", master_weight=False, master_grad=True))
    for x in (2048.0, 1.0):
        layer(torch.tensor([x]).half()).backward()
    assert layer.weight.grad.item() == 2049


def test_a_parameter_still_loads_with_weights_only():
    torch.save(amp.decorate(layer_of(2.0), level="O2").weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).item() == 2


@pytest.mark.slow
def test_a_pickle_without_masters_trains_in_a_process_that_never_names_amp(tmp_path):
    layer = amp.decorate(layer_of(1.0), level="O2", master_weight=False)
    torch.save((layer, torch.optim.Adam(layer.parameters())), tmp_path / "run.pt")
    code = f"""
import torch
layer, optimizer = torch.load({str(tmp_path / "run.pt")!r}, weights_only=False)
layer.weight.grad = torch.full((1, 1), 1e-3).half()
optimizer.step()
print(layer.weight.item())
"""
    assert float(run_python(code).stdout) == np.float16(0.999)


def test_a_parameter_that_replaces_a_lowered_one_gets_a_master():
    layer = amp.decorate(layer_of(5.0), level="O2")
    layer.load_state_dict({"weight": torch.ones(1, 1).half()}, assign=True)
    layer.weight.grad = torch.full((1, 1), 1e-3)
    torch.optim.Adam(layer.parameters()).step()
    assert master(layer) == pytest.approx(0.999, abs=1e-6)
    with amp.auto_cast(level="O2"):
        layer(torch.ones(1))
    assert as_read(layer) == np.float16(0.999)


def test_the_scaler_gives_masters_to_fp16_weights_that_were_never_decorated():
    layer = layer_of(1.0).half()
    with pytest.warns(UserWarning, match="get fp32 master copies"):
        train(layer, torch.optim.Adam(layer.parameters()), 1e-3)
    assert master(layer) == pytest.approx(0.999, abs=1e-6)


def test_other_16_bit_models_are_left_to_pytorch():
    amp.decorate(layer_of(1.0), level="O2")
    layer = layer_of(1.0).bfloat16()
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.grad = torch.ones(1, 1).bfloat16()
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].dtype == torch.bfloat16
    assert set(optimizer.state_dict()) == {"state", "param_groups"}


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_without_masters_the_state_is_still_fp32(name):
    plain, layer = (
        layer_of(1.0),
        amp.decorate(layer_of(1.0), level="O2", master_weight=False),
    )
    for each in (plain, layer):
        train(each, getattr(torch.optim, name)(each.parameters()), 2.0**-14)  # whose square is 0 in fp16
    assert master(layer) == np.float16(master(plain)) != 1


class Counting(torch.optim.SGD):
    """Keeps its own attributes and settings, and calls its parent's step, which has hooks too."""

    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["seen"] = self.param_groups[0]["params"][0].dtype
        super().step()


@pytest.mark.parametrize("master_weight", [None, False])
def test_an_optimizer_keeps_what_it_notes_during_a_step_and_hooks_see_the_real_weights(master_weight):
    torch.optim.SGD([torch.ones(1)])
    layer = amp.decorate(layer_of(1.0), level="O2", master_weight=master_weight)
    optimizer = Counting(layer.parameters(), lr=0.25)
    seen = []
    handle = optimizer.register_step_post_hook(lambda *_: seen.append(layer.weight.item()))
    train(layer, optimizer, 1.0)
    handle.remove()
    train(layer, optimizer, 1.0)
    assert (optimizer.steps, optimizer.param_groups[0]["seen"], master(layer)) == (2, torch.float32, 0.5)
    assert seen[-1] == 0.75


@pytest.mark.parametrize("when", ["before", "after"])
def test_ctrl_c_in_a_step_leaves_the_weight_training(when):
    class Interrupted(torch.optim.SGD):
        armed = True

        def step(self):
            if when == "after" or not Interrupted.armed:
                super().step()
            if Interrupted.armed:
                Interrupted.armed = False
                raise KeyboardInterrupt

    layer = layer_of(1.0002)
    _, optimizer = amp.decorate(layer, Interrupted(layer.parameters(), lr=0.01), level="O2")
    scaler = amp.GradScaler(init_scale=8.0)
    for _ in range(3):
        try:
            scaler.scale(layer.weight.float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        except KeyboardInterrupt:
            assert optimizer.param_groups[0]["params"][0] is layer.weight
    assert master(layer) == pytest.approx(0.9702 if when == "after" else 0.9802, abs=1e-6)


def test_masters_that_were_saved_loaded_or_edited_in_inference_mode_train_on(tmp_path):
    layer = amp.decorate(layer_of(1.0002), level="O2")
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    with torch.inference_mode():
        amp.save(layer, tmp_path / "run")
        amp.load(tmp_path / "run", into=layer)
    train(layer, optimizer, 1.0)
    with torch.inference_mode(), amp.master_weights(layer):
        layer.weight += 1
    train(layer, optimizer, 1.0)
    assert master(layer) == pytest.approx(2, abs=1e-6)


def test_only_the_state_of_a_weight_that_was_widened_becomes_fp32():
    layers = layer_of(1.0).bfloat16(), layer_of(1.0)
    optimizer = torch.optim.Adagrad([layer.weight for layer in layers])
    optimizer.state[layers[1].weight]["by choice"] = torch.ones(1).bfloat16()
    train(amp.decorate(layers, level="O2")[0], optimizer, 1.0)
    amp.decorate(layers, optimizer, level="O2")
    assert optimizer.state[layers[0].weight]["sum"].dtype == torch.float32
    assert optimizer.state[layers[1].weight]["by choice"].dtype == torch.bfloat16

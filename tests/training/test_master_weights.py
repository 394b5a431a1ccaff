"""A master belongs to its parameter: whatever happens to the model or the optimizer, it is not lost."""

import copy
import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_python
from torch import nn

import amp

DATA = Path(__file__).parents[1] / "data"
ENDS = {"numpy": (amp.nn, amp.optim), "torch": (nn, torch.optim)}
each_end = pytest.mark.parametrize("end", ENDS)


def values(end, value):
    array = np.full((1, 1), value, np.float32)
    return torch.from_numpy(array) if end == "torch" else array


def layer_of(end, value):
    layer = ENDS[end][0].Linear(1, 1, bias=False)
    layer.load_state_dict({"weight": values(end, value)})
    return layer


def master(layer):
    with amp.master_weights(layer):
        return layer.weight.item()


def train(layer, optimizer, gradient, steps=1):
    scaler = amp.GradScaler(init_scale=1024.0)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(layer.weight.float().sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        assert not scaler.skipped


def through_torch_save(objects):
    torch.save(objects, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def obtain(end, way, make_optimizer, start=1.0):
    layer = layer_of(end, start)
    optimizer = make_optimizer(layer.parameters())
    amp.decorate(layer, None if way == "not given" else optimizer, level="O2")
    copies = {
        "deepcopy": copy.deepcopy,
        "pickle": lambda both: pickle.loads(pickle.dumps(both)),
        "torch.save": through_torch_save,
    }
    if way in copies:
        return copies[way]((layer, optimizer))
    return layer, make_optimizer(layer.parameters()) if way == "made later" else optimizer


WAYS = ["given", "not given", "made later", "deepcopy", "pickle", "torch.save"]


@each_end
@pytest.mark.parametrize("way", WAYS)
def test_adam_moves_a_weight_by_its_rate_however_the_optimizer_came_about(end, way):
    layer, optimizer = obtain(end, way, ENDS[end][1].Adam)
    train(layer, optimizer, 1e-3)
    assert master(layer) == pytest.approx(0.999, abs=1e-6)
    assert layer.weight.item() == np.float16(0.999)


@each_end
@pytest.mark.parametrize("way", WAYS)
def test_small_steps_add_up_however_the_optimizer_came_about(end, way):
    layer, optimizer = obtain(end, way, lambda weights: ENDS[end][1].SGD(weights, lr=1e-4), start=1.0002)
    train(layer, optimizer, 1.0, steps=100)
    assert master(layer) == pytest.approx(0.9902, abs=5e-6)


ALGORITHMS = [
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adamax",
    "AdamW",
    "ASGD",
    "NAdam",
    "RMSprop",
    "Rprop",
    "SGD",
]


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in ALGORITHMS), ("AdamW", {"fused": True}), ("Adam", {"foreach": True})],
    ids=str,
)
def test_each_optimizer_moves_the_masters_as_it_moves_fp32_weights_also_across_a_resume(name, options):
    torch.manual_seed(0)
    plain = nn.Linear(3, 2)
    lowered = amp.decorate(copy.deepcopy(plain), level="O2")
    for layer in (plain, lowered):
        optimizer = getattr(torch.optim, name)(layer.parameters(), **options)
        for step in range(1, 5):
            for each in layer.parameters():
                each.grad = torch.full_like(each, step * 2.0**-12)  # whose square is 0 in fp16
            optimizer.step()
            if step == 2:
                state = copy.deepcopy(optimizer.state_dict())
                optimizer = getattr(torch.optim, name)(layer.parameters(), **options)
                optimizer.load_state_dict(state)
    with amp.master_weights(lowered):
        assert all(map(torch.equal, plain.parameters(), lowered.parameters()))


def test_an_optimizer_that_is_copied_alone_takes_the_masters_along():
    layer, optimizer = obtain("torch", "given", lambda weights: torch.optim.SGD(weights), start=1.0002)
    duplicate = copy.deepcopy(optimizer)
    assert duplicate.state_dict()["master_weights"][0].item() == np.float32(1.0002)
    duplicate.param_groups[0]["params"][0].grad = torch.ones(1, 1).half()
    duplicate.step()
    assert master(layer) == np.float32(1.0002)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_keeps_fp32_gradients(duplicate):
    layer = duplicate(amp.decorate(layer_of("torch", 1.0), level="O2", master_grad=True))
    for x in (2048.0, 1.0):
        layer(torch.tensor([x]).half()).backward()
    assert layer.weight.grad.item() == 2049


def test_a_parameter_still_loads_with_weights_only():
    torch.save(amp.decorate(layer_of("torch", 2.0), level="O2").weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).item() == 2


@pytest.mark.slow
def test_a_pickle_trains_in_a_process_that_never_names_amp(tmp_path):
    torch.save(obtain("torch", "given", torch.optim.Adam), tmp_path / "run.pt")
    code = f"""
import torch
layer, optimizer = torch.load({str(tmp_path / "run.pt")!r}, weights_only=False)
layer.weight.grad = torch.full((1, 1), 1e-3).half()
optimizer.step()
print(layer.weight.item())
"""
    assert float(run_python(code).stdout) == np.float16(0.999)


def test_a_parameter_that_replaces_a_lowered_one_gets_a_master():
    layer = amp.decorate(layer_of("torch", 5.0), level="O2")
    layer.load_state_dict({"weight": torch.ones(1, 1).half()}, assign=True)
    layer.weight.grad = torch.full((1, 1), 1e-3).half()
    torch.optim.Adam(layer.parameters()).step()
    assert master(layer) == pytest.approx(0.999, abs=1e-6)


def test_the_scaler_gives_masters_to_fp16_weights_that_were_never_decorated():
    layer = layer_of("torch", 1.0).half()
    with pytest.warns(UserWarning, match="get fp32 master copies"):
        train(layer, torch.optim.Adam(layer.parameters()), 1e-3)
    assert master(layer) == pytest.approx(0.999, abs=1e-6)


def test_other_16_bit_models_are_left_to_pytorch():
    amp.decorate(layer_of("torch", 1.0), level="O2")
    layer = layer_of("torch", 1.0).bfloat16()
    optimizer = torch.optim.Adam(layer.parameters())
    layer.weight.grad = torch.ones(1, 1).bfloat16()
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].dtype == torch.bfloat16
    assert set(optimizer.state_dict()) == {"state", "param_groups"}


def test_without_masters_the_state_is_still_fp32():
    layer = amp.decorate(layer_of("torch", 1.0), level="O2", master_weight=False)
    train(layer, torch.optim.Adam(layer.parameters()), 1e-3)
    assert master(layer) == np.float16(0.999)


class Counting(torch.optim.SGD):
    """Keeps its own attributes and settings, and calls its parent's step, which has hooks too."""

    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["seen"] = self.param_groups[0]["params"][0].dtype
        super().step()


def test_an_optimizer_keeps_what_it_notes_during_a_step_and_hooks_see_the_real_weights():
    torch.optim.SGD([torch.ones(1)])
    layer, optimizer = obtain("torch", "made later", lambda weights: Counting(weights, lr=0.25))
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

    layer, optimizer = obtain("torch", "given", lambda weights: Interrupted(weights, lr=0.01), start=1.0002)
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


def test_an_optimizer_without_hooks_is_refused_and_nothing_changes():
    class Bare(torch.optim.Optimizer):
        def __init__(self, weights):
            self.param_groups = [{"params": list(weights)}]

        def step(self):
            raise NotImplementedError

    layer = layer_of("torch", 1.0)
    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        amp.decorate(layer, Bare(layer.parameters()), level="O2")
    assert layer.weight.dtype == torch.float32


@each_end
def test_a_decorate_that_fails_half_way_changes_nothing(end):
    layers = [layer_of("numpy", 1.0002), layer_of(end, 1e5)]
    layers[1].weight.sum().backward()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        amp.decorate(layers, level="O2", save_dtype="float16")
    assert [layer.state_dict()["weight"].item() for layer in layers] == [np.float32(1.0002), 1e5]
    assert "float32" in str(layers[1].weight.grad.dtype)


@each_end
def test_a_moving_average_of_the_masters(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", dtype="bfloat16")
    with amp.master_weights(layer):
        average = copy.deepcopy(layer)
    layer.load_state_dict({"weight": values(end, 2.0)})
    for _ in range(1000):
        with amp.master_weights(layer), amp.no_grad(), torch.no_grad():
            average.weight += 0.001 * (layer.weight - average.weight)
    assert average.weight.item() == pytest.approx(2 - 0.999**1000, abs=1e-4)
    assert "bfloat16" in str(layer.weight.dtype)


def test_pytorchs_averaged_model_works_in_the_block():
    layer = amp.decorate(layer_of("torch", 1.0), level="O2")
    ema = torch.optim.swa_utils.AveragedModel(
        layer, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    )
    for value in [1.0] + [2.0] * 1000:
        layer.load_state_dict({"weight": values("torch", value)})
        with amp.master_weights([layer, ema]):
            ema.update_parameters(layer)
    assert master(ema.module) == pytest.approx(2 - 0.999**1000, abs=1e-4)


@each_end
def test_the_block_keeps_edits_nests_and_ends_on_an_error(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2")
    weight, optimizer = layer.weight, ENDS[end][1].SGD(layer.parameters(), lr=1e-4)
    with pytest.raises(ZeroDivisionError), amp.master_weights(layer), amp.master_weights(layer):
        layer.weight.data = layer.weight.data + 2.0002
        raise ZeroDivisionError
    assert (layer.weight is weight, weight.item()) == (True, 3)
    train(layer, optimizer, 1.0)
    assert master(layer) == pytest.approx(3.0001, abs=1e-6)


@each_end
def test_reading_the_masters_does_not_spoil_a_backward_pass_that_is_due(end):
    layer = amp.decorate(layer_of(end, 3.0), level="O2")
    loss = (layer.weight * layer.weight).sum()
    master(layer)
    loss.backward()
    assert layer.weight.grad.item() == 6


@pytest.mark.parametrize("source", ENDS)
@pytest.mark.parametrize("target", ENDS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("layout", ["objects", "model alone", "state dicts"])
def test_a_checkpoint_carries_masters_into_any_model(source, target, level, layout, tmp_path):
    layer = layer_of(source, 1.0)
    optimizer = ENDS[source][1].Adam(layer.parameters())
    train(*amp.decorate(layer, optimizer, level="O2", dtype="bfloat16"), 1.0)
    saved = {
        "objects": {"model": layer, "optimizer": optimizer},
        "model alone": {"model": layer},
        "state dicts": {"model": layer.state_dict(), "optimizer": optimizer.state_dict()},
    }[layout]
    amp.save(saved, tmp_path / "run")
    fresh = amp.decorate(layer_of(target, 5.0), level=level, dtype="bfloat16")
    amp.load(tmp_path / "run", into={"model": fresh})
    assert master(fresh) == pytest.approx(0.999, abs=1e-6)
    if "optimizer" in saved:
        run = {"model": fresh, "optimizer": ENDS[target][1].Adam(fresh.parameters())}
        amp.load(tmp_path / "run", into=run)
        train(*run.values(), -1.0)
        # The moments are -0.01 / 0.19 and 1 after bias correction.
        assert master(fresh) == pytest.approx(0.999 + 1e-3 / 19, abs=1e-6)


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint-torch"])
@each_end
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_both_released_layouts_give_their_masters(name, end, level):
    layer = amp.decorate(layer_of(end, 0.0), level=level, dtype="bfloat16")
    run = {"model": layer, "optimizer": ENDS[end][1].AdamW(layer.parameters())}
    amp.load(DATA / "format-1" / f"{name}.safetensors", into=run)
    assert master(layer) == pytest.approx(0.876)  # one step of 0.125 from 1.001
    assert run["optimizer"].state[layer.weight]["exp_avg_sq"].item() == pytest.approx(0.00025)


@each_end
def test_weights_that_round_alike_get_their_own_masters(end, tmp_path):
    def build(*weights):
        return ENDS[end][0].Sequential(*(layer_of(end, each) for each in weights))

    model = amp.decorate(build(0.9995, 1.001), level="O2", dtype="bfloat16")
    optimizer = ENDS[end][1].SGD(model.parameters())
    amp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run")
    amp.load(tmp_path / "run", into={"model": (fresh := build(0, 0))})
    assert [layer.weight.item() for layer in fresh] == pytest.approx([0.9995, 1.001])


@each_end
def test_loading_keeps_fp32_values_and_names_a_weight_too_large(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", save_dtype="float32")
    layer.load_state_dict({"weight": values(end, 2.0002)})
    assert (layer.weight.item(), layer.state_dict()["weight"].item()) == (2, np.float32(2.0002))
    with pytest.warns(RuntimeWarning, match=r"\['weight'\] hold inf or NaN in float16"):
        layer.load_state_dict({"weight": values(end, 1e5)})


@each_end
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_untied_checkpoint_is_refused_by_a_tied_model(end, level, tmp_path):
    untied, tied = (ENDS[end][0].Sequential(layer_of(end, 1.0), layer_of(end, 2.0)) for _ in range(2))
    tied[0].weight = tied[1].weight
    amp.decorate(tied, level=level)
    amp.save(untied, tmp_path / "run")
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are one tied weight"):
        amp.load(tmp_path / "run", into=tied)
    if (end, level) != ("torch", "O1"):
        with pytest.raises(ValueError, match="tied weight"):
            tied.load_state_dict(untied.state_dict())
    amp.save(tied, tmp_path / "run")
    amp.load(tmp_path / "run", into=tied)
    assert tied[0].weight.item() == 2


def test_masters_that_were_saved_loaded_or_edited_in_inference_mode_train_on(tmp_path):
    layer = amp.decorate(layer_of("torch", 1.0002), level="O2")
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-4)
    with torch.inference_mode():
        amp.save(layer, tmp_path / "run")
        amp.load(tmp_path / "run", into=layer)
    train(layer, optimizer, 1.0)
    with torch.inference_mode(), amp.master_weights(layer):
        layer.weight += 1
    train(layer, optimizer, 1.0)
    assert master(layer) == pytest.approx(2, abs=1e-6)

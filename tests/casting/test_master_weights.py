"""The parameter is the master: whatever happens to the model or the optimizer, it is not lost."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from helpers import DATA, run_python
from torch import nn

import amp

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
    return layer.weight.item()


def as_read(layer, dtype="float16"):
    with amp.auto_cast(level="O2", dtype=dtype):
        return (layer.weight * 1).item()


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
    assert as_read(layer) == np.float16(0.999)


@each_end
@pytest.mark.parametrize("way", WAYS)
def test_small_steps_add_up_however_the_optimizer_came_about(end, way):
    layer, optimizer = obtain(end, way, lambda weights: ENDS[end][1].SGD(weights, lr=1e-4), start=1.0002)
    train(layer, optimizer, 1.0, steps=100)
    assert master(layer) == pytest.approx(0.9902, abs=5e-6)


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


@each_end
def test_edits_by_hand_reach_the_master(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", dtype="bfloat16")
    with amp.no_grad(), torch.no_grad():
        for _ in range(100):
            layer.weight.mul_(0.999)
            with amp.auto_cast(level="O2", dtype="bfloat16"):
                layer.weight[0].mul_(0.999)
    assert master(layer) == pytest.approx(0.999**200, rel=1e-5)


UPDATES_BY_HAND = {
    "step": lambda weight: weight.copy_(weight - 1e-4 * weight.grad),
    "decay": lambda weight: weight.copy_(weight * 0.999),
    "clamp": lambda weight: weight.copy_(weight.sub_(1e-4).clamp(-2, 2)),
    "average": lambda weight: weight.copy_(0.999 * weight + 0.001 * weight.T * 2),
    "rows": lambda weight: weight.__setitem__([0], weight[[0]] - 1e-4),
}


@each_end
@pytest.mark.parametrize("name", UPDATES_BY_HAND)
@pytest.mark.parametrize("in_forward", [False, True])
def test_an_update_by_hand_inside_a_block_gives_the_bits_of_fp32(end, name, in_forward):
    def update(layer):
        with amp.no_grad() if end == "numpy" else torch.no_grad():
            UPDATES_BY_HAND[name](layer.weight)

    class Updating(ENDS[end][0].Sequential):
        def forward(self):
            update(self[0])

    plain, layer = layer_of(end, 1.0), amp.decorate(layer_of(end, 1.0), level="O2", dtype="bfloat16")
    for each in (plain, layer):
        each.weight.sum().backward()
    for _ in range(20):
        update(plain)
        with amp.auto_cast(level="O2", dtype="bfloat16"):
            Updating(layer)() if in_forward else update(layer)
    assert master(layer) == master(plain) != 1


@each_end
def test_inference_reads_masters_in_16_bits_wherever_gradients_were_switched_off(end):
    class Doubling(ENDS[end][0].Sequential):
        def forward(self):
            return self[0].weight * 2

    model = amp.decorate(Doubling(layer_of(end, 1.003)), level="O2", dtype="bfloat16")
    no_grad = amp.no_grad if end == "numpy" else torch.no_grad
    with no_grad():
        assert as_read(model[0], "bfloat16") == 1
    with amp.auto_cast(level="O2", dtype="bfloat16"), no_grad():
        activation = model()
        assert (activation.item(), (activation + model[0].weight).item()) == (2, 3)


@each_end
def test_swapping_an_average_in_and_out_loses_nothing(end):
    layer, optimizer = obtain(end, "given", lambda weights: ENDS[end][1].SGD(weights, lr=1e-4))
    for _ in range(10):
        train(layer, optimizer, 1.0, steps=10)
        with amp.auto_cast(level="O2"):
            kept = copy.deepcopy(layer.state_dict())
        layer.load_state_dict({"weight": values(end, 5.0)})
        layer.load_state_dict(kept)
    assert master(layer) == pytest.approx(0.99, abs=5e-6)


def test_conversions_and_initialisers_act_as_in_fp32():
    layer = amp.decorate(layer_of("torch", 1.003), level="O2", dtype="bfloat16")
    assert master(layer.float()) == np.float32(1.003)
    assert abs(nn.init.orthogonal_(layer.weight).item()) == 1


@each_end
def test_trained_16_bit_weights_become_fp32_also_when_they_are_unfrozen_later(end):
    model = ENDS[end][0].Sequential(layer_of(end, 1.0), layer_of(end, 1.0).requires_grad_(False))
    amp.decorate(model.to(torch.bfloat16), level="O2", dtype="bfloat16")
    assert [each.dtype.itemsize for each in model.parameters()] == [4, 2]
    optimizer = ENDS[end][1].SGD(model.requires_grad_(True).parameters(), lr=1e-4)
    with amp.auto_cast(level="O2", dtype="bfloat16"):
        model(values(end, 1.0)).sum().backward()
    optimizer.step()
    assert list(map(master, model)) == pytest.approx([0.9999] * 2, abs=1e-7)


@pytest.mark.parametrize(("start", "options"), [(torch.half, {}), (torch.float, {"master_weight": False})])
def test_parameters_that_share_memory_still_do_in_another_dtype(start, options):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)).to(start)
    model[1].weight = nn.Parameter(model[0].weight.detach().T)
    amp.decorate(model, level="O2", **options)
    model[0].weight.detach().add_(1)
    assert model[0].weight.dtype != start and torch.equal(model[1].weight, model[0].weight.T)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_keeps_fp32_gradients(duplicate):
    layer = duplicate(amp.decorate(layer_of("torch", 1.0), level="O2", master_weight=False, master_grad=True))
    for x in (2048.0, 1.0):
        layer(torch.tensor([x]).half()).backward()
    assert layer.weight.grad.item() == 2049


def test_a_parameter_still_loads_with_weights_only():
    torch.save(amp.decorate(layer_of("torch", 2.0), level="O2").weight, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).item() == 2


@pytest.mark.slow
def test_a_pickle_without_masters_trains_in_a_process_that_never_names_amp(tmp_path):
    layer = amp.decorate(layer_of("torch", 1.0), level="O2", master_weight=False)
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
    layer = amp.decorate(layer_of("torch", 5.0), level="O2")
    layer.load_state_dict({"weight": torch.ones(1, 1).half()}, assign=True)
    layer.weight.grad = torch.full((1, 1), 1e-3)
    torch.optim.Adam(layer.parameters()).step()
    assert master(layer) == pytest.approx(0.999, abs=1e-6)
    with amp.auto_cast(level="O2"):
        layer(torch.ones(1))
    assert as_read(layer) == np.float16(0.999)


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


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_without_masters_the_state_is_still_fp32(name):
    plain, layer = (
        layer_of("torch", 1.0),
        amp.decorate(layer_of("torch", 1.0), level="O2", master_weight=False),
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
    layer = amp.decorate(layer_of("torch", 1.0), level="O2", master_weight=master_weight)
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


@each_end
def test_a_decorate_that_fails_half_way_changes_nothing(end):
    layers = [layer_of("numpy", 1.0002), layer_of(end, 1e5)]
    layers[1].weight.sum().backward()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        amp.decorate(layers, level="O2", save_dtype="float16")
    assert [layer.state_dict()["weight"].item() for layer in layers] == [np.float32(1.0002), 1e5]
    assert "float32" in str(layers[1].weight.grad.dtype)


@each_end
@pytest.mark.parametrize("master_weight", [None, False])
def test_a_moving_average_in_the_block_is_fp32_even_under_auto_cast(end, master_weight):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", dtype="bfloat16", master_weight=master_weight)
    with amp.master_weights(layer):
        average = copy.deepcopy(layer)
    layer.load_state_dict({"weight": values(end, 2.0)})
    for _ in range(1000):
        with amp.auto_cast(level="O2"), amp.master_weights(layer), amp.no_grad(), torch.no_grad():
            average.weight.copy_(0.999 * average.weight + 0.001 * layer.weight)
    assert average.weight.item() == pytest.approx(2 - 0.999**1000, abs=1e-4)
    assert ("bfloat16" in str(layer.weight.dtype)) == (master_weight is False)


@each_end
def test_the_block_keeps_edits_nests_and_ends_on_an_error(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", master_weight=False)
    weight, optimizer = layer.weight, ENDS[end][1].SGD(layer.parameters(), lr=0.5)
    with pytest.raises(ZeroDivisionError), amp.master_weights(layer), amp.master_weights(layer):
        layer.weight.data = layer.weight.data + 2.0002
        raise ZeroDivisionError
    assert (layer.weight is weight, weight.item()) == (True, 3)
    train(layer, optimizer, 1.0)
    assert master(layer) == 2.5


@each_end
def test_reading_the_masters_does_not_spoil_a_backward_pass_that_is_due(end):
    layer = amp.decorate(layer_of(end, 3.0), level="O2", master_weight=False)
    loss = (layer.weight * layer.weight).sum()
    with amp.master_weights(layer):
        assert "float32" in str(layer.weight.dtype)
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
def test_weights_that_round_alike_get_their_own_stored_masters(end, tmp_path):
    def build(*weights):
        return ENDS[end][0].Sequential(*(layer_of(end, each) for each in weights))

    optimizer = ENDS[end][1].SGD(build(0, 0).parameters()).state_dict()
    optimizer["master_weights"] = {0: values(end, 0.9995), 1: values(end, 1.001)}
    amp.save({"model": build(1, 1).to(torch.bfloat16).state_dict(), "optimizer": optimizer}, tmp_path / "run")
    amp.load(tmp_path / "run", into={"model": (fresh := build(0, 0))})
    assert [layer.weight.item() for layer in fresh] == pytest.approx([0.9995, 1.001])


@each_end
def test_save_dtype_rounds_a_model_but_not_a_run_that_is_to_resume(end, tmp_path):
    layer = amp.decorate(layer_of(end, 1.0002), level="O2", save_dtype="float16")
    amp.save(layer, tmp_path / "model")
    amp.save({"model": layer, "optimizer": ENDS[end][1].SGD(layer.parameters())}, tmp_path / "run")
    assert amp.load(tmp_path / "model")["weight"].dtype.itemsize == 2
    assert amp.load(tmp_path / "run")["model"]["weight"].item() == np.float32(1.0002)


@each_end
def test_loading_keeps_fp32_values_and_names_a_weight_too_large(end):
    layer = amp.decorate(layer_of(end, 1.0), level="O2", save_dtype="float32")
    layer.load_state_dict({"weight": values(end, 2.0002)})
    assert (as_read(layer), layer.state_dict()["weight"].item()) == (2, np.float32(2.0002))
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


def test_only_the_state_of_a_weight_that_was_widened_becomes_fp32():
    layers = layer_of("torch", 1.0).bfloat16(), layer_of("torch", 1.0)
    optimizer = torch.optim.Adagrad([layer.weight for layer in layers])
    optimizer.state[layers[1].weight]["by choice"] = torch.ones(1).bfloat16()
    train(amp.decorate(layers, level="O2")[0], optimizer, 1.0)
    amp.decorate(layers, optimizer, level="O2")
    assert optimizer.state[layers[0].weight]["sum"].dtype == torch.float32
    assert optimizer.state[layers[1].weight]["by choice"].dtype == torch.bfloat16

"""Low-bit recipes on every front end: the scaler, histories of amaxes, and a recipe that nothing took."""

import warnings

import pytest
from helpers import DATA, randn
from layer_runs import RECIPES

import amp
from amp.primitives import histories


def test_a_block_in_which_nothing_took_the_recipe_warns(end):
    x = end.tensor(randn(1, 32, 32))
    with (
        pytest.warns(UserWarning, match="nothing in this block was quantised"),
        amp.auto_cast(device="cpu", recipe="mxfp8"),
    ):
        end.nn.Conv1d(32, 32, 1)(x)
    with warnings.catch_warnings(action="error"), amp.auto_cast(device="cpu", recipe="mxfp8"):
        warnings.filterwarnings("ignore", "hif8 is emulated on")
        end.nn.Conv1d(32, 32, 1)(x)
        with amp.auto_cast(device="cpu", recipe="hif8"):
            end.nn.Linear(32, 32)(x)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_scaler_skips_the_step_whose_gradient_overflowed(end, recipe):
    layer, x = end.nn.Linear(32, 32, bias=False), end.tensor(randn(32, 32) / 1024)
    optimizer, scaler = end.optim.SGD(layer.parameters(), lr=0.1), amp.GradScaler(init_scale=2.0**17)
    skipped = []
    for _ in range(4):
        before = end.numpy(layer.weight)
        with amp.auto_cast(device="cpu", recipe=recipe):  # a real GPU's own profile lacks some
            loss = layer(x)[0, 0]
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        skipped.append(scaler.skipped)
        assert (before == end.numpy(layer.weight)).all() == scaler.skipped
    assert skipped == [True, True, False, False]


def model_of(end):
    end.manual_seed(0)
    return end.nn.Sequential(end.nn.Linear(16, 16), end.nn.Tanh(), end.nn.Linear(16, 16))


def step(end, model, size, backward=True):
    with amp.auto_cast(dtype="bf16", recipe="fp8-delayed"):
        out = model(end.tensor(randn(8, 16) * size))
    if backward:
        (out * out).sum().backward()
    return amp.quantize(out, "hif8").tolist()


def test_only_training_moves_the_history(end):
    model, other = model_of(end), model_of(end)
    first = step(end, model, 1)
    step(end, model, 1e5, backward=False)
    step(end, other, 1e5)
    with histories.set_aside():
        step(end, model, 1e5)
        assert step(end, model, 1) != first
    assert step(end, model, 1) == first


def test_a_resumed_run_has_the_history(end, tmp_path):
    model, resumed, fresh = (model_of(end) for _ in range(3))
    amp.save({"model": model}, tmp_path / "start")
    step(end, model, 0.1)
    amp.save({"models": [model]}, tmp_path / "later")
    assert list(amp.load(tmp_path / "later", into={"models": [resumed]})) == ["models"]
    unaware = step(end, fresh, 1)
    assert step(end, resumed, 1) == step(end, model, 1) != unaware
    step(end, model, 1e5)
    amp.load(tmp_path / "start", into={"model": model})
    assert step(end, model, 1) == unaware


def test_a_checkpoint_of_format_2_opens_whole(end):
    """Two steps on inputs of 2 and of 3, with a weight of 0.5 and a gradient of 1."""
    layer = end.nn.Linear(16, 16, bias=False)
    amp.load(DATA / "format-2" / "checkpoint.safetensors", into={"model": layer})
    found = {role: each.tolist() for role, each in histories.history_of(layer.weight).amaxes.items()}
    assert found == {"input": [2, 3], "weight": [0.5, 0.5], "gradient": [1, 1]}

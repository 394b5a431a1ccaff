"""What was stored while optimizers held the masters loads with every bit of them, and trains on."""

import json
import pickle
import shutil

import accelerate
import numpy as np
import pytest
import stored_runs
import torch
from helpers import DATA

import amp

SAMPLES = DATA / "hidden-masters"
WEIGHTS = json.loads((SAMPLES / "weights.json").read_text())


@pytest.mark.parametrize("name", stored_runs.RUNS)
def test_a_run_resumes(name, tmp_path):
    try:
        stopped, ended = stored_runs.RUNS[name](shutil.copytree(SAMPLES / name, tmp_path / name), True)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert stopped == WEIGHTS[name]["stopped"] != torch.tensor(stopped).bfloat16().tolist()
    assert ended == pytest.approx(WEIGHTS[name]["ended"], abs=1e-6)  # two steps move each by 2e-3


def decorated():
    model = stored_runs.Network(1)
    return amp.decorate(model, stored_runs.adam(model), level="O2", dtype="bfloat16")


def test_the_optimizer_may_be_loaded_before_the_model():
    (model, optimizer), state = decorated(), torch.load(SAMPLES / "torch-save" / "run.pt")
    before = stored_runs.weights(model)
    optimizer.load_state_dict(state["optimizer"])
    assert stored_runs.weights(model) == before
    model.load_state_dict(state["model"])
    assert stored_runs.weights(model) == WEIGHTS["torch-save"]["stopped"]
    optimizer.step()
    model.load_state_dict(state["model"])
    assert all(torch.equal(each, each.bfloat16().float()) for each in model.parameters())


@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_of_amp_nn_load_in_either_order(order):
    layer, state = amp.nn.Linear(1, 1, bias=False), amp.load(SAMPLES / "numpy-state-dicts.safetensors")
    run = amp.decorate(layer, amp.optim.Adam(layer.parameters()), level="O2", dtype="bfloat16")
    for target, key in list(zip(run, ("model", "optimizer"), strict=True))[::order]:
        target.load_state_dict(state[key])
    assert layer.weight.item() == np.float32(1.003)


def test_whole_pickled_models_open():
    layer = pickle.loads((SAMPLES / "numpy-model.pickle").read_bytes())
    with amp.auto_cast(policy=stored_runs.POLICY):
        assert (layer.weight.item(), (layer.weight * 1).item()) == (np.float32(1.003), 1)
    applied = torch.load(SAMPLES / "torch-model.pt", weights_only=False)
    assert (applied.weight.item(), applied(torch.ones(1)).item()) == (np.float32(1.003), 1)
    assert applied.state_dict()["weight"].item() == np.float32(1.003)

"""`decorate` on the NumPy front end."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, assert_same_bits, floats, iterate, linear_of, small_model, train_step

import amp
from amp import nn


def dtypes(model):
    """What ops read each weight as."""
    with amp.auto_cast(level="O2"):
        return {name: (each * 1).dtype for name, each in model.named_parameters() if name.endswith("weight")}


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_without_masters_weights_are_lowered_in_place_and_norm_layers_are_not(dtype):
    norms = [nn.LayerNorm(2), nn.RMSNorm(2), nn.GroupNorm(1, 2), nn.BatchNorm2d(2)]
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Conv2d(2, 2, 1), *norms)
    parameters, before = list(model.parameters()), model.state_dict()
    assert amp.decorate(model, level="o2", dtype=dtype, master_weight=False) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for name, array in model.state_dict().items():
        assert_same_bits(array, before[name].astype(dtype) if name[0] in "012" else before[name])


@pytest.mark.parametrize("level", ["O0", "OD", "O1"])
def test_other_levels_change_nothing(level):
    models = [small_model()]
    optimizer = amp.optim.SGD(models[0].parameters())
    assert amp.amp_decorate(models, optimizer, level) == (models, optimizer)
    assert set(dtypes(models[0]).values()) == {FP32}


@pytest.mark.parametrize(("master_weight", "expected"), [(None, 0.9901), (True, 0.9901), (False, 1.0)])
def test_masters_keep_small_updates(master_weight, expected):
    layer = linear_of(1.0001)
    optimizer, scaler = amp.optim.SGD(layer.parameters(), lr=1e-4), amp.GradScaler(init_scale=8.0)
    amp.decorate(layer, optimizer, "O2", master_weight=master_weight, save_dtype="float32")
    for _ in range(100):  # each step is under half of fp16's spacing
        iterate(scaler, layer.weight, optimizer, 1.0)
    saved = layer.state_dict()["weight"]
    assert (saved.dtype, saved.item()) == (FP32, pytest.approx(expected, abs=5e-6))
    assert_same_bits(layer.weight.numpy(), saved.astype(FP16 if master_weight is False else FP32))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (FP32, 2049)),
        ({"master_weight": False, "master_grad": True}, (FP32, 2049)),
        ({"master_weight": False}, (FP16, 2048)),
    ],
)
def test_master_gradients_accumulate_in_fp32(options, expected):
    layer = amp.decorate(linear_of(1), level="O2", **options)
    for x in (2048, 1):
        with amp.auto_cast(level="O2"):
            layer(floats([x])).sum().backward()
    assert (layer.weight.grad.dtype, layer.weight.grad.item()) == expected


def test_optimizer_state_is_fp32_and_o2_tracks_fp32():
    def losses(level):
        amp.manual_seed(1)
        model = small_model()
        optimizer, scaler = amp.optim.AdamW(model.parameters(), lr=1e-2), amp.GradScaler(init_scale=256.0)
        amp.decorate(model, optimizer, level)
        history = [train_step(model, optimizer, scaler, step, level=level) for step in range(30)]
        state = optimizer.state_dict()["state"][0]
        assert {value.dtype for name, value in state.items() if name != "step"} == {FP32}
        return history

    exact = losses("O0")
    assert exact[-1] < exact[0] / 2
    np.testing.assert_allclose(losses("O2"), exact, rtol=0.01)


def test_a_weight_loaded_or_edited_afterwards_beats_its_master():
    layer = amp.decorate(linear_of(1.0001), level="O2")
    optimizer = amp.optim.SGD(layer.parameters(), lr=1.0)
    layer.load_state_dict({"weight": floats([5], dtype=FP16)})
    iterate(amp.GradScaler(init_scale=8.0), layer.weight, optimizer, 1.0)
    assert layer.weight.item() == 4


class Head(nn.Sequential):
    pass


@pytest.mark.parametrize("excluded", [lambda model: model[1], lambda model: Head, lambda model: (Head,)])
def test_excluded_layers_keep_their_children_and_tied_weights_in_fp32(excluded):
    model = nn.Sequential(nn.Linear(2, 2), Head(nn.Linear(2, 2)), nn.Linear(2, 2))
    model[2].weight = model[1][0].weight
    amp.decorate(model, level="O2", excluded_layers=excluded(model))
    assert dtypes(model) == {"0.weight": FP16, "1.0.weight": FP32}


@pytest.mark.parametrize(
    "arguments",
    [{"save_dtype": "int8"}, {"dtype": "fp32"}, {"optimizers": "sgd"}, {"excluded_layers": ["0"]}],
    ids=str,
)
def test_a_bad_argument_leaves_the_model_as_it_was(arguments):
    model = small_model()
    with pytest.raises((TypeError, ValueError), match=r"int8|float32|optimizers must|excluded_layers must"):
        amp.decorate(model, level="O2", **arguments)
    assert set(dtypes(model).values()) == {FP32}


def test_a_weight_too_large_for_fp16_is_named_and_not_lost():
    model = nn.Sequential(linear_of(1), linear_of(1e5))
    with pytest.warns(RuntimeWarning, match=r"\['1.weight'\] hold inf"):
        amp.decorate(model, level="O2")
    assert model.to("float32")[1].weight.item() == 1e5


def test_a_pytorch_model_without_values_can_be_decorated():
    layer = pytest.importorskip("torch").nn.Linear(2, 2, device="meta")
    assert str(amp.decorate(layer, level="O2", master_weight=False).weight.dtype) == "torch.float16"

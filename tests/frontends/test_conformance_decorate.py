"""`decorate` on every front end."""

import numpy as np
import pytest
from adapters import ADAPTERS
from helpers import BF16, FP16, FP32, assert_same_bits

import amp
from amp.frontends.protocol import as_optimizer


def arrays_of(end, model):
    return {name: end.numpy(each) for name, each in model.state_dict().items()}


def dtypes(end, model):
    """Return the dtype that ops read each weight as."""
    with amp.auto_cast(level="O2"):
        return {
            name: end.dtype(each * 1) for name, each in model.named_parameters() if name.endswith("weight")
        }


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_without_masters_weights_are_lowered_in_place_and_norm_layers_are_not(end, dtype):
    norms = [end.nn.LayerNorm(2), end.nn.RMSNorm(2), end.nn.GroupNorm(1, 2), end.nn.BatchNorm2d(2)]
    model = end.nn.Sequential(end.nn.Embedding(3, 2), end.nn.Linear(2, 2), end.nn.Conv2d(2, 2, 1), *norms)
    parameters, before = list(model.parameters()), arrays_of(end, model)
    assert amp.decorate(model, level="o2", dtype=dtype, master_weight=False) is model
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    for name, array in arrays_of(end, model).items():
        assert_same_bits(array, before[name].astype(dtype) if name[0] in "012" else before[name])


@pytest.mark.parametrize("level", ["O0", "OD", "O1"])
def test_other_levels_change_nothing(end, level):
    models = [end.small_model()]
    optimizer = end.optim.SGD(models[0].parameters())
    assert amp.amp_decorate(models, optimizer, level) == (models, optimizer)
    assert set(dtypes(end, models[0]).values()) == {FP32}


@pytest.mark.parametrize(("master_weight", "expected"), [(None, 0.9901), (True, 0.9901), (False, 1.0)])
def test_masters_keep_small_updates(end, master_weight, expected):
    layer = end.linear_of(1.0001)
    optimizer, scaler = end.optim.SGD(layer.parameters(), lr=1e-4), amp.GradScaler(init_scale=8.0)
    amp.decorate(layer, optimizer, "O2", master_weight=master_weight, save_dtype="float32")
    for _ in range(100):  # each step is under half of fp16's spacing
        end.iterate(scaler, layer.weight, optimizer, 1.0)
    saved = arrays_of(end, layer)["weight"]
    assert (saved.dtype, saved.item()) == (FP32, pytest.approx(expected, abs=5e-6))
    assert_same_bits(end.numpy(layer.weight), saved.astype(FP16 if master_weight is False else FP32))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (FP32, 2049)),
        ({"master_weight": False, "master_grad": True}, (FP32, 2049)),
        ({"master_weight": False}, (FP16, 2048)),
    ],
)
def test_master_gradients_accumulate_in_fp32(end, options, expected):
    layer = amp.decorate(end.linear_of(1), level="O2", **options)
    for x in (2048, 1):
        with amp.auto_cast(level="O2"):
            layer(end.floats([x])).sum().backward()
    assert (end.dtype(layer.weight.grad), layer.weight.grad.item()) == expected


def test_optimizer_state_is_fp32_and_o2_tracks_fp32(end):
    def losses(level):
        end.manual_seed(1)
        model = end.small_model()
        optimizer, scaler = end.optim.AdamW(model.parameters(), lr=1e-2), amp.GradScaler(init_scale=256.0)
        amp.decorate(model, optimizer, level)
        history = [end.train_step(model, optimizer, scaler, step, level=level) for step in range(30)]
        state = as_optimizer(optimizer).state_dict()["state"][0]
        assert {end.dtype(value) for name, value in state.items() if name != "step"} == {FP32}
        return history

    exact = losses("O0")
    assert exact[-1] < exact[0] / 2
    np.testing.assert_allclose(losses("O2"), exact, rtol=0.01)


def test_a_weight_loaded_or_edited_afterwards_beats_its_master(end):
    layer = amp.decorate(end.linear_of(1.0001), level="O2")
    optimizer = end.optim.SGD(layer.parameters(), lr=1.0)
    layer.load_state_dict({"weight": end.floats([5], dtype=FP16)})
    end.iterate(amp.GradScaler(init_scale=8.0), layer.weight, optimizer, 1.0)
    assert layer.weight.item() == 4


@pytest.mark.parametrize(
    "excluded",
    [
        lambda head: head,
        type,
        lambda head: (type(head),),
        lambda _: "1",
        lambda _: {"1.0"},
        lambda x: [x, "2"],
    ],
)
def test_excluded_layers_keep_their_children_and_tied_weights_in_fp32(end, excluded):
    class Head(end.nn.Sequential):
        pass

    model = end.nn.Sequential(end.nn.Linear(2, 2), Head(end.nn.Linear(2, 2)), end.nn.Linear(2, 2))
    model[2].weight = model[1][0].weight
    amp.decorate(model, level="O2", excluded_layers=excluded(model[1]))
    assert dtypes(end, model) == {"0.weight": FP16, "1.0.weight": FP32}


def test_an_excluded_path_holds_in_each_model_that_has_it(end):
    models = [end.nn.Sequential(*(end.nn.Linear(2, 2) for _ in range(depth))) for depth in (1, 2, 11)]
    amp.decorate(models, level="O2", excluded_layers=["1", "10"])
    kept = [[name for name, dtype in dtypes(end, model).items() if dtype == FP32] for model in models]
    assert kept == [[], ["1.weight"], ["1.weight", "10.weight"]]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_unknown_excluded_path_is_refused_with_the_nearest(end, level):
    model = end.nn.Module()
    model.body, model.head = end.nn.Linear(2, 2), end.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"unknown module path 'haed'; did you mean 'head'\?"):
        amp.decorate(model, level=level, excluded_layers=["body", "haed"])
    assert set(dtypes(end, model).values()) == {FP32}


@pytest.mark.parametrize("path", ["1", "module.1"])
def test_an_excluded_path_may_leave_a_wrapper_out(path):
    end = ADAPTERS["torch"]()
    model = end.nn.Sequential(end.nn.Linear(2, 2), end.nn.Linear(2, 2))
    amp.decorate(end.nn.DataParallel(model), level="O2", excluded_layers=path)
    assert dtypes(end, model) == {"0.weight": FP16, "1.weight": FP32}


@pytest.mark.parametrize(
    "arguments",
    [{"save_dtype": "int8"}, {"dtype": "fp32"}, {"optimizers": "sgd"}, {"excluded_layers": [0]}],
    ids=str,
)
def test_a_bad_argument_leaves_the_model_as_it_was(end, arguments):
    model = end.small_model()
    with pytest.raises((TypeError, ValueError), match=r"int8|float32|optimizers must|excluded_layers must"):
        amp.decorate(model, level="O2", **arguments)
    assert set(dtypes(end, model).values()) == {FP32}


def test_a_weight_too_large_for_fp16_is_named_and_not_lost(end):
    model = end.nn.Sequential(end.linear_of(1), end.linear_of(1e5))
    with pytest.warns(RuntimeWarning, match=r"\['1.weight'\] hold inf"):
        amp.decorate(model, level="O2")
    assert model[1].weight.item() == 1e5


@pytest.mark.parametrize("master_weight", [True, False])
def test_adam_on_fp16_weights_keeps_its_epsilon(end, master_weight):
    stored = FP32 if master_weight else FP16
    layer = end.nn.Linear(2, 1, bias=False)
    layer.load_state_dict({"weight": end.as_linear_weight(end.floats([1, 1]))})
    optimizer = end.optim.Adam(layer.parameters(), lr=1e-3, eps=1e-8)
    amp.decorate(layer, optimizer, "O2", master_weight=master_weight)
    layer.weight.grad = end.as_linear_weight(end.floats([0, 0.001], dtype=stored))
    optimizer.step()
    assert end.as_linear_weight(layer.weight).tolist() == end.floats([1, 0.999], dtype=stored).tolist()


def test_masters_add_small_updates_exactly(end):
    layer = end.linear_of(1.0001)
    _, optimizer = amp.decorate(layer, end.optim.SGD(layer.parameters(), lr=2.0**-13), level="O2")
    for _ in range(8):
        layer.weight.grad = end.floats([-1])
        optimizer.step()
    assert layer.weight.item() == np.float32(1.0001).item() + 2.0**-10

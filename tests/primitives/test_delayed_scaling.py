"""The history of amaxes: what it scales by, when it moves, and how it is saved."""

import functools
import gc

import numpy as np
import pytest
import torch
from helpers import FP32, randn
from layer_runs import WAYS, Layer, assert_same_sums, operands
from numpy.testing import assert_array_equal
from slow_recipes import RULES

import amp
from amp.primitives import histories


def amax(x):
    return np.abs(x.astype(FP32)).max()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("length", "margin"), [(1024, 0), (2, 1)])
def test_the_scale_comes_from_earlier_steps(way, length, margin, tmp_path):
    (tmp_path / "own.toml").write_text(f"""
        history = {length}
        margin = {margin}
        all = {{ format = "e4m3", scale = "delayed" }}
        gradient.format = "e5m2"
    """)
    recipe = tmp_path / "own.toml" if margin else "fp8-delayed"
    first_x, weight, first_gradient = operands(16, 32, 48)
    layer, earlier = Layer(way, weight), []
    for size in (1, 8, 0.01, 0.01, 0.01, 3):
        x, gradient = ((each * size).astype(each.dtype) for each in (first_x, first_gradient))
        current = [amax(each) for each in (x, weight, gradient)]
        used = np.max(earlier[-length:] or [current], 0) * 2**margin
        qx, qw, qg = (
            rule(*pair) for rule, *pair in zip(RULES["fp8-delayed"], (x, weight, gradient), used, strict=True)
        )
        assert_same_sums(layer.step(recipe, x, gradient), (qx @ qw.T, qg @ qw, qg.T @ qx))
        earlier.append(current)


@pytest.mark.parametrize("way", WAYS)
def test_an_inf_leaves_no_trace(way):
    x, weight, gradient = operands(16, 32, 48)
    layer = Layer(way, weight)
    before = layer.step("fp8-delayed", x, gradient)
    layer.step("fp8-delayed", x, np.full_like(gradient, np.inf))
    for ours, expected in zip(layer.step("fp8-delayed", x, gradient), before, strict=True):
        assert_array_equal(ours, expected)


def test_a_history_goes_with_its_weight():
    gc.collect()
    before, model = (
        len(histories._lasting),
        torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)),
    )
    with amp.auto_cast(dtype="bf16", recipe="fp8-delayed"):
        model(torch.randn(8, 16)).sum().backward()
    assert len(histories._lasting) == before + 2
    del model
    gc.collect()
    assert len(histories._lasting) == before


def test_a_weight_that_cannot_have_one_is_reported():
    with amp.auto_cast(recipe="fp8-delayed"):
        with pytest.warns(UserWarning, match="computed anew"):
            torch.ones(8, 16) @ (torch.ones(16, 16, requires_grad=True) * 2)
        with pytest.warns(UserWarning, match="scaled by its current values"):
            randn(8, 16) @ amp.asarray(randn(16, 16))


def two_layers(library):
    nn = library.nn
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))


def inputs(library, size=1):
    x = size * np.random.default_rng(0).standard_normal((32, 32), np.float32)
    return library.tensor(x, requires_grad=True)


@pytest.mark.parametrize("name", ["amp", "torch"])
@pytest.mark.parametrize("way", ["load_state_dict", "by hand"])
def test_loaded_weights_start_their_histories_afresh(name, way):
    library = pytest.importorskip(name)
    model, x = two_layers(library), inputs(library)
    with amp.auto_cast(dtype="bfloat16", recipe="fp8-delayed"):
        model(x).sum().backward()
    if way == "by hand":
        for each in model.parameters():
            each.detach().mul_(5)
    else:  # the second layer's weights stay as they are, and its inputs grow
        model[0].load_state_dict({key: 5 * each for key, each in model[0].state_dict().items()})
        model.load_state_dict(model.state_dict())
    results = []
    for recipe in ("fp8-delayed", None):
        with amp.auto_cast(dtype="bfloat16", recipe=recipe):
            results.append(np.array(model(x).tolist()))
    assert np.linalg.norm(results[0] - results[1]) < 0.06 * np.linalg.norm(results[1])


@pytest.mark.parametrize("way", ["recompute", "reentrant", "not reentrant"])
def test_a_recomputation_reads_the_histories_of_its_forward_pass(way):
    library, gradients = pytest.importorskip("amp" if way == "recompute" else "torch"), []
    if way == "recompute":
        checkpoint = amp.recompute
    else:
        checkpoint = functools.partial(library.utils.checkpoint.checkpoint, use_reentrant=way == "reentrant")
    for run in (lambda model, x: model(x), checkpoint):
        library.manual_seed(0)
        model = two_layers(library)
        for sizes in ([1], [2, 3]):
            model.zero_grad()
            with amp.auto_cast(dtype="bfloat16", recipe="fp8-delayed"):
                loss = sum(run(model, inputs(library, size)).square().sum() for size in sizes)
            loss.backward()
        gradients.append([each.grad.tolist() for each in model.parameters()])
    assert gradients[0] == gradients[1]

"""The parameter is the master, on every front end: no change to the model or the optimizer loses it."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from adapters import ADAPTERS
from master_runs import as_read, master, through_torch_save, train

import amp


def obtain(end, way, make_optimizer, start=1.0):
    """Return a decorated layer, and an optimizer for it that came about in this way."""
    layer = end.linear_of(start)
    optimizer = make_optimizer(layer.parameters())
    amp.decorate(layer, None if way == "not given" else optimizer, level="O2")
    if way in ("pickle", "torch.save"):
        end.skip_without("pickled optimizers")
    if way in COPIES:
        return COPIES[way]((layer, optimizer))
    return layer, make_optimizer(layer.parameters()) if way == "made later" else optimizer


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda both: pickle.loads(pickle.dumps(both)),
    "torch.save": through_torch_save,
}
WAYS = ["given", "not given", "made later", *COPIES]


UPDATES_BY_HAND = {
    "step": lambda weight: weight.copy_(weight - 1e-4 * weight.grad),
    "decay": lambda weight: weight.copy_(weight * 0.999),
    "clamp": lambda weight: weight.copy_(weight.sub_(weight * 0 + 1e-4).clamp(-2, 2)),
    "average": lambda weight: weight.copy_(0.999 * weight + 0.001 * weight.T * 2),
    "rows": lambda weight: weight.__setitem__([0], weight[[0]] - 1e-4),
}


@pytest.mark.parametrize("way", WAYS)
def test_adam_moves_a_weight_by_its_rate_however_the_optimizer_came_about(end, way):
    layer, optimizer = obtain(end, way, end.optim.Adam)
    train(layer, optimizer, 1e-3)
    assert master(layer) == pytest.approx(0.999, abs=1e-6)
    assert as_read(layer) == np.float16(0.999)


@pytest.mark.parametrize("way", WAYS)
def test_small_steps_add_up_however_the_optimizer_came_about(end, way):
    layer, optimizer = obtain(end, way, lambda weights: end.optim.SGD(weights, lr=1e-4), start=1.0002)
    train(layer, optimizer, 1.0, steps=100)
    assert master(layer) == pytest.approx(0.9902, abs=5e-6)


def test_edits_by_hand_reach_the_master(end):
    layer = amp.decorate(end.linear_of(1.0), level="O2", dtype="bfloat16")
    with end.no_grad():
        for _ in range(100):
            layer.weight.mul_(end.floats(0.999))
            with amp.auto_cast(level="O2", dtype="bfloat16"):
                layer.weight[0].mul_(end.floats(0.999))
    assert master(layer) == pytest.approx(0.999**200, rel=1e-5)


@pytest.mark.parametrize("name", UPDATES_BY_HAND)
@pytest.mark.parametrize("in_forward", [False, True])
def test_an_update_by_hand_inside_a_block_gives_the_bits_of_fp32(end, name, in_forward):
    def update(layer):
        with end.no_grad():
            UPDATES_BY_HAND[name](layer.weight)

    class Updating(end.nn.Sequential):
        def forward(self):
            update(self[0])

    plain, layer = end.linear_of(1.0), amp.decorate(end.linear_of(1.0), level="O2", dtype="bfloat16")
    for each in (plain, layer):
        each.weight.sum().backward()
    for _ in range(20):
        update(plain)
        with amp.auto_cast(level="O2", dtype="bfloat16"):
            Updating(layer)() if in_forward else update(layer)
    assert master(layer) == master(plain) != 1


def test_inference_reads_masters_in_16_bits_wherever_gradients_were_switched_off(end):
    class Doubling(end.nn.Sequential):
        def forward(self):
            return self[0].weight * 2

    model = amp.decorate(Doubling(end.linear_of(1.003)), level="O2", dtype="bfloat16")
    no_grad = end.no_grad
    with no_grad():
        assert as_read(model[0], "bfloat16") == 1
    with amp.auto_cast(level="O2", dtype="bfloat16"), no_grad():
        activation = model()
        assert (activation.item(), (activation + model[0].weight).item()) == (2, 3)


def test_swapping_an_average_in_and_out_loses_nothing(end):
    layer, optimizer = obtain(end, "given", lambda weights: end.optim.SGD(weights, lr=1e-4))
    for _ in range(10):
        train(layer, optimizer, 1.0, steps=10)
        with amp.auto_cast(level="O2"):
            kept = copy.deepcopy(layer.state_dict())
        layer.load_state_dict({"weight": end.floats([5.0])})
        layer.load_state_dict(kept)
    assert master(layer) == pytest.approx(0.99, abs=5e-6)


def test_trained_16_bit_weights_become_fp32_also_when_they_are_unfrozen_later(end):
    model = end.nn.Sequential(end.linear_of(1.0), end.linear_of(1.0).requires_grad_(False))
    amp.decorate(model.to(end.bfloat16), level="O2", dtype="bfloat16")
    assert [end.dtype(each).itemsize for each in model.parameters()] == [4, 2]
    optimizer = end.optim.SGD(model.requires_grad_(True).parameters(), lr=1e-4)
    with amp.auto_cast(level="O2", dtype="bfloat16"):
        model(end.floats([1.0])).sum().backward()
    optimizer.step()
    assert list(map(master, model)) == pytest.approx([0.9999] * 2, abs=1e-7)


def test_a_decorate_that_fails_half_way_changes_nothing(end):
    layers = [ADAPTERS["numpy"]().linear_of(1.0002), end.linear_of(1e5)]
    layers[1].weight.sum().backward()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        amp.decorate(layers, level="O2", save_dtype="float16")
    assert [layer.state_dict()["weight"].item() for layer in layers] == [np.float32(1.0002), 1e5]
    assert "float32" in str(layers[1].weight.grad.dtype)


@pytest.mark.parametrize("master_weight", [None, False])
def test_a_moving_average_in_the_block_is_fp32_even_under_auto_cast(end, master_weight):
    layer = amp.decorate(end.linear_of(1.0), level="O2", dtype="bfloat16", master_weight=master_weight)
    with amp.master_weights(layer):
        average = copy.deepcopy(layer)
    layer.load_state_dict({"weight": end.floats([2.0])})
    for _ in range(1000):
        with amp.auto_cast(level="O2"), amp.master_weights(layer), end.no_grad():
            average.weight.copy_(0.999 * average.weight + 0.001 * layer.weight)
    assert average.weight.item() == pytest.approx(2 - 0.999**1000, abs=1e-4)
    assert ("bfloat16" in str(layer.weight.dtype)) == (master_weight is False)


def test_the_block_keeps_edits_nests_and_ends_on_an_error(end):
    layer = amp.decorate(end.linear_of(1.0), level="O2", master_weight=False)
    weight, optimizer = layer.weight, end.optim.SGD(layer.parameters(), lr=0.5)
    with pytest.raises(ZeroDivisionError), amp.master_weights(layer), amp.master_weights(layer):
        layer.weight.data = layer.weight.data + 2.0002
        raise ZeroDivisionError
    assert (layer.weight is weight, weight.item()) == (True, 3)
    train(layer, optimizer, 1.0)
    assert master(layer) == 2.5


def test_reading_the_masters_does_not_spoil_a_backward_pass_that_is_due(end):
    layer = amp.decorate(end.linear_of(3.0), level="O2", master_weight=False)
    loss = (layer.weight * layer.weight).sum()
    with amp.master_weights(layer):
        assert "float32" in str(layer.weight.dtype)
    loss.backward()
    assert layer.weight.grad.item() == 6


def test_loading_keeps_fp32_values_and_names_a_weight_too_large(end):
    layer = amp.decorate(end.linear_of(1.0), level="O2", save_dtype="float32")
    layer.load_state_dict({"weight": end.floats([2.0002])})
    assert (as_read(layer), layer.state_dict()["weight"].item()) == (2, np.float32(2.0002))
    with pytest.warns(RuntimeWarning, match=r"\['weight'\] hold inf or NaN in float16"):
        layer.load_state_dict({"weight": end.floats([1e5])})

"""bf16 weights with no master copy, against the same optimizer on fp32 weights."""

import copy
import functools

import numpy as np
import pytest
import torch
from cpus import whose_kernels

import amp
from amp import demo

ENDS = {"numpy": (amp.nn, amp.optim), "torch": (torch.nn, torch.optim)}
STOCHASTIC = {"level": "O2", "dtype": "bfloat16", "updates": "stochastic"}


@pytest.fixture(params=["numpy", "torch", "torch ops"])
def end(request):
    """Return the name of each front end. PyTorch also runs on its own ops, as an accelerator does."""
    with whose_kernels("pytorch" if request.param == "torch ops" else "amp"):
        yield request.param.split()[0]


def values(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.detach().double().numpy()
    return np.asarray(tensor if isinstance(tensor, np.ndarray) else tensor.numpy(), np.float64)


def new_run(end, algorithm="AdamW", lowered=True, start=1.0, **settings):
    layer = ENDS[end][0].Linear(67, 61, bias=False)
    weight = np.full((61, 67), start, np.float32)
    layer.load_state_dict({"weight": torch.from_numpy(weight) if end == "torch" else weight})
    optimizer = getattr(ENDS[end][1], algorithm)(layer.parameters(), **settings)
    return amp.decorate(layer, optimizer, **STOCHASTIC) if lowered else (layer, optimizer)


def train(run, gradient, steps):
    layer, optimizer = run
    optimizer.zero_grad()
    (layer.weight.float().sum() * gradient).backward()
    for _ in range(steps):
        optimizer.step()
    return values(layer.weight)


@pytest.mark.parametrize(
    ("algorithm", "gradient", "settings"),
    [
        ("AdamW", 1.0, {"weight_decay": 0.0}),
        ("AdamW", 0.0, {"weight_decay": 1.0}),
        ("Adam", 0.0, {"weight_decay": 0.5}),
        ("SGD", -1.0, {}),
        ("SGD", 0.25, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ],
    ids=str,
)
def test_updates_below_half_of_the_spacing_move_the_weights_as_in_fp32(end, algorithm, gradient, settings):
    exact = train(new_run("torch", algorithm, False, lr=1e-4, **settings), gradient, 1000).mean()
    found = train(new_run(end, algorithm, lr=1e-4, **settings), gradient, 1000).mean()
    assert 1 - found == pytest.approx(1 - exact, rel=0.01)


def test_a_new_optimizer_for_each_step_draws_new_bits(end):
    layer, _ = new_run(end, "SGD")
    for _ in range(300):
        found = train((layer, ENDS[end][1].SGD(layer.parameters(), lr=1e-4)), 1.0, 1)
    assert found.mean() == pytest.approx(0.97, abs=1e-3) and found.min() > 0.9


def test_a_closure_gives_the_gradient(end):
    layer, optimizer = new_run(end, "SGD", lr=0.5)
    assert optimizer.step(lambda: layer.weight.float().sum().backward() or 7) == 7
    assert (values(layer.weight) == 0.5).all() and (values(layer.weight.grad) == 1).all()


def test_the_second_moment_decays(end):
    layer, optimizer = run = new_run(end, lr=1e-4)
    train(run, 1.0, 1500)
    train(run, 0.0, 1500)
    expected = (1 - 0.999**1500) * 0.999**1500
    assert values(optimizer.state[layer.weight]["exp_avg_sq"]).mean() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_value_goes_to_one_of_its_two_neighbours_in_proportion(end, sign):
    found = sign * train(new_run(end, "SGD", start=sign, lr=2.0**-9), -sign, 1)  # a quarter of the spacing
    assert set(np.unique(found)) == {1, 1 + 2.0**-7}
    assert (found > 1).mean() == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / found.size))


@pytest.mark.parametrize("gradient", [np.inf, np.nan])
def test_inf_and_nan_pass_through_and_the_largest_value_stays_finite(end, gradient):
    assert not np.isfinite(train(new_run(end, "SGD", lr=1.0), gradient, 1)).any()
    largest = torch.finfo(torch.bfloat16).max
    assert (train(new_run(end, "SGD", start=largest, lr=1e35), -1.0, 1) == largest).all()


def test_a_parameter_takes_eight_bytes_with_adamw_and_a_scaler(end):
    (layer, optimizer), scaler = new_run(end), amp.GradScaler()
    scaler.scale(layer.weight.float().sum()).backward()
    scaler.step(optimizer)
    saved = optimizer.state_dict()
    moments = [each for name, each in saved["state"][0].items() if name != "step"]
    assert sum(each.dtype.itemsize for each in (layer.weight, layer.weight.grad, *moments)) == 8
    assert not saved.get("master_weights")
    assert values(layer.weight.grad).max() == 1


@pytest.mark.parametrize("algorithm", ["AdamW", "SGD"])
def test_the_bits_follow_from_seed_step_and_position_alone(end, algorithm, tmp_path):
    def seeded(seed):
        amp.manual_seed(seed)
        torch.manual_seed(seed)
        return new_run(end, algorithm)

    run, replica, other = seeded(0), seeded(1), seeded(0)
    other[1].param_groups[0]["rounding_seed"] = 1
    first, second, third = (train(each, 1.0, 5) for each in (run, replica, other))
    assert (first == second).all() and (first != third).any()
    amp.save(other, tmp_path / "run")
    amp.load(tmp_path / "run", into=run)
    resumed, copied, expected = (train(each, 0.5, 5) for each in (run, copy.deepcopy(other), other))
    assert (resumed == expected).all() and (copied == expected).all()


def test_both_front_ends_get_the_same_bits(amp_kernels):
    assert (train(new_run("numpy"), 0.5, 20) == train(new_run("torch"), 0.5, 20)).all()


@pytest.mark.parametrize(
    ("make", "cause"),
    [(torch.optim.RMSprop, "RMSprop"), (functools.partial(torch.optim.Adam, amsgrad=True), "amsgrad")],
)
def test_an_optimizer_that_cannot_be_served_is_refused_before_it_writes(make, cause):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    with pytest.raises((TypeError, ValueError), match=f"cannot serve {cause}"):
        amp.decorate(model, make(model.parameters()), **STOCHASTIC)
    assert model[0].weight.dtype == torch.float32
    before = copy.deepcopy(amp.decorate(model, **STOCHASTIC))
    sum(each.float().sum() for each in model.parameters()).backward()
    with pytest.raises((TypeError, ValueError), match=f"cannot serve {cause}"):
        make(model.parameters()).step()
    assert all(map(torch.equal, model.parameters(), before.parameters()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"dtype": "float16"}, "bfloat16"),
        ({"level": "O1"}, "level"),
        ({"master_weight": True}, "no master"),
        ({"updates": "kahan"}, "unknown"),
    ],
)
def test_settings_that_conflict_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        amp.decorate(amp.nn.Linear(1, 1), **STOCHASTIC | change)


@pytest.mark.slow
def test_the_demo_trains_as_in_fp32(monkeypatch):
    text = demo.load_text(None)
    exact = demo.train(text, amp.Policy(level="O0"), 300, lambda _: None).held_out_loss
    monkeypatch.setattr(demo, "decorate", functools.partial(amp.decorate, updates="stochastic"))
    found = demo.train(text, amp.Policy(level="O2", dtype="bfloat16"), 300, lambda _: None).held_out_loss
    print(exact, found)
    assert found == pytest.approx(exact, rel=0.02)

"""A replay leaves the model, the batches and whatever the loss reaches as they were.

The oracle is a fingerprint of all of that, taken by a recursion that shares no code with amp."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import queue
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import randn
from hypothesis import given, settings
from hypothesis import strategies as st
from planted import WIDTH, kit, linear, module

import amp

GPU = amp.Policy("gpu")


def fingerprint(value, seen=None):
    seen = {} if seen is None else seen
    if isinstance(value, int | float | str | None):
        return repr(value)
    if id(value) in seen:
        return "again"
    seen[id(value)] = value
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, torch.Tensor | amp.Tensor):
        gradient = value.grad if value.is_leaf else None
        return value.requires_grad, fingerprint(value.detach().numpy()), fingerprint(gradient, seen)
    if isinstance(value, torch.Generator):
        return fingerprint(value.get_state())
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, dict):
        return [(key, fingerprint(item, seen)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque | set):
        return [fingerprint(item, seen) for item in value]
    if isinstance(value, Slotted):
        return fingerprint([value.mean, value.count], seen)
    is_code = isinstance(value, types.FunctionType | type)
    return "code" if is_code else fingerprint(getattr(value, "__dict__", None), seen)


def global_random_state():
    numpy = amp.frontends.numpy.random.get_state()
    return fingerprint([torch.get_rng_state(), list(np.random.get_state()), list(random.getstate()), numpy])


class Slotted:
    __slots__ = ("count", "mean")


@dataclasses.dataclass
class Sample:
    x: object
    notes: list


def no_grad(k):
    return k.ops.no_grad()


# Each kind puts state on `owner`, and returns a function of a tensor that changes that state.
def counter(k, owner):
    owner.calls = 0

    def touch(x):
        owner.calls += 1
        return x * (1 + owner.calls / 8)

    return touch


def new_attribute(k, owner):
    return lambda x: setattr(owner, "last", x.detach()) or x


def history(k, owner):
    owner.history = {"sizes": [1], "recent": collections.deque(maxlen=2), "shapes": set()}

    def touch(x):
        owner.history["sizes"].append(2)
        owner.history["recent"].append(x.detach())
        owner.history["shapes"].add(x.shape[0])
        return x * len(owner.history["sizes"])

    return touch


def running_tensor(k, owner):
    owner.running = k.tensor(np.ones(WIDTH, np.float32))

    def touch(x):
        owner.running.mul_(1.5)
        return x * owner.running.clone()

    return touch


def running_array(k, owner):
    owner.array = np.ones(WIDTH, np.float32)

    def touch(x):
        owner.array *= 1.5
        return x * k.tensor(owner.array)

    return touch


def slotted_statistics(k, owner):
    owner.statistics = Slotted()
    owner.statistics.mean, owner.statistics.count = 1.0, 1

    def touch(x):
        owner.statistics.mean, owner.statistics.count = owner.statistics.mean * 2, owner.statistics.count + 1
        return x * (owner.statistics.mean / owner.statistics.count)

    return touch


def batch_norm(k, owner):
    owner.norm = k.nn.BatchNorm1d(WIDTH)
    return owner.norm


def mode(k, owner):
    owner.drop = k.nn.Dropout(0.5)
    return lambda x: [owner.drop(x), owner.drop.eval()][0]


def weight_written_through_data(k, owner):
    owner.decayed = linear(k, 5)

    def touch(x):
        owner.decayed.weight.data.mul_(0.5)
        return owner.decayed(x)

    return touch


def frozen_weight(k, owner):
    owner.frozen = linear(k, 6)
    return lambda x: [owner.frozen.bias.requires_grad_(False), owner.frozen(x)][1]


def loose_parameter(k, owner):
    owner.temperature = k.nn.Parameter(k.tensor(np.ones(WIDTH, np.float32)))
    owner.temperature.grad = k.tensor(np.full(WIDTH, 3, np.float32))
    return lambda x: x * owner.temperature


def generators(k, owner):
    owner.generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def touch(x):
        first, second, third = owner.generators
        drawn = first.random() + second.random() + torch.rand((), generator=third).item()
        return x * (drawn + np.random.random() + random.random() + torch.rand(()).item())

    return touch


IN_MODEL = [counter, new_attribute, history]
ANYWHERE = [
    *(running_tensor, running_array, slotted_statistics, batch_norm, mode, weight_written_through_data),
    *(frozen_weight, loose_parameter, generators),
]
BATCHES = {
    "popped": (lambda x: {"x": x, "labels": 1}, lambda batch: batch["x"] * batch.pop("labels")),
    "emptied": (lambda x: [x], lambda batch: batch.pop()),
    "written": (lambda x: (x,), lambda batch: batch[0].mul_(2.0)),
    "annotated": (lambda x: Sample(x, []), lambda batch: batch.notes.append(1) or batch.x * len(batch.notes)),
    "differentiated": (lambda x: x.requires_grad_(), lambda batch: batch),
}


def build(frontend, inside, outside, batch_kind, gain):
    k, touches = kit(frontend), []

    def forward(m, x):
        for touch in touches:
            x = touch(x)
        return m.head(m.norm(m.wide(x)))

    model = module(k, forward, wide=linear(k, 1, gain), norm=k.nn.LayerNorm(WIDTH), head=linear(k, 2))
    touches += [kind(k, model) for kind in inside]
    others = [types.SimpleNamespace() for _ in outside]
    after = [kind(k, owner) for kind, owner in zip(outside, others, strict=True)]
    make, read = BATCHES[batch_kind]
    target = k.tensor(randn(8, WIDTH, seed=9))

    def loss_fn(model, batch):
        x = model(read(batch))
        for touch in after:
            x = touch(x)
        return k.F.mse_loss(x, target)

    return model, loss_fn, [make(k.tensor(randn(8, WIDTH, seed=seed))) for seed in (1, 2)], others


def failing_at(call, loss_fn):
    calls = itertools.count(1)

    def fails(model, batch):
        loss = loss_fn(model, batch)
        if next(calls) == call:
            raise KeyboardInterrupt
        return loss

    return fails


STATE = {
    "inside": st.lists(st.sampled_from(IN_MODEL + ANYWHERE), unique=True, max_size=5),
    "outside": st.lists(st.sampled_from(ANYWHERE), unique=True, max_size=3),
    "batch_kind": st.sampled_from(sorted(BATCHES)),
}


@pytest.mark.parametrize("tool", ["diagnose", "tune", "infer"])
@settings(max_examples=25)
@given(**STATE, level=st.sampled_from(["O1", "O2"]), fails=st.sampled_from([None, None, 1, 2, 3]))
def test_diagnose_and_tune_change_nothing(frontend, tool, inside, outside, batch_kind, level, fails):
    model, loss_fn, batches, _ = everything = build(frontend, inside, outside, batch_kind, 1.0)
    before = fingerprint(everything), global_random_state()
    run = amp.tune if tool == "tune" else amp.diagnose
    options = {"policy": amp.Policy("gpu", level=level), "inference": tool == "infer"}
    with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
        result = run(model, failing_at(fails, loss_fn), batches, **options)
        assert (result.output_error if tool == "infer" else result.gradient_error) < 0.02
    assert (fingerprint(everything), global_random_state()) == before


def seeded():
    for seed in (amp.manual_seed, torch.manual_seed, np.random.seed, random.seed):
        seed(0)


@settings(max_examples=25)
@given(**STATE, cure=st.booleans(), fails=st.sampled_from([None, None, 2, 3, 4]))
def test_a_watched_overflow_leaves_what_one_plain_pass_does(
    frontend, inside, outside, batch_kind, cure, fails
):
    watched, plain = (build(frontend, inside, outside, batch_kind, 1e6) for _ in range(2))
    watcher = amp.watch(watched[0], failing_at(fails, watched[1]), policy=GPU, cure=cure)
    seeded()
    with warnings.catch_warnings(action="ignore"):
        with pytest.raises(KeyboardInterrupt) if fails else contextlib.nullcontext():
            loss = watcher(watched[2][0])
            assert watcher.reports[0].culprit.module == "wide" and np.isfinite(loss.item()) == cure
            loss.backward()
        found = fingerprint(watched), global_random_state()
        seeded()
        with amp.auto_cast(policy=watcher.policy, model=plain[0]):
            batch = plain[2][0]
            loss = plain[1](plain[0], dict(batch) if batch_kind == "popped" else batch)
        if not fails:
            loss.backward()
    assert found == (fingerprint(plain), global_random_state())


def test_a_backward_pass_that_is_due_survives_a_diagnosis(frontend):
    twins = [build(frontend, [batch_norm, running_tensor], [], "differentiated", 1.0) for _ in range(2)]
    for diagnosed, (model, loss_fn, batches, _) in zip((True, False), twins, strict=True):
        loss = loss_fn(model, batches[0])
        if diagnosed:
            amp.diagnose(model, loss_fn, batches)
        loss.backward()
    assert fingerprint(twins[0]) == fingerprint(twins[1])


def test_a_module_and_a_tensor_that_no_search_finds_are_left_alone(frontend):
    k = kit(frontend)
    model, critic = linear(k, 0), k.nn.Sequential(linear(k, 1), k.nn.BatchNorm1d(WIDTH))
    gain = k.nn.Parameter(k.tensor(np.ones(WIDTH, np.float32)))
    hidden = itertools.repeat((critic, gain))  # an iterator shows nothing of what it holds

    def loss_fn(model, x):
        critic, gain = next(hidden)
        return k.F.mse_loss(critic(model(x) * gain), x)

    before = fingerprint([critic, gain])
    amp.diagnose(model, loss_fn, [k.tensor(randn(8, WIDTH))])
    assert fingerprint([critic, gain]) == before


def test_a_batch_from_an_encoder_keeps_its_tape_and_gives_the_encoder_no_gradient(frontend):
    k = kit(frontend)
    encoder, x = linear(k, 0), k.tensor(randn(8, WIDTH))
    encoded = k.ops.tanh(encoder(x))
    assert amp.diagnose(linear(k, 1), lambda model, batch: k.F.mse_loss(model(batch), x), [encoded]).ok
    assert encoder.weight.grad is None
    encoded.sum().backward()
    assert encoder.weight.grad is not None


def test_a_lazy_module_is_refused_before_it_is_built():
    model = torch.nn.LazyLinear(4)
    with pytest.raises(ValueError, match="run one batch"):
        amp.diagnose(model, lambda model, x: model(x).sum(), [torch.ones(2, 3)])
    assert model.has_uninitialized_params()


def test_what_another_thread_shares_is_not_put_back(frontend):
    k, shared = kit(frontend), queue.Queue()
    x = k.tensor(randn(8, WIDTH))
    shared.put(x)
    amp.diagnose(linear(k, 0), lambda model, x: shared.put(x) or k.F.mse_loss(model(x), x), [x])
    assert shared.qsize() > 2


def test_a_watcher_keeps_no_earlier_output_alive_and_can_be_copied():
    model, latest = torch.nn.Linear(4, 1 << 17), types.SimpleNamespace()
    watcher = amp.watch(model, lambda model, x: {"logits": (y := model(x)), "loss": y.mean() + bool(latest)})
    references = []
    for _ in range(4):
        latest.outputs = watcher(torch.ones(1, 4))
        references.append(weakref.ref(latest.outputs["logits"]))
    assert [each() is None for each in references] == [True, True, True, False]
    assert copy.deepcopy(watcher)(torch.ones(1, 4))["loss"] == latest.outputs["loss"]


def test_a_batch_that_the_loss_also_closes_over_is_put_back_whole(frontend):
    k = kit(frontend)
    batches = [{"x": k.tensor(randn(8, WIDTH)), "names": ["a", "b"]}]

    def loss_fn(model, batch):
        return k.F.mse_loss(model(batch["x"]), batches[0]["x"]) * len(batch["names"].pop())

    assert amp.diagnose(linear(k, 0), loss_fn, batches).ok and batches[0]["names"] == ["a", "b"]

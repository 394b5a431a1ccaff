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


def rebound_data(k, owner):
    owner.rebound = k.tensor(np.ones(WIDTH, np.float32))

    def touch(x):
        owner.rebound.data = owner.rebound * 2
        return x * owner.rebound.clone()

    return touch


def first_use(k, owner):
    owner.centre, owner.cache = None, []

    def touch(x):
        owner.cache.append(k.tensor(np.ones(WIDTH, np.float32)))
        owner.centre = owner.cache[-1] if owner.centre is None else owner.centre * 2
        return x * owner.centre * len(owner.cache)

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
    *(frozen_weight, loose_parameter, generators, rebound_data, first_use),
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


def squared(model, x):
    return (model(x).float() ** 2).mean()


def overflowing():
    return torch.from_numpy(randn(8, WIDTH)) * 1e5


def test_gradient_hooks_sit_out_a_diagnosis_and_work_after_it():
    model, calls = torch.nn.Linear(WIDTH, WIDTH), []
    model.weight.register_hook(torch.zeros_like)
    model.bias.register_post_accumulate_grad_hook(lambda _: calls.append("earlier"))

    def registering(model, x):
        model.bias.register_hook(lambda _: calls.append("replayed"))
        return squared(model, x)

    x = torch.ones(2, WIDTH)
    amp.diagnose(model, registering, [x])
    assert "earlier" not in calls
    calls.clear()
    model.bias.register_hook(lambda _: calls.append("later"))
    squared(model, x).backward()
    assert calls == ["later", "earlier"] and not model.weight.grad.any()


def test_an_optimizer_that_first_steps_in_the_loss_keeps_no_state():
    model, critic = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 1)
    optimizer = torch.optim.Adam(critic.parameters())

    def loss_fn(model, x):
        squared(critic, x).backward()
        optimizer.step()
        return squared(critic, model(x))

    before = fingerprint(critic)
    amp.diagnose(model, loss_fn, [torch.ones(2, WIDTH)])
    assert not optimizer.state and fingerprint(critic) == before


def test_a_parametrization_that_the_loss_adds_is_taken_off():
    model = torch.nn.Linear(WIDTH, WIDTH)
    before, weight = fingerprint(model), model.weight
    amp.diagnose(
        model, lambda m, x: squared(torch.nn.utils.parametrizations.weight_norm(m), x), [torch.ones(2, WIDTH)]
    )
    assert type(model) is torch.nn.Linear and model.weight is weight and fingerprint(model) == before


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")
def test_a_scripted_model_is_left_as_it_was_and_reported_as_untested():
    model = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH)))
    before = fingerprint(dict(model.state_dict(keep_vars=True)))
    report = amp.diagnose(model, squared, [torch.from_numpy(randn(8, WIDTH))], policy=GPU)
    assert not report.ok and report.verdict.startswith("Not tested")
    assert fingerprint(dict(model.state_dict(keep_vars=True))) == before


class Odd(dict):
    def __bool__(self):
        raise ValueError("ambiguous")

    __iter__ = keys = values = items = __bool__


@pytest.mark.filterwarnings("ignore:.*(nested tensors|parse)")
def test_values_that_cannot_be_copied_or_compared_do_not_stop_a_replay():
    model = torch.nn.Linear(WIDTH, WIDTH)
    model.odd = [
        *(torch.empty(2, device="meta"), torch.eye(2).to_sparse(), torch.full((1,), torch.nan).expand(3)),
        *(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), Odd(x=torch.ones(1)), Odd()),
    ]
    assert amp.diagnose(model, squared, [torch.ones(2, WIDTH)], policy=GPU).ok
    with pytest.warns(amp.AmpWarning, match="overflow"):
        amp.watch(model, squared, policy=GPU)(overflowing())


def test_a_shuffling_loader_draws_nothing_from_the_global_generator():
    loader = torch.utils.data.DataLoader(torch.from_numpy(randn(8, WIDTH)), batch_size=4, shuffle=True)
    model = torch.nn.Linear(WIDTH, WIDTH)
    before = global_random_state()
    amp.diagnose(model, squared, loader)
    assert global_random_state() == before


def test_a_watcher_learns_what_training_changes_though_it_began_in_evaluation():
    def forward(m, x):
        if m.training:
            m.codebook.data.mul_(2.0)
        return m.layer(x) + m.codebook

    k = kit("torch")
    model = module(k, forward, layer=linear(k, 0)).eval()
    model.codebook = torch.nn.Parameter(torch.ones(WIDTH))
    watcher = amp.watch(model, squared, policy=GPU)
    for _ in range(5):
        watcher(torch.ones(8, WIDTH))
    model.train()
    for _ in range(3):
        watcher(torch.ones(8, WIDTH))
    with pytest.warns(amp.AmpWarning, match="overflow"):
        watcher(overflowing())
    assert model.codebook.tolist() == [2.0**4] * WIDTH


def test_a_watched_batch_of_many_integers_is_written_once():
    model, labels = torch.nn.Linear(WIDTH, WIDTH), torch.zeros(4096, dtype=torch.long)
    watcher = amp.watch(model, lambda m, batch: squared(m, batch[0]) + batch[1].add_(1).sum(), policy=GPU)
    with pytest.warns(amp.AmpWarning, match="overflow"):
        watcher((overflowing(), labels))
    assert labels.unique().tolist() == [1]


def test_a_region_of_another_dtype_inside_the_model_is_no_pass():
    model = torch.nn.Linear(WIDTH, WIDTH)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)  # as Accelerate's `prepare` does
    report = amp.diagnose(model, squared, [overflowing()], policy=GPU)
    assert not report.ok and report.verdict.startswith("Not tested") and "bfloat16" in str(report)

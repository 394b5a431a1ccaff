"""Replays of real models and loss functions. The oracle is the same step, run by hand."""

import copy
import itertools
import math
import re

import numpy as np
import planted
import pytest
import torch
from helpers import ROOT, randn, run_python
from planted import WIDTH, build, kit, linear, module
from torch import nn
from torch.nn import functional as F

import amp

GPU = amp.Policy("gpu")


@pytest.mark.parametrize("inference", [False, True])
def test_a_llama_with_dynamic_rope_gives_the_same_logits_afterwards(inference):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
        max_position_embeddings=8, initializer_range=0.5,
        rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    twin, ids = copy.deepcopy(model), torch.randint(64, (2, 40))
    field = "logits" if inference else "loss"
    amp.diagnose(model, lambda model, ids: model(ids, labels=ids)[field], [ids], inference=inference)
    assert torch.equal(model(ids).logits, twin(ids).logits)


DISCRIMINATOR = nn.Sequential(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8), nn.Linear(8, 1))


def adversarial_loss(generator, noise):
    return F.softplus(-DISCRIMINATOR(generator(noise))).mean()


@pytest.mark.parametrize("tool", [amp.diagnose, amp.tune])
def test_a_global_discriminator_keeps_its_gradients_and_statistics(tool):
    before = copy.deepcopy(DISCRIMINATOR.state_dict())
    assert tool(nn.Linear(4, 8), adversarial_loss, [torch.randn(16, 4)], policy=GPU).ok
    assert all(each.grad is None for each in DISCRIMINATOR.parameters())
    assert all(torch.equal(values, before[name]) for name, values in DISCRIMINATOR.state_dict().items())


@pytest.mark.parametrize("recipe", [None, "nvfp4"])
def test_noise_from_an_own_generator_gets_the_verdict_of_the_global_one(recipe):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    batches, own = [torch.randn(32, 32)], torch.Generator().manual_seed(5)
    policy = amp.Policy("gpu-blackwell", "bfloat16", recipe=recipe)
    reports = []
    for generator in (own, None):

        def loss_fn(model, x, generator=generator):
            noise = torch.randn(x.shape, generator=generator)
            return F.mse_loss(model(x + noise), noise)

        torch.manual_seed(5)
        reports.append(amp.diagnose(model, loss_fn, batches, policy=policy))
    ours, theirs = reports
    assert (ours.ok, ours.batches[0].fp32_loss) == (theirs.ok, theirs.batches[0].fp32_loss)
    assert ours.gradient_error == pytest.approx(theirs.gradient_error, rel=0.2)
    assert torch.equal(own.get_state(), torch.Generator().manual_seed(5).get_state())


def test_each_batch_draws_other_random_numbers(frontend):
    k = kit(frontend)
    model, x = k.nn.Sequential(linear(k, 0), k.nn.Dropout(0.5)), k.tensor(randn(8, WIDTH))
    report = amp.diagnose(model, lambda model, x: k.F.mse_loss(model(x), x), [x, x])
    by_hand = [k.F.mse_loss(model(x), x).item() for _ in range(2)]
    assert [batch.fp32_loss for batch in report.batches] == by_hand and by_hand[0] != by_hand[1]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("tool", [amp.diagnose, amp.tune])
@pytest.mark.parametrize("source", ["unseeded", "iterator"])
def test_a_step_that_cannot_be_repeated_is_refused_at_its_line(frontend, tool, source, inference):
    model, _, batches = build(frontend, {})
    counter = itertools.count(1)
    draw = {"unseeded": lambda: np.random.default_rng().normal(size=WIDTH), "iterator": lambda: next(counter)}
    k = kit(frontend)

    def loss_fn(model, batch):
        return k.F.mse_loss(model(batch[0]) * k.tensor(np.float32(draw[source]())), batch[1])

    with pytest.raises(
        ValueError, match=r"two fp32 runs.*differ at mul \(.*test_replays.py:\d+\).*generator"
    ):
        tool(model, loss_fn, batches, inference=inference)


def test_a_watcher_says_that_a_step_cannot_be_repeated_and_training_goes_on(frontend):
    model, loss_fn, batches = build(frontend, {2: planted.forward_overflow})
    counter = itertools.count(1)
    watcher = amp.watch(model, lambda *each: loss_fn(*each) * next(counter), policy=GPU, cure=True)
    with pytest.warns(amp.OverflowWarning, match="inf or NaN, but two fp32 runs"):
        assert not math.isfinite(watcher(batches[0]).item())
    assert watcher.policy == GPU


def test_a_loss_may_pop_its_labels(frontend):
    model, loss_fn, batches = build(frontend, {})
    batch = dict(zip(("x", "labels"), batches[0], strict=True))
    assert amp.diagnose(model, lambda m, b: loss_fn(m, (b["x"], b.pop("labels"))), [batch], policy=GPU).ok
    assert list(batch) == ["x", "labels"]


REGIONS = {
    "cpu fp16": lambda: torch.autocast("cpu", torch.float16),
    "cpu bf16": lambda: torch.autocast("cpu", torch.bfloat16),
    "cuda bf16": lambda: torch.autocast("cuda", torch.bfloat16),
    "amp bf16": lambda: amp.auto_cast(dtype="bfloat16"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("region", REGIONS)
def test_a_region_left_in_the_loss_gives_way_to_the_policy_under_test(region):
    model, plain, batches = build("torch", {2: planted.forward_overflow})

    def loss_fn(model, batch):
        with REGIONS[region]():
            return plain(model, batch)

    report = amp.diagnose(model, loss_fn, batches, policy=GPU)
    assert (report.culprit.kind, report.culprit.module) == ("overflow", "blocks.2.fc")
    assert report.batches[0].fp32_loss == plain(model, batches[0]).item()
    assert amp.tune(model, loss_fn, batches, policy=GPU).policy.custom_black_list == {"linear@blocks.2.fc"}
    with pytest.warns(amp.OverflowWarning, match="Added 'linear@blocks.2.fc'"):
        assert amp.watch(model, loss_fn, policy=GPU, cure=True)(batches[0]).isfinite()


@pytest.mark.parametrize(
    "guard",
    [
        lambda: torch.autocast("cpu", enabled=False),
        lambda: torch.autocast("cuda", enabled=False),
        lambda: torch.autocast("cuda", torch.float32),
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: amp.auto_cast(False),
    ],
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_models_own_guard_holds_inside_such_a_region(guard, checkpointed):
    def guarded(k, seed):
        def body(m, x):
            with guard():
                return m.norm(m.fc(x.float()).float())

        def forward(m, x):
            return torch.utils.checkpoint.checkpoint(body, m, x, use_reentrant=False)

        return module(k, forward if checkpointed else body, fc=linear(k, seed, 1e5), norm=nn.LayerNorm(WIDTH))

    model, plain, batches = build("torch", {2: guarded})
    report = amp.diagnose(model, torch.autocast("cpu", torch.float16)(plain), batches, policy=GPU)
    assert report.ok and ("linear", "fp16") in report.ops
    twin = build("torch", {2: planted.forward_overflow})[0]
    assert report.batches[0].fp32_loss == plain(twin, batches[0]).item()


@pytest.mark.parametrize("cure", [False, True])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_watcher_reports_an_overflow_in_evaluation(mode, cure):
    model, loss_fn, batches = build("torch", {2: planted.forward_overflow})
    model.blocks.append(nn.BatchNorm1d(WIDTH))
    watcher = amp.watch(model.eval(), loss_fn, policy=GPU, cure=cure)
    with mode(), pytest.warns(amp.OverflowWarning, match="linear in the module blocks.2.fc"):
        loss = watcher([each.clone() for each in batches[0]])
    assert bool(loss.isfinite()) == cure
    loss_fn(model, batches[0]).backward()
    assert all(each.grad.isfinite().all() and not each.is_inference() for each in model.parameters())


@pytest.mark.parametrize("inference", [False, True])
def test_diagnose_works_inside_inference_mode(inference):
    model, loss_fn, batches = build("torch", {2: planted.forward_overflow})
    with torch.inference_mode():
        batches = [[each.clone() for each in batch] for batch in batches]
        report = amp.diagnose(model, loss_fn, batches, policy=GPU, inference=inference)
    assert report.culprit.module == "blocks.2.fc"


def test_an_overflow_is_followed_through_a_view_that_is_no_op():
    def spectrum(k, seed):
        return module(k, lambda m, x: (x.abs() * 1e4 @ torch.ones(WIDTH, WIDTH)).log().mT.mT / 10)

    culprit = amp.diagnose(*build("torch", {2: spectrum}), policy=GPU).culprit
    assert (culprit.op, culprit.module) == ("matmul", "blocks.2")


def test_the_tools_name_no_framework():
    names = re.compile(
        r"torch|frontends\.(numpy|protocol)|named_modules|\.parameters\(|\.grad\b", re.IGNORECASE
    )
    sources = (ROOT / "amp" / "tuning").rglob("*.py")
    assert [each.name for each in sources if names.search(each.read_text("utf-8"))] == []


def test_a_replay_on_a_cpu_leaves_the_precision_settings_following_the_general_one():
    run_python("""
import torch, amp
backends = torch.backends
for general in ("none", "tf32"):
    backends.fp32_precision = general
    amp.diagnose(torch.nn.Linear(4, 4), lambda model, x: model(x).square().mean(), [torch.ones(4, 4)])
    backends.fp32_precision = "ieee"
    owners = backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv
    assert [each.fp32_precision for each in owners] == ["ieee"] * 3, general
""")

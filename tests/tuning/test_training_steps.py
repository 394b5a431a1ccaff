"""`optimizer=` and `steps=`. The oracle is a plain training loop."""

import copy
import re

import numpy as np
import numpy_programs
import pytest
from helpers import randn
from planted import WIDTH, build, kit, linear, module

import amp
from amp.support.nests import leaves

pytestmark = pytest.mark.filterwarnings("error")
GPU, BF16 = amp.Policy("gpu"), amp.Policy("gpu", "bfloat16")
O2 = amp.Policy("gpu", "bfloat16", "O2")


def optim(frontend):
    return kit(frontend).ops.optim


def train(model, loss_fn, batches, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_fn(model, batches[step % len(batches)]).backward()
        optimizer.step()


def stored(value):
    return [
        np.array(each.detach().float().numpy() if hasattr(each, "detach") else each).tobytes()
        for each in leaves(value)
    ]


def large_targets(frontend):
    k = kit(frontend)
    model = module(
        k, lambda m, x: m.head(k.ops.tanh(m.body(x))), body=linear(k, 0), head=linear(k, 1, bias=960.0)
    )
    batches = [k.tensor(randn(32, WIDTH, seed=seed)) for seed in range(3)]
    return model, lambda m, x: k.F.mse_loss(m(x), x + 1000), batches


def test_harm_that_shows_only_in_training(frontend):
    model, *_ = subject = large_targets(frontend)
    report = amp.diagnose(*subject, policy=BF16)
    assert report.ok and "look untrained" in str(report)
    options = {"policy": BF16, "optimizer": optim(frontend).Adam(model.parameters(), lr=0.3), "steps": 120}
    report = amp.diagnose(*subject, **options)
    finding = report.findings[0]
    assert (finding.kind, finding.op, finding.module, finding.harmful) == (
        "precision",
        "linear",
        "head",
        True,
    )
    assert finding.step > 0 and f"after step {finding.step}" in str(report) and "untrained" not in str(report)
    result = amp.tune(*subject, **options)
    assert result.ok and result.policy.custom_black_list == {"linear@head"}

    train(*subject, options["optimizer"], 120)
    losses = []
    for policy in (None, BF16, result.policy):
        with amp.auto_cast(policy is not None, policy=policy):
            losses.append(subject[1](model, subject[2][0]).item())
    assert losses[1] > 2 * losses[0] and losses[2] == pytest.approx(losses[0], rel=0.01)


def test_a_loss_that_sinks_into_the_rounding_is_harm_however_sensitive():
    k = kit("torch")
    torch, x = k.ops, k.ops.linspace(-1, 1, 64)[:, None]

    def loss_fn(m, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + 9 * torch.cos(3 * x)).square().mean()

    torch.manual_seed(0)
    model = k.nn.Sequential(
        k.nn.Linear(1, 32), k.nn.Tanh(), k.nn.Linear(32, 32), k.nn.Tanh(), k.nn.Linear(32, 1)
    )
    options = {"optimizer": torch.optim.Adam(model.parameters(), 0.01), "steps": 300}
    assert amp.diagnose(model, loss_fn, [x], policy=BF16).ok
    report = amp.diagnose(model, loss_fn, [x], policy=BF16, **options)
    last = report.batches[-1]
    assert (
        not report.ok and last.loss > 1.5 * last.fp32_loss and "where fp32 reaches" in " ".join(last.harmed)
    )


@pytest.mark.parametrize("tool", [amp.diagnose, amp.tune])
def test_the_copy_trains_as_the_model_would_and_leaves_no_trace(frontend, tool):
    model, loss_fn, batches = build(frontend, {2: lambda k, _: k.nn.BatchNorm1d(WIDTH)})
    optimizer = optim(frontend).AdamW(model.parameters(), lr=0.01)
    train(model, loss_fn, batches, optimizer, 3)

    def state():
        gradients = [each.grad for each in model.parameters()]
        return stored([model.state_dict(), optimizer.state_dict(), gradients, batches])

    def writes_to_its_batch(m, batch):
        batch[1].mul_(2)
        return loss_fn(m, (batch[0], batch[1] / 2))

    before = state()
    result = tool(model, writes_to_its_batch, batches, policy=GPU, optimizer=optimizer, steps=9)
    assert result.ok and state() == before
    with pytest.raises(ZeroDivisionError):
        calls = iter(range(12, -1, -1))
        tool(
            model, lambda *both: [loss_fn(*both), 1 / next(calls)][0], batches, optimizer=optimizer, steps=50
        )
    assert state() == before
    last = getattr(result, "after", result).batches[-1]
    train(model, loss_fn, batches, optimizer, 9)
    assert last.step == 9 and last.fp32_loss == pytest.approx(
        loss_fn(model, batches[last.batch]).item(), rel=1e-5
    )


def test_without_an_optimizer_it_is_adam(frontend):
    model, loss_fn, batches = subject = build(frontend, {})
    report = amp.diagnose(*subject, policy=GPU, steps=20)
    train(*subject, optim(frontend).Adam(model.parameters(), lr=1e-3), 20)
    last = report.batches[-1]
    assert last.fp32_loss == pytest.approx(loss_fn(model, batches[last.batch]).item(), rel=1e-4)
    assert "trained by Adam at a rate of 0.001" in str(report)


@pytest.mark.parametrize("kind", ["warm-up", "closure"])
def test_other_optimizers_move_the_copy(kind):
    model, *_ = subject = build("torch", {})
    optimizer = (
        optim("torch").LBFGS(model.parameters(), 0.1)
        if kind == "closure"
        else optim("torch").SGD(model.parameters(), 0.1)
    )
    if kind == "warm-up":
        optim("torch").lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    before = copy.deepcopy(optimizer.state_dict())
    report = amp.diagnose(*subject, policy=GPU, optimizer=optimizer)
    assert report.batches[-1].fp32_loss < 0.99 * report.batches[report.batches[-1].batch].fp32_loss
    assert report.steps == 2 and optimizer.state_dict() == before


@pytest.mark.parametrize(("rate", "is_harmed"), [(1e-4, True), (2e-2, False)])
def test_updates_that_16_bit_weights_lose_are_counted(frontend, rate, is_harmed):
    model, loss_fn, batches = subject = build(frontend, {}, depth=1)
    optimizer = optim(frontend).Adam(model.parameters(), lr=rate)
    amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_weight=False)
    assumed = amp.diagnose(*subject, policy=O2).findings[0]
    assert (assumed.kind, assumed.harmful, assumed.cure.kind) == ("updates", True, "master_weights")
    report = amp.diagnose(*subject, policy=O2, optimizer=optimizer, steps=1)
    assert report.ok != is_harmed
    if is_harmed:
        with pytest.warns(UserWarning, match="No policy will do.*master_weight=False"):
            assert not amp.tune(*subject, policy=O2, optimizer=optimizer, steps=1).ok
    before = model.head.weight.detach().float().numpy().copy()
    with amp.auto_cast(policy=O2):
        loss = loss_fn(model, batches[0])
    loss.backward()
    optimizer.step()  # Adam's first step has one size everywhere
    unmoved = np.mean(model.head.weight.detach().float().numpy() == before)
    assert report.lost_updates["head.weight"] == pytest.approx(unmoved, abs=0.01)


def test_the_cure_for_lost_updates_works_as_it_is_written(frontend):
    model, *_ = subject = build(frontend, {}, depth=1)
    optimizer = optim(frontend).Adam(model.parameters(), lr=1e-4)
    amp.decorate(model, optimizer, level="O2", dtype="bfloat16", master_weight=False)
    (call,) = re.findall(r"amp\.decorate\(.*\)", amp.diagnose(*subject, policy=O2).findings[0].cure.text)
    eval(call, {"amp": amp, "model": model, "optimizer": optimizer})
    assert amp.diagnose(*subject, policy=O2).ok
    before = model.head.weight.detach().numpy().copy()
    train(*subject, optimizer, 1)
    assert np.mean(model.head.weight.detach().numpy() != before) > 0.99


@pytest.mark.parametrize("settings", [{}, {"updates": "stochastic"}])
def test_masters_and_stochastic_rounding_lose_no_update(frontend, settings):
    model, *_ = subject = build(frontend, {}, depth=1)
    optimizer = optim(frontend).AdamW(model.parameters(), lr=1e-4)
    amp.decorate(model, optimizer, level="O2", dtype="bfloat16", **settings)
    before = stored(model.state_dict())
    report = amp.diagnose(*subject, policy=O2, optimizer=optimizer, steps=3)
    assert report.ok and not report.lost_updates and stored(model.state_dict()) == before


def test_a_warm_up_runs_at_its_peak_and_several_optimizers_all_step():
    model, *_ = subject = build("torch", {})
    plain = amp.diagnose(*subject, optimizer=optim("torch").SGD(model.parameters(), 0.1))
    both = [optim("torch").SGD(part.parameters(), 0.1) for part in (model.blocks, model.head)]
    optim("torch").lr_scheduler.LinearLR(both[0], 1e-3)
    assert amp.diagnose(*subject, optimizer=both).batches[-1].fp32_loss == plain.batches[-1].fp32_loss


def test_sparse_momentum_is_left_alone():
    torch = kit("torch").ops
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8, sparse=True), torch.nn.Linear(8, 1))
    subject = model, lambda m, ids: m(ids).square().mean(), [torch.arange(5)]
    train(*subject, optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), 1)
    before = optimizer.state[model[0].weight]["momentum_buffer"].to_dense()
    amp.diagnose(*subject, optimizer=optimizer, steps=3)
    assert torch.equal(optimizer.state[model[0].weight]["momentum_buffer"].to_dense(), before)


def test_a_model_and_batches_in_bf16_can_be_judged():
    model, loss_fn, batches = build("torch", {}, depth=1)
    narrow = [[each.bfloat16() for each in batch] for batch in batches]
    optimizer = optim("torch").Adam(model.bfloat16().parameters(), 1e-4)
    assert (
        amp.diagnose(model, loss_fn, narrow, policy=BF16, optimizer=optimizer).findings[0].kind == "updates"
    )


def test_training_that_diverges_is_not_blamed_on_16_bits(frontend):
    model, *_ = subject = build(frontend, {})
    with pytest.warns(UserWarning, match="training diverges in fp32"):
        amp.tune(*subject, policy=BF16, optimizer=optim(frontend).SGD(model.parameters(), lr=1e6), steps=16)


def test_weights_with_a_structure_do_not_look_untrained(frontend):
    model, loss_fn, batches = build(frontend, {}, depth=1)
    factors = np.geomspace(0.1, 3, WIDTH, dtype=np.float32)[:, None]
    model.load_state_dict(
        {k: v * kit(frontend).tensor(factors) if v.ndim > 1 else v for k, v in model.state_dict().items()}
    )
    assert "untrained" not in str(amp.diagnose(model, loss_fn, batches, policy=GPU))


def descend(weights, gradients):
    for weight, gradient in zip(leaves(weights), leaves(gradients), strict=True):
        weight -= 0.05 * gradient


@pytest.mark.parametrize("optimizer", [descend, None])
def test_a_numpy_program_trains_too(optimizer):
    weights, loss_fn, (batch,) = numpy_programs.net()
    before = stored(weights)
    report = amp.diagnose(weights, loss_fn, [batch], policy=GPU, optimizer=optimizer, steps=10)
    assert (
        report.ok and stored(weights) == before and report.batches[-1].fp32_loss < report.batches[0].fp32_loss
    )
    for _ in range(10 if optimizer else 0):
        descend(weights, loss_fn(weights, batch)[1])
    assert not optimizer or report.batches[-1].fp32_loss == pytest.approx(
        loss_fn(weights, batch)[0], rel=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda o, m: {"steps": -1}, "steps must be a whole number"),
        (lambda o, m: {"steps": 2.5}, "steps must be a whole number"),
        (lambda o, m: {"steps": 3, "inference": True}, "inference trains nothing"),
        (lambda o, m: {"optimizer": o.SGD}, "must be an optimizer of the model's parameters"),
        (
            lambda o, m: {"optimizer": o.SGD(copy.deepcopy(m).parameters(), lr=0.1)},
            "holds none of the model's",
        ),
        (lambda o, m: {"optimizer": o.SGD(m.parameters(), lr=0.0)}, "moved no weight"),
    ],
)
def test_bad_input_is_named(frontend, options, message):
    subject = build(frontend, {}, depth=1)
    with pytest.raises((ValueError, TypeError), match=message):
        amp.diagnose(*subject, **options(optim(frontend), subject[0]))

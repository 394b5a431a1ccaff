"""The op that a report names, and the cure that it offers. The oracle is a plain run under that cure."""

import copy
import re
import warnings

import pytest
from verdict_runs import BF16, FP16, cause, cured, gradient, mlp, net, nn, off, served, torch

import amp

F = nn.functional
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call(model, batch):
    return model(*batch)


def error_under(policy, model, batch, function=call):
    return off(served(model, function, batch, policy), served(model, function, batch))


def test_a_running_sum_is_named_and_costs_no_flops():
    model = net(
        lambda m, x: m.head(sum(m.step(x).unbind(1)) / 500), step=nn.Linear(2, 8), head=nn.Linear(8, 4)
    )
    batch = (torch.rand(16, 1, 2) + 0.1 * torch.randn(16, 500, 2),)
    result = amp.tune(model, call, [batch], policy=BF16, inference=True)
    assert cause(result.before) == ("precision", "add", "") and error_under(BF16, model, batch) > 0.1
    assert result.ok and result.low_precision_share == 1 and error_under(result.policy, model, batch) < 0.01


@pytest.mark.parametrize(
    "cast", [lambda t, h: t.to(h.dtype), lambda t, h: t.float().type_as(h), lambda t, h: t.to(h)]
)
@pytest.mark.parametrize("casts_rates", [False, True])
def test_the_models_own_cast_is_named(cast, casts_rates):
    rates = 1000 ** -torch.linspace(0, 1, 16)
    embed = net(lambda m, t: (t[:, None] * (rates.to(t.dtype) if casts_rates else rates)).sin())

    def forward(m, x, t):
        h = m.stem(x)
        return m.head(h + m.embed(cast(t, h)))

    model = net(forward, stem=nn.Linear(4, 16), embed=embed, head=mlp(16, 32, 4))
    batch = torch.randn(64, 4), torch.randint(900, 1000, (64,))
    report = amp.diagnose(model, call, [batch], policy=BF16, inference=True)
    assert cause(report) == ("precision", "cast", "") and report.findings[0].source.startswith(__file__)
    assert error_under(cured(report), model, batch) < 0.01 < error_under(BF16, model, batch) / 4


@pytest.mark.parametrize("finish", [lambda scores: scores, lambda scores: scores.argsort(descending=True)])
def test_a_sigmoid_that_ties_a_ranking_is_named(finish):
    model = mlp(8, 32, 1)
    model[2].weight.data *= 10
    model[2].bias.data += 8
    function, batch = lambda m, x: finish(m(x)[:, 0].sigmoid()), torch.randn(40, 8)
    assert len(served(model, lambda m, x: m(x).sigmoid(), batch, BF16).unique()) < 4
    report = amp.diagnose(model, function, [batch], policy=BF16, inference=True)
    assert cause(report) == ("precision", "sigmoid", None) and report.findings[0].cure.entries == ("sigmoid",)


@pytest.mark.parametrize("turn", [lambda x: x.mT, lambda x: x.transpose(1, 2), lambda x: x.mT.detach().data])
def test_an_overflow_is_followed_through_a_view(turn):
    bank = torch.rand(8, 32) / 32
    features = net(lambda m, power: turn((bank @ power).log()))
    model, batch = nn.Sequential(features, mlp(8, 64, 4)), 110_000 * torch.rand(2, 32, 10)
    subject = model, lambda m, x: m(x).square().mean()
    assert cause(amp.diagnose(*subject, [batch], policy=FP16)) == ("overflow", "matmul", "0")
    with pytest.warns(UserWarning, match="Added 'matmul@0'"):
        assert amp.watch(*subject, policy=FP16, cure=True)(batch).isfinite()


def test_an_overflow_in_a_derivative_inside_the_loss():
    def loss_fn(m, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(m(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature * 1e-5).square().mean()

    model = mlp(1, 32, 32, 1, activation=nn.Tanh)
    model[0].weight.data *= 3000
    subject = model, loss_fn, [torch.linspace(-1e-3, 1e-3, 64)[:, None]]
    result = amp.tune(*subject, policy=FP16)
    assert (
        cause(result.before) == ("overflow", "linear", "0") and "derivative" in result.before.culprit.message
    )
    step = model, loss_fn, subject[2][0], "2.weight"
    assert not gradient(*step, FP16).isfinite().all() and result.ok and result.low_precision_share > 0.5
    assert off(gradient(*step, result.policy, result.loss_scale), gradient(*step)) < 0.02


def test_a_bias_that_the_device_rounds_is_found():
    bias = 0.7 * torch.arange(3000.0).expand(4, -1)
    model = net(
        lambda m, q, k: F.scaled_dot_product_attention(m.fc(q), m.fc(k), k, bias), fc=nn.Linear(16, 16)
    )
    batch = torch.randn(2, 4, 16), torch.randn(2, 3000, 16)
    report = amp.diagnose(model, call, [batch], policy=BF16, inference=True)
    assert cause(report) == ("precision", "attention", "") and error_under(cured(report), model, batch) < 0.02


def test_the_cure_of_the_first_finding_mends_all_of_them():
    blocks = (each for _ in range(2) for each in (nn.Linear(16, 16), nn.LayerNorm(16), mlp(16, 64, 16)))
    model, batch = nn.Sequential(*blocks), (torch.randn(32, 16),)
    for layer in model[::3]:
        layer.weight.data *= 2e5
    report = amp.diagnose(model, call, [batch], policy=FP16, inference=True)
    assert [each.module for each in report.findings] == ["0", "3"] and str(report).count("cure: add") == 1, (
        report
    )
    assert error_under(cured(report), model, batch) < 0.01


@pytest.mark.parametrize("part", [lambda layer: nn.Sequential(layer), lambda layer: layer])
def test_a_tuned_policy_holds_where_the_parts_are_called_by_themselves(part):
    model = nn.ModuleDict({"encode": part(nn.Linear(8, 32)), "decode": mlp(32, 64, 4)})
    x = 2e5 * torch.rand(32, 8)

    def loss_fn(m, x):
        return F.cross_entropy(m["decode"](F.layer_norm(m["encode"](x), (32,))), x[:, :4].argmax(1))

    result = amp.tune(model, loss_fn, [x], policy=FP16)
    assert result.ok and "model=model" in result.advice
    exact = served(model, loss_fn, x).item()
    with amp.auto_cast(policy=result.policy, model=model):
        assert loss_fn(model, x).item() == pytest.approx(exact, rel=1e-2)
    with warnings.catch_warnings(action="ignore"), amp.auto_cast(policy=result.policy):  # of its white entry
        assert loss_fn(model, x).item() == pytest.approx(exact, rel=1e-2)


def test_a_tolerance_holds_on_every_batch():
    rates = 1e4 ** -torch.linspace(0, 1, 32)[None]
    model, batches = mlp(32, 64, 1), [torch.arange(float(length))[:, None] for length in (5, 6, 7, 3000)]
    function = lambda m, t: m((t @ rates).sin())  # noqa: E731
    assert error_under(BF16, model, batches[-1], function) > 0.2
    result = amp.tune(model, function, batches, policy=BF16, inference=True, tolerance=0.02)
    assert result.ok and result.after.ok and cause(result.before) == ("precision", "matmul", None)
    assert max(error_under(result.policy, model, each, function) for each in batches) < 0.02


def test_the_scale_is_saved_with_the_policy(tmp_path):
    subject = mlp(8, 16, 1), lambda m, x: F.mse_loss(m(x), 300 * x[:, :1]), [torch.randn(32, 8)]
    result = amp.tune(*subject, policy=FP16)
    result.save(path := tmp_path / "policy.toml")
    assert (
        amp.Policy.load(path).loss_scale
        == amp.GradScaler(policy=path).get_scale()
        == result.loss_scale
        < 65536
    )
    assert amp.diagnose(*subject, policy=path).loss_scale == result.loss_scale
    assert amp.tune(*subject, policy=BF16).policy.loss_scale is None


@pytest.mark.parametrize("is_halved", [False, True])
def test_the_advice_on_serving_works_as_it_is_written(is_halved):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3))
    model[0].weight.data *= 5e4
    x = 3 * torch.randn(2, 3, 8, 8)
    exact, halved = served(model, call, [x]), copy.deepcopy(model).half()
    assert not halved(x.half()).isfinite().all()
    model, x = (halved, x.half()) if is_halved else (model, x)
    report = amp.diagnose(model, call, [[x]], inference=True)
    assert report.keep_in_fp32 == ("0",) and ("After model.half()" in report.notes[-1]) != is_halved
    *setup, block = [
        eval(each, {"amp": amp, "model": model}) for each in re.findall(r"amp\.\w+\(.*?\)", report.notes[-1])
    ]
    with torch.no_grad(), block:
        assert off(model(x), exact) < 0.01
    assert len(setup) == (not is_halved) and model[2].weight.dtype is torch.float16


def test_half_is_imitated_with_its_buffers():
    model = net(lambda m, t, x: m.fc(x) * (t * m.rates.float()).cos(), fc=nn.Linear(16, 16))
    model.register_buffer("rates", 1000 ** -torch.linspace(0, 1, 16))
    t, x = torch.arange(4000)[:, None], torch.randn(4000, 16)
    assert off(copy.deepcopy(model).bfloat16()(t, x.bfloat16()).detach(), served(model, call, (t, x))) > 0.1
    report = amp.diagnose(model, call, [(t, x)], policy=BF16, inference=True)
    assert report.ok and "After model.bfloat16(), with no autocast, the model goes wrong" in str(report)


def test_an_overflow_is_found_when_a_later_op_raises_on_its_nan():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16))
    model[0].weight.data *= 2e5

    def loss_fn(model, x):
        return torch.nn.functional.binary_cross_entropy(model(x).sigmoid(), (x > 0).float())

    result = amp.tune(model, loss_fn, [torch.randn(32, 16)], policy=amp.Policy("gpu"))
    assert result.ok and result.before.culprit.module == "0"

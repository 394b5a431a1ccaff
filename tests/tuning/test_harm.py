"""Each gradient, output and decision is judged by itself. The oracle is a plain run under the policy."""

import numpy as np
import pytest
from verdict_runs import BF16, FP16, cause, cured, gradient, mlp, net, nn, off, served, torch

import amp

F = nn.functional
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch_norm_stack(depth):
    blocks = (each for _ in range(depth) for each in (nn.Linear(24, 24), nn.BatchNorm1d(24), nn.ReLU()))
    return nn.Sequential(*blocks)


def test_sensitivity_does_not_excuse_a_gradient_that_vanished():
    model = net(lambda m, x: m.head(m.body(x)).sigmoid(), body=batch_norm_stack(12), head=nn.Linear(24, 4))
    nn.init.constant_(model.head.bias, 9.0)
    subject = model, lambda m, x: F.mse_loss(m(x), (x[:, :4] > 0).float()), [torch.randn(64, 24)]
    step = *subject[:2], subject[2][0], "head.weight"
    assert not gradient(*step, BF16).any() and gradient(*step).any()
    report = amp.diagnose(*subject, policy=BF16)
    assert cause(report) == ("precision", "sigmoid", "") and "vanishes" in str(report)
    assert report.batches[0].error < report.batches[0].allowed_error  # as a whole it would be excused
    assert off(gradient(*step, cured(report)), gradient(*step)) < 0.5


@pytest.mark.parametrize("shared", [False, True])
def test_a_head_that_underflows_beside_a_loud_one(shared):
    """With `shared`, the faint head is only some rows of a matrix."""
    model = net(lambda m, x: torch.cat([m.loud(x), m.faint(x)], 1), loud=mlp(8, 16, 1), faint=mlp(8, 16, 3))
    model, name = (nn.Sequential(nn.Linear(8, 4)), "0.weight") if shared else (model, "faint.2.weight")

    def loss_fn(m, x):
        out = m(x)
        return F.mse_loss(out[:, 0], 20_000 * x[:, 0]) + 1e-6 * F.cross_entropy(
            out[:, 1:], x[:, 5:].argmax(1)
        )

    batches = [torch.randn(256, 8) for _ in range(2)]
    report = amp.diagnose(model, loss_fn, batches, policy=FP16)
    step = model, loss_fn, batches[0], name
    assert off(gradient(*step, FP16, report.loss_scale)[-3:], gradient(*step)[-3:]) > 0.9
    assert not report.ok and report.gradient_error < 0.01 and "vanishes" in str(report)
    if not shared:
        result = amp.tune(model, loss_fn, batches, policy=FP16)
        assert cause(report) == ("underflow", "linear", "faint.2") and result.ok and not result.after.findings
        assert off(gradient(*step, result.policy, result.policy.loss_scale), gradient(*step)) < 0.02


def test_a_scale_that_a_scaler_takes_long_to_reach_excuses_no_vanished_gradient():
    subject = mlp(8, 16, 4), lambda m, x: 1e-11 * F.mse_loss(m(x), x[:, :4]), [torch.randn(8, 8)]
    step = *subject[:2], subject[2][0], "2.weight"
    assert off(gradient(*step, FP16, 65536), gradient(*step)) > 0.2
    report = amp.diagnose(*subject, policy=amp.Policy("gpu", loss_scale=1024))
    assert cause(report)[0] == "underflow" and amp.diagnose(*subject, policy=cured(report)).ok


@pytest.mark.parametrize("policy", [FP16, BF16])
def test_gradients_that_are_zero_but_for_rounding_are_no_fault(policy):
    def attend(m, x):  # neither a key's bias nor one before a batch norm has any effect
        mixed = F.scaled_dot_product_attention(m.query(x), m.key(x), x).flatten(0, 1)
        return m.head(m.norm(m.mix(mixed)))

    layers = {name: nn.Linear(16, 16) for name in ("query", "key", "mix", "head")}
    model = net(attend, norm=nn.BatchNorm1d(16), **layers)
    subject = model, lambda m, x: F.mse_loss(m(x), x.flatten(0, 1)), [torch.randn(4, 12, 16)]
    step = *subject[:2], subject[2][0], "key.bias"
    assert off(gradient(*step, policy, 1024), gradient(*step)) > 10
    assert amp.diagnose(*subject, policy=policy).findings == []


@pytest.mark.parametrize("policy", [FP16, BF16])
def test_a_converged_classifier_is_healthy(policy):
    labels, model = torch.randint(4, (64,)), mlp(8, 32, 4)
    x, optimizer = (
        3 * torch.randn(4, 8)[labels] + 0.2 * torch.randn(64, 8),
        torch.optim.Adam(model.parameters(), 0.05),
    )
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    report = amp.diagnose(model, lambda m, x: F.cross_entropy(m(x), labels), [x], policy=policy)
    assert report.ok and report.batches[0].fp32_loss < 1e-4


@pytest.mark.parametrize("inference", [False, True])
def test_tokens_that_take_another_expert_are_no_fault(inference):
    def route(m, x):
        weights, chosen = m.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            if len(rows := (chosen == number).nonzero()[:, 0]):
                out[rows] += weights[rows, None] * expert(x[rows])
        return out

    model = net(route, router=nn.Linear(16, 8), experts=nn.ModuleList(mlp(16, 16, 16) for _ in range(8)))
    batches = [torch.randn(96, 16) for _ in range(6)]
    choices = [
        [served(model.router, lambda m, x: m(x).argmax(1), x, each) for x in batches] for each in (None, BF16)
    ]
    assert not torch.equal(*map(torch.cat, choices))
    function = (lambda m, x: m(x)) if inference else (lambda m, x: F.mse_loss(m(x), x))
    assert amp.diagnose(model, function, batches, policy=BF16, inference=inference).ok


class Result:
    def __init__(self, values):
        self.values, self.itself = values, self


def with_offsets(*offsets):
    model = mlp(8, 32, len(offsets))
    model[2].weight.data *= 10
    model[2].bias.data += torch.tensor(offsets)
    return model


@pytest.mark.parametrize(
    ("offsets", "function", "rows"),
    [
        ((1000.0,), lambda m, x: m(x), 32),
        ((1000.0,), lambda m, x: m(x)[:, 0].tolist(), 32),
        ((1000.0,), lambda m, x: m(x), 1),  # only the batches together show the spread
        ((1000.0, -2000.0, 0.0), lambda m, x: m(x), 32),
        ((1000.0, -2000.0, 500.0, 100.0), lambda m, x: m(x), 2),
        (
            (1000.0,),
            lambda m, x: (m(x).float()[:, 0])[: 31 + (m(x).dtype is torch.float32)],
            32,
        ),  # another length
        ((1000.0,), lambda m, x: (x, Result(m(x))), 32),
        ((1000.0, 0.0), lambda m, x: m(x).float() * torch.tensor([1.0, 1000.0]), 32),  # beside a wide column
        ((1000.0,), lambda m, x: {"large": 1e4 * x, "small": m(x)}, 32),
    ],
)
def test_an_output_is_judged_alone_and_without_its_offset(offsets, function, rows):
    model, batches = with_offsets(*offsets), [torch.randn(rows, 8) for _ in range(6)]
    low, exact = (served(model, lambda m, x: m(x)[:, 0], torch.cat(batches), each) for each in (BF16, None))
    assert (low - exact).std() > exact.std() / 3
    report = amp.diagnose(model, function, batches, policy=BF16, inference=True)
    assert cause(report) == ("precision", "linear", "2") and report.output_error < 0.01
    assert amp.diagnose(model, function, batches, policy=cured(report), inference=True).ok
    assert amp.diagnose(
        with_offsets(*(0.0 for _ in offsets)), function, batches, policy=BF16, inference=True
    ).ok


def catalogue(spread):
    items = nn.Linear(32, 200, bias=False)
    items.weight.data = F.normalize(torch.randn(32) + spread * torch.randn(200, 32), dim=-1)
    return items, [items.weight.data[torch.randint(200, (64,))]]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m(x).topk(5),
        lambda m, x: m(x).topk(5).indices,
        lambda m, x: m(x).argmax(1).tolist(),
        lambda m, x: m(x).argsort(descending=True),
        lambda m, x: m(x) > m(x).float().median(),
    ],
)
def test_decisions_are_judged(function):
    for spread, is_healthy in ((0.05, False), (5.0, True)):
        model, batches = catalogue(spread)
        tops = [served(model, lambda m, x: m(x).argmax(1), batches[0], each) for each in (BF16, None)]
        assert torch.equal(*tops) == is_healthy
        assert amp.diagnose(model, function, batches, policy=BF16, inference=True).ok == is_healthy


@pytest.mark.parametrize("answer", [lambda ids: ids, lambda ids: np.array(list("abcde") * 40)[ids.numpy()]])
def test_decisions_are_pooled_over_batches_of_one(answer):
    for spread, is_healthy in ((0.05, False), (5.0, True)):
        model, (queries,) = catalogue(spread)
        subject = model, lambda m, x: answer(m(x).argmax(1)), queries[:24].split(1)
        assert amp.diagnose(*subject, policy=BF16, inference=True).ok == is_healthy


def test_a_ruined_column_beside_a_large_one():
    def function(m, x):
        out = m(x)
        return torch.cat([1000 * out[:, :1], (out[:, 1:] + 1000) - 1000], 1)

    report = amp.diagnose(with_offsets(0, 0, 0), function, [torch.randn(32, 8)], policy=BF16, inference=True)
    assert cause(report) == ("precision", "add", None) and report.output_error < 0.01


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m(x), m(x)[:0].topk(3).indices, m(x)[:0]),
        lambda m, x: m(x).flatten().masked_fill(x[:, :4].flatten() > 0, -torch.inf),
        lambda m, x: m(x)[m(x) > 0],
    ],
)
def test_empty_masked_and_selected_outputs_are_healthy(function):
    batches = [torch.randn(500, 8) for _ in range(3)]
    assert amp.diagnose(with_offsets(0, 0, 0, 0), function, batches, policy=BF16, inference=True).ok


@pytest.mark.parametrize("answer", [lambda b, k: (b, k), lambda b, k: b[k], lambda b, k: int(k.sum())])
def test_an_overflow_that_only_a_mask_shows(answer):
    def suppress(m, x):
        boxes = m(x)
        sides = torch.minimum(boxes[:, None], boxes[None]).clamp(min=0)
        shared, areas = sides[..., 0] * sides[..., 1], boxes[:, 0] * boxes[:, 1]
        return answer(boxes, ~(shared / (areas[:, None] - shared + areas[None]) > 0.5).triu(1).any(0))

    model = nn.Sequential(nn.Linear(8, 2))
    model[0].weight.data *= 30
    model[0].bias.data = torch.tensor([300.0, 320.0])
    report = amp.diagnose(model, suppress, [torch.randn(12, 8)], policy=FP16, inference=True)
    assert cause(report) == ("overflow", "mul", None) and report.culprit.magnitude > 90_000
    assert amp.diagnose(model, suppress, [torch.randn(12, 8)], policy=cured(report), inference=True).ok


@pytest.mark.parametrize(
    "finish", [lambda image: image, lambda image: image[0], lambda image: (255 * image).to(torch.uint8)]
)
@pytest.mark.parametrize("policy", [FP16, BF16])
def test_a_grey_image_is_no_set_of_logits(policy, finish):
    model = nn.Conv2d(1, 3, 3)
    model.weight.data = model.weight.data[:1] + 1e-5 * torch.randn(3, 1, 3, 3)
    model.bias.data.zero_()
    function, batches = lambda m, x: finish(m(x).sigmoid().permute(0, 2, 3, 1)), [torch.randn(2, 1, 16, 16)]
    report = amp.diagnose(model, function, batches, policy=policy, inference=True)
    assert report.ok and report.top_token_agreement is None


def test_logits_are_judged_without_the_offset_that_softmax_ignores():
    model, batches = nn.Linear(8, 50), [torch.randn(64, 8)]
    shift = 3000 * torch.randn(64, 1)
    shifted = amp.diagnose(
        model,
        lambda m, x: {"logits": m(x) + shift.bfloat16().to(m(x).dtype)},
        batches,
        policy=BF16,
        inference=True,
    )
    assert not shifted.ok and shifted.output_error < 0.01 and shifted.top_token_agreement < 0.5
    assert amp.diagnose(model, lambda m, x: {"logits": m(x) + shift}, batches, policy=BF16, inference=True).ok


def test_a_program_that_needs_float64_is_told_of_the_narrowing():
    def loss_fn(p, x, bound=1e-15, wide=lambda each: each):
        return -np.mean(np.log(1 - np.clip(wide(1 / (1 + np.exp(-(x @ p["w"])))), bound, 1 - bound)))

    subject = {"w": np.full((4, 1), 10.0)}, loss_fn, [np.ones((8, 4))]
    assert np.isfinite(loss_fn(subject[0], subject[2][0]))
    culprit = amp.diagnose(*subject, policy=BF16).culprit
    assert (culprit.kind, culprit.op) == ("fp32", "log") and "narrows float64" in culprit.message
    assert "1e-7" in culprit.cure.text and "astype(np.float64)" in culprit.cure.text
    for way_out in ({"bound": 1e-7}, {"wide": lambda each: each.astype(np.float64)}):
        report = amp.diagnose(subject[0], lambda p, x, w=way_out: loss_fn(p, x, **w), subject[2], policy=BF16)
        assert np.isfinite(report.batches[0].fp32_loss)

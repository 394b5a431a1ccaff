import random
import warnings

import numpy as np
import planted
import pytest
from helpers import BF16, FP16, FP32, FP64, randn
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from planted import build, linear, module, replayed_error

import amp
from amp.debugging.summary import summarise

GPU = amp.Policy("gpu")


def diagnose(subject, policy=GPU, loss_scale=1024.0):
    return amp.diagnose(*subject, policy=policy, loss_scale=loss_scale)


def where(finding):
    return finding.kind, finding.op, finding.module, finding.phase


def cured(subject, finding, scale=1024.0):
    policy = amp.Policy("gpu", custom_black_list=finding.cure.entries)
    model, loss_fn, batches = subject
    return replayed_error(model, loss_fn, batches[0], policy, finding.cure.loss_scale or scale) < 0.01


def single(function, frontend, **gains):
    def block(k, seed):
        return module(k, lambda m, x: function(k, m, x), fc=linear(k, seed, **gains))

    return build(frontend, {2: block})


@given(st.data(), st.sampled_from([FP16, BF16, FP32, FP64]))
def test_extremes_are_numpys(data, dtype):
    values = data.draw(arrays.arrays(FP32, arrays.array_shapes(min_dims=0), elements=st.floats(width=32)))
    with np.errstate(all="ignore"):
        values = values.astype(dtype).T
        wide = values.astype(FP64)
    summary, rest = summarise(values, finite_part=True), wide[np.isfinite(wide)]
    assert summary.finite == np.isfinite(wide).all()
    assert (summary.peak, summary.highest) == (np.abs(rest).max(initial=0), rest.max(initial=0))


def test_a_healthy_model_has_no_findings_and_its_true_error(frontend):
    model, loss_fn, batches = subject = build(frontend, {})
    report = diagnose(subject)
    assert report.ok and report.culprit is None and report.findings == []
    errors = [replayed_error(model, loss_fn, batch, GPU, 1024.0) for batch in batches]
    assert report.gradient_error == pytest.approx(np.median(errors), rel=1e-3)
    assert report.low_precision_share == 1


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_forward_overflow_is_named_with_its_magnitude_and_line(frontend, device):
    model, _, batches = subject = build(frontend, {2: planted.forward_overflow})
    culprit = diagnose(subject, amp.Policy(device)).culprit
    assert where(culprit) == ("overflow", "linear", "blocks.2.fc", "forward")
    exact = model.blocks[2].fc(model.blocks[:2](batches[0][0])).detach().numpy()
    assert culprit.magnitude == pytest.approx(np.abs(exact).max(), rel=1e-6)
    file, line = culprit.source.rsplit(":", 1)
    with open(file) as source:
        assert "m.norm(m.fc(x))" in source.readlines()[int(line) - 1]
    assert cured(subject, culprit)


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_a_scaled_gradient_is_cured_by_the_scale(frontend, device):
    subject = build(frontend, {2: planted.steep})
    culprit = diagnose(subject, amp.Policy(device), 65536).culprit
    assert where(culprit) == ("overflow", "mul", "blocks.2", "backward")
    assert culprit.cure.kind == "loss_scale" and cured(subject, culprit)


def test_a_gradient_that_no_scale_fits_needs_an_entry(frontend):
    subject = build(frontend, {2: planted.backward_overflow})
    culprit = diagnose(subject, loss_scale=1).culprit
    assert where(culprit) == ("overflow", "mul", "blocks.2", "backward")
    assert culprit.cure.kind == "entry" and cured(subject, culprit)


def test_underflow_is_named_where_it_starts(frontend):
    report = diagnose(build(frontend, {2: planted.faint}))
    assert report.culprit is None
    assert ("underflow", "div", "blocks.2") in [where(each)[:3] for each in report.findings]


def test_underflow_that_a_scale_cures(frontend):
    subject = build(frontend, {}, loss_factor=1e-5)
    (finding,) = diagnose(subject, loss_scale=1).findings
    assert (finding.kind, finding.harmful, finding.cure.kind) == ("underflow", True, "loss_scale")
    assert cured(subject, finding)


def test_true_zeros_are_no_underflow(frontend):
    report = diagnose(single(lambda k, m, x: x + k.ops.relu(m.fc(x)), frontend, bias=-100.0))
    assert report.findings == [] and report.true_zeros >= 2 * 32 * planted.WIDTH


@pytest.mark.parametrize(
    ("fault", "op", "path"),
    [(planted.cancellation, "add", "blocks.2"), (planted.offset, "linear", "blocks.2.fc")],
)
def test_lost_precision_is_blamed_on_the_op_that_rounded(frontend, fault, op, path):
    subject = build(frontend, {2: fault})
    report = diagnose(subject)
    assert report.culprit is None and not report.ok
    assert where(report.findings[0]) == ("precision", op, path, "forward")
    assert cured(subject, report.findings[0])


def test_two_overflows_are_both_found_although_the_first_spoils_the_run(frontend):
    report = diagnose(build(frontend, {1: planted.forward_overflow, 4: planted.forward_overflow}))
    assert [each.module for each in report.findings] == ["blocks.1.fc", "blocks.4.fc"]


def test_a_fault_100_layers_deep(frontend):
    report = diagnose(build(frontend, {100: planted.forward_overflow}, depth=110))
    assert [each.module for each in report.findings] == ["blocks.100.fc"]


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_an_absorbed_overflow_is_passed_over(frontend, device):
    assert diagnose(build(frontend, {1: planted.absorbed}), amp.Policy(device)).findings == []
    for harmless, harmful in ((1, 4), (4, 1)):
        report = diagnose(
            build(frontend, {harmless: planted.absorbed, harmful: planted.forward_overflow}),
            amp.Policy(device),
        )
        assert [each.module for each in report.findings] == [f"blocks.{harmful}.fc"]


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_infinities_that_fp32_has_too_are_passed_over(frontend, device):
    def masked(k, m, x):
        mask = k.ops.log(k.tensor(np.tri(32, planted.WIDTH, dtype=FP32)))
        return x + k.F.softmax(m.fc(x) + mask, -1)

    assert diagnose(single(masked, frontend), amp.Policy(device)).findings == []


def test_a_masks_fill_is_no_part_of_a_modules_range(frontend):
    def masked(k, m, x):
        fill = (1 - np.tri(32, planted.WIDTH, dtype=FP32)) * np.finfo(FP32).min
        return x + k.F.softmax(m.fc(x) + k.tensor(fill), -1)

    report = diagnose(single(masked, frontend), amp.Policy("gpu", custom_white_list={"add"}))
    assert 0 < report.modules["blocks.2"].peak < 100


def test_a_clamp_that_hides_an_overflow_does_not_excuse_it(frontend):
    def clamped(k, m, x):
        y = m.fc(x)
        return (y.clip(-6e4, 6e4) if "16" in str(y.dtype) else y) * 1e-5

    report = diagnose(single(clamped, frontend, gain=1e5))
    assert np.isfinite(report.batches[0].loss) and report.culprit.module == "blocks.2.fc"


def test_little_headroom_is_a_warning(frontend):
    report = diagnose(single(lambda k, m, x: m.fc(x) * 1e-4, frontend, gain=1e4))
    assert report.ok and [where(each) for each in report.findings] == [
        ("headroom", "linear", "blocks.2.fc", "forward")
    ]


def test_nothing_cures_a_step_that_fails_in_fp32(frontend):
    culprit = diagnose(single(lambda k, m, x: k.ops.log(m.fc(x)), frontend)).culprit
    assert where(culprit) == ("fp32", "log", "blocks.2", "forward") and culprit.cure.kind == "none"


def test_no_entry_helps_where_the_device_rounds_fp32_operands(frontend):
    subject = single(lambda k, m, x: m.fc(x * 1e6) * 1e-6, frontend)
    culprit = diagnose(subject, amp.Policy("npu-910", custom_black_list={"linear", "mul"})).culprit
    assert (culprit.module, culprit.cure.kind) == ("blocks.2.fc", "none")


def test_bf16_has_the_range(frontend):
    report = diagnose(build(frontend, {2: planted.forward_overflow}), amp.Policy("gpu", "bfloat16"))
    assert report.culprit is None


def stateful(k, seed):
    def forward(m, x):
        noise = k.tensor(np.random.standard_normal(x.shape).astype(FP32)) * random.random()
        return m.drop(m.norm(m.fc(x + noise)))

    return module(
        k, forward, fc=linear(k, seed), norm=k.nn.BatchNorm1d(planted.WIDTH), drop=k.nn.Dropout(0.5)
    )


@pytest.mark.parametrize("tool", ["diagnose", "tune"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_both_runs_share_their_random_numbers_and_leave_no_trace(frontend, tool, level):
    model, loss_fn, batches = build(frontend, {2: stateful})
    loss_fn(model, batches[0]).backward()
    owner = amp.frontends.protocol.frontend_of(model)

    def snapshot():
        tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
        generators = repr(owner.random_state()), random.getstate(), np.random.get_state()[1:3]
        values = [(id(each), owner.to_numpy(each).tobytes()) for each in tensors]
        return values, repr(generators), model.training

    before = snapshot()
    scale = {"loss_scale": 1024} if tool == "diagnose" else {}
    result = getattr(amp, tool)(model, loss_fn, batches, policy=amp.Policy("gpu", level=level), **scale)
    assert result.gradient_error < 0.01 and snapshot() == before
    with pytest.raises(ZeroDivisionError):
        getattr(amp, tool)(model, lambda model, batch: [loss_fn(model, batch), 1 / 0], batches)
    assert snapshot() == before


def test_a_decorated_model_is_compared_with_its_fp32_masters(frontend):
    plain, (model, loss_fn, batches) = build(frontend, {}), build(frontend, {})
    amp.decorate(model, level="O2", master_grad=True)
    policy = amp.Policy("gpu", level="O2")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, again = (diagnose((model, loss_fn, batches), policy) for _ in range(2))
    assert first.batches[0].fp32_loss == again.batches[0].fp32_loss == loss_fn(plain[0], batches[0]).item()
    assert first.batches[0].loss != first.batches[0].fp32_loss
    assert first.batches[0].loss == diagnose(plain, policy).batches[0].loss


def test_a_reference_that_is_not_fp32_is_pointed_out(frontend):
    model, _, batches = build(frontend, {})
    with pytest.warns(UserWarning, match="reference ran mul in 16 bits"):
        diagnose((model, lambda model, batch: (model.head(batch[0]).half() * 2).float().sum(), batches))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": {"x": randn(2)}}, r"pass \[batch\]"),
        ({"batches": iter(int, 1)}, "over 256 batches"),
        ({"loss_fn": lambda model, batch: model(batch[0])}, r"not a scalar: it has shape \(32, 16\)"),
        ({"loss_fn": lambda model, batch: model(batch[0]).sum().detach()}, "no gradient"),
        ({"loss_fn": lambda model, batch: model(batch[0]).sum().item()}, "returned float"),
        ({"policy": amp.Policy(custom_black_list={"linear@haed"})}, "matches no module.*'head'"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"model": len}, "model must be a module"),
    ],
)
@pytest.mark.parametrize("tool", ["diagnose", "tune"])
def test_bad_input_is_named(frontend, tool, change, message):
    arguments = dict(zip(("model", "loss_fn", "batches"), build(frontend, {}), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(amp, tool)(**{**arguments, **change})


def test_flipped_relus_are_drift_and_no_single_ops_fault(frontend):
    def rectified(k, seed):
        return module(k, lambda m, x: k.ops.relu(m.fc(x)), fc=linear(k, seed, 2**0.5))

    k, (model, loss_fn, _) = planted.kit(frontend), build(frontend, dict.fromkeys(range(6), rectified))
    batch = tuple(k.tensor(randn(1024, planted.WIDTH, seed=seed)) for seed in (1, 2))
    report = amp.diagnose(model, loss_fn, [batch], policy=GPU, loss_scale=1024, tolerance=1e-3)
    assert [each.kind for each in report.findings] == ["drift"], report

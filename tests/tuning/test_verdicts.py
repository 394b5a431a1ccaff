"""What the defaults call healthy, and what they do not."""

import re

import numpy as np
import planted
import pytest
from helpers import randn
from planted import WIDTH, build, gradients, kit, linear, module, replayed_error

import amp
from amp.export import to_ascend, to_paddle
from amp.policy import entries
from amp.tuning.analysis.globs import merged
from amp.tuning.replay.comparison import Site

GPU, BF16 = amp.Policy("gpu"), amp.Policy("gpu", "bfloat16")


def where_a_scaler_settles(frontend, subject, policy):
    model, loss_fn, batches = subject
    optimizer = (amp if frontend == "numpy" else kit(frontend).ops).optim.SGD(model.parameters(), lr=0.0)
    scaler = amp.GradScaler(init_loss_scaling=65536, decr_every_n_nan_or_inf=1)
    for batch in batches * 12:
        with amp.auto_cast(policy=policy):
            loss = loss_fn(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


@pytest.mark.filterwarnings("ignore:.*in a row")
@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_a_step_is_judged_where_a_real_scaler_settles(frontend, device):
    subject, policy = build(frontend, {2: planted.steep}), amp.Policy(device)
    report = amp.diagnose(*subject, policy=policy)
    assert report.ok and report.loss_scale == where_a_scaler_settles(frontend, subject, policy) < 65536
    assert not amp.diagnose(*subject, policy=policy, loss_scale=65536).ok


def test_settling_takes_no_further_run(frontend):
    model, loss_fn, batches = build(frontend, {2: planted.steep})
    calls = []
    amp.diagnose(model, lambda *each: calls.append(0) or loss_fn(*each), batches, policy=GPU)
    assert len(calls) == 3 * len(batches)  # twice in fp32, and once under the policy


def test_a_scaler_climbs_out_of_underflow(frontend):
    model, loss_fn, batches = subject = build(frontend, {}, loss_factor=1e-9)
    report = amp.diagnose(*subject, policy=GPU)
    assert report.ok and f"init_loss_scaling={report.loss_scale:.0f}" in str(report)
    assert replayed_error(model, loss_fn, batches[0], GPU, report.loss_scale) < 0.01
    assert replayed_error(model, loss_fn, batches[0], GPU, 65536) > 0.05


def mild_offset(k, seed):
    return module(k, lambda m, x: m.norm(m.fc(x)), fc=linear(k, seed, bias=200.0), norm=k.nn.LayerNorm(WIDTH))


@pytest.mark.parametrize(
    ("fault", "policy", "kind"),
    [
        (planted.forward_overflow, GPU, "overflow"),
        (planted.backward_overflow, GPU, "overflow"),
        (planted.faint, GPU, "underflow"),
        (planted.cancellation, GPU, "precision"),
        (planted.offset, GPU, "precision"),
        (mild_offset, GPU, "precision"),
        (planted.cancellation, BF16, "precision"),
        (planted.offset, BF16, "precision"),
    ],
)
def test_the_defaults_find_each_planted_fault(frontend, fault, policy, kind):
    report = amp.diagnose(*build(frontend, {2: fault}), policy=policy)
    assert (report.findings[0].kind, report.findings[0].module[:8]) == (kind, "blocks.2")
    # These get a warning: one gradient is too small to move a weight, and the other is only 4% off.
    assert report.ok == (fault in (planted.faint, mild_offset))


@pytest.mark.parametrize("inference", [False, True])
def test_rotary_angles_from_a_bf16_product_are_found(frontend, inference):
    k = kit(frontend)
    positions = k.tensor(np.arange(4096, dtype=np.float32)[:, None])
    frequencies = k.tensor((10_000 ** -np.linspace(0, 1, WIDTH // 2, dtype=np.float32))[None])
    rotary = module(k, lambda m, x: x * k.ops.cos(k.ops.concat([positions @ frequencies] * 2, -1)))
    model = module(k, lambda m, x: m.head(x + 0.1 * m.rotary(m.query(x))), rotary=rotary)
    model.query, model.head = linear(k, 0), linear(k, 1)
    step = (lambda m, x: m(x)) if inference else (lambda m, x: k.F.mse_loss(m(x), x))
    subject = model, step, [k.tensor(randn(4096, WIDTH))]
    result = amp.tune(*subject, policy=BF16, inference=inference)
    finding = result.before.findings[0]
    assert (finding.kind, finding.op, finding.module, finding.harmful) == (
        "precision",
        "matmul",
        "rotary",
        True,
    )
    assert (
        result.ok and "matmul@rotary" in result.policy.custom_black_list and result.low_precision_share > 0.9
    )


def chaotic(k, seed):
    return module(k, lambda m, x: k.ops.tanh(m.fc(x)), fc=linear(k, seed, 3.0))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_measuring_the_sensitivity_leaves_weights_and_masters_alone(frontend, level):
    model, *_ = subject = build(frontend, dict.fromkeys(range(24), chaotic), depth=24)
    before = [each.detach().numpy().tobytes() for each in model.parameters()]
    amp.decorate(model, level=level, dtype="bfloat16")
    assert amp.diagnose(*subject, policy=amp.Policy("gpu", "bfloat16", level)).batches[0].sensitivity
    with amp.master_weights(model):
        assert [each.detach().numpy().tobytes() for each in model.parameters()] == before


def test_a_model_that_is_as_sensitive_in_fp32_is_healthy(frontend):
    subject = build(frontend, dict.fromkeys(range(24), chaotic), depth=24)
    report = amp.diagnose(*subject, policy=BF16)
    assert report.ok and report.gradient_error > report.tolerance and "own sensitivity" in str(report)
    assert not amp.diagnose(*subject, policy=BF16, tolerance=report.tolerance).ok
    assert amp.tune(*subject, policy=BF16).reasons == {}


def test_the_reference_is_the_devices_own_fp32(frontend):
    k = kit(frontend)
    model = module(
        k, lambda m, x: m.head(m.edges(x).reshape(-1, WIDTH)), edges=k.nn.Conv2d(2, 1, 1, bias=False)
    )
    model.head = k.nn.Sequential(*(linear(k, seed) for seed in range(3)))
    model.edges.load_state_dict({"weight": k.tensor(np.float32([1, -1]).reshape(1, 2, 1, 1))})
    model.edges.weight.requires_grad = False
    subject = model, lambda m, x: (m(x) ** 2).mean(), [k.tensor(randn(4, 2, 8, WIDTH) + 1000)]
    result = amp.tune(*subject, policy=GPU, tolerance=0.01)
    tf32 = amp.Policy("gpu", custom_black_list={"conv2d", "linear"})
    step = model, subject[1], subject[2][0]
    own, low = gradients(*step, tf32), gradients(*step, result.policy, result.loss_scale)
    assert replayed_error(*step, tf32, 1.0) > 0.02 and result.ok and "TF32" in str(result)
    assert result.gradient_error == pytest.approx(np.linalg.norm(low - own) / np.linalg.norm(own), rel=1e-2)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (amp.Policy("gpu", level="O0"), "O0 casts nothing"),
        (
            amp.Policy("gpu", custom_black_list={"linear@blocks"}),
            "'linear@blocks' is on the custom black list",
        ),
    ],
)
def test_a_run_that_casts_little_is_no_success(frontend, policy, cause):
    subject = build(frontend, {}, depth=12)
    report = amp.diagnose(*subject, policy=policy)
    assert not report.ok and report.verdict.startswith("Not tested") and cause in str(report)
    with pytest.warns(UserWarning, match=cause):
        assert not amp.tune(*subject, policy=policy).ok


def test_work_that_amp_cannot_see_counts_as_not_cast():
    k = kit("torch")

    @k.ops.library.custom_op("verdicts::hidden", mutates_args=(), schema="(Tensor x, Tensor w) -> Tensor")
    def hidden(x, w):
        return x.float() @ w

    wide = k.tensor(randn(WIDTH, 19 * WIDTH))
    subject = linear(k, 0), lambda model, x: hidden(model(x), wide), [k.tensor(randn(8, WIDTH))]
    with amp.debugging.collect_operator_stats(show=False) as statistics, amp.auto_cast(policy=GPU):
        subject[1](subject[0], subject[2][0])
    report = amp.diagnose(*subject, policy=GPU, inference=True)
    assert report.low_precision_share == statistics.low_precision_share == 1 / 20 and not report.ok
    assert "95.0% of matrix FLOPs ran unseen, inside hidden" in str(report) and "unseen" in str(statistics)


def test_trials_are_only_said_to_have_run_out_if_they_have(frontend):
    subject = build(frontend, {})
    with pytest.warns(UserWarning, match="trials ran out; raise max_trials"):
        assert not amp.tune(*subject, policy=BF16, tolerance=1e-3, max_trials=4).ok
    with pytest.warns(UserWarning, match="With every op in fp32"):
        result = amp.tune(*subject, policy=amp.Policy("npu-910"), tolerance=1e-6)
    assert result.trials < 30 and "ran out" not in str(result)


def test_a_tuned_list_stays_short():
    subject = build("numpy", {}, depth=40)
    tolerance = 0.7 * amp.diagnose(*subject, policy=BF16).gradient_error
    result = amp.tune(*subject, policy=BF16, tolerance=tolerance, max_trials=12)
    assert result.ok and len(result.reasons) <= 16


def test_whole_layers_take_few_entries():
    sites = [Site("linear", f"layers.{index}.{name}") for index in range(30) for name in "qkv"]
    chosen = sites[3 * 4 : 3 * 23]
    listed = merged(chosen, sites)
    assert sorted(listed) == ["linear@layers.1[0-9]", "linear@layers.2[012]", "linear@layers.[4-9]"]
    assert [site for site in sites if any(entries.matches(each, *site) for each in listed)] == chosen


def test_a_bound_policy_is_the_default_and_gives_way_to_another(frontend):
    model, loss_fn, batches = build(frontend, {2: planted.forward_overflow})
    amp.apply(model, BF16)
    assert amp.diagnose(model, loss_fn, batches).policy == BF16
    assert amp.diagnose(model, loss_fn, batches, policy=GPU).culprit.module == "blocks.2.fc"


@pytest.mark.parametrize(("target", "export"), [("paddle", to_paddle), ("ascend", to_ascend)])
def test_what_is_verified_for_a_target_needs_no_widening(frontend, target, export):
    model, loss_fn, batches = subject = build(frontend, {2: planted.cancellation})
    assert amp.tune(*subject, policy=GPU).policy.scoped_entries
    result = amp.tune(*subject, policy=GPU, target=target)
    assert result.ok and result.policy.custom_black_list == {"add"} and result.low_precision_share == 1
    assert not any("widened" in note for note in export(result.policy).notes)
    assert replayed_error(model, loss_fn, batches[0], result.policy, result.loss_scale) < 0.01


def test_a_target_that_can_only_turn_mixed_precision_off_is_no_success(frontend):
    subject = build(frontend, {2: planted.forward_overflow})
    with pytest.warns(UserWarning, match="No policy that Paddle can express.*no scopes"):
        result = amp.tune(*subject, policy=GPU, target="paddle")
    assert not result.ok and result.policy.custom_black_list == {"linear", "matmul"}
    assert "bfloat16 passes" in str(result) and amp.tune(*subject, policy=BF16, target="paddle").ok
    with pytest.raises(ValueError, match="did you mean 'paddle'"):
        amp.tune(*subject, target="padle")


@pytest.mark.parametrize("export", [to_paddle, to_ascend])
def test_the_export_says_what_widening_leaves(export, tmp_path):
    result = amp.tune(*build("numpy", {2: planted.forward_overflow}), policy=GPU)
    result.save(tmp_path / "policy.toml")
    note = re.escape(f"mixed precision is off: {result.low_precision_share:.1%} of") + r".* 0\.0% will now"
    assert re.search(note, " ".join(export(tmp_path / "policy.toml", widen=True).notes))
    assert re.search(note, " ".join(export(result.policy, widen=True, shares=result.shares).notes))
    assert "off for linear layers" in " ".join(export(result.policy, widen=True).notes)

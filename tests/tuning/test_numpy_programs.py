"""`diagnose`, `tune` and the op statistics on plain NumPy programs. The oracle is the program in fp64."""

import copy
import functools
import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import numpy_programs
import pytest
from helpers import ROOT
from numpy_programs import gpt, gpt_logits, net, net_step, rnn, rnn_step, scaled_rnn_step

import amp
from amp import debugging
from amp.cli import main
from amp.support.nests import leaves, map_leaves

pytestmark = pytest.mark.filterwarnings("error")
GPU = amp.Policy("gpu")
PROJECTION = "blocks.1.mlp.c_proj.w"


def flat(nest):
    return np.concatenate([np.asarray(each, np.float64).ravel() for each in leaves(nest)])


def distance(found, exact):
    return np.linalg.norm(flat(found) - flat(exact)) / np.linalg.norm(flat(exact))


def run_under(policy, function, weights, *arguments):
    with np.errstate(all="ignore"), amp.auto_cast(policy=policy):
        return function(amp.asarray(weights), *arguments)


@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu", "npu-910"])
@pytest.mark.parametrize("build", [rnn, gpt, net])
def test_a_healthy_program_is_cleared(build, device):
    weights, loss_fn, batches = build()
    report = amp.diagnose(weights, loss_fn, batches, policy=amp.Policy(device))
    assert report.ok and not report.findings and report.low_precision_share == 1
    exact = loss_fn(weights, batches[0])
    assert report.batches[0].fp32_loss == pytest.approx(exact if build is gpt else exact[0], rel=1e-5)


def test_the_gradient_error_is_the_one_that_training_would_have():
    weights, loss_fn, (batch,) = net()
    expected = distance(run_under(GPU, loss_fn, weights, batch)[1], loss_fn(weights, batch)[1])
    assert amp.diagnose(weights, loss_fn, [batch], policy=GPU).gradient_error == pytest.approx(expected, 0.01)


@pytest.mark.parametrize("step", [rnn_step, scaled_rnn_step])
@pytest.mark.parametrize("planted", ["Wxh", "Whh", "Why"])
def test_an_overflow_in_one_weight_of_an_rnn_is_named_and_cured(planted, step):
    weights, loss_fn, batches = rnn(planted, step)
    culprit = amp.diagnose(weights, loss_fn, batches, policy=GPU).culprit
    assert (culprit.op, culprit.module, culprit.phase) == ("matmul", planted, "forward")
    assert culprit.source.startswith(numpy_programs.__file__) and culprit.magnitude > 65504

    result = amp.tune(weights, loss_fn, batches, policy=GPU)
    assert result.ok and f"matmul@{planted}" in result.policy.custom_black_list
    assert result.low_precision_share > 0
    for batch in batches:
        assert not np.isfinite(flat(run_under(GPU, rnn_step, weights, batch)[1])).all()
        assert (
            distance(run_under(result.policy, rnn_step, weights, batch)[1], rnn_step(weights, batch)[1])
            < 0.01
        )


@pytest.mark.parametrize("planted", [PROJECTION, "blocks.2.mlp.c_fc.w", "blocks.0.attn.c_attn.w"])
def test_an_overflow_in_one_weight_of_a_forward_pass_is_named_and_cured(planted):
    weights, loss_fn, batches = gpt(planted)
    culprit = amp.diagnose(weights, loss_fn, batches, policy=GPU).culprit
    assert (culprit.op, culprit.module, culprit.phase) == ("matmul", planted, "forward")

    result = amp.tune(weights, loss_fn, batches, policy=GPU)
    assert result.ok and result.low_precision_share > 0.75 and len(result.reasons) <= 4
    for batch in batches:
        assert (
            distance(run_under(result.policy, gpt_logits, weights, batch), gpt_logits(weights, batch)) < 0.01
        )


def test_a_saturated_weight_is_named_though_no_inf_shows():
    report = amp.diagnose(*gpt(PROJECTION), policy=amp.Policy("npu-910"))
    assert report.culprit.module == PROJECTION and math.isfinite(report.batches[0].loss)
    assert report.culprit.cure.kind == "none"  # this device would round the fp32 weight as well


def test_an_overflow_that_tanh_absorbs_does_no_harm():
    weights, loss_fn, batches = rnn()
    weights["Whh"][3] = 6e4
    weights["bh"][:] = 1
    weights["Why"] *= 0.01
    assert np.isinf(run_under(GPU, lambda p: p["Whh"] @ np.full((32, 1), 0.7), weights)).any()
    assert amp.diagnose(weights, loss_fn, batches, policy=GPU).ok


def test_a_loss_that_is_right_by_chance_does_not_hide_an_overflow():
    def loss_fn(p, x):
        h = x @ p["first"]
        logits = (h / np.sqrt(np.mean(h * h))) @ p["second"]  # in fp16 the square is inf, and h becomes 0
        return np.mean(np.log(np.sum(np.exp(logits), axis=1)) - logits[:, 0])

    rng = np.random.default_rng(0)
    weights = {"first": 300 * rng.standard_normal((8, 8)), "second": 0.01 * rng.standard_normal((8, 50))}
    report = amp.diagnose(weights, loss_fn, [rng.standard_normal((32, 8))], policy=GPU)
    assert report.loss_error < 0.01 and report.culprit.op == "mul"


def test_without_gradients_no_verdict_speaks_of_their_error(tmp_path):
    weights, loss_fn, batches = gpt()
    report, result = amp.diagnose(weights, loss_fn, batches[:1]), amp.tune(weights, loss_fn, batches[:1])
    low, exact = float(run_under(amp.Policy(), loss_fn, weights, batches[0])), loss_fn(weights, batches[0])
    assert report.loss_error == pytest.approx(abs(low - exact) / exact, abs=1e-6)
    assert math.isnan(report.gradient_error) and math.isnan(result.gradient_error) and result.loss_scale == 1
    result.save_html(tmp_path / "page.html")
    for text in (str(report), str(result), (tmp_path / "page.html").read_text("utf-8")):
        assert "loss error" in text and "gradient error" not in text and "GradScaler" not in text
    assert not amp.diagnose(weights, loss_fn, batches[:1], tolerance=report.loss_error / 2).ok


def weighted(weight, unscales=False):
    def loss_fn(p, batch, scaler):
        loss, gradients = net_step(p, batch, scaler.scale, weight)
        if unscales and scaler.unscale_(gradients):
            gradients = map_leaves(lambda each: np.clip(each, -weight / 4, weight / 4), gradients)
        return loss, gradients

    return net(loss_fn)


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize(("weight", "scale", "kind"), [(1e3, 65536, "overflow"), (1e-6, 1, "underflow")])
def test_a_wrong_loss_scale_is_named_and_cured(weight, scale, kind, unscales):
    subject = weighted(weight, unscales)
    finding = amp.diagnose(*subject, policy=GPU, loss_scale=scale).findings[0]
    assert (finding.kind, finding.phase, finding.harmful) == (kind, "backward", True)
    assert amp.diagnose(*subject, policy=GPU, loss_scale=finding.cure.loss_scale).ok

    result = amp.tune(*subject, policy=GPU)
    assert result.ok and not result.reasons
    weights, _, (batch,) = subject
    scaled = run_under(GPU, net_step, weights, batch, lambda dy: dy * result.loss_scale, weight)[1]
    assert distance(flat(scaled) / result.loss_scale, net_step(weights, batch, weight=weight)[1]) < 0.01


@pytest.mark.parametrize("loss_fn", [net_step, lambda p, batch, scaler: net_step(p, batch)])
def test_a_scale_that_cannot_reach_the_gradients_is_not_claimed(loss_fn):
    with pytest.warns(UserWarning, match="loss_scale=1024 was not applied.*scaler"):
        report = amp.diagnose(*net(loss_fn), policy=GPU, loss_scale=1024)
    assert report.ok and report.loss_scale == 1 and "loss scale left to loss_fn" in report.setting


def test_unscaled_gradients_that_underflow_are_kept_in_fp32():
    weights, loss_fn, (batch,) = net(functools.partial(net_step, weight=1e-6))
    finding = amp.diagnose(weights, loss_fn, [batch], policy=GPU).findings[0]
    assert (finding.kind, finding.phase) == ("underflow", "backward") and "scaler" in finding.cure.text
    result = amp.tune(weights, loss_fn, [batch], policy=GPU)
    assert result.ok and result.loss_scale == 1
    assert distance(run_under(result.policy, loss_fn, weights, batch)[1], loss_fn(weights, batch)[1]) < 0.01


def test_a_gradient_that_flips_at_a_kink_is_not_blamed_on_a_later_product():
    weights, loss_fn, ((x, y),) = net()
    (w1, b1), _ = weights
    exact, rounded = x @ w1, run_under(GPU, lambda p: x @ p[0][0], weights).astype(np.float64)
    b1[:4] = -(exact[0, :4] + rounded[0, :4]) / 2  # so that the two fall on either side of zero
    report = amp.diagnose(weights, loss_fn, [(x, y)], policy=GPU, tolerance=0.002)
    assert [(each.op, each.module, each.phase) for each in report.findings] == [("matmul", "0.0", "forward")]


def test_a_scaler_of_the_functions_own_is_reported():
    scaler = amp.GradScaler(init_loss_scaling=128)
    with pytest.warns(UserWarning, match="a GradScaler of its own"):
        assert amp.diagnose(*net(lambda p, batch: net_step(p, batch, scaler.scale)), policy=GPU).ok


def test_a_scaler_of_the_functions_own_tells_the_passes_apart_and_skips_no_step():
    scaler = amp.GradScaler(init_loss_scaling=2**20)
    subject = rnn(step=lambda p, batch: rnn_step(p, batch, scaler.scale))
    with pytest.warns(UserWarning, match="a GradScaler of its own"):
        report = amp.diagnose(*subject, policy=amp.Policy("npu-910"))
    assert report.culprit.phase == "backward"
    assert scaler.unscale_([np.ones(3, np.float32)])


def test_the_policy_under_test_replaces_that_of_the_programs_own_block():
    weights, loss_fn, batches = rnn("Whh")
    own = amp.auto_cast(dtype="bfloat16", device="cpu")(loss_fn)
    assert amp.diagnose(weights, own, batches, policy=GPU).culprit.module == "Whh"
    assert amp.tune(weights, own, batches, policy=GPU).policy.custom_black_list == {"matmul@Whh"}
    guarded = amp.auto_cast(False)(loss_fn)
    assert amp.diagnose(weights, guarded, batches, policy=GPU).low_precision_share == 0
    assert np.isfinite(own(amp.asarray(weights), batches[0])[0])


def test_a_scaler_in_mid_step_does_not_hear_of_a_diagnosis():
    scaler = amp.GradScaler()
    gradient = scaler.scale(np.ones(3, np.float32))
    assert not amp.diagnose(*gpt(PROJECTION), policy=amp.Policy("npu-910")).ok
    assert scaler.unscale_([gradient])


@pytest.mark.parametrize("run", [amp.diagnose, amp.tune])
@pytest.mark.parametrize("kind", ["float64", "float32", "float16", "Array"])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, lambda seed: np.random])
def test_weights_and_random_state_are_left_alone(run, kind, make):
    np.random.seed(1)
    rng = make(1)

    def loss_fn(p, batch):
        x, y = batch
        loss, gradients = net_step(p, (x * (rng.random(x.shape) > 0.5), y))
        for weight, gradient in zip(leaves(p), leaves(gradients), strict=True):
            weight -= gradient
        return loss, gradients

    weights, _, batches = net()
    if kind == "Array":
        weights = amp.asarray({"outer": weights})["outer"]
    else:
        weights = map_leaves(lambda each: each.astype(kind), weights)
    before = copy.deepcopy(weights)
    expected = (np.random.RandomState if rng is np.random else make)(1).random()

    assert run(weights, loss_fn, batches, policy=GPU).gradient_error < 0.01  # so both runs had one mask
    assert rng.random() == expected
    for now, then in zip(leaves(weights), leaves(before), strict=True):
        assert (type(now), now.dtype, now.tobytes()) == (type(then), then.dtype, then.tobytes())
    if kind == "Array":
        assert weights[0][0].key_path.text == "outer.0.0"


def test_gradients_may_be_written_to_the_same_buffers_in_each_call():
    weights, _, batches = net()
    buffers = map_leaves(np.zeros_like, weights)

    def loss_fn(p, batch):
        loss, gradients = net_step(p, batch)
        for buffer, gradient in zip(leaves(buffers), leaves(gradients), strict=True):
            buffer[...] = gradient
        return loss, buffers

    found, expected = (amp.diagnose(weights, each, batches, policy=GPU) for each in (loss_fn, net_step))
    assert found.gradient_error == expected.gradient_error > 0


def test_a_failure_in_fp32_is_not_blamed_on_16_bits():
    weights, _, batches = net()
    report = amp.diagnose(weights, lambda p, batch: np.mean(np.log(batch[0] @ p[0][0])), batches, policy=GPU)
    assert (report.culprit.kind, report.culprit.op) == ("fp32", "log")


def with_state(p, batch, calls=[]):  # noqa: B006
    calls.append(None)
    return net_step(p, batch, weight=len(calls))


def clips_too_early(p, batch, scaler):
    loss, gradients = net_step(p, batch, scaler.scale)
    return loss, map_leaves(lambda each: np.clip(each, -5, 5), gradients)


@pytest.mark.parametrize(
    ("loss_fn", "error", "message"),
    [
        (lambda p, batch: net_step(net()[0], batch), ValueError, "saw no op.*first argument"),
        (lambda p, batch: (*net_step(p, batch), None), TypeError, r"\(loss, gradients\).*not 3 values"),
        (lambda p, batch: batch[0] @ p[0][0], ValueError, "not a scalar"),
        (lambda p, batch: None, TypeError, "not a NoneType"),
        (lambda p, batch: (net_step(p, batch)[0], batch[1]), ValueError, "size of a weight"),
        (lambda p, batch: (net_step(p, batch)[0], ["dw"]), TypeError, "not a str"),
        (with_state, ValueError, "two fp32 runs.*first differ at mul"),
        (clips_too_early, ValueError, "before clipping"),
    ],
)
def test_a_function_that_cannot_be_judged_is_refused(loss_fn, error, message):
    with pytest.raises(error, match=message):
        amp.diagnose(*net(loss_fn))


@pytest.mark.parametrize(
    ("model", "message"),
    [({}, "holds none"), ({"w": np.arange(3)}, "holds none"), (object(), "a dict of its weights")],
)
def test_a_model_with_no_weights_is_refused(model, message):
    with pytest.raises(TypeError, match=message):
        amp.diagnose(model, net_step, [0])


def test_an_entry_must_name_a_weight():
    with pytest.raises(ValueError, match=r"matches no weight.*did you mean 'Whh'"):
        amp.diagnose(*rnn(), policy=amp.Policy(custom_black_list={"matmul@Whhh"}))
    assert amp.diagnose(*gpt(PROJECTION), policy=amp.Policy("gpu", custom_black_list={"*@blocks.1.mlp"})).ok


def test_statistics_count_each_weights_products():
    weights, loss_fn, (batch,) = net()
    with debugging.collect_operator_stats(show=False) as statistics:
        run_under(amp.Policy("gpu", custom_black_list={"matmul@1.0"}), loss_fn, weights, batch)
    first, second = 2 * 64 * 12 * 40, 2 * 64 * 40 * 3
    flops = {(key.module, key.dtype): count for key, count in statistics.flops.items() if count}
    assert flops == {("0.0", "fp16"): first, ("1.0", "fp32"): 2 * second, (None, "fp16"): first + second}


def test_the_checker_names_the_weight_and_the_line():
    weights, loss_fn, batches = gpt(PROJECTION)
    debugging.enable_tensor_checker(debugging.TensorCheckerConfig(True))
    try:
        with pytest.raises(RuntimeError, match=f"matmul in {PROJECTION}(.|\n)*numpy_programs.py"):
            run_under(GPU, loss_fn, weights, batches[0])
    finally:
        debugging.disable_tensor_checker()


@pytest.mark.parametrize(("function", "weight"), [("broken_rnn", "Whh"), ("broken_gpt", PROJECTION)])
def test_the_commands_name_the_weight_and_cure_it(function, weight, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command, *options):
        with pytest.raises(SystemExit) as exit:
            main([command, f"{numpy_programs.__file__}:{function}", *options])
        return exit.value.code, capsys.readouterr().out

    code, output = run("diagnose", "--json", "--html", "report.html")
    assert (code, json.loads(output)["reports"][0]["culprit"]["module"]) == (1, weight)
    assert f"matmul in the module {weight}" in Path("report.html").read_text("utf-8")
    assert run("diagnose", "--device", "gpu", "--device", "xpu")[0] == 1
    code, output = run("tune", "-o", "policy.toml", "--json")
    assert (code, list(json.loads(output)["reasons"])) == (0, [f"matmul@{weight}"])
    assert run("diagnose", "--policy", "policy.toml")[0] == 0


def test_the_example_rnn_is_diagnosed_and_tuned_as_it_is_written():
    example = runpy.run_path(str(ROOT / "examples" / "numpy_char_rnn.py"))
    rng = np.random.default_rng(0)
    weights = example["initial_weights"](40, rng)
    weights["Whh"][3, 5] = 1e5
    window = rng.integers(40, size=(example["LENGTH"] + 1, example["BATCH"]))
    step, only_whh = example["loss_and_gradients"], amp.Policy("gpu", custom_black_list={"matmul@Whh"})
    with pytest.warns(UserWarning, match="a GradScaler of its own"):
        result = amp.tune(weights, step, [window], policy=GPU)
        assert amp.diagnose(weights, step, [window], policy=only_whh).gradient_error > 0.01
    assert result.before.culprit.module == "Whh"
    # So large a weight also magnifies the rounding of the other product that feeds the state.
    assert result.ok and result.policy.custom_black_list == {"matmul@Whh", "matmul@Wxh"}

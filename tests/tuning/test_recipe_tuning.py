"""`diagnose` and `tune` under a recipe. The oracle is a plain step for each choice of layers."""

import itertools
import json
from dataclasses import replace

import numpy as np
import planted
import pytest
from helpers import randn
from planted import WIDTH, build, kit, linear, module, replayed_error

import amp
from amp import debugging
from amp.cli import main

FP8 = amp.Policy("cpu", "bfloat16", recipe="fp8-tensorwise")
PATHS = [*(f"blocks.{index}.fc" for index in range(6)), "head"]


def touchy(k, seed):
    """All of the signal goes through it, beside an offset that takes up the format's few digits."""
    return module(k, lambda m, x: m.fc(x + 4.0) - 4.0 * m.fc.weight.sum(1), fc=linear(k, seed))


def error_of(subject, policy):
    model, loss_fn, batches = subject
    return np.median([replayed_error(model, loss_fn, batch, policy, 1.0) for batch in batches])


def keeping(paths):
    return replace(FP8, keep_16bit={f"linear@{path}" for path in paths})


def test_layers_are_ranked_as_runs_of_each_alone_rank_them(frontend):
    subject = build(frontend, {3: touchy})
    alone = {path: error_of(subject, keeping(set(PATHS) - {path})) for path in PATHS}
    report = amp.diagnose(*subject, policy=FP8, tolerance=0.05)
    assert [row.module for row in report.layers[:2]] == sorted(PATHS, key=alone.get, reverse=True)[:2]
    assert report.layers[0].error == pytest.approx(alone["blocks.3.fc"], rel=0.3)
    assert (report.findings[0].kind, report.findings[0].module) == ("recipe", "blocks.3.fc")
    assert report.gradient_error == pytest.approx(error_of(subject, FP8), rel=1e-3)
    assert report.recipe_share == 1 and "do not prove that training converges" in str(report)


def test_flushed_values_are_shown(frontend, tmp_path):
    x = randn(32, WIDTH) + np.float32(10)
    x[:, :4] = 1e-7
    k = kit(frontend)
    report = amp.diagnose(linear(k, 0), lambda model, x: (model(x) ** 2).mean(), [k.tensor(x)], policy=FP8)
    report.save_html(tmp_path / "page.html")
    assert report.layers[0].flushed["input"] == 0.25 and report.layers[0].clipped["input"] == 0
    assert all("25.000% of input" in text for text in (str(report), (tmp_path / "page.html").read_text()))


def test_what_16_bits_break_is_still_named_and_gets_the_third_tier(frontend):
    subject = build(frontend, {1: planted.offset, 3: touchy})
    assert amp.diagnose(*subject, policy=FP8).findings[0].module == "blocks.1.fc"
    result = amp.tune(*subject, policy=FP8, tolerance=0.08)
    tiers = [result.policy.explain("linear", module=path) for path in PATHS]
    assert tiers[1].dtype == np.float32 and (tiers[3].dtype.name, tiers[3].recipe) == ("bfloat16", None)
    assert result.ok and result.recipe_share > 0.3 and error_of(subject, result.policy) <= 0.08


def test_a_share_gets_near_the_least_error_of_all_choices(frontend, tmp_path):
    model, loss_fn, batches = subject = build(frontend, {3: touchy})
    result = amp.tune(*subject, policy=FP8, share=0.65)
    best = min(error_of(subject, keeping(kept)) for kept in itertools.combinations(PATHS, 2))
    assert result.ok and result.trials <= 30 and error_of(subject, result.policy) <= 1.1 * best
    with debugging.collect_operator_stats(show=False) as statistics:
        planted.gradients(model, loss_fn, batches[0], result.policy)
    inside = [
        n
        for key, n in statistics.flops.items()
        if n and result.policy.explain(key.op, module=key.module).recipe
    ]
    assert result.recipe_share == sum(inside) / statistics.flops.total() >= 0.65

    assert [point.share for point in result.curve][:: len(result.curve) - 1] == [0, 1] and len(
        result.curve
    ) > 4
    result.save(tmp_path / "policy.toml")
    result.save_html(tmp_path / "page.html")
    assert amp.Policy.load(tmp_path / "policy.toml") == result.policy
    assert (tmp_path / "page.html").read_text().count("% of FLOPs: ") == len(result.curve) + 1


def test_a_recipe_that_nothing_takes_is_no_success(frontend):
    subject, policy = build(frontend, {}), replace(FP8, recipe="mxfp8")
    with pytest.warns(UserWarning, match="multiple of 32"):
        report, result = amp.diagnose(*subject, policy=policy), amp.tune(*subject, policy=policy)
    assert not report.ok and not result.ok and "multiple of 32" in result.verdict
    with pytest.warns(UserWarning, match="10% or more of matrix FLOPs in fp8-tensorwise"):
        tolerance = 1.05 * error_of(subject, replace(FP8, recipe=None))
        assert not amp.tune(*subject, policy=FP8, tolerance=tolerance).ok
    with pytest.warns(UserWarning, match="only 85.0% can take it"):
        assert not amp.tune(*subject, policy=keeping(["head"]), share=0.9).ok


@pytest.mark.parametrize("recipe", ["fp8-delayed", "nvfp4", "hif8"])
def test_trials_are_independent_of_one_another(frontend, recipe):
    subject, policy = build(frontend, {}), replace(FP8, recipe=recipe)
    first, again = (amp.diagnose(*subject, policy=policy) for _ in range(2))
    assert 0 < first.gradient_error == again.gradient_error < 1


def test_inference_is_tuned_too(frontend):
    model, _, batches = build(frontend, {3: touchy})
    result = amp.tune(model, lambda m, batch: m(batch[0]), batches, policy=FP8, share=0.8, inference=True)
    assert result.ok and result.policy.keep_16bit == {"linear@blocks.3.fc"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0.5, "policy": amp.Policy()}, "the policy has none"),
        ({"share": 75}, "such as 0.75"),
        ({"target": "paddle"}, "no recipes"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        amp.tune(*build("numpy", {}), **{"policy": FP8, **options})


def test_the_command_takes_a_recipe_and_a_share(capsys, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "m.py").write_text("import planted\ndef build():\n    return planted.build('numpy', {})")
    with pytest.raises(SystemExit, match="0"):
        main(["tune", f"{tmp_path}/m.py:build", "--recipe", "fp8-rowwise", "--share", "0.5", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert 0.5 <= result["recipe_share"] < 0.65 and result["policy"]["keep_16bit"]

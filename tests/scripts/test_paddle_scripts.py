"""`amp run`, `diagnose` and `tune` on Paddle scripts. PyTorch cannot be imported in any of them."""

import functools
import json
import os
import runpy
import warnings

import pytest
from script_runs import PROGRAMS, amp, line_of, states

from amp import Policy

pytest.importorskip("paddle")
TRAIN, HABITS = (str(PROGRAMS / f"paddle_{name}.py") for name in ("train", "habits"))
HALF, BRAIN, FULL = "float16", "bfloat16", "float32"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_pytorch(tmp_path, monkeypatch):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), os.environ["PYTHONPATH"]]))
    monkeypatch.chdir(tmp_path)


@functools.cache
def in_fp32(*options):
    with warnings.catch_warnings(action="ignore"):
        return runpy.run_path(TRAIN)["train"]("--dtype", "fp32", *options)


def follows(state, exact):
    return state["losses"] == pytest.approx(exact["losses"], rel=2e-3) and state["losses"] != exact["losses"]


def scenes(result):
    assert result.returncode == 0, result.stderr
    return {key: each for line in result.stdout.splitlines() for key, each in json.loads(line).items()}


def test_a_scripts_own_regions_scalers_and_decorate_are_amps():
    names = ("spellings", "lists", "levels", "nested", "scalers", "training", "high_level", "exported")
    result = amp("run", "--device", "gpu", HABITS, *names)
    found = scenes(result)
    assert found["spellings"] == [*[[HALF, True, HALF]] * 3, [BRAIN, True, BRAIN], [FULL, False, True], HALF]
    assert found["lists"] == [HALF, HALF, FULL, FULL, HALF]
    assert result.stderr.count("on the script's custom list") == 2 and "'no_such_op'" in result.stderr
    assert "Paddle calls that op 'elementwise_add'" in result.stderr
    assert found["levels"] == [[FULL, FULL, HALF], [HALF, FULL, HALF], [HALF] * 3, [FULL] * 3]
    assert found["nested"] == [FULL, BRAIN, FULL, HALF, HALF]
    assert found["scalers"] == [[2**15, True, True], [2**14, True, True], [2**15, True, True]]
    plain, _, *alike = found["training"]
    for state in found["training"]:
        assert (state["dtypes"], state["outside"], state["scale"]) == ([HALF], FULL, 1024)
        assert follows(state, in_fp32())
    assert all(each["weights"] == plain["weights"] for each in alike)
    dtypes, losses = found["high_level"]
    assert dtypes == [HALF] * 3 and losses[2] < losses[1] < losses[0] and found["exported"]


def test_cure_repeats_the_call_and_saves_the_policy_at_the_scripts_level():
    result = amp("run", "--cure", TRAIN, "--plant", "3", "--scaler", "--level", "O2")
    assert follows(states(result)[0], in_fp32("--plant", "3"))
    assert line_of(TRAIN, "# the overflow") in result.stderr
    saved = Policy.load("paddle_train.policy.toml")
    assert saved.level == "O2" and "linear@block.wide" in saved.custom_black_list


def test_diagnose_judges_a_script_with_no_region():
    result = amp("diagnose", TRAIN, "--", "--dtype", "fp32", "--plant", "1")
    assert result.returncode == 1, result.stderr
    for part in ("linear in the module block.wide", line_of(TRAIN, "# the overflow"), "--cast-modules"):
        assert part in result.stdout


@slow
def test_tune_cures_an_op_that_the_scripts_own_list_lowers():
    options = ("--scaler", "--squares", "--white", "square")
    tuned = amp("tune", TRAIN, "-o", "policy.toml", "--", *options)
    assert tuned.returncode == 0, tuned.stdout + tuned.stderr
    policy = Policy.load("policy.toml")
    (state,) = states(amp("run", "--policy", "policy.toml", TRAIN, *options))
    assert "square" in policy.custom_black_list and state["scale"] == policy.loss_scale
    assert state["dtypes"] == [HALF] and follows(state, in_fp32("--squares"))


@slow
def test_the_commands_dtype_holds_and_amp_scales_for_a_script_that_does_not():
    small, skipped, at_o2 = scenes(amp("run", "--dtype", HALF, HABITS, "unscaled"))["unscaled"]
    assert small["dtypes"] == at_o2["dtypes"] == [HALF] and follows(small, in_fp32("--factor", "1e-4"))
    assert skipped["weights"] == in_fp32("--steps", "0")["weights"] and follows(at_o2, in_fp32())


@slow
def test_watch_names_an_op_outside_the_model_and_cast_modules_makes_regions():
    watched = amp("run", "--watch", TRAIN, "--scaler", "--squares", "--white", "square")
    assert "the op square" in watched.stderr and line_of(TRAIN, "# the squares") in watched.stderr
    (state,) = states(amp("run", "--cast-modules", "--level", "O2", TRAIN, "--dtype", "fp32"))
    assert state["dtypes"] == [HALF] and follows(state, in_fp32())


@slow
def test_a_replay_follows_tensors_between_two_models():
    result = amp("diagnose", HABITS, "--", "adversarial")
    assert result.returncode == 1, result.stderr
    assert line_of(HABITS, "# the product") in result.stdout and "steps 0 to 5" in result.stdout
    assert "could not record" not in result.stdout


@slow
def test_a_sound_script_is_ended_before_it_overwrites_a_file(tmp_path):
    (saved := tmp_path / "model.pdparams").write_text("mine")
    result = amp("diagnose", TRAIN, "--", "--scaler", "--recompute", "reentrant", "--save", saved)
    assert result.returncode == 0 and "steps 0 to 1" in result.stdout, result.stdout + result.stderr
    assert saved.read_text() == "mine"


@slow
def test_a_function_may_return_a_paddle_layer():
    result = amp("tune", f"{TRAIN}:build", "-o", "policy.toml")
    assert result.returncode == 0, result.stderr
    assert "linear@block.wide" in Policy.load("policy.toml").custom_black_list


def test_another_release_of_paddle_is_refused(tmp_path):
    (tmp_path / "paddle.py").write_text("__version__ = '2.6.2'")
    (tmp_path / "old.py").write_text("import paddle")
    result = amp("run", "old.py")
    assert result.returncode == 1 and "only release 3.3.x of paddle" in result.stderr

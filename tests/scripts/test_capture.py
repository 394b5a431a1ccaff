"""`amp diagnose` and `amp tune` on scripts that nobody edits."""

import json
import shlex
import subprocess
import sys

import psutil
import pytest
from script_runs import GAN, HABITS, SERVE, TRAIN, amp, line_of, python, states

from amp import Policy

pytest.importorskip("torch")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diagnosed(script, *words):
    result = amp("diagnose", script, "--json", *words)
    assert result.returncode in (0, 1) and "reached the end" not in result.stderr, result.stderr
    (report,) = json.loads(result.stdout)["reports"]
    assert result.returncode == (not report["ok"])
    return report


def test_the_commands_that_a_report_gives_cure_the_script():
    found = amp("diagnose", TRAIN, "--device", "gpu", "--", "--plant", "0", "--scaler")
    assert found.returncode == 1 and "at the op linear in the module block.wide" in found.stdout
    assert (
        line_of(TRAIN, "# the overflow") in found.stdout
        and f"Net from {TRAIN}, for gpu-ampere, emulated" in found.stdout
    )
    tune, run = (shlex.split(line)[1:] for line in found.stdout.splitlines() if line.startswith("    amp "))
    assert amp(*tune).returncode == 0 and "emulated" in open("policy.toml").read()  # noqa: SIM115
    (cured,), (exact,) = states(amp(*run)), states(python(TRAIN, "--plant", "0", "--dtype", "fp32"))
    assert cured["losses"] == pytest.approx(exact["losses"], rel=2e-3)


@slow
def test_a_replayed_step_has_the_scripts_own_loss():
    """The last step is captured alone, and no optimizer has stepped by the time that its case is judged."""
    report = diagnosed(TRAIN, "--", "--dtype", "fp32", "--recompute", "reentrant", "--workers", "fork")
    exact = states(python(TRAIN, "--dtype", "fp32"))[0]["losses"]
    assert report["ok"] and len(report["batches"]) == 4 and report["backward"] == "tape"
    assert report["batches"][3]["fp32_loss"] == pytest.approx(exact[3], rel=1e-6)
    assert report["policy"]["dtype"] == "float16" and "as if inside one" in str(report["notes"])


@slow
def test_the_regions_dtype_is_judged_and_the_loss_outside_it_is_left_alone():
    report = diagnosed(TRAIN, "--step", "3", "--", "--dtype", "bfloat16", "--wrap-forward", "--compile")
    assert report["ok"] and report["policy"]["dtype"] == "bfloat16" and "steps 3 to 6" in str(report["notes"])
    assert {row["dtype"] for row in report["ops"] if row["op"] == "linear"} == {"bf16"}
    assert "could not record" not in str(report["notes"])


@slow
@pytest.mark.parametrize(
    "options", [["--scaler"], ["--on-nan", "exit"], ["--on-nan", "skip"], ["--by-hand"]], ids=" ".join
)
def test_the_first_step_that_is_not_finite_is_captured_before_the_one_asked_for(options):
    report = diagnosed(TRAIN, "--step", "50", "--", "--plant", "5", "--steps", "60", *options)
    assert (report["culprit"]["kind"], report["culprit"]["module"]) == ("overflow", "block.wide")
    assert "Step 5 is its first with inf or NaN" in str(report["notes"])


@slow
def test_training_is_judged_though_an_evaluation_goes_wrong_before_it():
    report = diagnosed(TRAIN, "--", "--plant", "0", "--evaluate-first")
    assert (report["backward"], report["culprit"]["module"]) == ("tape", "block.wide")


@slow
def test_an_overflow_between_the_models_has_the_scripts_line():
    culprit = diagnosed(TRAIN, "--", "--squares", "--scaler")["culprit"]
    assert (culprit["op"], culprit["source"]) == ("mul", line_of(TRAIN, "# the squares"))


@slow
@pytest.mark.parametrize("writer", ["torch", "open", "safetensors"])
def test_the_script_ends_before_it_overwrites_a_checkpoint(writer, tmp_path):
    (tmp_path / "last.pt").write_text("a week of training")
    report = diagnosed(TRAIN, "--", "--save", "last.pt", "--save-by", writer)
    assert len(report["batches"]) == 2 and (tmp_path / "last.pt").read_text() == "a week of training"


@slow
def test_both_models_of_a_gan_are_covered():
    result = amp("tune", GAN, "-o", "policy.toml", "--", "generator", "critic")
    assert result.returncode == 0 and "Critic, Generator" in result.stdout, result.stdout + result.stderr
    assert {"linear@grow", "linear@look"} <= Policy.load("policy.toml").custom_black_list


@slow
def test_a_script_that_only_serves_is_followed_to_its_last_model():
    assert diagnosed(SERVE)["ok"]
    assert "the model goes wrong" in amp("tune", SERVE, "--", "--plant").stdout  # after model.half()
    report = diagnosed(SERVE, "--", "--plant")
    assert (report["backward"], report["culprit"]["module"]) == ("inference", "decoder.0")


@slow
def test_the_rank_that_meets_the_fault_is_judged():
    launcher = ("launch", "--nproc_per_node", "2", "--backend", "gloo")
    report = diagnosed("amp", "--", *launcher, TRAIN, "--plant", "2", "--plant-rank", "1", "--steps", "30")
    assert (report["culprit"]["kind"], report["culprit"]["module"]) == ("overflow", "stem")


@slow
@pytest.mark.parametrize("habit", ["reference_pass", "loss_module", "twice", "hook"])
def test_a_step_is_replayed_whole_whatever_its_habits(habit):
    exact = json.loads(python(HABITS, habit, "fp32").stdout)
    result = amp("diagnose", HABITS, "--json", "--", habit)
    (report,) = json.loads(result.stdout)["reports"]
    assert (report["culprit"]["kind"], report["culprit"]["module"], report["model"]) == (
        "overflow",
        "wide",
        "Net",
    )
    assert report["batches"][0]["fp32_loss"] == pytest.approx(exact[0], rel=1e-5)
    assert report["culprit"]["cure"]["entries"] == ["linear@wide"] and "warning" not in result.stderr


@slow
def test_a_collective_inside_a_model_does_not_wait_for_the_other_rank():
    launch = ("launch", "--nproc_per_node", "2", "--backend", "gloo", HABITS, "collective")
    assert diagnosed("amp", "--", *launch)["culprit"]["module"] == "wide"
    cured = amp("run", "--cure", "amp", *launch)
    assert cured.returncode == 0 and Policy.load("amp.policy.toml").custom_black_list == {"linear@wide"}


@slow
def test_the_report_starts_below_the_scripts_progress_bar(tmp_path):
    bar = f"import runpy; print('3/10', end='', flush=True); runpy.run_path({HABITS!r})"
    (tmp_path / "bar.py").write_text(bar)
    command = [sys.executable, "-m", "amp", "diagnose", "bar.py", "--", "twice"]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert log.stdout.startswith("3/10\nOverflow in the forward pass"), log.stdout


def test_the_script_does_not_outlive_the_command(tmp_path):
    (tmp_path / "wait.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    with subprocess.Popen(
        [sys.executable, "-m", "amp", "diagnose", "wait.py"], stderr=subprocess.PIPE
    ) as command:
        script = int(command.stderr.readline())
        command.terminate()
    assert not psutil.pid_exists(script)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param([TRAIN, "--", "--fail", "2"], "failed with exit code 1", marks=slow),
        pytest.param([TRAIN, "--step", "20"], "it took 8 steps, and --step is 20", marks=slow),
        pytest.param([SERVE, "--training"], "it ran no backward pass", marks=slow),
        (["idle.py"], "ended with nothing captured: it called no PyTorch or Paddle model"),
        (["missing.py"], "there is no script missing.py"),
        ([TRAIN, "--steps", "5"], "pass --step N"),
        ([f"{TRAIN}:main", "--step", "5"], "are for a script"),
    ],
)
def test_the_message_says_why_nothing_was_judged(words, message, tmp_path):
    (tmp_path / "idle.py").write_text("print('idle')")
    result = amp("diagnose", *words)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr

"""`amp run`: a script's own regions under a policy, and all else as under `python`."""

import functools
import json
import os
import signal
import subprocess
import sys

import pytest
from script_runs import HABITS, SERVE, TRAIN, amp, line_of, python, states

from amp import Policy
from amp.distributed.store import LOOPBACK, interface_variables

pytest.importorskip("torch")
CURE = ("--dtype", "float16", "--black", "linear@block.wide")
TORCHRUN = (
    "--nproc_per_node=2",
    "--rdzv_backend=c10d",
    "--rdzv_endpoint=127.0.0.1:0",
    "--local_addr=127.0.0.1",
)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in interface_variables(LOOPBACK).items():
        monkeypatch.setenv(name, value)


@functools.cache
def in_fp32(*options):
    return states(python(TRAIN, "--dtype", "fp32", *options))[0]


def follows(state, exact, within=2e-3):
    return state["losses"] == pytest.approx(exact["losses"], rel=within)


def test_a_script_sees_what_it_would_under_python(tmp_path):
    (tmp_path / "amp.py").write_text("raise SystemExit('the wrong amp')")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = 1")
    (tmp_path / "probe.py").write_text(
        "import sys, sitecustomize, signal\n"
        "print(sys.argv, __name__, __file__, sys.path, input(), sitecustomize.MINE, 'torch' in sys.modules)\n"
        "print([signal.getsignal(each) for each in (2, 13, 15)], sys.modules['__main__'].__spec__ is None)\n"
        "raise KeyError('its own')\n"
    )
    path = os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])
    options = {"input": "typed", "env": os.environ | {"PYTHONPATH": path}}
    arguments = ("probe.py", "--watch", "--", "-m", "two words", "--help")
    ours, theirs = python("-P", "-m", "amp", "run", *arguments, **options), python(*arguments, **options)
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, theirs.stdout, theirs.stderr)
    assert "typed 1 False" in ours.stdout


def test_a_module_keeps_its_exit_code_and_is_told_that_it_has_no_region(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(sys.argv[1:]); sys.exit(5)")
    result = amp("run", "-m", "job", "-x")
    assert (result.returncode, result.stdout) == (5, "['-x']\n")
    assert "entered no 16-bit region" in result.stderr and "--cast-modules" in result.stderr


def test_a_signal_reaches_the_script_itself(tmp_path):
    (tmp_path / "wait.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    with subprocess.Popen([sys.executable, "-m", "amp", "run", "wait.py"], stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["-m", "no_such_module"], "there is no module"),
        (["python", TRAIN], "leave out the word python"),
        (["--black", "lineer", TRAIN], "did you mean 'linear'"),
        (["-o", "x.toml", TRAIN], "add --cure"),
        (["--cure", "-o", TRAIN, TRAIN], "choose a different name"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(words, message):
    result = amp("run", *words)
    assert result.returncode == 2 and message in result.stderr


@slow
def test_with_no_policy_a_region_keeps_its_dtype():
    result = amp("run", TRAIN, "--dtype", "bfloat16", "--workers", "spawn")
    (state,) = states(result)
    assert (state["dtypes"], state["outside"]) == (["torch.bfloat16"], "torch.float32")
    assert follows(state, in_fp32("--workers", "spawn"), 2e-2) and "amp:" not in result.stderr


def test_a_cuda_script_and_its_scaler_run_under_the_policy(tmp_path):
    Policy("gpu", custom_black_list=["linear@block.wide", "linear@hed"], loss_scale=256).save("policy.toml")
    result = amp("run", "--policy", "policy.toml", TRAIN, "--plant", "2", "--scaler", "--device", "cuda")
    (state,) = states(result)
    assert (state["dtypes"], state["scale"]) == (["torch.float32"], 256)
    assert follows(state, in_fp32("--plant", "2")) and state["losses"] != in_fp32("--plant", "2")["losses"]
    assert result.stderr.count("amp:") == 1 and "'linear@hed' in the policy matched no op" in result.stderr


@slow
@pytest.mark.parametrize(
    "options",
    [["--wrap-forward"], ["--compile"], ["--compile", "--wrap-forward"], ["--recompute", "plain"]],
    ids=" ".join,
)
def test_an_entry_holds_wherever_the_region_is_opened(options):
    (state,) = states(amp("run", *CURE, TRAIN, "--dtype", "bfloat16", "--plant", "2", *options))
    assert follows(state, in_fp32("--plant", "2"))


@slow
@pytest.mark.parametrize("options", [["--recompute", "reentrant"], ["--by-hand"]], ids=" ".join)
def test_amp_scales_the_loss_where_it_has_put_fp16_for_bf16(options):
    """Unscaled, these gradients are below 1e-6, where fp16 has a digit or none."""
    options = ("--factor", "1e-4", *options)
    (state,) = states(amp("run", "--dtype", "float16", TRAIN, "--dtype", "bfloat16", *options))
    assert state["dtypes"] == ["torch.float16"] and follows(state, in_fp32(*options))


@slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([], ["--dtype", "bfloat16"]), (["--device", "npu-910"], ["--scaler"])],
    ids=["amp's", "own"],
)
def test_a_step_whose_gradients_overflow_is_skipped(ours, theirs):
    """The second device saturates, and so leaves no inf for the script's scaler."""
    (state,) = states(
        amp("run", "--dtype", "float16", *ours, TRAIN, "--factor", "1e6", "--steps", "2", *theirs)
    )
    assert state["weights"] == in_fp32("--steps", "0")["weights"]


@slow
def test_a_script_with_no_region_can_have_its_models_cast():
    plain = amp("run", *CURE, TRAIN, "--dtype", "fp32")
    assert plain.stderr.count("entered no 16-bit") == 1 and states(plain)[0] == in_fp32()
    ours = ("--cast-modules", "--cure", "--device", "gpu")
    served = amp("run", *ours, SERVE, "--plant")
    assert "'linear@decoder.0'" in served.stderr
    exact = float(python(SERVE, "--plant").stdout.split()[-1])
    assert float(served.stdout.split()[-1]) == pytest.approx(exact, rel=2e-3)
    assert "emulated" in open("serve.policy.toml").read()  # noqa: SIM115


@slow
def test_watch_names_the_op_and_the_line_once_and_changes_nothing():
    options = (TRAIN, "--plant", "3", "--scaler")
    watched = amp("run", "--watch", *options)
    assert watched.stderr.count("amp:") == 1
    assert (
        "call 4 of Net: overflow in the forward pass, at the op linear in the module block.wide"
        in watched.stderr
    )
    assert line_of(TRAIN, "# the overflow") in watched.stderr
    (ours,), (plain,) = states(watched), states(amp("run", *options))
    del ours["dtypes"], plain["dtypes"]  # which a hook logs, in a replay too
    assert repr(ours) == repr(plain) and not os.listdir()


@pytest.mark.parametrize(
    "options",
    [
        [],
        *(
            pytest.param(each, marks=slow)
            for each in (["--wrap-forward", "--workers", "fork"], ["--compile"])
        ),
    ],
    ids=" ".join,
)
def test_cure_repeats_the_call_and_saves_the_policy(options, tmp_path):
    (tmp_path / "train.policy.toml").write_text("# mine")
    result = amp("run", "--cure", TRAIN, "--plant", "3", "--scaler", *options)
    (state,) = states(result)
    assert follows(state, in_fp32("--plant", "3")) and state["batches"] == 8
    assert str(tmp_path / "train.policy-2.toml") in result.stderr
    assert Policy.load("train.policy-2.toml").custom_black_list == {"linear@block.wide"}
    assert (tmp_path / "train.policy.toml").read_text() == "# mine"


@slow
def test_a_repeated_call_gets_its_arguments_as_they_were():
    options = ("--plant", "3", "--in-place")
    assert follows(states(amp("run", "--cure", TRAIN, "--scaler", *options))[0], in_fp32(*options))


@slow
def test_at_o2_weights_are_read_in_16_bits_and_a_pickled_model_needs_no_amp(tmp_path):
    result = amp("run", "--level", "O2", "--black", "linear@wide", HABITS, "pickled")
    assert "torch.float16" in result.stderr and b"amp.frontends" not in (tmp_path / "whole.pt").read_bytes()


@slow
def test_a_model_that_differentiates_in_its_forward_pass_is_cured():
    cured, exact = amp("run", "--cure", HABITS, "slope"), python(HABITS, "slope", "fp32")
    assert json.loads(cured.stdout) == pytest.approx(json.loads(exact.stdout), rel=2e-3)


@slow
def test_watch_leaves_a_generator_that_a_model_returns_to_the_script(tmp_path):
    (tmp_path / "stream.py").write_text(
        "import torch\n"
        "class Stream(torch.nn.Linear):\n"
        "    def forward(self, x): return (self.bias + each for each in x)\n"
        "print(len(list(Stream(2, 2)(torch.ones(3, 2)))))\n"
    )
    assert amp("run", "--watch", "stream.py").stdout == "3\n"


@slow
def test_cure_reaches_an_op_between_the_models():
    result = amp("run", "--cure", TRAIN, "--squares", "--scaler")
    assert "the op mul" in result.stderr and line_of(TRAIN, "# the squares") in result.stderr
    assert follows(states(result)[0], in_fp32("--squares"))


@slow
@pytest.mark.parametrize(
    "launch",
    [
        ("-m", "torch.distributed.run", *TORCHRUN, "-m", "amp", "run", "--cure"),
        ("-m", "amp", "run", "--cure", "torchrun", *TORCHRUN),
        ("-m", "amp", "run", "--cure", "amp", "launch", "--nproc_per_node", "2", "--backend", "gloo"),
        ("-m", "amp", "launch", "--nproc_per_node", "2", "--backend", "gloo", "-m", "amp", "run", "--cure"),
    ],
    ids=["in torchrun", "around torchrun", "around amp launch", "in amp launch"],
)
def test_one_rank_is_cured_while_the_other_waits(launch, tmp_path):
    result = python(*launch, TRAIN, "--scaler", "--plant", "3", "--plant-rank", "1")
    logs = [path.read_text() for path in tmp_path.glob("log/workerlog.1")]
    result.stdout += "".join(logs)
    first, second = states(result)
    assert first["weights"] == second["weights"] and first["scale"] == 1024
    assert max(second["losses"]) < 2 and "no 16-bit" not in result.stderr
    (saved,) = tmp_path.glob("*.toml")
    assert (
        "linear@stem" in Policy.load(saved).custom_black_list
        or "linear" in Policy.load(saved).custom_black_list
    )

"""Two ranks of `paddle.DataParallel`, over Gloo on loopback."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from amp import Policy
from amp.distributed.store import LOOPBACK, free_port, interface_variables

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")
TRAIN = Path(__file__).parents[1] / "scripts" / "programs" / "paddle_train.py"
LAUNCH = ("launch", "--nproc_per_node", "2", "--backend", "gloo")
PLANTED = (TRAIN, "--scaler", "--plant", "1", "--plant-rank", "1")


def last_state(text):
    return json.loads([line for line in text.splitlines() if line.startswith("{")][-1])


def on_two_ranks(*words, folder):
    """Start Python twice with Paddle's variables, and return what each rank prints last."""
    master = f"{LOOPBACK.host}:{free_port(LOOPBACK.host)}"
    job = os.environ | interface_variables(LOOPBACK) | {"OMP_NUM_THREADS": "1"}
    job |= {"PADDLE_MASTER": master, "PADDLE_CURRENT_ENDPOINT": master, "PADDLE_TRAINERS_NUM": "2"}
    job |= {"PADDLE_DISTRI_BACKEND": "gloo"}
    with contextlib.ExitStack() as stack:
        ranks, logs = [], [folder / f"rank{rank}" for rank in range(2)]
        for rank, log in enumerate(logs):
            own, file = job | {"PADDLE_TRAINER_ID": str(rank)}, stack.enter_context(log.open("w"))
            ranks.append(
                subprocess.Popen([sys.executable, *words], env=own, stdout=file, stderr=file, cwd=folder)
            )
            stack.callback(ranks[-1].kill)
        assert [each.wait(200) for each in ranks] == [0, 0], [each.read_text() for each in logs]
    return [last_state(each.read_text()) for each in logs]


def test_ranks_keep_the_same_weights_and_skip_a_step_together(tmp_path):
    first, second = on_two_ranks(Path(__file__).with_name("ranks_paddle.py"), folder=tmp_path)
    assert (first.pop("alone"), second.pop("alone")) == ([1.5], [3.0, 1.5, 1.5])
    assert first == second and first["peers"] == [LOOPBACK.host]
    taken = [False, True]  # whether a step is skipped, and whether its gradients are finite
    for level in ("O1", "O2"):
        assert first[level]["skipped"] == [taken] * 3 and first[level]["learns"]
    for scene, is_finite in {"inf": False, "flag": True, "applied": True}.items():
        assert first[scene]["skipped"] == [taken, [True, is_finite], taken] and first[scene]["scale"] == 512
    assert first["apart"] and "cannot train weights that are stored in float16" in first["refusal"]


@pytest.mark.slow
def test_one_rank_of_a_script_is_cured_while_the_other_waits(tmp_path):
    first, second = on_two_ranks("-m", "amp", "run", "--cure", *PLANTED, folder=tmp_path)
    assert first["weights"] == second["weights"] and first["scale"] == 1024 and max(second["losses"]) < 2
    assert "amp, rank 1: call 2 of Net" in (tmp_path / "rank1").read_text()
    assert "linear@stem" in Policy.load(tmp_path / "paddle_train.policy.toml").custom_black_list


@pytest.mark.slow
def test_the_rank_that_overflows_is_diagnosed_under_the_launcher(tmp_path):
    pytest.importorskip("torch")  # which the launcher needs
    words = [sys.executable, "-m", "amp", "diagnose", "-m", "amp", "--", *LAUNCH, *PLANTED]
    result = subprocess.run(words, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert result.returncode == 1 and "linear in the module stem" in result.stdout, result.stderr

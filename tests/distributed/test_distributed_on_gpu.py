"""The launcher on a real GPU. One is enough."""

import os
import sys

import pytest
from distributed_jobs import ROOT, SCRIPTS, launch, reports

pytestmark = pytest.mark.gpu
AMP_LAUNCH = [sys.executable, "-m", "amp", "launch"]


def test_the_readme_s_launch_line_runs(tmp_path):
    script = ROOT / "examples" / "data_parallel.py"
    code, output = launch(tmp_path, "--nproc_per_node", 2, script, command=AMP_LAUNCH)
    assert code == 0, output
    assert "step 10: rank 0 skipped it; the loss scale is now 512" in output
    assert "the ranks' weights are identical" in output


def test_one_rank_trains_a_step_over_nccl(tmp_path):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
    flag = f"--gpus={first if first.isdecimal() else 0}"
    env = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
    code, output = launch(tmp_path, flag, SCRIPTS / "ranks_nccl.py", command=AMP_LAUNCH, env=env)
    assert code == 0 and "destroy_process_group() was not called" not in output, output
    expected = {"backends": ["nccl", "nccl"], "profile": None, "gpus": 1, "dtype": "torch.float16"}
    # Each weight's gradient is the sum of four inputs of 0.5.
    assert reports(tmp_path, 1) == [{**expected, "weights": [1 - 0.125 * 4 * 0.5]}]

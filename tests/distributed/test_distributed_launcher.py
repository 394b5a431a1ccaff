"""The launcher, `spawn` and other people's launchers, with real processes on loopback."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import ranks_scenes
from distributed_jobs import LAUNCH, SCRIPTS, finish, free_port, launch, reports, started, wait_until

import amp.distributed as dist
from amp.distributed import store
from amp.distributed.launcher.supervisors import find_mpiexec

SCENES = SCRIPTS / "ranks_scenes.py"
TWO = "--nproc_per_node=2"
slow = pytest.mark.slow


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("backend", ["mpi", pytest.param("gloo", marks=slow)])
def test_four_ranks_from_a_rank_table(tmp_path, backend):
    devices = [{"device_id": str(7 - rank), "rank_id": str(rank)} for rank in (2, 0, 3, 1)]
    table = {
        "status": "completed",
        "server_count": "1",
        "server_list": [{"server_id": "a", "device": devices}],
    }
    (tmp_path / "table.json").write_text(json.dumps(table))
    (tmp_path / "log").mkdir()
    (tmp_path / "log/workerlog.3").write_text("an earlier run\n")
    arguments = ["-o", "a b; $HOME", "--help", "--rank=3"]
    code, output = launch(
        tmp_path, "--rank_table=table.json", "--backend", backend, SCENES, "report", *arguments
    )
    assert code == 0, output
    assert "starting 4 CPU rank(s)" in output
    assert "stdout of 0" in output and "stdout of 1" not in output
    assert (tmp_path / "log/workerlog.3").read_text() == "an earlier run\nstdout of 3\nstderr of 3\n"
    seen = reports(tmp_path, 4)
    expected = [[11, None, 101], [11, None, None], [None, 1100, 101], [None, 1100, None]]
    assert [each["groups"] for each in seen] == expected
    assert seen[0]["last"] == [1, None, 2]
    assert [each["device"] for each in seen] == [["npu-a2", index] for index in (3, 2, 1, 0)]
    assert {each["variables"]["ASCEND_RT_VISIBLE_DEVICES"] for each in seen} == {"4,5,6,7"}
    assert (seen[1]["arguments"], seen[1]["backend"]) == (arguments, backend)
    addresses = {address for each in seen for address in each["listens"]}
    assert addresses == ({"0100007F"} if backend == "gloo" else set())


@slow
def test_two_launchers_form_one_job(tmp_path):
    shared = "--nnodes=2", f"--master=127.0.0.1:{free_port()}"
    with (
        started(tmp_path, *shared, "--rank=1", "--xpus=5", "--log_dir=b", SCENES, "report") as second,
        started(tmp_path, *shared, "--rank=0", "--xpus=0,1", "--log_dir=a", SCENES, "report") as first,
    ):
        results = finish(first), finish(second)
    assert [code for code, _ in results] == [0, 0], results
    seen = reports(tmp_path, 3)
    assert [each["total"] for each in seen] == [111] * 3
    expected = {"PADDLE_TRAINER_ID": "2", "LOCAL_RANK": "0", "PADDLE_WORLD_DEVICE_IDS": "0,1,5"}
    assert expected.items() <= seen[2]["variables"].items()
    assert "stdout of 2" in (tmp_path / "b/workerlog.0").read_text()


@slow
def test_a_failure_on_one_node_stops_the_other(tmp_path):
    (tmp_path / "early.py").write_text(
        "import os, time\ntime.sleep(600) if os.environ['RANK'] == '0' else exit(5)"
    )
    shared = "--nnodes=2", f"--master=127.0.0.1:{free_port()}", "early.py"
    with started(tmp_path, "--rank=0", *shared) as first, started(tmp_path, "--rank=1", *shared) as second:
        (code, output), (other_code, _) = finish(first), finish(second)
    assert (code, other_code) == (1, 5)
    assert "on node 1, rank 1 exited with code 5" in output


@pytest.mark.parametrize(
    ("backend", "scene", "code", "words"),
    [
        ("gloo", "killed", 137, "was killed by SIGKILL"),
        ("mpi", "killed", 137, "was killed by SIGKILL"),
        pytest.param("gloo", "exits", 7, "exited with code 7", marks=slow),
        pytest.param("mpi", "raises", 1, "exited with code 1", marks=slow),
        pytest.param("mpi", "exits", 7, "exited with code 7", marks=slow),
        pytest.param("mpi", "vanishes", 1, "left without finalising MPI", marks=slow),
    ],
)
def test_the_first_rank_to_fail_is_named(tmp_path, backend, scene, code, words):
    result, output = launch(tmp_path, TWO, "--backend", backend, SCENES, scene)
    assert result == code, output
    assert "my last words" in output.partition(f"error: rank 1 {words}")[2], output


@slow
def test_a_hung_rank_times_out_on_gloo(tmp_path):
    code, output = launch(tmp_path, TWO, "--backend=gloo", "--timeout=5", SCENES, "hangs")
    assert code == 1
    assert "TimeoutError: rank 0 waited 5 s for another rank" in output


def families(folder):
    wait_until(lambda: all((folder / f"pid.{rank}").exists() for rank in (0, 1)))
    return [pid for rank in (0, 1) for pid in (folder / f"pid.{rank}").read_text().split()]


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_no_descendant_outlives_the_launcher(tmp_path, backend, number):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with started(tmp_path, TWO, "--backend", backend, SCENES, "sleeps", env=env) as launcher:
        pids = families(tmp_path)
        assert sum(map(is_running, pids)) == 6
        launcher.send_signal(number)
        assert finish(launcher)[0] == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("backend", ["mpi", pytest.param("gloo", marks=slow)])
def test_the_children_of_a_killed_rank_end_before_the_launcher_does(tmp_path, backend):
    code, output = launch(tmp_path, TWO, "--backend", backend, SCENES, "orphans")
    assert code == 137 and "rank 1 was killed by SIGKILL" in output, output
    assert not any(map(is_running, families(tmp_path)))


def test_two_jobs_in_one_log_folder_each_show_their_own_lines(tmp_path):
    (tmp_path / "chat.py").write_text(
        "import os, sys, time\n"
        "print('hello from', sys.argv[1]); open(sys.argv[1], 'w')\n"
        "while not os.path.exists('second'): time.sleep(0.05)\n"
        "print('bye from', sys.argv[1])"
    )
    flags = "--backend=mpi", "--log_overwrite", "chat.py"
    with started(tmp_path, *flags, "first") as first:
        wait_until((tmp_path / "first").exists)
        code, output = launch(tmp_path, *flags, "second")
        assert finish(first) == (0, "hello from first\nbye from first\n")
    assert code == 0 and output.endswith("log/workerlog.0.job2\nhello from second\nbye from second\n"), output
    assert (tmp_path / "log/workerlog.0").read_text() == "hello from first\nbye from first\n"


@slow
@pytest.mark.parametrize("command", [[sys.executable], [*LAUNCH, "--nnodes=2"]], ids=["script", "launcher"])
def test_it_starts_under_srun_s_variables(tmp_path, command):
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    shared |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "MASTER_PORT": str(free_port())}

    def task(index):
        env = {**os.environ, **shared, "SLURM_PROCID": index, "SLURM_NODEID": index, "SLURM_LOCALID": "0"}
        return started(tmp_path, SCENES, "report", command=command, env=env)

    with task("0") as first, task("1") as second:
        results = finish(first), finish(second)
    assert [code for code, _ in results] == [0, 0], results
    assert [(each["total"], each["backend"]) for each in reports(tmp_path, 2)] == [(11, "gloo")] * 2


@slow
@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_it_starts_under_mpiexec(tmp_path, backend):
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PADDLE_DISTRI_BACKEND": "gloo"}
    env = {**os.environ, **(master if backend == "gloo" else {})}
    code, output = launch(
        tmp_path, SCENES, "report", command=[find_mpiexec(), "-n", "2", sys.executable], env=env
    )
    assert code == 0, output
    assert [(each["total"], each["backend"]) for each in reports(tmp_path, 2)] == [(11, backend)] * 2


@slow
def test_it_starts_under_torchrun(tmp_path):
    # torchrun's own store would listen on every interface, so it meets at one that we serve on loopback.
    meeting, address = store.host(store.LOOPBACK, 60)
    flags = (
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={address}",
        "--rdzv-conf=is_host=0",
        "--local-addr=127.0.0.1",
    )
    srun = {"PMI_RANK": "0", "PMI_SIZE": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    env = {**os.environ, **srun, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    code, output = launch(tmp_path, TWO, *flags, SCENES, "report", command=torchrun, env=env)
    del meeting
    assert code == 0, output
    assert [each["total"] for each in reports(tmp_path, 2)] == [11, 11]


@slow
def test_spawn_returns_each_rank_s_result(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with pytest.warns(UserWarning, match="2 CPU rank"):
        assert dist.spawn(ranks_scenes.spawned, (1,), xpus=[0, 1]).results == [(3, "xpu3", 1)] * 2


@slow
def test_spawn_raises_a_rank_s_traceback():
    with pytest.raises(Exception, match="ZeroDivisionError"):
        dist.spawn(ranks_scenes.spawned, (0,), nprocs=2, backend="gloo")

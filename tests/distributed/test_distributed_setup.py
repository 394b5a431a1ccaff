"""What needs no second process: flags, rank tables, variables, and a job of one."""

import json
import os
import sys

import numpy as np
import pytest
from helpers import run_python

import amp
import amp.distributed as dist
from amp.cli import main
from amp.distributed import data_parallel, environment
from amp.distributed.environment import Address
from amp.distributed.launcher import layout, rank_table, variables


def table_of(*servers, **extra):
    listed = [
        {"server_id": f"s{index}", "device": [{"device_id": str(d), "rank_id": str(r)} for d, r in devices]}
        for index, devices in enumerate(servers)
    ]
    return json.dumps({"server_list": listed, **extra}, indent=1)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["launch", *map(str, arguments)])
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--xpus=0,1,0", "lists device 0 twice"),
        ("--gpus=a", "ids such as 0,1"),
        ("--gpus=0 --xpus=1", "pass one"),
        ("--xpus=0,1 --nproc_per_node=3", "2 device(s) are listed, for 3"),
        ("--nproc-per-node=0", "from 1 to 1024"),
        ("--backend=glo", "did you mean 'gloo'"),
        ("--backend=hccl", "pip install torch_npu"),
        ("--nnodes=2 --rank=0", "need --master"),
        ("--nnodes=2 --rank=2", "from 0 to 1"),
        ("--nnodes=2 --rank=0 --master=127.0.0.1", "host:port"),
        ("--nnodes=2 --rank=0 --backend=mpi", "your cluster's mpiexec"),
        ("--timeout=0", "above 0"),
        ("--profile=xpu9", "unknown device"),
        ("--rank_table=absent.json", "does not exist"),
        ("absent.py", "the script absent.py does not exist"),
    ],
)
def test_bad_flags_start_nothing(flags, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(capsys, *flags.split(), __file__)
    assert not os.listdir()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", 'needs a "server_list"'),
        (table_of([]), 'needs a "device"'),
        (table_of([(0, 0), (0, 1)]), "device_id 0 twice"),
        (table_of([(0, 0)], [(0, 0)]), "rank_id 0 appears twice"),
        (table_of([(0, 0), (1, 2)]), "rank_id 1 is missing"),
        (table_of([("x", 0)]), "must be a whole number"),
        (table_of([(0, 0)], server_count="2"), "server_count is 2"),
        (table_of([(0, 0)], status="initializing"), 'until it is "completed"'),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_rank_table_is_named(text, words, capsys, tmp_path):
    (path := tmp_path / "table.json").write_text(text)
    message = refusal(capsys, "--rank_table", path, __file__)
    assert words in message and "table.json" in message


def test_a_rank_table_from_windows_orders_the_ranks(tmp_path):
    text = table_of([(4, 3), (6, 1)], [(0, 0), (1, 2)]).replace("\n", "\r\n\r\n")
    (path := tmp_path / "table.json").write_bytes(text.encode("utf-8-sig"))
    assert rank_table.read(path) == [("s0", [6, 4], [1, 3]), ("s1", [0, 1], [0, 2])]
    nodes = [layout.plan_node({}, table=path, node_rank=index, profile="npu-910") for index in (0, 1)]
    own = variables.for_workers(nodes[0], [each.describe("h") for each in nodes], Address("127.0.0.1", 1))[1]
    assert (own["RANK"], own["FLAGS_selected_npus"], own["AMP_DEVICE"]) == ("3", "0", "npu-910")
    assert own["ASCEND_RT_VISIBLE_DEVICES"] == "4,6"
    assert own["PADDLE_WORLD_DEVICE_IDS"] == "0,6,1,4"


@pytest.mark.parametrize(
    "names", [("RANK", "WORLD_SIZE"), ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"), ("PMI_RANK", "PMI_SIZE")]
)
def test_each_launcher_s_variables_are_read(names, monkeypatch):
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "3")
    assert (dist.get_rank(), dist.get_world_size()) == (2, 3)
    with pytest.raises(RuntimeError, match="init_parallel_env"):
        amp.DataParallel(amp.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="set MASTER_ADDR"):
        dist.init_parallel_env("gloo")


SRUN = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=9 SLURM_NTASKS=16 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_NUM_NODES=3 SLURM_STEP_TASKS_PER_NODE=4(x2),3 "
    "SLURM_STEP_NODELIST=gpu[07-08],cpu1"
)
TORCHRUN = "RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=1"


def export(monkeypatch, assignments):
    for each in assignments.split():
        monkeypatch.setenv(*each.split("="))


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (SRUN, (9, 11, 1, 3)),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=11", (9, 11, 1, 3)),
        (f"{SRUN} PMI_RANK=9 PMI_SIZE=11 {TORCHRUN}", (2, 4, 0, 2)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", (1, 2, 1, 2)),
        ("SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 0, 1)),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 0, 1)),
    ],
    ids=["srun", "srun-with-pmi", "srun-torchrun", "bare", "sbatch-without-srun", "salloc-shell"],
)
def test_slurm_s_variables_give_the_place_unless_a_launcher_does(assignments, expected, monkeypatch):
    export(monkeypatch, assignments)
    place = dist.ParallelEnv()
    assert (place.rank, place.world_size, place.local_rank, place.local_size) == expected


def test_a_slurm_task_with_no_world_is_not_taken_for_rank_0(monkeypatch):
    export(monkeypatch, "SLURM_PROCID=1")
    with pytest.raises(ValueError, match="rank 1 is outside a world of 1"):
        dist.init_parallel_env()
    export(monkeypatch, "SLURM_NTASKS=2")
    with pytest.raises(ValueError, match="set MASTER_ADDR"):
        dist.init_parallel_env()


def test_slurm_s_tasks_meet_on_the_first_node(monkeypatch):
    export(monkeypatch, SRUN)
    first = dist.ParallelEnv().master
    export(monkeypatch, "SLURM_STEP_ID=2")
    assert first.host == "gpu07" and first.port != dist.ParallelEnv().master.port
    assert layout.plan_node({}, nnodes=3).index == 2
    export(monkeypatch, "MASTER_PORT=99 SLURM_STEP_NODELIST=r[1-2]n[03,05]")
    assert dist.ParallelEnv().master == ("r1n03", 99)


def test_mpi_s_variables_choose_mpi_only_where_no_other_launcher_rules(monkeypatch):
    export(monkeypatch, "PMI_RANK=0 PMI_SIZE=2")
    assert environment.started_by_mpiexec()
    with monkeypatch.context() as inner:
        export(inner, TORCHRUN)
        assert not environment.started_by_mpiexec()
    export(monkeypatch, SRUN)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    assert not environment.started_by_mpiexec()


def test_all_gather_returns_tensors_on_the_device_that_they_came_from(monkeypatch):
    import torch

    from amp.frontends.torch.frontend import TorchFrontend

    assert dist.all_gather(amp.nn.Parameter(np.float32([2])))[0].item() == 2
    monkeypatch.setattr(TorchFrontend, "to_numpy", lambda _, tensor: np.zeros(tensor.shape, np.float32))
    (gathered,) = dist.all_gather(torch.empty(3, device="meta"))  # which stands in for an accelerator
    assert (gathered.device.type, gathered.shape) == ("meta", (3,))


def test_a_missing_backend_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    for backend, extra in (("gloo", "distributed"), ("mpi", "mpi")):
        with pytest.raises(ModuleNotFoundError, match=rf"pip install \"\.\[{extra}\]"):
            dist.init_parallel_env(backend)
    assert not dist.is_initialized()


def test_one_process_needs_no_library_and_mpi_notices_a_wrong_launcher():
    code = """
import os, sys, amp, numpy as np
dist = amp.distributed
dist.init_parallel_env()
model = amp.DataParallel(amp.nn.Linear(1, 1))
model(np.full((1, 1), 3, np.float32)).backward()
print(model.module.weight.grad.item(), dist.all_gather(5), {"torch", "mpi4py"} & set(sys.modules))
dist.destroy_process_group()
os.environ["WORLD_SIZE"] = "2"
dist.init_parallel_env("mpi")
"""
    result = run_python(code, check=False)
    assert result.stdout == "3.0 [5] set()\n"
    assert "started 2 ranks, but MPI sees 1" in result.stderr


def test_buckets_keep_dtypes_apart_and_the_small_one_goes_last():
    dtypes = [np.dtype(each) for each in "ffeff"]
    parameters = [(amp.nn.Parameter(np.zeros(10 + i, dtype)), dtype) for i, dtype in enumerate(dtypes)]
    planned = data_parallel.plan_buckets(parameters, limit=90, last_limit=40)
    assert [[each.size for each in bucket.parameters] for bucket in planned] == [[14], [12], [11, 13], [10]]

"""Which device, profile and backend each rank gets, with the hardware mocked."""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from distributed_jobs import SCRIPTS, finish, free_port, launch, reports, started

import amp.distributed as dist
from amp.distributed import hardware
from amp.distributed.launcher import layout, variables
from amp.distributed.store import LOOPBACK

MOCK_GPUS = SCRIPTS / "ranks_mock_gpus.py"
slow = pytest.mark.slow


@pytest.fixture
def machine(monkeypatch):
    """Return a function that gives this process devices. Starting CUDA, which breaks fork, fails the test."""
    for kind in hardware.KINDS.values():
        for name in kind.variables:
            monkeypatch.delenv(name, raising=False)
    for name in ("is_available", "init", "_lazy_init", "get_device_properties", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: pytest.fail("CUDA was started"))
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda _: True)

    def install(gpus=0, npus=0, **environment):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        plugin = SimpleNamespace(npu=SimpleNamespace(device_count=lambda: npus))
        monkeypatch.setitem(sys.modules, "torch_npu", plugin)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    install()
    return install


def workers(*arguments, **options):
    node = layout.plan_node(*arguments, **options)
    return variables.for_workers(node, [node.describe(LOOPBACK.host)], LOOPBACK)


@pytest.mark.parametrize(
    ("inherited", "ids", "cards"),
    [
        ({}, "2,3", [2, 3]),
        ({}, "3,1", [3, 1]),
        ({"CUDA_VISIBLE_DEVICES": "7,3,5,2"}, "2,3", [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d"}, "2,3", ["GPU-c", "GPU-d"]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, "1", ["MIG-b"]),
        ({"HIP_VISIBLE_DEVICES": "1,2,3,4"}, "2,3", [2, 3]),
    ],
)
@pytest.mark.parametrize(("flag", "backend"), [("gpus", "auto"), ("gpus", "mpi"), ("devices", "gloo")])
def test_every_way_to_find_the_device_gives_the_listed_gpu(
    machine, monkeypatch, flag, backend, inherited, ids, cards
):
    machine(gpus=4, **inherited)
    monkeypatch.setattr(torch.version, "hip", "6.4" if "HIP_VISIBLE_DEVICES" in inherited else None)
    for own, card in zip(workers({flag: ids}, backend=backend), cards, strict=True):
        with mock.patch.dict(os.environ, own):
            seen = torch.cuda._parse_visible_devices()
            indices = int(own["LOCAL_RANK"]), int(own["FLAGS_selected_gpus"]), dist.ParallelEnv().device_id
        assert [seen[index] for index in indices] == [card] * 3
        assert "AMP_DEVICE" not in own


def test_ascend_s_visible_ids_ascend_and_each_rank_keeps_its_chip(machine):
    machine(npus=8)
    names = "RANK", "ASCEND_RT_VISIBLE_DEVICES", "LOCAL_RANK", "FLAGS_selected_npus", "AMP_DEVICE"
    seen = [[own.get(name) for name in names] for own in workers({"npus": "6,4"})]
    assert seen == [["0", "4,6", "1", "1", None], ["1", "4,6", "0", "0", None]]


def test_kunlun_s_ids_narrow_the_visible_ones(machine):
    machine(XPU_VISIBLE_DEVICES="4,5")
    (own,) = workers({"xpus": "5"})
    assert (own["XPU_VISIBLE_DEVICES"], own["FLAGS_selected_xpus"], own["AMP_DEVICE"]) == ("5", "0", "xpu3")


@pytest.mark.parametrize("nothing", ["", "-1", "NoDevFiles"])
def test_a_preview_leaves_hidden_gpus_hidden(machine, nothing):
    machine(CUDA_VISIBLE_DEVICES=nothing)
    own = workers({"gpus": "2,3"})[1]
    assert "CUDA_VISIBLE_DEVICES" not in own
    assert (own["LOCAL_RANK"], own["AMP_DEVICE"]) == ("1", "gpu-ampere")


@pytest.mark.parametrize(
    ("inherited", "words"),
    [
        ({}, "has 2 gpu"),
        ({"CUDA_VISIBLE_DEVICES": "4,5"}, r"device 2 is hidden .* from \[4, 5\]"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, r"device 2 is hidden .* from \[0, 1\]"),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2"}, "has 2 gpu"),
    ],
)
def test_a_gpu_that_is_not_there_is_refused(machine, inherited, words):
    machine(gpus=2, **inherited)
    with pytest.raises(ValueError, match=words):
        layout.plan_node({"gpus": "2"})


def test_the_hardware_chooses_the_backend_and_only_the_user_a_profile(machine, monkeypatch):
    machine(gpus=2)
    node = layout.plan_node({}, cpu_ranks=16)
    assert (node.device_ids, node.backend, node.profile, node.notice) == ([0, 1], "nccl", None, None)
    assert workers({}, profile="gpu-volta")[0]["AMP_DEVICE"] == "gpu-volta"
    assert layout.plan_node({"xpus": "0,1"}).backend == "gloo"
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: name == "gloo")
    node = layout.plan_node({"gpus": "1"})
    assert (node.backend, node.profile) == ("gloo", None)


def test_paddle_s_xccl_leaves_the_choice_to_the_hardware(machine):
    machine(npus=2, PADDLE_DISTRI_BACKEND="xccl")
    assert layout.plan_node({}).backend == "hccl"
    assert layout.plan_node({"xpus": "0"}).backend == "gloo"


def test_more_ranks_than_gpus_share_them_over_gloo(machine):
    machine(gpus=2)
    names = "LOCAL_RANK", "FLAGS_selected_gpus", "PADDLE_DISTRI_BACKEND", "AMP_DEVICE"
    seen = [[own.get(name) for name in names] for own in workers({}, 3)]
    assert seen == [["0", "0", "gloo", None], ["1", "1", "gloo", None], ["2", "0", "gloo", None]]
    with pytest.raises(ValueError, match=r"3 ranks share 2 GPU.*nccl cannot"):
        layout.plan_node({}, 3, backend="nccl")


def test_nodes_that_would_use_different_backends_are_refused(machine):
    machine(gpus=2)
    nodes = [layout.plan_node({}, ranks, nnodes=2, node_rank=index) for index, ranks in enumerate((2, 3))]
    with pytest.raises(ValueError, match="would use gloo and nccl"):
        variables.for_workers(nodes[0], [each.describe("h") for each in nodes], LOOPBACK)


@pytest.mark.parametrize(("gpus", "ranks"), [(1, 1), (3, 3), (0, 5)])
def test_spawn_starts_a_rank_for_each_gpu_or_else_each_core(machine, monkeypatch, gpus, ranks):
    machine(gpus=gpus)
    monkeypatch.setattr("amp.kernels.settings.get_num_threads", lambda: 5)
    monkeypatch.setattr(
        torch.multiprocessing,
        "start_processes",
        lambda _, __, count, *___: SimpleNamespace(processes=[0] * count),
    )
    assert len(dist.spawn(print, join=False).processes) == ranks


@slow
def test_spawn_hides_other_gpus_before_a_rank_imports_the_script(tmp_path):
    (tmp_path / "main.py").write_text(
        "import os, amp.distributed as dist\n"
        "EARLY = os.environ.get('CUDA_VISIBLE_DEVICES')\n"
        "def seen(): return EARLY\n"
        "if __name__ == '__main__':\n"
        "    print(dist.spawn(seen, gpus=[2, 3]).results, os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "1,2,3"}
    code, output = launch(tmp_path, "main.py", command=[sys.executable], env=env)
    assert code == 0 and output.endswith("['2,3', '2,3'] 1,2,3\n"), output


@contextlib.contextmanager
def slurm_tasks(folder, scene, gpus):
    """Start two tasks on one node, each of which sees one GPU as number 0."""
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    shared |= {"SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port()), "PYTHONUNBUFFERED": ""}

    def task(index):
        env = {**os.environ, **shared, "SLURM_PROCID": index, "SLURM_LOCALID": index}
        env["MOCK_GPU"] = gpus[int(index)]
        return started(folder, MOCK_GPUS, scene, command=[sys.executable], env=env)

    with task("0") as first, task("1") as second:
        yield first, second


@pytest.mark.parametrize(
    ("gpus", "calls"),
    [("ab", {"backend": "nccl", "device": 0}), pytest.param("aa", {"backend": "gloo"}, marks=slow)],
)
def test_slurm_s_tasks_get_nccl_unless_they_share_a_gpu(tmp_path, gpus, calls):
    with slurm_tasks(tmp_path, "report", gpus) as tasks:
        results = [finish(each) for each in tasks]
    assert [code for code, _ in results] == [0, 0], results
    assert reports(tmp_path, 2) == [{**calls, "total": 11}] * 2
    assert len(list(tmp_path.glob("destroying.*"))) == 2


@pytest.mark.parametrize("scene", ["raises", pytest.param("raises-through-finally", marks=slow)])
def test_a_rank_that_raises_under_nccl_does_not_wait_for_the_others(tmp_path, scene):
    with slurm_tasks(tmp_path, scene, "ab") as (first, second):
        code, output = finish(second)
        assert first.poll() is None
    assert code == 1 and "ZeroDivisionError" in output and "my last words" in output, output


@slow
def test_spawn_raises_what_a_rank_raised_under_nccl(tmp_path):
    code, output = launch(tmp_path, MOCK_GPUS, "spawns", command=[sys.executable])
    assert code == 1 and "ProcessRaisedException" in output and "ZeroDivisionError" in output, output

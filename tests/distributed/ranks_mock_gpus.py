"""Ranks that see one mock GPU, whose UUID is in MOCK_GPU. Their "NCCL" is Gloo with NCCL's way of ending."""

import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as torch_dist

import amp.distributed as dist


def join():
    """Join the job, and return this rank and the calls that were made."""
    calls = {}
    gpus = [SimpleNamespace(uuid=os.environ["MOCK_GPU"])]
    start, destroy = torch_dist.init_process_group, torch_dist.destroy_process_group

    def init_process_group(backend, **options):
        calls["backend"] = backend
        start("gloo", **options)

    def destroy_process_group():
        Path(f"destroying.{dist.ParallelEnv().rank}").touch()
        while len(list(Path().glob("destroying.*"))) < 2:
            time.sleep(0.05)
        destroy()

    torch.cuda.device_count = gpus.__len__
    torch.cuda.get_device_properties = gpus.__getitem__
    torch.cuda.set_device = lambda index: calls.update(device=index)
    torch_dist.is_nccl_available = lambda: True
    torch_dist.get_backend = lambda: calls["backend"]
    torch_dist.init_process_group = init_process_group
    torch_dist.destroy_process_group = destroy_process_group
    return dist.init_parallel_env().rank, calls


def report():
    rank, calls = join()
    Path(f"report.{rank}").write_text(json.dumps({**calls, "total": dist.all_reduce(10**rank)}))


def fail(cleans_up=False):
    rank = join()[0]
    try:
        dist.barrier()
        print("my last words")
        time.sleep(600 if rank == 0 else 1 / 0)
    finally:
        if cleans_up:
            dist.destroy_process_group()


def fail_when_spawned():
    os.environ["MOCK_GPU"] = os.environ["RANK"]
    os.environ["PADDLE_DISTRI_BACKEND"] = "nccl"
    fail()


if __name__ == "__main__":
    {
        "report": report,
        "raises": fail,
        "raises-through-finally": lambda: fail(cleans_up=True),
        "spawns": lambda: dist.spawn(fail_when_spawned, nprocs=2, backend="gloo"),
    }[sys.argv[1]]()

"""Throughput of 2 ranks of 1 thread against 1 rank of 1 thread on `cnn`, beside PyTorch's DDP in fp32."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import workloads

import amp
import amp.distributed as dist

CONTENDERS = {
    "amp fp16, gloo": ("amp", "gloo"),
    "amp fp16, mpi": ("amp", "mpi"),
    "DDP fp32, gloo": ("torch", "gloo"),
}
WARM_UP, STEPS = 3, 12


def amp_step(share: float) -> Callable[[], None]:
    from amp_models import MODELS

    model, (x, y) = amp.DataParallel(MODELS["cnn"]()), workloads.batch("cnn", share)
    optimizer, scaler = amp.optim.AdamW(model.parameters()), amp.GradScaler(init_loss_scaling=1024)

    def step() -> None:
        with amp.auto_cast():
            loss = amp.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def torch_step(share: float) -> Callable[[], None]:
    import torch
    from torch_models import MODELS

    model, (x, y) = MODELS["cnn"](), map(torch.from_numpy, workloads.batch("cnn", share))
    if dist.get_world_size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def work(library: str) -> None:
    """Print the job's images per second: with a whole batch on each rank, then with one batch split."""
    ranks, speeds = dist.init_parallel_env().world_size, []
    for share in dict.fromkeys([1, 1 / ranks]):
        step, seconds = (amp_step if library == "amp" else torch_step)(share), []
        for _ in range(WARM_UP + STEPS):
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        slowest = dist.all_reduce(statistics.median(seconds[WARM_UP:]), "max")
        speeds.append(ranks * len(workloads.batch("cnn", share)[1]) / slowest)
    print(json.dumps(speeds))


def measure(library: str, backend: str, ranks: int) -> list[float]:
    with tempfile.TemporaryDirectory() as logs:
        flags = f"--nproc_per_node={ranks}", f"--backend={backend}", f"--log_dir={logs}"
        command = [sys.executable, "-m", "amp", "launch", *flags, __file__, "--worker", library]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return list(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker)
    results = {}
    for name, contender in CONTENDERS.items():
        (one,), (whole, split) = measure(*contender, 1), measure(*contender, 2)
        results[name] = {
            "one_rank_images_per_s": one,
            "two_ranks_images_per_s": whole,
            "speedup": whole / one,
            "speedup_on_one_split_batch": split / one,
        }
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print("images/s         1 rank  2 ranks  speed-up  on one split batch")
    for name, row in results.items():
        print("{:15} {:7.0f} {:8.0f} {:9.2f} {:19.2f}".format(name, *row.values()))


if __name__ == "__main__":
    main()

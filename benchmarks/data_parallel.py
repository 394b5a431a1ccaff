"""Throughput of 2 ranks of 1 thread against 1 rank of 1 thread on `cnn`, beside PyTorch's DDP in fp32."""

from __future__ import annotations

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import workloads

import amp
import amp.distributed as dist

CONTENDERS = {
    "amp fp16, gloo": ("amp", "gloo"),
    "amp fp16, mpi": ("amp", "mpi"),
    "DDP fp32, gloo": ("torch", "gloo"),
}
ROUNDS, STEPS = 15, 3


@functools.cache
def amp_step(share: float, parallel: bool) -> Callable[[], None]:
    from amp_models import MODELS

    model, (x, y) = MODELS["cnn"](), workloads.batch("cnn", share)
    if parallel:
        model = amp.DataParallel(model)
    optimizer, scaler = amp.optim.AdamW(model.parameters()), amp.GradScaler(init_loss_scaling=1024)

    def step() -> None:
        with amp.auto_cast():
            loss = amp.nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


@functools.cache
def torch_step(share: float, parallel: bool) -> Callable[[], None]:
    import torch
    from torch_models import MODELS

    model, (x, y) = MODELS["cnn"](), map(torch.from_numpy, workloads.batch("cnn", share))
    if parallel:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def turn(library: str, share: float, parallel: bool) -> float:
    step, seconds = (amp_step if library == "amp" else torch_step)(share, parallel), []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def work(library: str) -> None:
    """Both ranks and one alone take turns in one job, so that drift in the machine's speed cancels."""
    ranks, images = dist.init_parallel_env().world_size, len(workloads.batch("cnn", 1)[1])
    rounds = []
    # A rank's scaler waits for the other ranks, so the lone run needs a process outside the group.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as outside:
        for _ in range(1 + ROUNDS):
            split, whole = (dist.all_reduce(turn(library, share, True), "max") for share in (1 / ranks, 1))
            if dist.get_rank() == 0:
                alone = outside.submit(turn, library, 1, False).result()
                rounds.append((images / alone, ranks * images / whole, ranks * alone / whole, alone / split))
            else:
                time.sleep(STEPS * whole)  # waiting in MPI's barrier would spin, and slow the lone run
            dist.barrier()
    if rounds:
        names = "one_rank_images_per_s", "two_ranks_images_per_s", "speedup", "speedup_on_one_split_batch"
        medians = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round warms up
        print(json.dumps(dict(zip(names, medians, strict=True))))


def measure(library: str, backend: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as logs:
        flags = "--nproc_per_node=2", f"--backend={backend}", f"--log_dir={logs}"
        command = [sys.executable, "-m", "amp", "launch", *flags, __file__, "--worker", library]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker)
    results = {name: measure(*contender) for name, contender in CONTENDERS.items()}
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print("images/s         1 rank  2 ranks  speed-up  on one split batch")
    for name, row in results.items():
        print("{:15} {:7.0f} {:8.0f} {:9.2f} {:19.2f}".format(name, *row.values()))


if __name__ == "__main__":
    main()

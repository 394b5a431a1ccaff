"""What `amp run --watch` adds to a healthy training step of a script, against `amp run` alone.

This file is also that script, with `torch.autocast` and PyTorch's scaler. Its two processes take turns, and
each figure is the median of the turns' ratios, over several such pairs of processes.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time

import torch
import workloads
from watch_cost import subject

_TURN = 0.3  # seconds, at the least
_WARM_UP = 5


def train(name: str) -> None:
    """For each number that is read, take that many steps, and print the seconds that one took."""
    model, loss_fn, batch, _ = subject("torch", name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE)
    scaler = torch.amp.GradScaler("cpu", init_scale=workloads.LOSS_SCALE)
    for steps in map(int, sys.stdin):
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = loss_fn(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert loss.isfinite()
        print((time.perf_counter() - start) / steps, flush=True)


def turn(process: subprocess.Popen[str], steps: int) -> float:
    assert process.stdin and process.stdout
    time.sleep(0.05)  # until the other's threads have stopped spinning
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def pairs_of(name: str, turns: int) -> list[tuple[float, float]]:
    """Return the seconds of a step without and with --watch, for each turn."""

    def started(*options: str) -> subprocess.Popen[str]:
        command = [sys.executable, "-m", "amp", "run", *options, __file__, "--train", name]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    with started() as plain, started("--watch") as watched:
        for each in (plain, watched):
            turn(each, _WARM_UP)
        steps, pairs = max(1, round(_TURN / min(turn(plain, 1), turn(watched, 1)))), []
        for count in range(turns):
            times = {
                each: turn(each, steps) for each in ((plain, watched) if count % 2 else (watched, plain))
            }
            pairs.append((times[plain], times[watched]))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*workloads.NAMES, *workloads.REAL_NAMES])
    parser.add_argument("--turns", type=int, default=10, help="for each pair of processes")
    parser.add_argument("--pairs", type=int, default=3, help="of processes")
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train)
    for name in options.names:
        pairs = [pair for _ in range(options.pairs) for pair in pairs_of(name, options.turns)]
        usual = statistics.median(alone for alone, _ in pairs)
        added = statistics.median(watched / alone for alone, watched in pairs) - 1
        print(
            f"{name:13}{1000 * usual:7.1f} ms a step; watched {added:+.1%} over {len(pairs)} turns",
            flush=True,
        )


if __name__ == "__main__":
    main()

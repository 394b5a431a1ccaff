"""What amp's added lines do to the speed of hand-written NumPy training steps, and to that of a tiny op.

python benchmarks/plain_numpy.py [mlp] [gpt] [cnn] [--rounds 9] [--threads 2]
"""

from __future__ import annotations

import argparse
import math
import statistics
from typing import Any

import workloads
from harness import Arena, Entry, cpu_name, use_threads

LOW = {"fp16": "float16", "bf16": "bfloat16"}
_CONTENDER = "contenders.with_numpy"
STEPS: dict[str, Entry] = {
    "numpy fp32": (_CONTENDER, {}),
    **{f"amp {short}": (_CONTENDER, {"dtype": dtype, "cast": True}) for short, dtype in LOW.items()},
}
SMALL_OPS: dict[str, Entry] = {
    "ndarray": (_CONTENDER, {}),
    "Array, outside a block": (_CONTENDER, {"wrapped": True}),
    "Array, in a block": (_CONTENDER, {"wrapped": True, "cast": True}),
}


def require_same_loss(first: dict[str, Any]) -> None:
    if not all(math.isclose(loss, first["numpy fp32"], rel_tol=0.01) for loss in first.values()):
        raise SystemExit(f"the contenders do not compute the same step; their first losses are {first}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "gpt"], metavar="workload")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(workloads.NAMES):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(workloads.NAMES)}")
    if arguments.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    use_threads(arguments.threads)
    print(f"{cpu_name()}, {arguments.threads} threads")

    arena, speeds = Arena(), {label: [] for label in STEPS}
    for name in arguments.workloads:
        for label, timing in arena.race(name, STEPS, arguments.rounds, require_same_loss).items():
            speeds[label].append(timing.speed)
            print(
                f"{name} {label:12}{timing.median_ms:8.1f} ms ±{timing.spread:.0%}, speed {timing.speed:.2f}"
            )
    for label in list(STEPS)[1:]:
        print(f"{label}: {statistics.geometric_mean(speeds[label]):.2f} times NumPy's speed (geometric mean)")
    for label, timing in arena.race("small op", SMALL_OPS, arguments.rounds).items():
        print(f"a + b of 8 floats, {label}: {1000 * timing.median_ms / workloads.SMALL_OPS:.2f} microseconds")


if __name__ == "__main__":
    main()

"""Training steps of Paddle's models under amp, against Paddle's own fp32.

python benchmarks/paddle_models.py [--threads N] [--rounds N] [--only TEXT]
"""

from __future__ import annotations

import argparse
import math
import os

from harness import Arena, cpu_name, use_threads

SETTINGS = {
    "Paddle's fp32": {"dtype": None},
    "fp16": {"dtype": "float16"},
    "bf16": {"dtype": "bfloat16"},
    "fp16 at O2": {"dtype": "float16", "level": "O2"},
}


def _same_losses(first: dict[str, float]) -> None:
    exact, *others = first.values()
    if not all(math.isclose(each, exact, rel_tol=0.05) for each in others):
        raise RuntimeError(f"the contenders do not compute the same step: their first losses are {first}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="Run the cases whose names hold this text.")
    arguments = parser.parse_args()
    use_threads(arguments.threads)
    from contenders.with_paddle import MODELS

    arena, entries = Arena(), {name: ("contenders.with_paddle", each) for name, each in SETTINGS.items()}
    print(f"{cpu_name()}, {arguments.threads} threads. Speed over Paddle's fp32, the median of the rounds.\n")
    print(f"| Step | {' | '.join(SETTINGS)} |\n|---|{'---|' * len(SETTINGS)}")
    for case in (name for name in MODELS if arguments.only in name):
        exact, *others = arena.race(case, entries, arguments.rounds, _same_losses).values()
        speeds = " | ".join(f"{each.speed:.2f}" for each in others)
        print(f"| {case} | {exact.median_ms:,.0f} ms | {speeds} |", flush=True)


if __name__ == "__main__":
    main()

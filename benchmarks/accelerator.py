"""All that needs a GPU, as one Markdown table: the tests, the probe, and steps against `torch.autocast`.

    python benchmarks/accelerator.py [--only tests probe eager captured compiled] [--output FOLDER]

The parts run one after another, so that nothing disturbs a timing. A failure makes it exit with 1.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import Arena

ROOT = Path(__file__).parents[1]
# The files that hold tests for an accelerator. The others would only take time to import.
TESTS = [
    "tests/accelerator",
    "tests/cli/test_hub_models.py",
    "tests/frontends/test_conformance_*.py",
    "tests/*/test_*_on_gpu.py",
    *(
        f"tests/frontends/torch/test_{x}.py"
        for x in ("native_products", "torch_training", "torch_recorded_dtypes")
    ),
]
ROUNDS = 7
Row = tuple[str, str]


def _python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )


def tests(output: Path, _: Arena) -> Iterator[Row]:
    paths = [str(path) for pattern in TESTS for path in sorted(ROOT.glob(pattern))]
    workers = str(min(8, os.cpu_count() or 1))
    run = _python("pytest", "-q", "--tb=short", "-n", workers, "--accelerator", "cuda", *paths)
    (output / "tests.txt").write_text(run.stdout + run.stderr, "utf-8")
    summary = (run.stdout.strip() or run.stderr).splitlines()[-1]
    yield "Tests", f"{'FAILED: ' * bool(run.returncode)}{summary.rpartition(' in ')[0] or summary}"


def probe(output: Path, _: Arena) -> Iterator[Row]:
    run = _python("amp", "probe", "cuda:0", "--json", "-o", str(output / "measured.toml"))
    if run.returncode:
        yield "Probe", f"FAILED: {run.stderr.strip().splitlines()[-1]}"
        return
    (output / "probe.json").write_text(run.stdout, "utf-8")
    found = json.loads(run.stdout)
    yield "Device", f"{found['device']['name']}, {found['device']['framework']}"
    changes = [
        f"{each['key']} {each['subject']}".strip() + f": {each['measured']}"
        for each in found["differences"]
        if each["is_adopted"]
    ]
    yield f"Probe of {len(found['ops'])} ops, against `{found['profile']}`", "; ".join(changes) or "No change"
    for op in ("linear", "conv2d", "attention"):
        speeds = (
            f"{each['speed']:.1f} in {dtype}" for dtype, each in found["ops"][op].items() if each["speed"]
        )
        yield f"`{op}`, speed over fp32's", ", ".join(speeds)


def _same_losses(first: dict[str, float]) -> None:
    if not math.isclose(*first.values(), rel_tol=0.02):
        raise RuntimeError(f"the contenders do not compute the same step: their first losses are {first}")


def _steps(arena: Arena, way: str) -> Iterator[Row]:
    from contenders.with_accelerator import MODELS, STEPS

    for case in MODELS:
        if way == "compiled" and "Llama" not in case:  # the others compile for minutes
            continue
        entries = {
            caster: ("contenders.with_accelerator", {"caster": caster, "way": way})
            for caster in ("torch", "amp")
        }
        timings = arena.race(case, entries, ROUNDS, _same_losses)
        ours, theirs = (timings[each].median_ms / STEPS for each in ("amp", "torch"))
        result = f"{timings['amp'].speed:.2f} of autocast's speed ({ours:.1f} ms against {theirs:.1f})"
        yield f"{case}, {way}", result


def compiled(_: Path, arena: Arena) -> Iterator[Row]:
    from amp.frontends.torch.compiled.dynamo import COMPILER

    if COMPILER.missing:
        yield "Compiled steps", f"Not run: {COMPILER.missing.message}"
    else:
        yield from _steps(arena, "compiled")


PARTS = {
    "probe": probe,
    "tests": tests,
    "eager": lambda _, arena: _steps(arena, "eager"),
    "captured": lambda _, arena: _steps(arena, "captured"),
    "compiled": compiled,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, help="A folder for the tests' log, and the probe's results.")
    arguments = parser.parse_args()
    import torch

    if not torch.cuda.device_count():
        sys.exit("this machine has no GPU; `pytest --accelerator mock` runs the tests on a mock of one")
    output = arguments.output or Path(tempfile.mkdtemp(prefix="amp-accelerator-"))
    output.mkdir(parents=True, exist_ok=True)
    start, arena, has_failed = time.perf_counter(), Arena(), False
    print("| What | Result |\n|---|---|")
    for name in arguments.only:
        for what, result in PARTS[name](output.resolve(), arena):
            print(f"| {what} | {result} |", flush=True)
            has_failed |= result.startswith("FAILED")
    print(f"\nIt took {time.perf_counter() - start:.0f} s. The details are in {output}.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()

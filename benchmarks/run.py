"""Speed of amp's kernels and training steps against NumPy, PyTorch and JAX, where they are installed.

python benchmarks/run.py [kernels] [steps] [profiles] [scaling] [--json FILE] [--chart FILE.svg]
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chart
import workloads
from harness import MOST_STOLEN, Arena, Entry, cpu_name, use_threads

from amp.policy import builtin_profiles

LOW = {"fp16": "float16", "bf16": "bfloat16"}
Race = tuple[str, str, dict[str, Entry]]  # a title, the case, and the contenders with the baseline first


def entry(library: str, **settings: Any) -> Entry:
    return f"contenders.with_{library}", settings


def kernels() -> Iterator[Race]:
    for power in (18, 25):
        for case, dtypes in (("narrow", LOW), ("widen", LOW), ("unscale", {"fp32": "float32"})):
            for short, dtype in dtypes.items():
                libraries = {
                    name: entry(name, dtype=dtype, shape=(2**power,)) for name in ("torch", "numpy", "amp")
                }
                yield f"{case} {short} 2^{power}", case, libraries
    for shape in [(512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (8, 4096, 4096)]:
        wide = {
            f"{name} fp32": entry(name, dtype="float32", shape=shape) for name in ("numpy", "torch", "amp")
        }
        low = {f"amp {short}": entry("amp", dtype=dtype, shape=shape) for short, dtype in LOW.items()}
        yield f"gemm {'x'.join(map(str, shape))}", "gemm", wide | low
    yield (
        f"{workloads.SMALL_OPS} small adds",
        "small op",
        {name: entry(name, dtype="float16") for name in ("torch", "amp")},
    )


def steps() -> Iterator[Race]:
    entries = {f"{name} fp32": entry(name) for name in ("torch", "numpy", "jax", "amp")}
    entries["amp fp32 scaled"] = entry("amp", scaling=True)
    entries |= {
        f"{name} {short}": entry(name, dtype=dtype)
        for name in ("amp", "torch")
        for short, dtype in LOW.items()
    }
    entries["jax bf16"] = entry("jax", dtype="bfloat16")
    return ((name, name, entries) for name in workloads.NAMES)


def profiles() -> Iterator[Race]:
    for short, dtype in LOW.items():
        devices = [profile.name for profile in builtin_profiles() if dtype in profile.dtypes]
        entries = {f"amp {device}": entry("amp", dtype=dtype, device=device) for device in devices}
        yield from ((f"{name} {short}", name, entries) for name in workloads.NAMES)


def scaling() -> Iterator[Race]:
    for short, dtype in LOW.items():
        entries = {f"amp batch x{scale}": entry("amp", dtype=dtype, scale=scale) for scale in (1, 10)}
        yield from ((f"{name} {short}", name, entries) for name in workloads.NAMES)


def require_same_loss(losses: dict[str, float]) -> None:
    baseline = next(iter(losses.values()))
    for label, loss in losses.items():
        if not abs(loss / baseline - 1) <= (1e-4 if "fp32" in label else 2e-3):
            raise SystemExit(f"the contenders disagree on the loss from the same weights: {losses}")


def main() -> None:
    sections = {each.__name__: each for each in (kernels, steps, profiles, scaling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(sections), help="which to run; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    parser.add_argument(
        "--skip", action="append", default=[], help='a contender to leave out, such as "torch fp16"'
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--chart", type=Path, help="draw the steps as an SVG file")
    options = parser.parse_args()
    if set(options.sections) - set(sections) or options.rounds < 2 or options.threads < 1:
        parser.error(f"the sections are {', '.join(sections)}, and it takes 2 rounds and 1 thread at least")
    use_threads(options.threads)
    installed = [name for name in ("amp", "numpy", "numba", "torch", "jax") if importlib.util.find_spec(name)]
    versions = {name: importlib.metadata.version(name) for name in installed[1:]}
    report: dict[str, Any] = {"cpu": cpu_name(), "threads": options.threads, "versions": versions}
    print(f"{report['cpu']}, {options.threads} threads, {versions}")

    for section in options.sections:
        arena, report[section] = Arena(), {}
        for title, case, entries in sections[section]():
            present = {
                label: each
                for label, each in entries.items()
                if label.split()[0] in installed and label not in options.skip
            }
            check = require_same_loss if section in ("steps", "profiles") else lambda _: None
            timings = arena.race(case, present, options.rounds, check)
            report[section][title] = {label: each._asdict() for label, each in timings.items()}
            print(f"\n{section}: {title}")
            for label, (ms, spread, speed, _, stolen) in timings.items():
                caveat = f"  ({stolen:.0%} stolen by the host)" * (stolen > MOST_STOLEN)
                print(
                    f"  {label:18}{ms:11.3f} ms  ±{spread / 2:5.1%}  speed {speed:6.3f}{caveat}", flush=True
                )
    for label in ("amp fp16", "amp bf16") if "steps" in report else ():
        speeds = [race[label]["speed"] for race in report["steps"].values() if label in race]
        print(f"{label}: geometric mean speed {statistics.geometric_mean(speeds or [1]):.2f}")
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))
    if options.chart and "steps" in report:
        options.chart.write_text(chart.draw(report["steps"]))


if __name__ == "__main__":
    main()

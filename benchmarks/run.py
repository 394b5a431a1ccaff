"""Speed of amp's kernels and training steps against NumPy, PyTorch and JAX, where they are installed.

python benchmarks/run.py [models] [compiled] [serving] [host] [products] [kernels] [steps] [profiles]
                         [scaling] [--json FILE] [--chart FILE.svg]
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import re
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import chart
import workloads
from harness import MOST_STOLEN, Arena, Entry, cpu_name, use_threads

from amp.policy.profile_files import builtin_profiles

LOW = {"fp16": "float16", "bf16": "bfloat16"}
# How far a 16-bit loss may be from fp32's. Fifty untrained layers of batch norm magnify rounding.
_ROUNDING = {"resnet": 2e-2}
Race = tuple[str, str, dict[str, Entry]]  # a title, the case, and the contenders with the baseline first


def entry(library: str, **settings: Any) -> Entry:
    return f"contenders.with_{library}", settings


def models() -> Iterator[Race]:
    entries = {"torch fp32": entry("torch")}
    entries |= {
        f"torch+amp {short}": entry("torch", dtype=dtype, caster="amp") for short, dtype in LOW.items()
    }
    entries["torch bf16"] = entry("torch", dtype="bfloat16")
    entries["torch compiled fp32"] = entry("torch", compiled=True)
    return (
        (name, name, entries) for name in workloads.REAL_NAMES if importlib.util.find_spec("transformers")
    )


def compiled() -> Iterator[Race]:
    entries = {"torch compiled bf16": entry("torch", dtype="bfloat16", compiled=True)}
    entries["torch+amp compiled bf16"] = entry("torch", dtype="bfloat16", caster="amp", compiled=True)
    entries["torch+amp bf16"] = entry("torch", dtype="bfloat16", caster="amp")
    return (
        (name, name, entries) for name in workloads.REAL_NAMES if importlib.util.find_spec("transformers")
    )


def serving() -> Iterator[Race]:
    entries = {"torch fp32": entry("serving")}
    entries |= {
        f"torch+amp {short} weights": entry("serving", dtype=dtype, caster="amp", stored=True)
        for short, dtype in LOW.items()
    }
    entries["torch bf16 weights"] = entry("serving", dtype="bfloat16", stored=True)
    entries["torch+amp bf16"] = entry("serving", dtype="bfloat16", caster="amp")
    entries["torch bf16"] = entry("serving", dtype="bfloat16", caster="torch")
    return ((name, name, entries) for name in workloads.SERVED if importlib.util.find_spec("transformers"))


def host() -> Iterator[Race]:
    entries = {
        label: entry("serving", dtype="bfloat16", caster=caster)
        for label, caster in (("torch bf16", "torch"), ("torch+amp bf16", "amp"))
    }
    if importlib.util.find_spec("transformers"):
        yield "tiny llama", "tiny llama", entries


def products() -> Iterator[Race]:
    """The three products of a linear layer, and a square one. Speeds are shares of the fp32 peak."""
    contenders = {
        "amp peak fp32": ("peak", "float32"),
        "amp peak bf16": ("peak", "bfloat16"),
        "torch mkl fp32": ("mkl", "float32"),
        "numpy openblas fp32": ("openblas", "float32"),
        "torch onednn fp32": ("onednn", "float32"),
        "torch onednn bf16": ("onednn", "bfloat16"),
        "amp fp32": ("amp", "float32"),
        **{f"amp {short}": ("amp", dtype) for short, dtype in LOW.items()},
    }
    cases = ("NT", 512, 768, 3072), ("NN", 512, 3072, 768), ("TN", 3072, 512, 768), ("NN", 2048, 2048, 2048)
    for layouts, *shape in cases:
        entries = {
            label: ("contenders.with_products", {"library": library, "dtype": dtype, "shape": shape})
            for label, (library, dtype) in contenders.items()
        }
        yield f"{layouts} {'x'.join(map(str, shape))}", layouts, entries


def kernels() -> Iterator[Race]:
    for power in (18, 25):
        for case, dtypes in (("narrow", LOW), ("widen", LOW), ("unscale", {"fp32": "float32"})):
            for short, dtype in dtypes.items():
                libraries = {
                    name: entry(name, dtype=dtype, shape=(2**power,)) for name in ("torch", "numpy", "amp")
                }
                yield f"{case} {short} 2^{power}", case, libraries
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
    entries |= {
        f"torch+amp {short}": entry("torch", dtype=dtype, caster="amp") for short, dtype in LOW.items()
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


def require_same_loss(case: str, losses: dict[str, float]) -> None:
    baseline = next(iter(losses.values()))
    for label, loss in losses.items():
        if "dropout" in case and "compiled" in label:  # Inductor draws masks of its own
            continue
        if not abs(loss / baseline - 1) <= (1e-4 if "fp32" in label else _ROUNDING.get(case, 2e-3)):
            raise SystemExit(f"the contenders disagree on the loss from the same weights: {losses}")


def print_means(section: str, races: dict[str, Any]) -> None:
    """The two forms of `bert` count as one workload."""
    for label in next(iter(races.values()), ()):
        by_workload: dict[str, list[float]] = {}
        for title, race in races.items():
            by_workload.setdefault(title.split()[0], []).append(race[label]["speed"])
        mean = statistics.geometric_mean(map(statistics.geometric_mean, by_workload.values()))
        print(f"{section}, {label}: geometric mean speed {mean:.2f}")


def main() -> None:
    every = models, compiled, serving, host, products, kernels, steps, profiles, scaling
    sections = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", default=list(sections), help="which to run; all by default")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    parser.add_argument(
        "--skip", action="append", default=[], help='a contender to leave out, such as "torch fp16"'
    )
    parser.add_argument("--only", default="", help="run only the cases whose title has this text")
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
            if options.only not in title:
                continue
            present = {
                label: each
                for label, each in entries.items()
                if re.split("[ +]", label)[0] in installed and label not in options.skip
            }
            check = (
                partial(require_same_loss, case)
                if section in ("models", "compiled", "steps", "profiles")
                else lambda _: None
            )
            timings = arena.race(case, present, options.rounds, check)
            report[section][title] = {label: each._asdict() for label, each in timings.items()}
            print(f"\n{section}: {title}")
            for label, (ms, spread, speed, _, stolen) in timings.items():
                caveat = f"  ({stolen:.0%} stolen by the host)" if stolen > MOST_STOLEN else ""
                print(
                    f"  {label:24}{ms:11.3f} ms  ±{spread / 2:5.1%}  speed {speed:6.3f}{caveat}", flush=True
                )
    for section in report.keys() & {"models", "compiled", "steps"}:
        print_means(section, report[section])
    if options.json:
        options.json.write_text(json.dumps(report, indent=2))
    if options.chart and "steps" in report:
        options.chart.write_text(chart.draw(report["steps"]))


if __name__ == "__main__":
    main()

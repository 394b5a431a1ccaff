"""What `amp.diagnose` costs for one batch, in fp32 steps and in their peak memory.

A step here is forward and backward, with no optimizer. Each memory figure is the growth of the peak resident
size of a fresh process, from before the model was built, so it counts the weights. It needs Linux.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import workloads

import amp

REPEATS = 5
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pretrained(dtype: str, tokens: int, scale: float) -> dict[str, Callable[[], Any]]:
    """With every default, on rows of 128 tokens of the licence."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    text = (Path(__file__).parents[1] / "LICENSE").read_text("utf-8")
    ids = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(" ".join(text.split())).input_ids
    batch = torch.tensor(ids[: tokens if scale else 8]).reshape(-1, min(128, tokens) if scale else 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)

    def loss_fn(model: Any, batch: Any) -> Any:
        return model(batch, labels=batch).loss

    def step() -> None:
        loss_fn(model, batch).backward()
        model.zero_grad()

    policy = amp.Policy("gpu", dtype)
    return {"step": step, "diagnose": lambda: amp.diagnose(model, loss_fn, [batch], policy=policy)}


def contenders(frontend: str, name: str, scale: float = 1) -> dict[str, Callable[[], Any]]:
    if name not in workloads.NAMES:
        dtype, tokens = name.split()
        return pretrained(dtype, int(tokens), scale)
    batch: Any = workloads.batch(name, scale)
    if frontend == "torch":
        import torch
        import torch.nn.functional as F
        from torch_models import MODELS

        batch = tuple(map(torch.from_numpy, batch))
    else:
        from amp_models import MODELS

        import amp.nn.functional as F
    model = MODELS[name]()

    def loss_fn(model: Any, batch: Any) -> Any:
        return F.cross_entropy(model(batch[0]), batch[1])

    def step() -> None:
        loss_fn(model, batch).backward()
        model.zero_grad()

    return {"step": step, "diagnose": lambda: amp.diagnose(model, loss_fn, [batch])}


def seconds(frontend: str, name: str) -> dict[str, float]:
    """The median of a few interleaved runs, after one that compiles."""
    runs = contenders(frontend, name)
    times: dict[str, list[float]] = {key: [] for key in runs}
    for _ in range(REPEATS + 1):
        for key, run in runs.items():
            start = time.perf_counter()
            run()
            times[key].append(time.perf_counter() - start)
    return {key: statistics.median(each[1:]) for key, each in times.items()}


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _print_peak(frontend: str, name: str, contender: str) -> None:
    import ctypes
    import gc

    from amp.kernels.memory import POOL

    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: what is freed then leaves the resident size at once
    for run in contenders(frontend, name, 0).values():  # loads every library and kernel
        run()
    del run
    gc.collect()
    POOL.release()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    contenders(frontend, name)[contender]()
    print(_status("VmHWM") - before)


def megabytes(frontend: str, name: str, contender: str) -> float:
    command = [sys.executable, __file__, "--peak-of", frontend, name, contender]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--no-memory", action="store_true", help="measure only time")
    parser.add_argument(
        "--pretrained", type=int, metavar="TOKENS", help=f"measure {PRETRAINED}, on up to 128 or a multiple"
    )
    parser.add_argument("--peak-of", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peak_of:
        return _print_peak(*arguments.peak_of)
    rows = []
    frontends = ("numpy", "torch") if importlib.util.find_spec("torch") else ("numpy",)
    names = [f"{dtype} {arguments.pretrained}" for dtype in ("float16", "bfloat16")]
    for frontend in ("torch",) if arguments.pretrained else frontends:
        for name in names if arguments.pretrained else workloads.NAMES:
            times = seconds(frontend, name)
            row: dict[str, Any] = {"frontend": frontend, "workload": name}
            row |= {f"{key}_ms": 1000 * value for key, value in times.items()}
            row["time_ratio"] = times["diagnose"] / times["step"]
            line = f"{frontend:6}{name}: {row['time_ratio']:.2f} fp32 steps of {row['step_ms']:.0f} ms"
            if sys.platform == "linux" and not arguments.no_memory:
                row |= {f"{key}_mb": megabytes(frontend, name, key) for key in times}
                row["memory_ratio"] = row["diagnose_mb"] / row["step_mb"]
                line += f", {row['memory_ratio']:.2f} times their peak of {row['step_mb']:.0f} MB"
            rows.append(row)
            if not arguments.json:
                print(line, flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()

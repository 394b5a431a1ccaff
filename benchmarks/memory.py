"""Activation memory of amp against PyTorch's fp32, by count and by the process's resident size (Linux).

python benchmarks/memory.py [--json]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import workloads

DEEP_GPT, RESNET = "gpt, 12 blocks", "ResNet50_vd"


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _real_bytes(forward: Callable[[], Any], release: Callable[[], None]) -> dict[str, int]:
    """Above the size at rest, which includes the gradients: after forward, and at the peak of a step."""
    forward().backward()
    release()
    rest = _resident("VmRSS")
    loss = forward()
    release()
    kept = _resident("VmRSS") - rest
    loss.backward()
    del loss
    release()
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):  # the second step runs on the buffers that the first left in the pool
        forward().backward()
    return {"resident_after_forward": kept, "resident_peak": _resident("VmHWM") - rest}


def _batch(name: str) -> tuple[Any, Any]:
    if name == RESNET:
        return np.random.default_rng(0).standard_normal((10, 3, 224, 224), np.float32), np.arange(10)
    return workloads.batch(name.partition(",")[0])


def _build(models: Any, name: str) -> Any:
    return models.GPT(blocks=12) if name == DEEP_GPT else models.MODELS[name]()


def _resnet() -> Any:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "classification"))
    from resnet import MODELS

    return MODELS[RESNET](102)


def with_torch(name: str) -> dict[str, Any]:
    import torch
    import torch_models

    model, (x, y), storages = _build(torch_models, name), map(torch.from_numpy, _batch(name)), {}

    def forward() -> Any:
        return torch.nn.functional.cross_entropy(model(x), y)

    def note(tensor: Any) -> Any:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    own = {each.untyped_storage().data_ptr() for each in (x, *model.parameters())}
    return {
        "saved": sum(size for key, size in storages.items() if key not in own),
        **_real_bytes(forward, lambda: None),
    }


def with_amp(name: str, level: str, recompute: bool = False, frees: bool = True) -> dict[str, Any]:
    import amp_models

    import amp
    from amp.memory.measuring import measure

    model, batch = _resnet() if name == RESNET else _build(amp_models, name), _batch(name)
    amp.decorate(model, level=level)

    @amp.auto_cast(device="gpu", level=level)
    def loss_of(model: Any, batch: Any) -> Any:
        return amp.nn.functional.cross_entropy(model(batch[0]), batch[1])

    everything: list[amp.Event] = []
    result: dict[str, Any] = {}
    if recompute:
        twin = _resnet() if name == RESNET else _build(amp_models, name)
        amp.memory_optimize(model, loss_of, batch)
        turns = [
            [_seconds(loss_of, each, batch) for each in (model, twin)]
            for _ in range(3 if name == RESNET else 9)
        ]
        result["time_over_plain"] = statistics.median(ours / plain for ours, plain in turns)
    result["saved"] = measure(model, loss_of, batch).activations

    def forward() -> Any:
        everything.clear()
        return loss_of(model, batch)

    def release() -> None:
        everything.clear()
        amp.memory.release_buffers()

    with nullcontext() if frees else amp.observe(everything.append):
        return {**result, **_real_bytes(forward, release)}


def _seconds(loss_of: Callable[..., Any], model: Any, batch: Any) -> float:
    """Forward and backward alone: an optimizer step would only bring the ratio nearer to 1."""
    start = time.perf_counter()
    model.zero_grad()
    loss_of(model, batch).backward()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what PyTorch frees leaves the resident size
    report: dict[str, Any] = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for name in ("cnn", "gpt", DEEP_GPT, RESNET):
            runs: dict[str, Any] = {} if name == RESNET else {"torch fp32": (with_torch, (name,))}
            runs |= {
                f"amp {label}": (with_amp, (name, level))
                for label, level in (("fp32", "O0"), ("O1", "O1"), ("O2", "O2"))
            }
            runs["amp O1 freeing nothing"] = with_amp, (name, "O1", False, False)
            runs["amp O1 recomputing"] = with_amp, (name, "O1", True)
            report[name] = {label: processes.apply(*run) for label, run in runs.items()}
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, runs in report.items():
        print(
            f"\n{name:24}{'saved':>18}{'resident, forward':>18}{'resident, peak':>18}  (MB, "
            "and share of the first row)"
        )
        baseline = next(iter(runs.values()))
        for label, run in runs.items():
            keys = "saved", "resident_after_forward", "resident_peak"
            cells = "".join(f"{run[key] / 1e6:10.1f} {run[key] / baseline[key]:7.1%}" for key in keys)
            print(
                f"{label:24}{cells}"
                + (f"  {run['time_over_plain']:.2f}x the time" if "time_over_plain" in run else "")
            )


if __name__ == "__main__":
    main()

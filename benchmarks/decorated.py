"""A training step of decorated models at O2, against another checkout of amp: time, peak memory, saved bytes.

git worktree add ../released COMMIT && python benchmarks/decorated.py ../released [--rounds N]
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
import workloads

NAMES = ("llama", "resnet", "vit")
MEMORY_RUNS = 3


def _build(name: str, checkout: str, dtype: str) -> tuple[Any, Callable[[], Any], Callable[[], float]]:
    """The model, what gives its loss, and a step."""
    sys.path.insert(0, checkout)
    import real_models
    import torch

    import amp

    assert Path(amp.__file__).is_relative_to(checkout)
    model, batch = real_models.build(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE, fused=True)
    amp.decorate(model, optimizer, level="O2", dtype=dtype)
    scaler = amp.GradScaler(init_scale=workloads.LOSS_SCALE)

    @amp.auto_cast(level="O2", dtype=dtype, device="cpu")
    def loss_of() -> Any:
        return model(**batch).loss

    def step() -> float:
        scaler.scale(loss := loss_of()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.skipped:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
        return float(loss.item())

    return model, loss_of, step


def prepare(case: str, checkout: str, dtype: str) -> Callable[[], float]:
    return _build(case, checkout, dtype)[2]


def measure_memory(name: str, checkout: str, dtype: str) -> tuple[int, int]:
    """The peak resident size over three steps (Linux), and the bytes on the tape beside the parameters."""
    import torch

    model, loss_of, step = _build(name, checkout, dtype)
    for _ in range(3):
        step()
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of()
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    return peak, sum(storage.nbytes() for address, storage in saved.items() if address not in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    checkouts = {"other": str(options.other.resolve()), "this": str(Path(__file__).resolve().parents[1])}
    harness.use_threads(2)
    print(harness.cpu_name())
    entries = {
        label: ("decorated", {"checkout": path, "dtype": options.dtype}) for label, path in checkouts.items()
    }
    arena = harness.Arena()
    for name in NAMES:
        other, this = arena.race(name, entries, options.rounds).values()
        print(
            f"{name}: speed {this.speed:.2f}, {this.median_ms:.0f} / {other.median_ms:.0f} ms, "
            f"first loss {this.first_result:.5f} / {other.first_result:.5f} (this / other)"
        )
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for name in NAMES:
            for label, path in checkouts.items():
                runs = [
                    processes.apply(measure_memory, (name, path, options.dtype)) for _ in range(MEMORY_RUNS)
                ]
                peak, saved = (statistics.median(each) / 1e6 for each in zip(*runs, strict=True))
                print(f"{name}, {label}: peak {peak:.0f} MB, saved for backward {saved:.3f} MB")


if __name__ == "__main__":
    main()

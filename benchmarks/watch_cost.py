"""What `amp.watch(cure=True)` adds to a healthy training step, against the same step inside `auto_cast`.

The two take turns on one model, and each figure is the median of the pairs' ratios. A watcher's own work is
also timed alone, around a loss function that does nothing, since it is smaller than a step's noise.
"""

from __future__ import annotations

import argparse
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import workloads

import amp
from amp.tuning.watcher import watch


def subject(frontend: str, name: str) -> tuple[Any, Callable[[Any, Any], Any], Any, Any]:
    """The model, its loss function, a batch and the optimizers' package."""
    if frontend == "numpy":
        from amp_models import MODELS

        cross_entropy, batch, optim = amp.nn.functional.cross_entropy, workloads.batch(name), amp.optim
    else:
        import real_models
        import torch
        from torch_models import MODELS

        if name in workloads.REAL_NAMES:
            model, keywords = real_models.build(name)
            return model, lambda model, batch: model(**batch).loss, keywords, torch.optim
        cross_entropy, optim = torch.nn.functional.cross_entropy, torch.optim
        batch = tuple(map(torch.from_numpy, workloads.batch(name)))
    return MODELS[name](), lambda model, batch: cross_entropy(model(batch[0]), batch[1]), batch, optim


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def measure(frontend: str, name: str, budget: float) -> str:
    model, loss_fn, batch, optim = subject(frontend, name)
    optimizer = optim.AdamW(model.parameters(), lr=workloads.LEARNING_RATE)
    scaler, policy = amp.GradScaler(init_loss_scaling=workloads.LOSS_SCALE), amp.Policy("gpu")
    watcher = watch(model, loss_fn, policy=policy, cure=True)

    def plain(batch: Any) -> Any:
        with amp.auto_cast(policy=policy):
            return loss_fn(model, batch)

    def step(forward: Callable[[Any], Any]) -> None:
        scaler.scale(forward(batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(plain)
    step(watcher)
    pairs, end = [], time.perf_counter() + budget
    while time.perf_counter() < end or len(pairs) < 40:
        order = (plain, watcher) if len(pairs) % 2 else (watcher, plain)
        times = {forward: seconds(step, forward) for forward in order}
        pairs.append((times[plain], times[watcher]))
    assert not watcher.reports
    loss = plain(batch).detach()
    idle = watch(model, lambda model, batch: loss + 0, policy=policy, cure=True)
    idle(batch)  # which loads a kernel
    own = statistics.mean(seconds(idle, batch) for _ in range(256))
    usual = statistics.median(pair[0] for pair in pairs)
    added = statistics.median(watched / alone for alone, watched in pairs) - 1
    return (
        f"{frontend:6}{name:13}{1000 * usual:7.1f} ms a step; watched {added:+.1%} over {len(pairs)} pairs; "
        f"the watcher alone {1000 * own:.2f} ms, or {own / usual:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="to spend on each workload")
    budget = parser.parse_args().seconds
    cases = [("numpy", name) for name in workloads.NAMES]
    if importlib.util.find_spec("transformers"):
        cases += [("torch", name) for name in (*workloads.NAMES, "llama", "resnet")]
    for frontend, name in cases:
        print(measure(frontend, name, budget), flush=True)


if __name__ == "__main__":
    main()

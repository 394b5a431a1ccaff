"""The PyTorch front end against PyTorch's fp32 and its CPU autocast: step time, saved bytes, cost per op.

python benchmarks/torch_frontend.py [--json] [--skip-autocast]
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch_models import MODELS
from workloads import batch

import amp

Context = Callable[[], AbstractContextManager[Any]]
DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
ROUNDS = 15


class Run:
    """One step is forward, cross-entropy, backward, unscale and fused AdamW."""

    def __init__(self, name: str, context: Context, scaler: Any) -> None:
        torch.manual_seed(0)
        self.model = MODELS[name]()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.x, self.y = map(torch.from_numpy, batch(name))
        self.context, self.scaler = context, scaler

    def loss(self) -> torch.Tensor:
        with self.context():
            return F.cross_entropy(self.model(self.x), self.y)

    def step_ms(self) -> float:
        start = time.perf_counter()
        self.scaler.scale(self.loss()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return (time.perf_counter() - start) * 1e3

    def saved_bytes(self) -> int:
        """Of the distinct buffers on the tape, leaving out the parameters, which exist anyway."""
        storages = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self.loss()
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def measure_workload(name: str, time_autocast: bool) -> list[dict[str, Any]]:
    runs = {"fp32": Run(name, nullcontext, torch.amp.GradScaler("cpu", enabled=False))}
    for dtype in DTYPES:
        runs[dtype] = Run(name, partial(amp.auto_cast, dtype=dtype), amp.GradScaler(init_scale=1024.0))
    # Interleaved, so that drift in the machine's speed reaches all alike. The first rounds warm up.
    rounds = [{key: run.step_ms() for key, run in runs.items()} for _ in range(ROUNDS + 3)][3:]
    ms = {key: statistics.median(each[key] for each in rounds) for key in runs}
    rows = []
    for dtype, native in DTYPES.items():
        peer = Run(name, partial(torch.autocast, "cpu", native), torch.amp.GradScaler("cpu", 1024.0))
        peer_bytes = peer.saved_bytes()
        peer_ms = min(peer.step_ms() for _ in range(2)) if time_autocast else None
        rows.append(
            {
                "workload": name,
                "dtype": dtype,
                "amp_ms": ms[dtype],
                "fp32_ms": ms["fp32"],
                "autocast_ms": peer_ms,
                "time_over_fp32": ms[dtype] / ms["fp32"],
                "speedup_over_autocast": peer_ms and peer_ms / ms[dtype],
                "saved_bytes": runs[dtype].saved_bytes(),
                "autocast_saved_bytes": peer_bytes,
                "skipped_steps": runs[dtype].scaler.skipped_steps,
            }
        )
    return rows


class Forwarding(TorchFunctionMode):
    """Does nothing, so its cost is the part of ours that PyTorch charges any function mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def measure_overheads(context: Context = amp.auto_cast) -> dict[str, float]:
    """Microseconds added to one forward op on tiny tensors that record gradients."""
    x, weight, bias = (torch.ones(shape, requires_grad=True) for shape in ((4, 4), (4, 4), (4,)))
    half = x.detach().half().requires_grad_()
    heads = half.detach().reshape(1, 1, 4, 4).requires_grad_()
    wide_heads, image, kernel = (torch.ones(1, 1, size, size, requires_grad=True) for size in (4, 4, 3))
    mask, tokens, mean, variance = (
        torch.eye(4, dtype=torch.bool),
        torch.arange(4),
        torch.zeros(4),
        torch.ones(4),
    )
    attend = F.scaled_dot_product_attention
    cases = {  # under auto_cast, and what plain PyTorch runs for the same dtypes (fp32 for an emulated op)
        "passed through (relu)": (lambda: torch.relu(x),) * 2,
        "passed through (add)": (lambda: x + x,) * 2,
        "passed through (cat)": (lambda: torch.cat([half, half], dim=1),) * 2,
        "passed through (slice)": (lambda: half[:, 1:],) * 2,
        "passed through (masked_fill)": (lambda: half.masked_fill(mask, -1e4),) * 2,
        "passed through (embedding)": (lambda: F.embedding(tokens, weight),) * 2,
        "passed through (layer_norm)": (lambda: F.layer_norm(x, (4,), bias, bias),) * 2,
        "passed through (batch_norm, eval)": (lambda: F.batch_norm(half, mean, variance, bias, bias),) * 2,
        "cast (exp)": (lambda: torch.exp(half), lambda: torch.exp(half.float())),
        "cast (stack)": (lambda: torch.stack([half, x]), lambda: torch.stack([half.float(), x])),
        "emulated (linear)": (lambda: F.linear(x, weight, bias),) * 2,
        "emulated (conv2d)": (lambda: F.conv2d(image, kernel),) * 2,
        "emulated (attention)": (lambda: attend(heads, heads, heads), lambda: attend(*[wide_heads] * 3)),
        "emulated (masked attention)": (
            lambda: attend(heads, heads, heads, attn_mask=mask),
            lambda: attend(*[wide_heads] * 3, attn_mask=mask),
        ),
        "emulated (layer_norm)": (
            lambda: F.layer_norm(half, (4,), bias, bias),
            lambda: F.layer_norm(x, (4,), bias, bias),
        ),
        "guarded (batch_norm, training)": (lambda: F.batch_norm(half, mean, variance, bias, bias, True),) * 2,
    }

    def microseconds(function: Callable[[], object]) -> float:
        return timeit.timeit(function, number=50) / 50 * 1e6

    added = {}
    for label, (ours, plain) in cases.items():
        inside, outside = [], []
        for _ in range(60):  # interleaved, and the best of each, as noise only ever adds
            with context():
                inside.append(microseconds(ours if context is amp.auto_cast else plain))
            outside.append(microseconds(plain))
        added[label] = min(inside) - min(outside)
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--skip-autocast", action="store_true", help="do not time PyTorch's slow CPU autocast"
    )
    options = parser.parse_args()
    rows = [row for name in MODELS for row in measure_workload(name, not options.skip_autocast)]
    added, floor = measure_overheads(), measure_overheads(Forwarding)
    if options.json:
        costs = {"added_us": added, "empty_mode_us": floor}
        print(json.dumps({"threads": torch.get_num_threads(), "steps": rows, **costs}, indent=2))
        return
    print("workload  dtype      amp ms  fp32 ms  / fp32  autocast / amp  saved MB  autocast's")
    for row in rows:
        speedup = f"{row['speedup_over_autocast']:.1f}" if row["autocast_ms"] else "-"
        print(
            f"{row['workload']:9} {row['dtype']:9} {row['amp_ms']:7.1f} {row['fp32_ms']:8.1f} "
            f"{row['time_over_fp32']:7.2f} {speedup:>15} {row['saved_bytes'] / 1e6:9.2f} "
            f"{row['autocast_saved_bytes'] / 1e6:11.2f}"
        )
    for label, cost in added.items():
        print(f"added per op, {label}: {cost:.1f} µs (an empty function mode: {floor[label]:.1f})")


if __name__ == "__main__":
    main()

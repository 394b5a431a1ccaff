"""The PyTorch front end against `torch.autocast`: bytes saved for backward, peak resident size, cost per op.

python benchmarks/torch_frontend.py [memory] [ops] [--json]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import re
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import workloads
from contenders.with_torch import forward_pass, prepare
from torch.overrides import TorchFunctionMode

import amp

Context = Callable[[], AbstractContextManager[Any]]


def saved_bytes(name: str, caster: str) -> int:
    """Of the distinct buffers on the tape, leaving out the parameters, which exist anyway."""
    (model, loss_of), storages = forward_pass(name, "bfloat16", caster), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_memory(name: str, caster: str) -> dict[str, int]:
    """In a fresh process, over two steps, since the optimizer's state exists only in the second (Linux)."""
    step = prepare(name, dtype="bfloat16", caster=caster)
    with amp.auto_cast(caster == "amp"):  # loads Numba and LLVM, once for the process
        before = _resident("VmRSS")
        F.linear(torch.ones(1), torch.ones(1, 1))
    libraries = _resident("VmRSS") - before
    step()
    step()
    return {"peak": _resident("VmHWM"), "libraries": libraries, "saved": saved_bytes(name, caster)}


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
    cases = {  # under auto_cast, and what plain PyTorch runs for the same dtypes (fp32 for a product)
        "passed through (relu)": (lambda: torch.relu(x),) * 2,
        "passed through (add)": (lambda: x + x,) * 2,
        "passed through (cat)": (lambda: torch.cat([half, half], dim=1),) * 2,
        "passed through (slice)": (lambda: half[:, 1:],) * 2,
        "passed through (masked_fill)": (lambda: half.masked_fill(mask, -1e4),) * 2,
        "passed through (embedding)": (lambda: F.embedding(tokens, weight),) * 2,
        "passed through (layer_norm)": (lambda: F.layer_norm(x, (4,), bias, bias),) * 2,
        "primitive (batch_norm, eval)": (lambda: F.batch_norm(half, mean, variance, bias, bias),) * 2,
        "cast (exp)": (lambda: torch.exp(half), lambda: torch.exp(half.float())),
        "cast (stack)": (lambda: torch.stack([half, x]), lambda: torch.stack([half.float(), x])),
        "primitive (linear)": (lambda: F.linear(x, weight, bias),) * 2,
        "primitive (conv2d)": (lambda: F.conv2d(image, kernel),) * 2,
        "primitive (attention)": (lambda: attend(heads, heads, heads), lambda: attend(*[wide_heads] * 3)),
        "primitive (masked attention)": (
            lambda: attend(heads, heads, heads, attn_mask=mask),
            lambda: attend(*[wide_heads] * 3, attn_mask=mask),
        ),
        "primitive (layer_norm)": (
            lambda: F.layer_norm(half, (4,), bias, bias),
            lambda: F.layer_norm(x, (4,), bias, bias),
        ),
        "primitive (batch_norm, training)": (lambda: F.batch_norm(half, mean, variance, bias, bias, True),)
        * 2,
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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "sections", nargs="*", default=["memory", "ops"], help="which to run; both by default"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options, report = parser.parse_args(), {}
    if set(options.sections) - {"memory", "ops"}:
        parser.error("the sections are memory and ops")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for name in (*workloads.REAL_NAMES, *workloads.NAMES) if "memory" in options.sections else ():
            processes.apply(measure_memory, (name, "amp"))  # fills the kernel cache
            report[name] = {
                caster: processes.apply(measure_memory, (name, caster)) for caster in ("amp", "torch")
            }
    added, floor = (
        measure_overheads(each) if "ops" in options.sections else {} for each in (amp.auto_cast, Forwarding)
    )
    if options.json:
        print(json.dumps({"memory": report, "added_us": added, "empty_mode_us": floor}, indent=2))
        return
    for name, runs in report.items():
        cells = (
            f"{key} {runs['amp'][key] / 1e6:.1f} / {runs['torch'][key] / 1e6:.1f}" for key in runs["amp"]
        )
        print(f"{name}, in MB under amp / autocast: {', '.join(cells)}")
    for label, cost in added.items():
        print(f"added per op, {label}: {cost:.1f} µs (an empty function mode: {floor[label]:.1f})")


if __name__ == "__main__":
    main()

"""Fine-tune distilbert/distilgpt2, untouched, on a CPU: under amp, in PyTorch's fp32 and under its autocast.

All three start from the same weights, and see the same batches and dropout masks. The text is Python's
language reference, which ships with the interpreter, unless --text names a file.

    python examples/finetune_gpt2.py
"""

from __future__ import annotations

import argparse
import statistics
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import amp

MODEL = "distilbert/distilgpt2"
ROWS = 2
LENGTH = 128
HELD_OUT = 8


def batches_of(text: str, count: int) -> torch.Tensor:
    """Return shuffled pieces of the text, none of them twice."""
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids, dtype=torch.int64
    )
    pieces = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    if len(pieces) < count * ROWS:
        raise SystemExit(
            f"the text has {len(tokens)} tokens, and this run needs {count * ROWS * LENGTH}; "
            "give a longer --text or fewer --steps"
        )
    order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))
    return pieces[order[: count * ROWS]].view(count, ROWS, LENGTH)


@torch.no_grad()
def held_out_loss(model: Any, batches: torch.Tensor) -> float:
    """Return the held-out loss. It always runs in fp32, so that it measures the weights alone."""
    model.eval()
    return statistics.fmean(model(batch, labels=batch).loss.item() for batch in batches)


def fine_tune(
    model: Any, batches: torch.Tensor, context: AbstractContextManager[Any], scaler: Any, limit: float
) -> list[float]:
    """Train, and return each step's seconds. It stops early once they add up to `limit`."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    seconds: list[float] = []
    torch.manual_seed(0)
    model.train()
    for batch in batches:
        start = time.perf_counter()
        with context:
            loss = model(batch, labels=batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        if sum(seconds) > limit:
            break
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument(
        "--limit",
        type=float,
        default=120,
        help="seconds after which a run stops early (default: 120); "
        "autocast is very slow without 16-bit instructions",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = (
            options.text.read_text("utf-8-sig") if options.text else "\n".join(dict.fromkeys(topics.values()))
        )
    except (OSError, UnicodeError) as error:
        parser.error(f"--text must be a UTF-8 file: {error}")
    held_out, training = batches_of(text, HELD_OUT + options.steps).split([HELD_OUT, options.steps])
    scales = options.dtype == "float16"  # bf16 has fp32's range
    contenders = {
        f"amp {options.dtype}": (amp.auto_cast(dtype=options.dtype), amp.GradScaler(scales, 1024.0)),
        "PyTorch float32": (nullcontext(), torch.amp.GradScaler("cpu", enabled=False)),
        "PyTorch autocast": (
            torch.autocast("cpu", getattr(torch, options.dtype)),
            torch.amp.GradScaler("cpu", 1024.0, enabled=scales),
        ),
    }
    print(f"held-out loss before: {held_out_loss(AutoModelForCausalLM.from_pretrained(MODEL), held_out):.4f}")
    for name, (context, scaler) in contenders.items():
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        seconds = fine_tune(model, training, context, scaler, options.limit)
        median = statistics.median(seconds[1:] or seconds)
        loss = held_out_loss(model, held_out)
        print(
            f"{name:17} first step {seconds[0]:5.1f} s, median {median:6.2f} s, "
            f"held-out loss {loss:.4f} after {len(seconds)} of {options.steps} steps",
            flush=True,
        )


if __name__ == "__main__":
    main()

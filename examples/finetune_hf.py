"""Fine-tune google/flan-t5-small in fp16, which gives a NaN loss under torch.autocast.

Its encoder's `wo` layers produce values above 65,504. One list entry keeps them in fp32, with the model
untouched. On a CPU, --device previews what that device would do; with a CUDA GPU the model runs there.

    python examples/finetune_hf.py --device npu --steps 20
"""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import amp

MODEL = "google/flan-t5-small"
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("translate English to French: A cup of coffee, please.", "Une tasse de café, s'il vous plaît."),
    ("summarize: The council met on Tuesday and voted to build a library.", "A library was approved."),
    ("Answer the question: What is the capital of France?", "Paris"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="gpu", help="a device profile (default: gpu)")
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    mixed = amp.auto_cast(device=options.device, custom_black_list={"linear@encoder.block.*.wo"})

    torch.manual_seed(0)
    place = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model: Any = AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(place)
    batches = [tokenizer(text, text_target=target, return_tensors="pt").to(place) for text, target in PAIRS]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = amp.GradScaler(init_scale=1024.0)

    def mean_loss() -> float:
        model.eval()
        with torch.no_grad(), mixed:
            return sum(float(model(**batch).loss) for batch in batches) / len(batches)

    print(f"mean loss before: {mean_loss():.4f}")
    model.train()
    for step, batch in zip(range(1, options.steps + 1), itertools.cycle(batches)):
        with mixed:
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(
            f"step {step:3}  loss {loss.item():.4f}  scale {scaler.get_scale():g}"
            + "  skipped" * scaler.skipped
        )
    print(f"mean loss after: {mean_loss():.4f}")


if __name__ == "__main__":
    main()

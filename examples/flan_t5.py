"""google/flan-t5-small, whose loss is NaN in fp16. It needs PyTorch and transformers.

amp diagnose examples/flan_t5.py:evaluation --device gpu --device npu-910
amp tune examples/flan_t5.py:build --device gpu -o policy.toml
"""

from __future__ import annotations

from typing import Any

import torch
import transformers

NAME = "google/flan-t5-small"
PAIRS = [
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    (
        "translate English to French: I would like a cup of coffee, please.",
        "Je voudrais une tasse de café, s'il vous plaît.",
    ),
    (
        "summarize: The city council met on Tuesday and voted to build a new library near the river. "
        "Work will begin next spring and should take two years.",
        "The council approved a new library.",
    ),
    ("Answer the question: What is the capital of France?", "Paris"),
]


def loss_fn(model: Any, batch: Any) -> Any:
    return model(**batch).loss


def build() -> tuple[Any, Any, list[Any]]:
    """Return the model in train mode, with dropout, its loss function and four batches."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batches = [tokenizer(source, text_target=target, return_tensors="pt") for source, target in PAIRS]
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME).train(), loss_fn, batches


def evaluation() -> tuple[Any, Any, list[Any]]:
    """Return the same as `build`, but without dropout and with the first batch only."""
    model, _, batches = build()
    return model.eval(), loss_fn, batches[:1]

"""Hugging Face's models in inference, and one so small that only the host's work counts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from workloads import ENCODED, NEW_TOKENS, PROMPT

import amp


def _llama(layers: int, width: int, inner: int, heads: int, key_heads: int, tokens: int) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=tokens,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
    )
    return transformers.LlamaForCausalLM(config)


def _model(case: str) -> Any:
    if case == "tiny llama":
        return _llama(8, 32, 64, 4, 2, 128)
    if case == "wide llama":
        return _llama(4, 2048, 8192, 32, 8, 8192).eval()
    if case == "smollm2":
        return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def _casting(caster: str | None, dtype: str, stored: bool) -> AbstractContextManager[Any]:
    if caster == "amp":
        return amp.auto_cast(dtype=dtype, level="O2" if stored else "O1")
    return torch.autocast("cpu", getattr(torch, dtype)) if caster else nullcontext()


def prepare(
    case: str, dtype: str = "float32", caster: str | None = None, stored: bool = False
) -> Callable[[], Any]:
    """`stored` keeps the weights in `dtype`, and `caster` is whose context casts: `"torch"` or `"amp"`."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = _model(case).to(getattr(torch, dtype) if stored else torch.float32)
    tokens = torch.randint(3, 128, {"tiny llama": (1, 4), **ENCODED}.get(case, (1, PROMPT)))
    casting = _casting(caster, dtype, stored)

    def train() -> None:
        with casting:
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        model.zero_grad()

    def encode() -> None:
        with torch.no_grad(), casting:
            model(input_ids=tokens)

    def generate() -> None:
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        with casting:
            model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)

    return train if case == "tiny llama" else encode if case in ENCODED else generate

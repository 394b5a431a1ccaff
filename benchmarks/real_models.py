"""Hugging Face's own models, untouched, with random weights and a seeded batch."""

from __future__ import annotations

from typing import Any

import torch
from workloads import REAL_NAMES

ROWS, LENGTH = 4, 128


def build(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The model in training mode, and the keywords that make it return its loss."""
    import transformers

    assert name in (*REAL_NAMES, "vit")
    torch.manual_seed(0)
    if name == "vit":
        sizes = {
            "hidden_size": 384,
            "intermediate_size": 1536,
            "num_hidden_layers": 4,
            "num_attention_heads": 6,
        }
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=10, **sizes))
        return model.train(), {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.randint(10, (4,))}
    if name == "resnet":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10))
        return model.train(), {"pixel_values": torch.randn(8, 3, 128, 128), "labels": torch.randint(10, (8,))}
    if name == "llama":
        config = transformers.LlamaConfig(
            vocab_size=4096,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=4,
            num_attention_heads=9,
            num_key_value_heads=3,
            use_cache=False,
        )
        tokens = torch.randint(config.vocab_size, (ROWS, LENGTH))
        return transformers.LlamaForCausalLM(config).train(), {"input_ids": tokens, "labels": tokens}
    batch = {"input_ids": torch.randint(1, 1000, (ROWS, LENGTH)), "labels": torch.randint(2, (ROWS,))}
    dropouts = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    if name == "bert dropout":
        batch["attention_mask"] = torch.arange(LENGTH) < torch.tensor([[128], [120], [96], [64]])
        dropouts = {}
    config = transformers.DistilBertConfig(vocab_size=1000, n_layers=3, **dropouts)
    return transformers.DistilBertForSequenceClassification(config).train(), batch

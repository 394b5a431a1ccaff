"""Training steps of Hugging Face's own models on a GPU, in fp16 with a scaler and fused AdamW."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

import amp

STEPS = 5  # between two waits for the device, as in a loop that logs now and then
_SCALE = 128.0  # low enough that no step is skipped


def _llama(width: int, rows: int, length: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    config = transformers.LlamaConfig(vocab_size=8192, num_hidden_layers=4, use_cache=False, **sizes)
    tokens = torch.randint(config.vocab_size, (rows, length))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def _bert() -> tuple[torch.nn.Module, dict[str, Any]]:
    batch = {"input_ids": torch.randint(8192, (64, 256)), "labels": torch.randint(2, (64,))}
    return transformers.BertForSequenceClassification(transformers.BertConfig()), batch


def _resnet() -> tuple[torch.nn.Module, dict[str, Any]]:
    batch = {"pixel_values": torch.randn(128, 3, 224, 224), "labels": torch.randint(10, (128,))}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=10)), batch


MODELS: dict[str, Callable[[], tuple[torch.nn.Module, dict[str, Any]]]] = {
    "Llama, 4 layers of 2,048, 8 × 1,024 tokens": lambda: _llama(2048, 8, 1024),
    "Llama, 4 layers of 256, 4 × 128 tokens": lambda: _llama(256, 4, 128),
    "BERT-base, 64 × 256 tokens": _bert,
    "ResNet-50, 128 images": _resnet,
}


def _captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Return a function that replays the whole step as a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay(_: object = step) -> torch.Tensor:  # which keeps the weights and the batch alive
        graph.replay()
        return loss.clone()

    return replay


def prepare(case: str, caster: str, way: str = "eager") -> Callable[[], float]:
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda"):
        model, batch = MODELS[case]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True, capturable=way == "captured")
    run = torch.compile(model) if way == "compiled" else model
    if caster == "amp":
        block, scaler = amp.auto_cast(), amp.GradScaler(init_scale=_SCALE)
    else:
        block = torch.autocast("cuda", torch.float16, cache_enabled=way != "captured")
        scaler = torch.amp.GradScaler("cuda", _SCALE)

    def one_step() -> torch.Tensor:
        with block:
            loss = run(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    step = _captured(one_step) if way == "captured" else one_step

    def steps() -> float:
        losses = [step() for _ in range(STEPS)]
        if scaler.get_scale() < _SCALE:
            raise RuntimeError("a skipped step does less work, so it must not be timed")
        return losses[0].item()

    return steps

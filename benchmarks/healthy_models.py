"""What `diagnose` finds in pretrained models that are known to work in 16 bits: the evidence for its rules.

Six run two small batches in training mode, under `gpu`. `noise` is how far one batch's fp32 gradient is from
the mean of the two, on the scale of the errors. Four text encoders run in inference. It downloads 3 GB of
models and takes a few minutes.
"""

from __future__ import annotations

import argparse
from typing import Any

import matplotlib.cbook
import numpy as np
import torch
import transformers
from PIL import Image

import amp
from amp.cli.hub.samples import BUILT_IN

MODELS = {
    "distilbert/distilgpt2": "CausalLM",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "facebook/dinov2-small": "ImageClassification",
    "microsoft/resnet-50": "ImageClassification",
    "facebook/wav2vec2-base-960h": "CTC",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}
ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
)


def photographs(index: int) -> torch.Tensor:
    """Two crops of the one that comes with Matplotlib."""
    photo = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg"))
    crops = [photo.crop((left, 200 * index, left + 300, 200 * index + 300)) for left in (0, 200)]
    pixels = np.stack([np.asarray(each.resize((112, 112)), np.float32) / 255 for each in crops])
    return torch.from_numpy((pixels - 0.45) / 0.225).permute(0, 3, 1, 2).contiguous()


def vowel(index: int) -> np.ndarray[Any, Any]:
    """Harmonics of a wavering pitch, over a little noise."""
    time = np.arange(24_000) / 16_000
    phase = 2 * np.pi * (110 + 60 * index) * (time + 0.01 * np.sin(9 * time))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20)) * np.sin(5 * time) ** 2
    return (0.1 * voice + 0.005 * np.random.default_rng(index).standard_normal(len(time))).astype(np.float32)


def build(name: str) -> tuple[Any, Any, list[dict[str, Any]]]:
    transformers.set_seed(0)
    task = MODELS[name]
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name, dtype=torch.float32)
    if task == "CTC":
        torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # the checkpoint lacks it

    def batch(index: int) -> dict[str, Any]:
        if task == "ImageClassification":
            return {"pixel_values": photographs(index), "labels": torch.tensor([index, 1 - index])}
        processor = transformers.AutoProcessor.from_pretrained(name)
        if task == "CausalLM":
            tokens = processor(BUILT_IN[1 + 5 * index], return_tensors="pt").input_ids
            return {"input_ids": tokens, "labels": tokens}
        words = processor.tokenizer(("AH AH", "OH NO")[index], return_tensors="pt").input_ids
        return {**processor(vowel(index), sampling_rate=16_000, return_tensors="pt"), "labels": words}

    return model.train(), lambda model, batch: model(**batch).loss, [batch(0), batch(1)]


def build_encoder(name: str) -> tuple[Any, Any, list[dict[str, Any]]]:
    """An encoder that gives its hidden states, an embedding of each text, and each text's nearest other."""

    def encode(model: Any, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
        hidden = model(**batch).last_hidden_state
        embeddings = torch.nn.functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1))
        nearest = (embeddings @ embeddings.T).topk(2).indices[:, 1]
        return {"hidden": hidden, "embeddings": embeddings, "nearest": nearest}

    batch = transformers.AutoTokenizer.from_pretrained(name)(
        list(BUILT_IN), padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval(), encode, [dict(batch)]


def noise(model: Any, loss_fn: Any, batches: list[Any]) -> float:
    weights = [each for each in model.parameters() if each.requires_grad]
    first, second = (
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss_fn(model, batch), weights, materialize_grads=True)]
        )
        for batch in batches
    )
    return float((first - second).norm() / (first.norm() + second.norm()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MODELS, *ENCODERS], help="some of the models")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in parser.parse_args().names:
        serves = name in ENCODERS
        subject = build_encoder(name) if serves else build(name)
        print(name if serves else f"{name}: noise {noise(*subject):.0%}", flush=True)
        for dtype in ("float16", "bfloat16"):
            report = amp.diagnose(*subject, policy=amp.Policy("gpu", dtype), inference=serves)
            worst = max(report.batches, key=lambda batch: batch.error)
            control = "" if worst.sensitivity is None else f", sensitivity {worst.sensitivity:.1%}"
            verdict = "healthy" if report.ok else report.verdict
            part = max(batch.worst_part_error for batch in report.batches)
            errors = f"error {worst.error:.1%}{control}, worst part {part:.1%}"
            print(f"  {dtype}: {errors}, scale {report.loss_scale:.0f}: {verdict}", flush=True)


if __name__ == "__main__":
    main()

"""Text and image models with a head: how samples become batches with labels, and which logits count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from amp.cli.hub.reader import IGNORED, LONGEST, Batch, Reader

_NEW_TOKENS = 24


def causal(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = reader.encode(model, texts)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)}


def sequence_to_sequence(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    """Return a batch whose targets follow their sources after a tab, or are what fp32 generates."""
    sources, _, targets = zip(*(text.partition("\t") for text in texts), strict=True)
    batch = reader.encode(model, sources)
    if not all(targets):
        own = model.generate(**batch, max_new_tokens=_NEW_TOKENS, min_length=0, do_sample=False, num_beams=1)
        said = reader.processor.batch_decode(own, skip_special_tokens=True)
        targets = tuple(given or text for given, text in zip(targets, said, strict=True))
    labels = reader.pad(LONGEST, text_target=list(targets))
    return {**batch, "labels": labels["input_ids"].masked_fill(labels["attention_mask"] == 0, IGNORED)}


def masked(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    """Return a batch with every seventh word piece masked, which is the usual 15%."""
    if reader.processor.mask_token_id is None:
        raise ValueError("the model fills masks, and its tokenizer has no mask token; write a script for it")
    batch = reader.encode(model, texts, return_special_tokens_mask=True)
    words = batch.pop("special_tokens_mask") == 0
    tokens = batch["input_ids"]
    hidden = words & (words.cumsum(1) % 7 == 1)
    batch["input_ids"] = tokens.masked_fill(hidden, reader.processor.mask_token_id)
    return {**batch, "labels": tokens.masked_fill(~hidden, IGNORED)}


def _classes(model: Any, count: int) -> Any:
    """Return arbitrary labels. A model's own answers would leave it next to no gradient."""
    classes = model.config.num_labels
    chosen = torch.arange(count) % classes
    if model.config.problem_type in ("multi_label_classification", "regression") or classes == 1:
        return torch.nn.functional.one_hot(chosen, classes).float()
    return chosen


def text_classes(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = reader.encode(model, texts)
    if model.config.pad_token_id is None:  # a decoder finds its last token by it
        model.config.pad_token_id = reader.processor.pad_token_id
    return {**batch, "labels": _classes(model, len(texts))}


def token_classes(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = reader.encode(model, texts)
    labels = batch["input_ids"] % model.config.num_labels
    return {**batch, "labels": labels.masked_fill(batch["attention_mask"] == 0, IGNORED)}


def image_classes(model: Any, reader: Reader, images: Sequence[Any]) -> Batch:
    return {**reader.processor(list(images), return_tensors="pt"), "labels": _classes(model, len(images))}


def loss(model: Any, reader: Reader, batch: Batch) -> Any:
    return model(**batch).loss


def logits(model: Any, reader: Reader, batch: Batch) -> dict[str, Any]:
    """Return the logits of the real tokens.

    One pass over a text gives those of every step of `generate()`."""
    inputs = dict(batch)
    labels = inputs.pop("labels")
    per_token = labels.ndim == 2 and not labels.is_floating_point()
    if per_token and model.config.is_encoder_decoder:
        inputs["labels"] = labels  # which it shifts into the decoder's inputs
    scores = model(**inputs).logits
    if not per_token:
        return {"logits": scores}
    real = labels != IGNORED if model.config.is_encoder_decoder else inputs["attention_mask"] == 1
    return {"logits": scores[real]}

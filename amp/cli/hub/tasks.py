"""For each kind of model, how samples become batches with labels, and which logits count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Batch = dict[str, Any]
_IGNORED = -100  # the label that the losses pass over
_LONGEST = 512
_NEW_TOKENS = 24


class Reader(NamedTuple):
    processor: Any  # a tokenizer, or an image processor
    multiple: int  # which the lengths of texts are padded to

    def pad(self, longest: int, **texts_and_options: Any) -> Batch:
        """Tokenise texts into a batch, padded alike and cut at `longest` tokens."""
        limits = {"max_length": longest - longest % self.multiple, "pad_to_multiple_of": self.multiple}
        encoded = self.processor(
            **texts_and_options, **limits, padding=True, truncation=True, return_tensors="pt"
        )
        return {key: value for key, value in encoded.items() if key != "token_type_ids"}


def _encode(model: Any, reader: Reader, texts: Sequence[str], **options: Any) -> Batch:
    tokenizer = reader.processor
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    tokenizer.padding_side = "right"
    longest = min(
        _LONGEST, tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", _LONGEST)
    )
    return reader.pad(longest, text=list(texts), **options)


def _causal(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = _encode(model, reader, texts)
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _IGNORED)}


def _sequence_to_sequence(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    """Return a batch whose targets follow their sources after a tab, or are what fp32 generates."""
    sources, _, targets = zip(*(text.partition("\t") for text in texts), strict=True)
    batch = _encode(model, reader, sources)
    if not all(targets):
        own = model.generate(**batch, max_new_tokens=_NEW_TOKENS, min_length=0, do_sample=False, num_beams=1)
        said = reader.processor.batch_decode(own, skip_special_tokens=True)
        targets = tuple(given or text for given, text in zip(targets, said, strict=True))
    labels = reader.pad(_LONGEST, text_target=list(targets))
    return {**batch, "labels": labels["input_ids"].masked_fill(labels["attention_mask"] == 0, _IGNORED)}


def _masked(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    """Return a batch with every seventh word piece masked, which is the usual 15%."""
    if reader.processor.mask_token_id is None:
        raise ValueError("the model fills masks, and its tokenizer has no mask token; write a script for it")
    batch = _encode(model, reader, texts, return_special_tokens_mask=True)
    words = batch.pop("special_tokens_mask") == 0
    tokens = batch["input_ids"]
    hidden = words & (words.cumsum(1) % 7 == 1)
    batch["input_ids"] = tokens.masked_fill(hidden, reader.processor.mask_token_id)
    return {**batch, "labels": tokens.masked_fill(~hidden, _IGNORED)}


def _classes(model: Any, count: int) -> Any:
    """Return arbitrary labels. A model's own answers would leave it next to no gradient."""
    classes = model.config.num_labels
    chosen = torch.arange(count) % classes
    if model.config.problem_type in ("multi_label_classification", "regression") or classes == 1:
        return torch.nn.functional.one_hot(chosen, classes).float()
    return chosen


def _text_classes(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = _encode(model, reader, texts)
    if model.config.pad_token_id is None:  # a decoder finds its last token by it
        model.config.pad_token_id = reader.processor.pad_token_id
    return {**batch, "labels": _classes(model, len(texts))}


def _token_classes(model: Any, reader: Reader, texts: Sequence[str]) -> Batch:
    batch = _encode(model, reader, texts)
    labels = batch["input_ids"] % model.config.num_labels
    return {**batch, "labels": labels.masked_fill(batch["attention_mask"] == 0, _IGNORED)}


def _image_classes(model: Any, reader: Reader, images: Sequence[Any]) -> Batch:
    return {**reader.processor(list(images), return_tensors="pt"), "labels": _classes(model, len(images))}


@dataclass(frozen=True)
class Task:
    auto_class: str  # after `AutoModelFor`
    table: str  # in transformers' table of architectures
    make_batch: Callable[[Any, Reader, Sequence[Any]], Batch]
    takes_images: bool = False


TEXT_CLASSES = Task("SequenceClassification", "SEQUENCE_CLASSIFICATION", _text_classes)
IMAGE_CLASSES = Task("ImageClassification", "IMAGE_CLASSIFICATION", _image_classes, takes_images=True)
SEQUENCE_TO_SEQUENCE = Task("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", _sequence_to_sequence)
TASKS = (  # BART is in the masked table too, and is meant for the first
    SEQUENCE_TO_SEQUENCE,
    Task("CausalLM", "CAUSAL_LM", _causal),
    Task("MaskedLM", "MASKED_LM", _masked),
    TEXT_CLASSES,
    Task("TokenClassification", "TOKEN_CLASSIFICATION", _token_classes),
    IMAGE_CLASSES,
)


def loss(model: Any, batch: Batch) -> Any:
    return model(**batch).loss


def logits(model: Any, batch: Batch) -> dict[str, Any]:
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
    real = labels != _IGNORED if model.config.is_encoder_decoder else inputs["attention_mask"] == 1
    return {"logits": scores[real]}

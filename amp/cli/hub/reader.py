"""What comes with a model to turn samples into tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from amp.cli.hub.sentence_files import Stage

Batch = dict[str, Any]
IGNORED = -100  # the label that the losses pass over
LONGEST = 512


@dataclass(frozen=True)
class Reader:
    processor: Any  # a tokenizer, an image processor, or a speech model's processor
    multiple: int  # which the lengths of texts are padded to
    inference: bool
    stages: tuple[Stage, ...] = ()  # of an embedding model, after its transformer
    longest: int = LONGEST

    def pad(self, longest: int, **texts_and_options: Any) -> Batch:
        """Tokenise texts into a batch, padded alike and cut at `longest` tokens."""
        limits = {"max_length": longest - longest % self.multiple, "pad_to_multiple_of": self.multiple}
        encoded = self.processor(
            **texts_and_options, **limits, padding=True, truncation=True, return_tensors="pt"
        )
        return {key: value for key, value in encoded.items() if key != "token_type_ids"}

    def encode(self, model: Any, texts: Sequence[str], **options: Any) -> Batch:
        """Return the model's inputs for these texts, padded on the right."""
        tokenizer = self.processor
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        tokenizer.padding_side = "right"
        positions = getattr(model.config, "max_position_embeddings", LONGEST)
        longest = min(LONGEST, self.longest, tokenizer.model_max_length, positions)
        return self.pad(longest, text=list(texts), **options)

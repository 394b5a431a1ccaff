"""Models that transcribe: how recordings become batches, and the transcript that is judged."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from amp.cli.hub.reader import IGNORED, Batch, Reader
from amp.cli.hub.samples import Recording

_MOST_TOKENS = 224  # half of Whisper's positions, which is what it allows for 30 seconds


def _features(reader: Reader, recordings: Sequence[Recording]) -> Batch:
    extractor = reader.processor.feature_extractor
    padding = "max_length" if hasattr(extractor, "n_samples") else "longest"  # Whisper has a fixed window
    waves = [each.wave for each in recordings]
    return dict(extractor(waves, sampling_rate=extractor.sampling_rate, padding=padding, return_tensors="pt"))


def _labels(rows: Sequence[Sequence[int]]) -> Any:
    width = max(1, *map(len, rows))
    return torch.tensor([[*row, *[IGNORED] * (width - len(row))] for row in rows])


def decoded(model: Any, reader: Reader, recordings: Sequence[Recording]) -> Batch:
    """Return a batch whose labels are what fp32 generates. Training prefers a recording's own transcript."""
    batch, tokenizer = _features(reader, recordings), reader.processor.tokenizer
    longest = min(_MOST_TOKENS, getattr(model.config, "max_target_positions", _MOST_TOKENS))
    own = model.generate(
        **batch, max_length=longest, do_sample=False, num_beams=1, return_dict_in_generate=True
    )
    end, special, rows = tokenizer.eos_token_id, set(tokenizer.all_special_ids), []
    for recording, generated in zip(recordings, own.sequences[:, 1:].tolist(), strict=True):
        tokens = list(itertools.takewhile(lambda token: token != end, generated))
        if recording.transcript and not reader.inference:
            prompt = itertools.takewhile(special.__contains__, tokens)  # the language and the task
            tokens = [*prompt, *tokenizer.encode(f" {recording.transcript}", add_special_tokens=False)]
        rows.append([*tokens, end][:longest])
    return {**batch, "labels": _labels(rows)}


def _spelt(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text in the case that the vocabulary has, without the signs that it lacks."""
    cases = (tokenizer.encode(each, add_special_tokens=False) for each in (text, text.lower(), text.upper()))
    return max(([token for token in each if token != tokenizer.unk_token_id] for each in cases), key=len)


def aligned(model: Any, reader: Reader, recordings: Sequence[Recording]) -> Batch:
    """Return a batch for a CTC model. It trains on each recording's transcript, or else on fp32's."""
    batch = _features(reader, recordings)
    if reader.inference:
        return batch
    said = zip(recordings, aligned_transcript(model, reader, batch)["transcript"], strict=True)
    rows = [_spelt(reader.processor.tokenizer, each.transcript or own) for each, own in said]
    return {**batch, "labels": _labels(rows)}


def decoded_transcript(model: Any, reader: Reader, batch: Batch) -> dict[str, Any]:
    """Return the logits at each step of fp32's transcript, and the words that they pick."""
    logits, real = model(**batch).logits, batch["labels"] != IGNORED
    picked = [row[kept].tolist() for row, kept in zip(logits.argmax(-1), real, strict=True)]
    words = reader.processor.tokenizer.batch_decode(picked, skip_special_tokens=True)
    return {"logits": logits[real], "transcript": words}


def aligned_transcript(model: Any, reader: Reader, batch: Batch) -> dict[str, Any]:
    """Return the logits of each frame, and the words that they spell."""
    logits = model(**batch).logits
    return {
        "logits": logits,
        "transcript": reader.processor.tokenizer.batch_decode(logits.argmax(-1).tolist()),
    }

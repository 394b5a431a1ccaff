"""Models with no head: the embeddings of a sentence-transformers model, or a bare backbone's states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from amp.cli.hub.reader import Batch, Reader
from amp.cli.hub.samples import BUILT_IN
from amp.cli.hub.sentence_files import Stage

_SCALE = 20.0  # of the cosines, as in sentence-transformers' MultipleNegativesRankingLoss


def _weighted(states: Any, weights: Any, power: float = 1.0) -> Any:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1) ** power


# By each mode's name: its flag in older files, after `pooling_mode_`, and what it makes of states and a mask.
_POOLINGS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "cls": ("cls_token", lambda states, mask: states[:, 0]),
    "max": ("max_tokens", lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _weighted),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda states, mask: _weighted(states, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda states, mask: _weighted(states, mask * mask.cumsum(1))),
    "lasttoken": (
        "lasttoken",
        lambda states, mask: _weighted(states, mask * (mask.flip(1).cumsum(1).flip(1) == 1)),
    ),
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


def _modes(stage: Stage) -> list[str]:
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if stage.config.get(f"pooling_mode_{flag}")]
    modes = stage.config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _activation(stage: Stage) -> str:
    return str(stage.config.get("activation_function", "Tanh")).rpartition(".")[2]


def _pool(stage: Stage, states: Any, mask: Any) -> Any:
    return torch.cat([_POOLINGS[mode][1](states, mask) for mode in _modes(stage)], -1)


def _dense(stage: Stage, vectors: Any, mask: Any) -> Any:
    weights = {name: each.to(vectors.device, torch.float32) for name, each in stage.weights.items()}
    product = functional.linear(vectors, weights["linear.weight"], weights.get("linear.bias"))
    return getattr(torch.nn, _activation(stage))()(product)


_STAGES: dict[str, Callable[[Stage, Any, Any], Any]] = {
    "Pooling": _pool,
    "Dense": _dense,
    "Normalize": lambda stage, vectors, mask: functional.normalize(vectors, dim=-1),
}


def obstacle(stage: Stage) -> str:
    """Return why a stage cannot be computed here, or "" if it can."""
    if stage.kind not in _STAGES:
        return f"amp does not know its {stage.kind} module"
    if stage.kind == "Pooling" and not (stage.config and _POOLINGS.keys() >= set(_modes(stage))):
        return "its Pooling module has no config.json, or a mode that amp does not know"
    is_plain = _activation(stage) in _ACTIVATIONS and not stage.config.get("use_residual")
    if stage.kind == "Dense" and not (is_plain and "linear.weight" in stage.weights):
        return "its Dense module is not a plain layer with safetensors weights"
    return ""


def _pair(text: str) -> tuple[str, str]:
    """Return two texts that belong together: those around a tab, or else the halves of this one."""
    first, _, second = text.partition("\t")
    if second:
        return first, second
    middle = len(words := text.split()) // 2
    return " ".join(words[:middle]) or text, " ".join(words[middle:])


def texts(model: Any, reader: Reader, given: Sequence[str]) -> Batch:
    """Return a batch of the texts. For training it has the first of each pair, and then the second."""
    if reader.inference:
        return reader.encode(model, given)
    pairs = map(_pair, given if len(given) > 1 else [*given, BUILT_IN[-1]])  # a lone pair has no contrast
    first, second = zip(*pairs, strict=True)
    return reader.encode(model, first + second)


def images(model: Any, reader: Reader, given: Sequence[Any]) -> Batch:
    return dict(reader.processor(list(given), return_tensors="pt"))


def embeddings(model: Any, reader: Reader, batch: Batch) -> dict[str, Any]:
    values, mask = model(**batch).last_hidden_state.float(), batch["attention_mask"][..., None]
    for stage in reader.stages:
        values = _STAGES[stage.kind](stage, values, mask)
    return {"embeddings": values}


def contrastive_loss(model: Any, reader: Reader, batch: Batch) -> Any:
    """Return the loss of picking each text's partner from among those of the batch."""
    first, second = functional.normalize(embeddings(model, reader, batch)["embeddings"], dim=-1).chunk(2)
    return functional.cross_entropy(
        _SCALE * (first @ second.T), torch.arange(len(first), device=first.device)
    )


def states(model: Any, reader: Reader, batch: Batch) -> dict[str, Any]:
    """Return a backbone's last hidden states, of the real tokens."""
    found = model(**batch).last_hidden_state
    return {"last_hidden_state": found[batch["attention_mask"] == 1] if "attention_mask" in batch else found}

"""The kinds of model that need no script, and which of them a configuration describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers.models.auto import modeling_auto

from amp.cli.hub import embeddings, heads, samples, speech
from amp.cli.hub.reader import Batch, Reader
from amp.cli.hub.request import HubOptions


class Medium(NamedTuple):
    """What a model reads."""

    name: str
    option: str
    field: str  # of `HubOptions`
    processor: str  # the class of transformers that loads it
    samples: Callable[[HubOptions, Any], Sequence[Any]]  # is given the processor too


TEXT = Medium("text", "--text", "texts", "AutoTokenizer", samples.texts)
IMAGES = Medium("images", "--images", "images", "AutoImageProcessor", samples.images)
AUDIO = Medium("speech", "--audio", "audio", "AutoProcessor", samples.recordings)
MEDIA = TEXT, IMAGES, AUDIO


@dataclass(frozen=True)
class Task:
    loader: str  # the class of transformers that loads it
    table: str  # in transformers' tables of architectures
    medium: Medium
    make_batch: Callable[[Any, Reader, Sequence[Any]], Batch]
    outputs: Callable[[Any, Reader, Batch], Any] = heads.logits
    loss: Callable[[Any, Reader, Batch], Any] = heads.loss

    def architectures(self, config: Any) -> tuple[str, ...]:
        """Return those that do this task for the configuration's type of model."""
        names = getattr(modeling_auto, f"MODEL_FOR_{self.table}_MAPPING_NAMES").get(config.model_type, ())
        return (names,) if isinstance(names, str) else tuple(names)


_TEXT_CLASSES = Task(
    "AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION", TEXT, heads.text_classes
)
_IMAGE_CLASSES = Task("AutoModelForImageClassification", "IMAGE_CLASSIFICATION", IMAGES, heads.image_classes)
_WITH_HEADS = (  # BART is in the masked table too, and is meant for the earlier one
    Task("AutoModelForSpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", AUDIO, speech.decoded, speech.decoded_transcript),
    Task("AutoModelForCTC", "CTC", AUDIO, speech.aligned, speech.aligned_transcript),
    Task("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", TEXT, heads.sequence_to_sequence),
    Task("AutoModelForCausalLM", "CAUSAL_LM", TEXT, heads.causal),
    Task("AutoModelForMaskedLM", "MASKED_LM", TEXT, heads.masked),
    _TEXT_CLASSES,
    Task("AutoModelForTokenClassification", "TOKEN_CLASSIFICATION", TEXT, heads.token_classes),
    _IMAGE_CLASSES,
)
_EMBEDDINGS = Task(
    "AutoModel", "", TEXT, embeddings.texts, embeddings.embeddings, embeddings.contrastive_loss
)
_BACKBONES = {  # by the task that it trains on, with a new head
    _IMAGE_CLASSES: Task("AutoModel", "", IMAGES, embeddings.images, embeddings.states),
    _TEXT_CLASSES: Task("AutoModel", "", TEXT, embeddings.texts, embeddings.states),
}


def architecture_of(config: Any) -> str:
    return str(next(iter(config.architectures or ()), ""))


def task_of(config: Any, request: HubOptions, *, pools: bool) -> Task | None:
    """Return the task of a model, or None if it needs a script. `pools` says that it gives embeddings."""
    architecture = architecture_of(config)
    is_encoder = architecture.endswith("T5EncoderModel")  # to which AutoModel would add a decoder
    bare_loader = architecture if is_encoder else "AutoModel"
    if pools:
        return replace(_EMBEDDINGS, loader=bare_loader)
    remote = getattr(config, "auto_map", ()) if request.trust_remote_code else ()
    for task in _WITH_HEADS:
        listed = task.architectures(config)
        if architecture in listed or task.loader in remote or (listed and not architecture):
            return task
    if architecture.endswith(("Model", "ForPreTraining")):
        has_two_inputs = (config.is_encoder_decoder and not is_encoder) or hasattr(config, "vision_config")
        gives_states = request.inference and not has_two_inputs
        for classes, backbone in _BACKBONES.items():
            if classes.architectures(config):
                return replace(backbone, loader=bare_loader) if gives_states else classes
    return None

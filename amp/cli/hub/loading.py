"""Loading a Hugging Face model with its step and batches, and no code that nobody asked for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from amp.cli.hub import embeddings, script, tasks
from amp.cli.hub.reader import LONGEST, Batch, Reader
from amp.cli.hub.request import PREFIX, HubOptions
from amp.cli.hub.sentence_files import SentenceFiles
from amp.policy import devices
from amp.support.messages import first_line
from amp.support.nests import map_leaves
from amp.support.warnings import InputWarning, warn

_FINE_TUNING_RATE = 5e-5  # that of transformers' Trainer
_BATCH = 4


@dataclass(frozen=True)
class HubStep:
    """The function to judge. It knows where its model came from, which saving needs."""

    source: str
    options: dict[str, bool]  # of every `from_pretrained`
    task: tasks.Task
    reader: Reader
    sentence_files: SentenceFiles
    missing: frozenset[str]  # the weights that the source lacks

    def __call__(self, model: Any, batch: Batch) -> Any:
        return (self.task.outputs if self.reader.inference else self.task.loss)(model, self.reader, batch)


@contextmanager
def _explained(name: str, what: str, way_out: str) -> Iterator[None]:
    """Turn any error from loading `what` into one that names it. A script would fail in the same way."""
    try:
        yield
    except Exception as error:  # the hub's client and the file readers raise errors of many kinds
        said = f"{first_line(error, 300).rstrip('.')}. {way_out}"
        if "trust_remote_code" in str(error):
            said = "it needs Python code that comes with it. Read that code, then pass --trust-remote-code"
        raise ValueError(f"{PREFIX}{name}: cannot load {what}: {said}") from error


def _accelerator_for(named: tuple[str | None, ...]) -> Any:
    """Return the machine's accelerator, or None if it has none or only the CPU can preview a profile."""
    if (place := torch.accelerator.current_accelerator(check_available=True)) is None:
        return None
    profiles = map(devices.get_profile, filter(None, (each or devices.chosen_device() for each in named)))
    needs_cpu = any(each.describes_cpu or devices.numerics_left_out(each, str(place)) for each in profiles)
    return None if needs_cpu else place


def _processor(name: str, source: str, medium: tasks.Medium, request: HubOptions) -> Any:
    """Return what turns the model's samples into tensors, or raise if the options give another kind."""
    for other in tasks.MEDIA:
        if other is not medium and getattr(request, other.field):
            raise ValueError(
                f"{PREFIX}{name} reads {medium.name}; use {medium.option} in place of {other.option}"
            )
    with _explained(name, "its tokenizer or processor", "Save that beside the model, with save_pretrained()"):
        kind = getattr(transformers, medium.processor)
        processor = kind.from_pretrained(source, trust_remote_code=request.trust_remote_code)
        tokenizer = processor.tokenizer if medium is tasks.AUDIO else processor
        if medium is not tasks.IMAGES and len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    return processor


def _model(name: str, source: str, loader: str, options: dict[str, bool]) -> tuple[Any, frozenset[str]]:
    """Return the model in fp32, and the names of the weights that its files lack."""
    way_out = "If you trust weights of another kind, convert them: from_pretrained(), then save_pretrained()"
    with _explained(name, "its safetensors weights", way_out):  # any other kind is a pickle
        model, loading = getattr(transformers, loader).from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(loading["missing_keys"]):
        warn(
            f"{PREFIX}{name} has no weights for {', '.join(missing[:4])}, which start from random values",
            InputWarning,
        )
    return model, frozenset(missing)


def load(name: str, request: HubOptions) -> tuple[Any, HubStep, list[Batch], Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source, options = os.path.expanduser(name), {"trust_remote_code": request.trust_remote_code}
    if os.path.exists(source) and not os.path.isfile(os.path.join(source, "config.json")):
        raise ValueError(
            f"{PREFIX}{name} is not a folder with a config.json; name one that save_pretrained() wrote"
        )
    with _explained(name, "its configuration", "Check the name, or give the model's folder"):
        config = transformers.AutoConfig.from_pretrained(source, **options)
    with _explained(name, "its sentence-transformers files", "Save it again with SentenceTransformer.save()"):
        files = SentenceFiles.of(source)
        stages, longest = files.stages() if files.pools else (), files.most_tokens or LONGEST
    task = tasks.task_of(config, request, pools=files.pools)
    if (obstacle := next(filter(None, map(embeddings.obstacle, stages)), "")) or task is None:
        cause = obstacle or (
            f"amp has no samples for a {tasks.architecture_of(config) or config.model_type}. It has them for "
            "models that generate, mask, classify or embed text, that classify images, or that transcribe"
        )
        raise ValueError(f"{PREFIX}{name}: {cause}.\n{script.offer(source, config, request)}")
    processor = _processor(name, source, task.medium, request)
    given = task.medium.samples(request, processor)
    transformers.set_seed(0)
    model, missing = _model(name, source, task.loader, options)
    reader = Reader(processor, request.token_multiple, request.inference, stages, longest)
    with torch.no_grad():
        starts = range(0, len(given), _BATCH)
        batches = [task.make_batch(model, reader, given[start : start + _BATCH]) for start in starts]
    model.train(not request.inference)
    if (place := _accelerator_for(request.profiles)) is not None:
        model, batches = model.to(place), map_leaves(lambda tensor: tensor.to(place), batches)
    optimizer = torch.optim.AdamW(model.parameters(), _FINE_TUNING_RATE) if request.trains else None
    return model, HubStep(source, options, task, reader, files, missing), batches, optimizer

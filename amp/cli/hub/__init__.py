"""`hf:NAME`: loading a Hugging Face model with its step and batches, and no code that nobody asked for."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from amp.cli.hub import destination, samples
from amp.policy import devices
from amp.support.extras import require
from amp.support.messages import first_line
from amp.support.nests import map_leaves
from amp.support.warnings import InputWarning, warn

if TYPE_CHECKING:
    from amp.cli.hub.tasks import Task
    from amp.policy.policy import Policy
    from amp.tuning.arguments import Progress
    from amp.tuning.report.tuning import Tuning

PREFIX = "hf:"
_FINE_TUNING_RATE = 5e-5  # that of transformers' Trainer
_BATCH = 4


class HubOptions(NamedTuple):
    """What the command's options ask of a hub model."""

    inference: bool = False
    texts: tuple[str, ...] = ()
    images: Path | None = None
    trust_remote_code: bool = False
    token_multiple: int = 1  # a recipe takes only some numbers of tokens
    trains: bool = False
    profiles: tuple[str | None, ...] = ()  # that the policies name
    audio: Path | None = None


def _refusal(name: str, cause: str, request: HubOptions, loader: str = "AutoModel") -> ValueError:
    """Return the error for a model that cannot be loaded, with a script to use instead."""
    result = "model(**batch)" if request.inference else "model(**batch).loss"
    option = " --inference" if request.inference else ""
    return ValueError(
        f"{PREFIX}{name}: {cause}\n"
        f"For any other model, save this as model.py, and run `amp diagnose model.py:build{option}`:\n\n"
        "import transformers\n\n"
        "def build():\n"
        f"    model = transformers.{loader}.from_pretrained({name!r}, dtype='float32')\n"
        f"    processor = transformers.AutoProcessor.from_pretrained({name!r})\n"
        "    batches = [processor(..., return_tensors='pt')]  # a few real samples"
        f"{'' if request.inference else ', with labels'}\n"
        f"    return model, lambda model, batch: {result}, batches"
    )


@contextmanager
def _explained(name: str, what: str, request: HubOptions) -> Iterator[None]:
    """Turn any error from loading `what` into a `_refusal`."""
    try:
        yield
    except Exception as error:  # the hub's client and the file readers raise errors of many kinds
        said = first_line(error, 300).rstrip(".")
        if "trust_remote_code" in str(error):
            said = "it needs Python code that comes with it. Read that code, then pass --trust-remote-code"
        raise _refusal(name, f"cannot load {what}: {said}.", request) from error


def _task_of(name: str, config: Any, request: HubOptions) -> Task:
    """Return the task of the model's architecture. A bare backbone gets a new head that classifies."""
    from amp.cli.hub import tasks

    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    architecture = next(iter(config.architectures or ()), None)

    def listed(task: Task) -> tuple[str, ...]:
        names = getattr(tables, f"MODEL_FOR_{task.table}_MAPPING_NAMES").get(config.model_type, ())
        return (names,) if isinstance(names, str) else tuple(names)

    remote = getattr(config, "auto_map", ()) if request.trust_remote_code else ()
    for task in tasks.TASKS:
        if architecture in listed(task) or f"AutoModelFor{task.auto_class}" in remote:
            return task
    if architecture is None or architecture.endswith(("Model", "ForPreTraining")):
        usable = [task for task in tasks.TASKS if listed(task)]
        if architecture is None and usable and not hasattr(config, "num_mel_bins"):
            return usable[0]
        if heads := [task for task in (tasks.IMAGE_CLASSES, tasks.TEXT_CLASSES) if task in usable]:
            return heads[0]
    is_known = isinstance(architecture, str) and hasattr(
        importlib.import_module("transformers"), architecture
    )
    raise _refusal(
        name,
        f"amp has no samples for a {architecture or config.model_type}. It has them for causal, "
        "sequence-to-sequence, masked and classifying text models, and for image classifiers.",
        request,
        str(architecture) if is_known else "AutoModel",
    )


def _samples(name: str, task: Task, request: HubOptions) -> list[Any]:
    if not task.takes_images:
        if request.images is not None:
            raise ValueError(f"{PREFIX}{name} reads text; use --text in place of --images")
        return samples.texts(request.texts)
    if request.images is None or request.texts:
        raise ValueError(f"{PREFIX}{name} classifies images; pass --images FOLDER with a few, and no --text")
    return samples.images(request.images)


def _accelerator_for(torch: Any, named: tuple[str | None, ...]) -> Any:
    """Return the machine's accelerator, or None if it has none or only the CPU can preview a profile."""
    if (place := torch.accelerator.current_accelerator(check_available=True)) is None:
        return None
    profiles = map(devices.get_profile, filter(None, (each or devices.chosen_device() for each in named)))
    needs_cpu = any(each.describes_cpu or devices.numerics_left_out(each, str(place)) for each in profiles)
    return None if needs_cpu else place


def load(name: str, request: HubOptions) -> tuple[Any, Any, list[Any], Any]:
    """Return the model in fp32, the function to judge, its batches, and an optimizer if it is to train."""
    if not name.strip():
        raise ValueError(f"{PREFIX} needs a hub name or a folder, as in {PREFIX}google/flan-t5-small")
    torch, transformers = (require(each, "hf", f"{PREFIX}NAME") for each in ("torch", "transformers"))
    from amp.cli.hub import tasks

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source = os.path.expanduser(name)
    options = {"trust_remote_code": request.trust_remote_code}
    if os.path.exists(source) and not os.path.isfile(os.path.join(source, "config.json")):
        raise _refusal(name, "this is not a folder with a config.json, as save_pretrained() writes.", request)
    with _explained(name, "its configuration", request):
        config = transformers.AutoConfig.from_pretrained(source, **options)
    task = _task_of(name, config, request)
    given = _samples(name, task, request)
    torch.manual_seed(0)
    with _explained(name, "its tokenizer or image processor", request):
        kind = transformers.AutoImageProcessor if task.takes_images else transformers.AutoTokenizer
        processor = kind.from_pretrained(source, **options)
        if not task.takes_images and len(processor) <= len(processor.all_special_ids):
            raise ValueError("it has no vocabulary; save the tokenizer beside the model")
    with _explained(name, "its safetensors weights", request):  # any other kind is a pickle
        model, loading = getattr(transformers, f"AutoModelFor{task.auto_class}").from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(loading["missing_keys"]):
        warn(
            f"{PREFIX}{name} has no weights for {', '.join(missing[:4])}, which start from random values",
            InputWarning,
        )
    with torch.no_grad():
        reader = tasks.Reader(processor, request.token_multiple)
        starts = range(0, len(given), _BATCH)
        batches = [task.make_batch(model, reader, given[start : start + _BATCH]) for start in starts]
    model.train(not request.inference)
    if (place := _accelerator_for(torch, request.profiles)) is not None:
        model, batches = model.to(place), map_leaves(lambda tensor: tensor.to(place), batches)
    optimizer = torch.optim.AdamW(model.parameters(), _FINE_TUNING_RATE) if request.trains else None
    function = tasks.logits if request.inference else tasks.loss
    return model, function, batches, optimizer


def require_savable(
    folder: Path, target: str, request: HubOptions, policy: Policy, other_outputs: Iterable[Path | None] = ()
) -> None:
    """Raise now if `save` would refuse once the work is done."""
    if not target.startswith(PREFIX):
        raise ValueError(
            f"--save writes a Hugging Face model, so it needs {PREFIX}NAME; -o writes the policy"
        )
    if not request.inference:
        raise ValueError("--save writes a model for serving; add --inference, or write the policy with -o")
    if policy.recipe is not None:
        raise ValueError("--save writes 16-bit weights, and takes no recipe; use -o, and then `amp export`")
    destination.require_free(folder, other_outputs)


def save(
    folder: Path,
    target: str,
    request: HubOptions,
    subject: tuple[Any, Any, list[Any]],
    tuning: Tuning,
    tolerance: float | None,
    progress: Progress,
) -> Any:
    """Write the tuned model for serving, if some way of loading it passes, and return the verdict."""
    saving = importlib.import_module("amp.cli.hub.saving")
    return saving.save(folder, target, request, subject, tuning, tolerance, progress)

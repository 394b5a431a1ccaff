"""Starting weights, from a safetensors file or the Hugging Face hub."""

from __future__ import annotations

import re
from pathlib import Path

import amp

_HUB_FILE = "model.safetensors"


def _locate(source: str) -> Path:
    given = Path(source).expanduser()
    for path in (given, Path(f"{given}.safetensors"), given / _HUB_FILE):
        if path.is_file():
            return path
    if source.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise FileNotFoundError(
            f"pretrained_model {source} does not exist; name a safetensors file, a hub model such as "
            "timm/resnet18.a1_in1k, or nothing to start from scratch"
        )
    try:
        import huggingface_hub as hub
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'a pretrained model from the hub needs {error.name}; run pip install ".[examples]"'
        ) from None
    try:
        return Path(hub.hf_hub_download(source, _HUB_FILE))
    except Exception as error:  # the hub client's errors share no base class
        raise OSError(
            f"pretrained_model {source} is no file here, and the hub did not supply it: {error}"
        ) from None


def load_pretrained(model: amp.nn.Module, source: str) -> str:
    """Load everything but a classifier for another number of classes, and say what was done."""
    saved = amp.load(_locate(source))
    own = model.state_dict()
    saved = saved.get("model", saved)  # a training checkpoint
    fresh = {key for key in own if key.endswith("num_batches_tracked") and key not in saved}
    new_head = getattr(saved.get("fc.bias"), "shape", None) != own["fc.bias"].shape
    fresh |= {"fc.weight", "fc.bias"} if new_head else set()
    state = {**saved, **{key: own[key] for key in fresh}}
    if differing := sorted(state.keys() ^ own.keys(), key=str):
        raise ValueError(
            f"pretrained_model {source} does not fit ARCHITECTURE.name: only one has {differing[:3]}. "
            "The weights must have timm's names"
        )
    model.load_state_dict(state)
    return f"loaded {source}, with a new classifier" if new_head else f"loaded {source}"

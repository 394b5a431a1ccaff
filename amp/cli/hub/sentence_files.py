"""The files in which sentence-transformers says what follows a transformer. None of them is run as code."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import transformers

from amp.support.files import read_text

_MODULES, _TRANSFORMER = "modules.json", "sentence_bert_config.json"
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"  # in each module's folder


class Stage(NamedTuple):
    kind: str  # the name of its class, such as Pooling
    config: dict[str, Any]
    weights: dict[str, Any]


@dataclass(frozen=True)
class SentenceFiles:
    """Those of one model. A model that is not from sentence-transformers has none."""

    paths: dict[str, str]  # on this disk, by their names in the model's folder
    modules: tuple[tuple[str, str], ...] = ()  # the class and the folder of each that follows the transformer

    @classmethod
    def of(cls, source: str) -> SentenceFiles:
        if not (listing := _fetch(source, _MODULES)):
            return cls({})
        listed = json.loads(read_text(listing[_MODULES], "file"))
        modules = tuple((each["type"].rpartition(".")[2], each["path"]) for each in listed[1:])
        if any(Path(folder).name != folder or folder in ("", "..") for _, folder in modules):
            raise ValueError(f"{_MODULES} puts a module outside a subfolder of its own")
        own = [f"{folder}/{_CONFIG}" for _, folder in modules]
        own += [f"{folder}/{_WEIGHTS}" for kind, folder in modules if kind not in ("Pooling", "Normalize")]
        return cls(listing | _fetch(source, _TRANSFORMER, "config_sentence_transformers.json", *own), modules)

    @property
    def pools(self) -> bool:
        """Return whether the model gives one embedding for a text. A reranker has these files too."""
        return any(kind == "Pooling" for kind, _ in self.modules)

    @property
    def most_tokens(self) -> int | None:
        return self._settings(_TRANSFORMER).get("max_seq_length")

    def _settings(self, name: str) -> dict[str, Any]:
        return dict(json.loads(read_text(self.paths[name], "file"))) if name in self.paths else {}

    def stages(self) -> tuple[Stage, ...]:
        found = []
        for kind, folder in self.modules:
            weights = self.paths.get(f"{folder}/{_WEIGHTS}")
            tensors = safetensors.torch.load_file(weights) if weights else {}
            found.append(Stage(kind, self._settings(f"{folder}/{_CONFIG}"), tensors))
        return tuple(found)

    def copy_to(self, folder: Path) -> None:
        for _, name in self.modules:
            (folder / name).mkdir(exist_ok=True)
        for name, path in self.paths.items():
            shutil.copyfile(path, folder / name)


def _fetch(source: str, *names: str) -> dict[str, str]:
    """Return the paths of those files that the model has."""
    found = {}
    for name in names:
        try:
            found[name] = transformers.utils.cached_file(source, name)
        except OSError:
            continue
    return {name: path for name, path in found.items() if path}

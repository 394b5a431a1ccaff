"""The training config: a YAML file in PaddleClas's keys, with `-o a.b=value` overrides on top."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import yaml
from fields import REQUIRED, amount, byte_count, count, flag, list_of, one_of, section, text, whole, within
from resnet import MODELS
from transforms import pipeline
from user_input import PathLike, read_text

Config = dict[str, Any]

_DATA = {
    "batch_size": (count, 32),  # over all ranks
    "num_workers": (within(0, 256, whole=True), 0),
    "shuffle_seed": (whole, 0),
    "data_dir": (text, "."),
    "file_list": (text, None),
    "max_images": (count, None),
    "transforms": (pipeline, None),
}
_SCHEMA = {
    "mode": (one_of("train", "valid"), "train"),
    "ARCHITECTURE": {"name": (one_of(*MODELS), REQUIRED)},
    "pretrained_model": (text, None),
    "checkpoints": (text, None),
    "model_save_dir": (text, "output"),
    "classes_num": (within(2, 10**6, whole=True), REQUIRED),
    "total_images": (count, None),
    "image_shape": (list_of(count, 3), None),
    "epochs": (count, 1),
    "topk": (count, 5),
    "validate": (flag, True),
    "valid_interval": (count, 1),
    "save_interval": (count, 1),
    "print_interval": (count, 10),
    "seed": (whole, 0),
    "accumulate_steps": (count, 1),
    "memory_budget": (byte_count, None),
    **dict.fromkeys(("use_gpu", "use_xpu", "use_npu"), (flag, False)),
    # Read and unused: the launcher decides the number of ranks, and weights have one format.
    **dict.fromkeys(("is_distributed", "load_static_weights"), (flag, False)),
    "LEARNING_RATE": {
        "function": (one_of("Cosine", "CosineWarmup", "Constant"), "Cosine"),
        "params": {"lr": (amount, REQUIRED), "warmup_epoch": (amount, 0.0)},
    },
    "OPTIMIZER": {
        "function": (one_of("Momentum", "AdamW"), "Momentum"),
        "params": {"momentum": (within(0, 1), 0.9)},
        "regularizer": {"function": (one_of("L2"), "L2"), "factor": (amount, 0.0)},
    },
    "AMP": {
        "use_amp": (flag, None),
        "level": (one_of("O0", "OD", "O1", "O2"), "O1"),
        "dtype": (text, "float16"),
        "device": (text, None),
        "scale_loss": (within(1), 65536.0),
        "use_dynamic_loss_scaling": (flag, True),
        "use_promote": (flag, True),
        "use_fp16_test": (flag, False),
        "custom_white_list": (list_of(text), None),
        "custom_black_list": (list_of(text), None),
    },
    "TRAIN": _DATA,
    "VALID": _DATA,
}


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        """Keep a value as text until its key's check reads it. YAML takes 010 for 8, and 1.10 for 1.1."""
        tag = super().resolve(kind, value, implicit)
        is_guess = kind is yaml.ScalarNode and not tag.endswith((":null", ":merge"))
        return self.DEFAULT_SCALAR_TAG if is_guess else tag

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Drop the keys that `<<` overrides, or each merge of merges would double the list."""
        super().flatten_mapping(node)
        by_key = {
            key.value if isinstance(key, yaml.ScalarNode) else key: (key, value) for key, value in node.value
        }
        node.value = list(by_key.values())

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Raise for a key that appears twice. PyYAML would let the last one win in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(
                        f"line {key.start_mark.line + 1}: {key.value!r} appears twice; remove one"
                    )
                seen.add(key.value)
        return node


def _parse(source: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces" if "\\t" in str(error.problem) else ""
        raise ValueError(f"{line}not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"not valid YAML: {error}") from None


def _with_value(node: Any, keys: list[str], value: Any) -> Any:
    """Return a changed copy, as a YAML alias may share the original with another section."""
    if not keys:
        return value
    node = {} if node is None else copy.copy(node)
    key = keys[0]
    if isinstance(node, dict):
        node[key] = _with_value(node.get(key), keys[1:], value)
    elif not isinstance(node, list):
        raise ValueError(f"{key!r} lies under a plain value, which has no keys")
    elif key.isdecimal() and int(key) < len(node):
        node[int(key)] = _with_value(node[int(key)], keys[1:], value)
    else:
        raise ValueError(f"{key!r} indexes a list, so it must be a number from 0 to {len(node) - 1}")
    return node


def _overridden(document: Any, override: str) -> Any:
    path, equals, value = override.partition("=")
    try:
        if not equals or not all(keys := path.strip().split(".")):
            raise ValueError("write it as key=value, such as TRAIN.batch_size=16")
        # Only lists and maps are parsed here. Anything else stays text until its key's check reads it.
        if value.strip().startswith(("[", "{", '"', "'")):
            return _with_value(document, keys, _parse(value))
        is_empty = value.strip().lower() in ("none", "null", "~")
        return _with_value(document, keys, None if is_empty else value)
    except ValueError as error:
        raise ValueError(f"-o {override}: {error}") from None


def _check_across_keys(config: Config) -> None:
    if len(chosen := [key for key in ("use_gpu", "use_xpu", "use_npu") if config[key]]) > 1:
        raise ValueError(
            f"{chosen[0]} and {chosen[1]} are both true; turn one off, as in -o {chosen[0]}=False"
        )
    training = config["mode"] == "train"
    used = {"TRAIN": training, "VALID": config["validate"] or not training}
    for name, is_used in used.items():
        for key in ("file_list", "transforms"):
            if is_used and config[name][key] is None:
                raise ValueError(f"{name}.{key} is missing; add it")


def load_config(path: PathLike, overrides: Sequence[str] = ()) -> Config:
    source = read_text(path, "config")
    try:
        if (document := _parse(source)) is None:
            raise ValueError("the file is empty")
        for override in overrides:
            document = _overridden(document, override)
        config = section(document, _SCHEMA)
        _check_across_keys(config)
    except ValueError as error:
        raise ValueError(f"config {path}: {error}") from None
    if config["AMP"]["use_amp"] is None:
        config["AMP"]["use_amp"] = bool(document.get("AMP"))
    return config

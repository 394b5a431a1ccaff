"""Device profiles: reading their files, and choosing one."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amp.policy import documents, vocabulary
from amp.support.dtypes import CASTABLE, DType, as_float_dtype, as_low_dtype
from amp.support.files import PathLike, read_text
from amp.support.messages import unknown

_KEYS = (
    *("name", "description", "aliases", "dtypes", "overflow"),
    *("lists", "missing_kernels", "arithmetic", "sources"),
)
_ARITHMETICS = ("exact", "float16", "tf32", "hf32", "int16")
_chosen: str | None = None


@dataclass(frozen=True, eq=False)
class Profile:
    """What one device does, as its data file says."""

    name: str
    source: str  # the name of a built-in profile, or the absolute path of a user's file
    path: Path = field(repr=False)
    description: str = field(repr=False)
    aliases: tuple[str, ...] = field(repr=False)
    dtypes: tuple[DType, ...] = field(repr=False)
    saturates: bool = field(repr=False)
    white: frozenset[str] = field(repr=False)
    black: frozenset[str] = field(repr=False)
    black_at_o2: frozenset[str] = field(repr=False)
    missing_kernels: Mapping[DType, frozenset[str]] = field(repr=False)
    arithmetic: Mapping[tuple[str | None, DType], str] = field(repr=False)  # by op kind and dtype
    sources: Mapping[str, str] = field(repr=False)


def _ops(document: dict[str, Any], key: str) -> frozenset[str]:
    return frozenset(
        op for name in documents.field(document, key, list, []) for op in vocabulary.resolve(name)
    )


def _spellings(table: dict[str, Any]) -> dict[DType, str]:
    """The keys of a table, by the dtype that each spells."""
    keys: dict[DType, str] = {}
    for key in table:
        if (dtype := as_float_dtype(key)) not in CASTABLE:
            raise ValueError(f"{key!r} always runs exactly, on any device; remove that key")
        if keys.setdefault(dtype, key) != key:
            raise ValueError(f"the keys {keys[dtype]!r} and {key!r} name the same dtype; remove one")
    return keys


def _arithmetic(document: dict[str, Any]) -> dict[tuple[str | None, DType], str]:
    by_kind = documents.table(documents.field(document, "arithmetic", dict, {}), ("matmul", "conv"))
    modes: dict[tuple[str | None, DType], str] = {}
    for kind in by_kind:
        by_dtype = documents.field(by_kind, kind, dict, {})
        for dtype, key in _spellings(by_dtype).items():
            spelling = "float16" if str(by_dtype[key]).strip().lower() in ("fp16", "half") else by_dtype[key]
            mode = documents.choice("matrix arithmetic", spelling, _ARITHMETICS)
            if mode != "exact":
                modes[kind, dtype] = mode
    return modes


def _read(path: Path, source: str) -> Profile:
    return _parse(read_text(path, "profile file"), path, source)


@functools.lru_cache(maxsize=32)  # by its text: two saves can share a size and a timestamp
def _parse(text: str, path: Path, source: str) -> Profile:
    with documents.parsing(text, path, "profile file", _KEYS) as document:
        lists = documents.table(
            documents.field(document, "lists", dict, {}), ("white", "black", "black_at_o2")
        )
        white, black, black_at_o2 = (_ops(lists, key) for key in ("white", "black", "black_at_o2"))
        if both := sorted(white & (black | black_at_o2)):
            raise ValueError(f"{both[0]!r} is on both the white and a black list; remove it from one")
        dtypes = tuple(dict.fromkeys(map(as_low_dtype, documents.field(document, "dtypes", list, []))))
        if not dtypes:
            raise ValueError('it names no 16-bit dtype; add dtypes = ["float16"]')
        missing = documents.field(document, "missing_kernels", dict, {})
        overflow = documents.choice("overflow", document.get("overflow", "inf_nan"), ("inf_nan", "saturate"))
        sources = documents.field(document, "sources", dict, {})
        return Profile(
            name=documents.field(document, "name", str, path.stem),
            source=source,
            path=path,
            description=documents.field(document, "description", str, ""),
            aliases=tuple(map(str, documents.field(document, "aliases", list, []))),
            dtypes=dtypes,
            saturates=overflow == "saturate",
            white=white,
            black=black,
            black_at_o2=black_at_o2,
            missing_kernels={as_low_dtype(key): _ops(missing, key) for key in _spellings(missing).values()},
            arithmetic=_arithmetic(document),
            sources={topic.lower(): str(source) for topic, source in sources.items()},
        )


@functools.cache
def builtin_profiles() -> tuple[Profile, ...]:
    return tuple(
        _read(path, path.stem) for path in sorted(Path(__file__).with_name("profiles").glob("*.toml"))
    )


@functools.cache
def _by_name() -> dict[str, Profile]:
    return {name: profile for profile in builtin_profiles() for name in (profile.name, *profile.aliases)}


def is_path(device: str) -> bool:
    return device.lower().endswith(".toml") or os.sep in device or "/" in device


def get_profile(device: PathLike | Profile) -> Profile:
    """The profile for a name (`"npu"`, `"gpu:0"`, a `torch.device`) or for the path of a profile file."""
    if isinstance(device, Profile):
        return device
    if isinstance(device, os.PathLike) or is_path(str(device)):
        path = Path(device).expanduser().resolve()
        return _read(path, str(path))
    if type(device).__module__ == "torch":
        return profile_of_location(str(device))
    name = re.sub(r":\d+$", "", str(device).strip().lower()).replace("_", "-")
    if name not in _by_name():
        raise unknown("device", device, _by_name(), "The path of a .toml profile works too.")
    return _by_name()[name]


def profile_of_location(location: str) -> Profile:
    """The profile for data on a PyTorch device type. PyTorch's `xpu` is Intel's GPU, never Kunlun's."""
    kind = location.partition(":")[0]
    return _by_name()[kind if kind in ("cpu", "npu") else "gpu"]


def set_device(device: PathLike | None) -> None:
    """Choose the process's default device. None goes back to `AMP_DEVICE`, else to where the data lives."""
    global _chosen
    _chosen = None if device is None else get_profile(device).source


def chosen_device() -> str | None:
    """The device from `set_device`, else from `AMP_DEVICE`; None leaves it to the data."""
    if _chosen is not None:
        return _chosen
    if not (name := os.environ.get("AMP_DEVICE", "").strip()):
        return None
    try:
        return get_profile(name).source
    except (ValueError, OSError) as error:
        raise type(error)(f"AMP_DEVICE: {error}") from None


def get_device() -> str:
    """The default device for data on the CPU."""
    return chosen_device() or "cpu"

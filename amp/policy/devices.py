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
from amp.support.dtypes import DType, as_float_dtype, as_low_dtype
from amp.support.files import PathLike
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


def _arithmetic(document: dict[str, Any]) -> dict[tuple[str | None, DType], str]:
    by_kind = documents.table(documents.field(document, "arithmetic", dict, {}), ("matmul", "conv"))
    modes: dict[tuple[str | None, DType], str] = {}
    for kind in by_kind:
        for dtype, spelling in documents.field(by_kind, kind, dict, {}).items():
            if str(spelling).lower() in ("fp16", "half"):
                spelling = "float16"
            mode = documents.choice("matrix arithmetic", spelling, _ARITHMETICS)
            if mode != "exact":
                modes[kind, as_float_dtype(dtype)] = mode
    return modes


def _read(path: Path, source: str) -> Profile:
    with documents.reading(path, "profile file", _KEYS) as document:
        lists = documents.table(
            documents.field(document, "lists", dict, {}), ("white", "black", "black_at_o2")
        )
        white, black, black_at_o2 = (_ops(lists, key) for key in ("white", "black", "black_at_o2"))
        if both := sorted(white & (black | black_at_o2)):
            raise ValueError(f"{both[0]!r} is on both the white and a black list; remove it from one")
        dtypes = tuple(map(as_low_dtype, documents.field(document, "dtypes", list, [])))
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
            missing_kernels={as_low_dtype(dtype): _ops(missing, dtype) for dtype in missing},
            arithmetic=_arithmetic(document),
            sources={topic.lower(): str(text) for topic, text in sources.items()},
        )


@functools.cache
def builtin_profiles() -> tuple[Profile, ...]:
    return tuple(
        _read(path, path.stem) for path in sorted(Path(__file__).with_name("profiles").glob("*.toml"))
    )


@functools.cache
def _by_name() -> dict[str, Profile]:
    return {name: profile for profile in builtin_profiles() for name in (profile.name, *profile.aliases)}


@functools.lru_cache(maxsize=32)
def _read_unless_unchanged(path: Path, content: bytes) -> Profile:
    return _read(path, str(path))


def is_path(device: str) -> bool:
    return device.lower().endswith(".toml") or os.sep in device or "/" in device


def get_profile(device: PathLike | Profile) -> Profile:
    """The profile for a name (`"npu"`, `"gpu:0"`, a `torch.device`) or for the path of a profile file."""
    if isinstance(device, Profile):
        return device
    if isinstance(device, os.PathLike) or is_path(str(device)):
        path = Path(device).expanduser().resolve()
        return _read_unless_unchanged(path, documents.fingerprint(path))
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
    except ValueError as error:
        raise ValueError(f"AMP_DEVICE: {error}") from None


def get_device() -> str:
    """The default device for data on the CPU."""
    return chosen_device() or "cpu"

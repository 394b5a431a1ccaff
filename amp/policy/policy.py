"""`Policy`: a device, a dtype, a level and custom lists, as one frozen value."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from amp.policy import devices, documents, entries, vocabulary
from amp.policy.decision import Decision, decide
from amp.policy.devices import Profile
from amp.support.dtypes import FLOAT16, FLOAT32, LOW, DType, as_dtype, as_float_dtype, as_low_dtype
from amp.support.files import PathLike, read_text, write_text
from amp.support.messages import printable

LEVELS = ("O0", "OD", "O1", "O2")
_LISTS = ("custom_white_list", "custom_black_list")


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """What runs in which precision. Without a device it takes the default one when it is used."""

    device: str | None
    dtype: DType
    level: str
    custom_white_list: frozenset[str]
    custom_black_list: frozenset[str]
    use_promote: bool

    def __init__(
        self,
        device: PathLike | None = None,
        dtype: object = "float16",
        level: str = "O1",
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        use_promote: bool = True,
    ) -> None:
        white = entries.normalise(custom_white_list, "custom_white_list")
        black = entries.normalise(custom_black_list, "custom_black_list")
        if both := sorted(white & black):
            raise ValueError(f"{both[0]!r} is on both the custom white and black list; remove it from one")
        if use_promote not in (True, False):
            raise TypeError(f"use_promote must be True or False, not {use_promote!r}")
        level = documents.choice("level", level, LEVELS)
        if level == "O0" and as_float_dtype(dtype) not in LOW:
            dtype = FLOAT16  # nothing is cast, so any float will do
        profile = None if device is None else devices.get_profile(device)
        vars(self).update(
            device=profile and profile.source,
            dtype=as_low_dtype(dtype),
            level=level,
            custom_white_list=white,
            custom_black_list=black,
            use_promote=bool(use_promote),
        )
        if profile is not None:
            self.require_support(profile)

    def __repr__(self) -> str:
        shown = {key: value for key, value in self._settings().items() if value not in (None, [])}
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def _settings(self) -> dict[str, Any]:
        lists = {key: sorted(getattr(self, key)) for key in _LISTS}
        plain = {"device": self.device, "dtype": self.dtype.name, "level": self.level}
        return {**plain, "use_promote": self.use_promote, **lists}

    @property
    def profile(self) -> Profile:
        """The profile that applies to data on the CPU."""
        return devices.get_profile(self.device or devices.get_device())

    @property
    def scoped_entries(self) -> frozenset[str]:
        return frozenset(entry for entry in self.custom_white_list | self.custom_black_list if "@" in entry)

    def require_support(self, profile: Profile) -> None:
        if self.level != "O0" and self.dtype not in profile.dtypes:
            others = [other.name for other in devices.builtin_profiles() if self.dtype in other.dtypes]
            raise ValueError(
                f"{profile.name} has no {self.dtype.name}; use dtype={profile.dtypes[0].name!r}, "
                f"or a device that has it: {', '.join(others)}"
            )

    def explain(self, op: str, *input_dtypes: object, module: str | None = None) -> Decision:
        """The dtype that `op` runs in on these inputs (float32 if none is given), and the reason."""
        profile = self.profile
        self.require_support(profile)
        dtypes = tuple(map(as_dtype, input_dtypes)) or (FLOAT32,)
        return decide(self, profile, vocabulary.resolve(op)[0], dtypes, module)

    def save(self, path: PathLike, *, reasons: Mapping[str, str] | None = None, header: str = "") -> None:
        """Write a TOML file. `reasons` gives entries a comment, and `header` the file."""
        import tomlkit  # 30 ms that a run which never saves need not pay

        document = tomlkit.document()
        for line in header.splitlines():
            document.add(tomlkit.comment(printable(line)))
        document["format_version"] = documents.FORMAT_VERSION
        settings = self._settings()
        if self.device and Path(self.device).parent == Path(path).resolve().parent:
            settings["device"] = f"./{Path(self.device).name}"  # so that the two files can move together
        for key in _LISTS:
            listed = tomlkit.array()
            for entry in settings[key]:
                reason = (reasons or {}).get(entry)
                listed.add_line(entry, comment=printable(reason) if reason else None)
            if settings[key]:
                listed.add_line(indent="")
            settings[key] = listed
        document.update({key: value for key, value in settings.items() if value is not None})
        write_text(path, tomlkit.dumps(document))

    @staticmethod
    def load(path: PathLike) -> Policy:
        """Read a file that `save` or a person wrote. A profile's path is relative to that file."""
        return _parse(read_text(path, "policy file"), os.fspath(path), Path(path).resolve().parent)


@functools.lru_cache(maxsize=32)  # a training loop names the same file on every step
def _parse(text: str, path: str, folder: Path) -> Policy:
    with documents.parsing(text, path, "policy file", [field.name for field in fields(Policy)]) as document:
        device = documents.field(document, "device", str, None)
        if device is not None and devices.is_path(device):
            device = folder / Path(device.strip().replace("\\", "/")).expanduser()  # as Windows wrote it
        return Policy(
            device,
            documents.field(document, "dtype", str, "float16"),
            documents.field(document, "level", str, "O1"),
            documents.field(document, "custom_white_list", list, None),
            documents.field(document, "custom_black_list", list, None),
            documents.field(document, "use_promote", bool, True),
        )

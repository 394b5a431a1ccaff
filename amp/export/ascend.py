"""A policy as the JSON that CANN's `modify_mixlist` option reads."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from amp.casting.context import as_policy
from amp.export.shares import Shares, note_on_widening, read_shares
from amp.export.translation import Behaviour, Classification, Translation, joined, unlisted_behaviour
from amp.policy.policy import Policy
from amp.support.files import MEGABYTE, PathLike, read_text

_LISTS = {"black-list": Behaviour.BLACK, "white-list": Behaviour.WHITE}
_FLAGS = {"true": Behaviour.WHITE, "false": Behaviour.BLACK, "none": Behaviour.FOLLOWS}
_WHICH_FILES = "pass CANN's aic-<soc>-ops-info*.json for one chip"


def ops_info_files(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """Return the files named, with each folder replaced by the ops-info files in it."""
    files = []
    for path in map(Path, [given] if isinstance(given, str | os.PathLike) else given):
        found = sorted(path.glob("aic-*-ops-info*.json")) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"the folder {path} holds no ops-info file; {_WHICH_FILES}")
        files += found
    return files


def _read_ops_info(path: PathLike) -> dict[str, Behaviour]:
    """Return the class of each op type that has one in one of CANN's ops-info files."""
    where = f"ops-info file {os.fspath(path)}"
    try:
        document = json.loads(read_text(path, "ops-info file", 64 * MEGABYTE))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error}); {_WHICH_FILES}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{where} is not a table of op types; {_WHICH_FILES}")
    classes = {}
    for name, info in document.items():
        if isinstance(info, dict) and (setting := info.get("precision_reduce")) is not None:
            flag = str(setting.get("flag")).strip().lower() if isinstance(setting, dict) else None
            if flag not in _FLAGS:
                raise ValueError(f'{where}: precision_reduce of {name!r} needs a flag of "true" or "false"')
            classes[name] = _FLAGS[flag]
    return classes


def _read_built_in(paths: list[Path]) -> dict[str, set[Behaviour]]:
    """Return the classes that the files give each op type. Files that disagree give it several."""
    classes: dict[str, set[Behaviour]] = {}
    for path in paths:
        for name, found in _read_ops_info(path).items():
            classes.setdefault(name, set()).add(found)
    if not classes:
        files = joined(map(os.fspath, paths))
        raise ValueError(
            f"no op has a precision_reduce flag in {files or 'an empty ops_info'}; {_WHICH_FILES}"
        )
    return classes


def to_ascend(
    policy: Policy | PathLike,
    *,
    widen: bool = False,
    ops_info: PathLike | Iterable[PathLike] | None = None,
    shares: Shares | None = None,
) -> Translation:
    """Return the edits that turn CANN's built-in lists into the policy's.

    Those lists vary by chip and release, so every white and black op is named. Taking an op off a list is
    only legal if it is on it, which takes `ops_info`: the installation's `aic-<soc>-ops-info.json`, the
    several files that newer releases split it into, or their folder. An entry that CANN cannot express
    raises, unless `widen` allows more ops in fp32 in its place. `shares` is as for `to_paddle`.
    """
    classified = Classification(as_policy(policy), "Ascend", widen)
    notes = classified.notes
    if classified.obstacles:
        notes.append(note_on_widening("Ascend", classified.classes, shares or read_shares(policy)))
    built_in = {} if ops_info is None else _read_built_in(ops_info_files(ops_info))
    changes = {
        name: wanted
        for name, wanted in sorted(classified.classes.items())
        if {wanted} != built_in.get(name, {Behaviour.FOLLOWS})
    }
    settings: dict[str, Any] = {}
    for key, colour in _LISTS.items():
        edits = {
            "to-remove": [
                n for n, to in changes.items() if to == Behaviour.FOLLOWS and colour in built_in[n]
            ],
            "to-add": [name for name, to in changes.items() if to == colour],
        }
        if any(edits.values()):
            settings[key] = {action: names for action, names in edits.items() if names}

    if ops_info is None and Behaviour.FOLLOWS in classified.classes.values():
        notes.append(
            "ops that follow their inputs in the policy keep CANN's built-in class, which may be white or "
            f"black; to make them gray, {_WHICH_FILES} as --ops-info"
        )
    if classified.policy.level == "O0":
        notes.append("no op runs in 16 bits: precision_mode=must_keep_origin_dtype says so with no list")
    else:
        if unlisted_behaviour(classified.policy) != Behaviour.FOLLOWS:
            notes.append("CANN has no levels, so op types that this file omits keep their built-in class")
        notes.append(f"the file takes effect with precision_mode_v2=mixed_{classified.policy.dtype.name}")
    return Translation(settings, notes)

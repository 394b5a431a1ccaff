"""Writing what a probe found as a profile that extends another."""

from __future__ import annotations

import datetime
import glob
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from amp.policy import documents
from amp.policy.profile_files import FORMAT_VERSION, Profile
from amp.probing.differences import Difference
from amp.probing.results import Measurements
from amp.support.files import write_text
from amp.support.messages import printable

_DTYPE_LISTS = ("dtypes", "flushed_subnormals", "blind_finite_check")


def write_profile(path: Path, found: Measurements, base: Profile, differences: Sequence[Difference]) -> None:
    """Write a file that differs from `base` by the adopted differences, each with its reason."""
    adopted = [each for each in differences if each.is_adopted]
    device, is_beside = found.device, base.path.parent == path.resolve().parent
    document = tomlkit.document()
    document["format_version"] = FORMAT_VERSION
    document["extends"] = documents.toml_string(f"./{base.path.name}" if is_beside else base.source)
    document["description"] = documents.toml_string(f"{device.name}, as measured by amp probe")
    if device.mark:
        document["hardware"] = hardware = tomlkit.inline_table()
        hardware["device_type"] = device.location.partition(":")[0]
        hardware["patterns"] = [documents.toml_string(glob.escape(device.mark))]
    for key in _DTYPE_LISTS:
        if changed := [each for each in adopted if each.key == key]:
            kept = {dtype.name for dtype in getattr(base, key)} - {each.subject for each in changed}
            document[key] = listed = _explained(each for each in changed if each.measured == "yes")
            listed.extend(sorted(kept))
    for each in adopted:
        if not each.subject:
            _place(document, each.key, tomlkit.item(each.measured).comment(printable(each.reason)))
    for key, edit, changed in _edits(adopted):
        _place(document, f"{key}.{edit}", _explained(changed))
    document["sources"] = {key: documents.toml_string(text) for key, text in _sources(found, base).items()}
    write_text(path, tomlkit.dumps(document))


def _explained(differences: Iterable[Difference]) -> Any:
    """Return a list with a line for each subject, and its reason as a comment."""
    listed = tomlkit.array()
    for each in differences:
        listed.add_line(each.subject, comment=printable(each.reason))
    if listed:
        listed.add_line(indent="")
    return listed


def _place(table: Any, dotted_key: str, value: Any) -> None:
    *parents, key = dotted_key.split(".")
    for each in parents:
        table = table.setdefault(each, tomlkit.table(is_super_table=each != parents[-1]))
    table[key] = value


def _edits(adopted: Sequence[Difference]) -> list[tuple[str, str, list[Difference]]]:
    """Return the ops to add to, and to remove from, each inherited list of ops."""
    edits: dict[tuple[str, str], list[Difference]] = {}
    for each in adopted:
        if each.key == "lists":
            for edit, colour in (("add", each.measured), ("remove", each.profile)):
                if colour != "neither":
                    edits.setdefault((f"lists.{colour}", edit), []).append(each)
        elif each.key.startswith("missing_"):
            edits.setdefault((each.key, "add" if each.measured == "yes" else "remove"), []).append(each)
    return [(*key, changed) for key, changed in sorted(edits.items())]


def _sources(found: Measurements, base: Profile) -> dict[str, str]:
    """Return the source of each fact that was measured, whether or not it changed."""
    device = found.device
    measured = f"Measured on {device.name} with {device.framework}, {datetime.date.today()}."
    roundings = {
        f"{kind} in {x}": y for kind, by_dtype in found.arithmetic.items() for x, y in by_dtype.items()
    }
    caveats = [
        f" Not emulated: {name} {'cuts toward zero' if each.mode else 'rounds in an unknown way'}."
        for name, each in roundings.items()
        if each.mode is None or each.toward_zero
    ]
    facts: dict[str, object] = {
        "dtypes": found.dtypes,
        "overflow": found.overflow,
        "arithmetic": roundings,
        "flushed_subnormals": found.flushes_subnormals,
        "blind_finite_check": found.finite_check,
        **dict.fromkeys(("missing_kernels", "missing_backward_kernels", "lists"), found.ops),
    }
    sources = {topic: measured for topic, fact in facts.items() if fact}
    notes = {
        "arithmetic": " Under the framework's default settings." + "".join(caveats),
        "lists": f" An entry with no comment is inherited from {base.name}, as is the list for O2.",
    }
    sources |= {topic: measured + note for topic, note in notes.items() if topic in sources}
    if found.failures:
        sources["not measured"] = "; ".join(f"{what}: {why}" for what, why in found.failures.items())
    return sources

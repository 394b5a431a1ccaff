"""What a graph's casts depend on, as the one number `setting.number`, on which Dynamo guards.

Dynamo cannot read context variables. It does look a module's attribute up again before each run of a graph,
and this module works the number out whenever it is asked.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from pathlib import Path

from amp.frontends.events import observers
from amp.frontends.paths import current_path, is_inference, running
from amp.frontends.torch.run.zero_copy import kernels_enabled
from amp.frontends.weights import masters_override
from amp.policy import active, devices
from amp.support.files import PathLike

_numbers: dict[Hashable, int] = {}
# The scoped entries that ops matched while a graph was traced under each setting.
_matched: dict[int, set[str]] = {}
_files: dict[PathLike, bytes | None] = {}  # those that a traced block has read, with what they held
_edits = 0


def _content(name: PathLike) -> bytes | None:
    """Return a file's bytes, or None if it is gone."""
    return Path(name).read_bytes() if os.path.isfile(name) else None


def follow_files(names: Iterable[PathLike]) -> None:
    """Note the policy, profile and recipe files that a trace has read, so that an edit recompiles."""
    _files.update({name: _content(name) for name in names if os.path.isfile(name)})


def _count_edits() -> int:
    """Return how many edits of the followed files have been seen so far."""
    global _edits
    for name, earlier in list(_files.items()):
        _files[name] = _content(name)
        _edits += _files[name] not in (earlier, None)
    return _edits


def _current() -> int:
    """Return the number that stands for the present policy and all else that casts depend on."""
    region = active.current.get()
    facts: list[Hashable] = [bool(observers.get()), kernels_enabled(), devices.chosen_device()]
    facts.append(active.imposed())
    facts += [masters_override.get(), _count_edits()]
    if region is not None:
        facts += [region.policy, region.profile, region.bindings, is_inference(running.get(), region)]
        if region.policy is not None and region.policy.scoped_entries:
            frame = running.get()
            outermost = frame and (frame.outermost or frame).module
            facts += [id(outermost if region.model is None else region.model), current_path(region)]
    return _numbers.setdefault(tuple(facts), len(_numbers))


def note_matched(entries: frozenset[str]) -> None:
    """Record scoped entries that a trace has matched, to credit them whenever its graph runs."""
    _matched.setdefault(_current(), set()).update(entries)


def __getattr__(name: str) -> int:
    """Return `number`, and tell the region that a graph is about to run ops for it."""
    if name != "number":
        raise AttributeError(name)
    if (region := active.current.get()) is not None:  # a graph is about to run its ops unseen
        region.wake()
    number = _current()
    if region is not None:
        region.saw_op = True
        region.matched.update(_matched.get(number, ()))
    return number

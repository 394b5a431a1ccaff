"""What a graph's casts depend on, as the one number `setting.number`, on which Dynamo guards.

Dynamo cannot read context variables. It does look a module's attribute up again before each run of a graph,
and this module works the number out whenever it is asked.
"""

from __future__ import annotations

from collections.abc import Hashable

from amp.frontends.events import observers
from amp.frontends.paths import current_path, running
from amp.frontends.torch.run.borrowing import is_switched_on
from amp.policy import active, devices

_numbers: dict[Hashable, int] = {}
# The scoped entries that ops matched while a graph was traced under each setting.
_matched: dict[int, set[str]] = {}


def _current() -> int:
    region = active.current.get()
    imposed = active.imposed_region()
    facts: list[Hashable] = [bool(observers.get()), is_switched_on(), devices.chosen_device()]
    facts.append(imposed and (imposed.policy, imposed.profile))
    if region is not None:
        facts += [region.policy, region.profile]
        if region.policy is not None and region.policy.scoped_entries:
            frame = running.get()
            outermost = frame and (frame.outermost or frame).module
            facts += [id(outermost if region.model is None else region.model), current_path(region)]
    return _numbers.setdefault(tuple(facts), len(_numbers))


def note_matched(entries: frozenset[str]) -> None:
    _matched.setdefault(_current(), set()).update(entries)


def __getattr__(name: str) -> int:
    if name != "number":
        raise AttributeError(name)
    number = _current()
    if (region := active.current.get()) is not None:  # a graph is about to run its ops unseen
        region.saw_op = True
        region.matched.update(_matched.get(number, ()))
    return number

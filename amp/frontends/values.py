"""Names for the values that observed ops make, so that an event can say where its operands came from.

A name belongs to memory, not to a Python object. It therefore follows a value through `.T`, `.detach()` and
any other view that is no op, and it goes when the memory is freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple


class Source(NamedTuple):
    """The result of an earlier op that an operand comes from."""

    call: int  # that op's `Event.call`
    output: int  # the position among its outputs
    is_whole: bool = True  # False for a part or a rearrangement of that result. A cast counts as whole


class Place(NamedTuple):
    """Where a tensor lies: the object that owns its memory, and the range and layout within that."""

    owner: Any
    start: int
    stop: int
    layout: Hashable


# By the id of an owner, and then by range and layout from the oldest: the source, and whether it wrote there.
_named: dict[int, tuple[weakref.ref[Any], dict[tuple[int, int, Hashable], tuple[Source, bool]]]] = {}


def source_at(place: Place | None) -> Source | None:
    """Return the latest result that lies at this place or overlaps it, or None if no observed op made one."""
    if place is None or id(place.owner) not in _named:
        return None
    for extent, (source, is_written) in reversed(list(_named[id(place.owner)][1].items())):
        if extent == place[1:]:
            return source
        if is_written and extent[0] < place.stop and place.start < extent[1]:
            return source._replace(is_whole=False)
    return None


def record_source(place: Place | None, source: Source, *, is_written: bool = True) -> None:
    """Record the source of the values at a place. A view of older values does not count as written."""
    if place is None:
        return
    key, table = id(place.owner), _named
    if key not in table:
        table[key] = weakref.ref(place.owner, lambda _: table.pop(key, None)), {}
    extents = table[key][1]
    was_written = extents.pop(place[1:], (None, False))[1]
    extents[place[1:]] = source, is_written or was_written


def inherit(result: Place | None, operands: Iterable[Place | None], *, is_whole: bool = False) -> None:
    """Give the result of a call that sends no event, such as a cast, the latest source among its operands.

    A view of an operand needs none, as it shares that one's memory."""
    copied = (each for each in operands if each and result and each.owner is not result.owner)
    if latest := max(filter(None, map(source_at, copied)), default=None):
        record_source(result, latest._replace(is_whole=is_whole and latest.is_whole))

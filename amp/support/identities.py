"""A table by the identity of objects, such as tensors, whose `==` gives no truth value."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ByIdentity(Generic[Value]):
    """It keeps no key alive, and an entry goes with its key."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, key: object) -> Value | None:
        entry = self._entries.get(id(key))
        return None if entry is None else entry[1]

    def __setitem__(self, key: object, value: Value) -> None:
        entries, place = self._entries, id(key)
        entries[place] = weakref.ref(key, lambda _: entries.pop(place, None)), value

    def discard(self, key: object) -> None:
        self._entries.pop(id(key), None)

"""Changes to a framework that last only as long as some block needs them."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from amp.support.blocks import Undos

Patch = tuple[Any, str, Any]  # an owner, the name of its attribute, and what stands in for that


def patch(undos: Undos, owner: Any, attribute: str, value: Any) -> None:
    """Set an attribute until `undos` is run."""
    is_inherited = isinstance(owner, type) and attribute not in vars(owner)
    # Reading a class's attribute would unwrap its descriptor, such as the method of a C++ class.
    is_descriptor = isinstance(owner, type) and not is_inherited
    found = vars(owner)[attribute] if is_descriptor else getattr(owner, attribute)

    def put_back() -> None:
        if not is_inherited:
            setattr(owner, attribute, found)
        elif attribute in vars(owner):
            delattr(owner, attribute)

    undos.append(put_back)
    setattr(owner, attribute, value)


class SharedPatches:
    """Patches that hold for the whole process. The first user installs them, and the last removes them."""

    def __init__(self, install: Callable[[Undos], None]) -> None:
        self._install = install
        self._users: set[object] = set()
        self._undos = Undos()
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()  # the collector may close a paused generator's block at any moment

    @property
    def are_installed(self) -> bool:
        return bool(self._users)

    def acquire(self, undos: Undos) -> None:
        """Keep the patches installed until `undos` is run."""
        user = object()
        undos.append(functools.partial(self._release, user))
        with self._lock:
            self._users.add(user)
            if not self._undos:
                self._install(self._undos)

    def extend(self, install: Callable[[Undos], None]) -> None:
        """Install more patches, which are removed with the others. Do nothing if those are gone already."""
        with self._lock:
            if self._users:
                install(self._undos)

    def _release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undos.run()

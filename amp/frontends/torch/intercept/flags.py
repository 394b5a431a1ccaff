"""PyTorch's own autocast flags, which a block sets as `torch.autocast` would, with the weight cache off.

They rule whatever amp does not decide itself. A flag that is not as amp left it shows a model's own region.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from amp.frontends.torch import accelerator
from amp.support.blocks import Undos

Flags = tuple[tuple[bool, torch.dtype], ...]

DEVICES = tuple(
    filter(torch.amp.is_autocast_available, dict.fromkeys(("cpu", "cuda", accelerator.TYPE or "cpu")))
)
ABSENT_DEVICES = tuple(each for each in DEVICES if not accelerator.is_present(each))
HAS_ACCELERATOR = len(DEVICES) - len(ABSENT_DEVICES) > 1


class _State(NamedTuple):
    """The flags and amp's record of them, as a block found them."""

    flags: Flags
    caches: bool
    written: Flags
    dtype: torch.dtype | None


class _Held(threading.local):
    """What the open blocks of one thread have done to the flags."""

    written: Flags = ()
    dtype: torch.dtype | None = None  # what they were written for; None is off
    depth = 0

    def __init__(self) -> None:
        self.found: dict[object, _State] = {}  # by each holder, oldest first


_held = _Held()
# Functions that run no Python, and together give all that `changed_by_model` depends on.
PROBES: tuple[Callable[[], object], ...] = (
    *(functools.partial(torch.is_autocast_enabled, device) for device in DEVICES),
    *(functools.partial(torch.get_autocast_dtype, device) for device in DEVICES),
    functools.partial(operator.attrgetter("written", "dtype"), _held),
)


def read() -> Flags:
    """Return whether autocast is on, and its dtype, for each of `DEVICES`."""
    return tuple(
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in DEVICES]
    )


def write(flags: Flags) -> None:
    """Set the flags of each of `DEVICES`."""
    for device, (enabled, dtype) in zip(DEVICES, flags, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _set_for(dtype: torch.dtype | None) -> None:
    """Switch every device's autocast on for `dtype`, or off, and record that amp did so."""
    _held.dtype = dtype
    _held.written = tuple([(dtype is not None, dtype or earlier) for _, earlier in read()])
    write(_held.written)


def _native_depth() -> int:
    """Return how many `torch.autocast` blocks this thread is in."""
    # Both calls are made from C, so that no interrupt comes between them.
    return list(map(operator.call, (torch.autocast_increment_nesting, torch.autocast_decrement_nesting)))[1]


def hold(undos: Undos, dtype: torch.dtype | None) -> None:
    """Set the flags for `dtype`, or off. A thread's tasks share them, so the last to leave puts them back."""
    holder = object()
    undos.append(functools.partial(_release, holder))
    if not _held.found:
        _held.depth = _native_depth()
    _held.found[holder] = _State(read(), torch.is_autocast_cache_enabled(), _held.written, _held.dtype)
    _set_for(dtype)
    torch.set_autocast_cache_enabled(False)  # only the end of a `torch.autocast` would clear it


def _release(holder: object) -> None:
    """Put back the flags that a holder found, or leave that to the next holder if it is still open."""
    found = _held.found
    if holder not in found:  # released already, or on another thread
        return
    holders = list(found)
    if later := holders[holders.index(holder) + 1 :]:
        found[later[0]] = found[holder]
    else:
        flags, caches, _held.written, _held.dtype = found[holder]
        write(flags)
        torch.set_autocast_cache_enabled(caches)
    del found[holder]


def overwrite(undos: Undos, flags: Flags) -> None:
    """Set the flags until `undos` is run, as a model's own `torch.autocast` would."""
    undos.append(functools.partial(write, read()))
    write(flags)


def changed_by_model(dtype: torch.dtype) -> Flags | None:
    """Return the flags if a model's own region has changed them in a block that casts to `dtype`."""
    flags = read()
    if flags != _held.written:
        return flags
    if _held.dtype is not dtype:  # another task of this thread wrote last
        _set_for(dtype)
    return None


def dtype_asked(flags: Flags, location: str, default: torch.dtype) -> torch.dtype | None:
    """Return the dtype that a model's regions ask for on a device, or None for no casting.

    The CPU stands in for any device, so that a region which names "cuda" holds in a preview too."""
    own = dict(zip(DEVICES, flags, strict=True)).get(location.partition(":")[0])
    heeded = flags if location == "cpu" or own is None else (own,)
    if not all(enabled for enabled, _ in heeded):
        return None
    return next((dtype for _, dtype in heeded if dtype is not default), default)


def are_all_off(flags: Flags) -> bool:
    return not any(enabled for enabled, _ in flags)


def is_switched_off() -> bool:
    """Return True if the model has switched autocast off."""
    return not all(map(torch.is_autocast_enabled, DEVICES))


def are_set_by_amp_alone() -> bool:
    """Return whether amp holds this thread's autocast flags, with no `torch.autocast` entered since.

    That happens for the block of another task, or of a paused generator."""
    return bool(_held.found) and _native_depth() <= _held.depth

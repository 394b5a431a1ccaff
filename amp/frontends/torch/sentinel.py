"""PyTorch's own autocast flags, kept on inside `auto_cast` while its casting is suppressed.

A model's `torch.autocast(enabled=False)` then shows as a flag that is off. Libraries such as transformers
also enter those guards, and RNNs accept 16-bit input, only while a flag is on.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from amp.frontends.protocol import Undo

Flags = tuple[tuple[bool, torch.dtype], ...]

_accelerator = torch.accelerator.current_accelerator()
# A guard that was written for one device holds on all, so that a preview on a CPU honours "cuda".
_DEVICES = tuple(
    device
    for device in dict.fromkeys(("cpu", "cuda", _accelerator.type if _accelerator else "cpu"))
    if torch.amp.is_autocast_available(device)
)


class _Held(threading.local):
    count = 0
    before: Flags = ()
    depth = 0


_held = _Held()


def read() -> Flags:
    return tuple(
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in _DEVICES]
    )


def _write(flags: Flags) -> None:
    for device, (enabled, dtype) in zip(_DEVICES, flags, strict=True):
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


def _native_depth() -> int:
    """How many `torch.autocast` blocks this thread is in."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def hold(dtype: torch.dtype) -> Undo:
    """Raise the flags. The tasks of a thread share them, so only the last holder to leave lowers them."""
    found, thread = read(), threading.get_ident()
    outermost = _held.count == 0
    if outermost:
        _held.before, _held.depth = found, _native_depth()
    _held.count += 1
    _write(((True, dtype),) * len(_DEVICES))

    def release() -> None:
        if threading.get_ident() != thread:
            return
        _held.count -= 1
        if _held.count == 0:
            _write(_held.before)
        elif not outermost:
            _write(found)

    return release


@contextmanager
def restored(flags: Flags) -> Iterator[None]:
    found = read()
    _write(flags)
    try:
        yield
    finally:
        _write(found)


def is_lowered() -> bool:
    """Whether the model has switched autocast off."""
    for device in _DEVICES:  # noqa: SIM110  (asked for every op, and a generator costs more than the reads)
        if not torch.is_autocast_enabled(device):
            return True
    return False


def is_only_ours() -> bool:
    """Whether the flags are up for another task or a paused generator, and for no `torch.autocast`."""
    return _held.count > 0 and _native_depth() <= _held.depth

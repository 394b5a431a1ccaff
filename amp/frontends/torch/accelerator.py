"""Asking about the machine's accelerator without starting it, since a started one breaks a later `fork`."""

from __future__ import annotations

from typing import Any

import torch

# A release without `torch.accelerator` is refused, but this file is imported first.
_built_for = torch.accelerator.current_accelerator() if hasattr(torch, "accelerator") else None
TYPE: str | None = None if _built_for is None else _built_for.type
_SPARE_SHARE = 1 / 8  # of a device's memory; the rest is for the step's own activations


def is_present(device_type: str) -> bool:
    """Return whether the machine has such a device. CUDA counts through NVML, which starts nothing."""
    return bool(torch.get_device_module(device_type).device_count())


def started_backend() -> Any:
    """Return the accelerator's module, such as `torch.cuda`, if the program has begun to use it."""
    if TYPE is None:
        return None
    backend = torch.get_device_module(TYPE)
    return backend if getattr(backend, "is_initialized", backend.is_available)() else None


def in_use() -> torch.device | None:
    """Return the accelerator's current device, if the program has begun to use it."""
    if (backend := started_backend()) is None:
        return None
    return torch.device(str(TYPE), getattr(backend, "current_device", int)())


def is_capturing(device: torch.device) -> bool:
    """Return whether the device's current stream records a graph, in place of running kernels."""
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def has_room(device: torch.device) -> bool:
    """Return whether the device's memory is so empty that amp may keep one more copy of something there."""
    backend = torch.get_device_module(device)
    if not all(hasattr(backend, name) for name in ("memory_allocated", "get_device_properties")):
        return True  # it shares the host's memory, as Apple's does
    total = backend.get_device_properties(device).total_memory
    return bool(backend.memory_allocated(device) < _SPARE_SHARE * total)

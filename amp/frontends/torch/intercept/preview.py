"""PyTorch's autocast for "cuda" on a machine without CUDA, where it would switch itself off.

These replacements stand while a block is open, and act only where it casts.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from amp.frontends.torch import private
from amp.frontends.torch.intercept.functions import forward_casting
from amp.policy import active

_initialise = torch.autocast.__init__
_cast_inputs = getattr(*private.CUSTOM_FORWARD_CAST)


def _previews(device_type: object) -> bool:
    region = active.current.get()
    casts = (region is not None and region.low_dtype is not None) or forward_casting.get() is not None
    return device_type == "cuda" and (casts or active.imposed() is not None)


@functools.wraps(_initialise)
def _initialise_as_on_cuda(
    self: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    previews = _previews(device_type)
    _initialise(self, device_type, dtype, enabled and not previews, cache_enabled)
    if previews:
        setattr(self, private.AUTOCAST_ENABLED, enabled)


def _cast_inputs_as_on_cuda(value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """It is called only while the device's flag is on."""
    return _cast_inputs(value, "cpu" if device_type == "cuda" else device_type, dtype)


# Each is an owner, its attribute, and what stands in for that.
REPLACEMENTS: list[tuple[Any, str, Any]] = []
if not torch.cuda.is_available():
    REPLACEMENTS.append((torch.autocast, "__init__", _initialise_as_on_cuda))
    REPLACEMENTS.append((*private.CUSTOM_FORWARD_CAST, _cast_inputs_as_on_cuda))

"""PyTorch's autocast for "cuda" on a machine without CUDA, where it would switch itself off.

These replacements stand while a block is open, and act only where it casts.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from amp.frontends.torch import private
from amp.policy import active

Replacement = tuple[Any, str, Any]  # an owner, its attribute, and what stands in for that
Capture = Callable[[], Callable[[], Any]]

_initialise = torch.autocast.__init__
_cast_inputs = getattr(*private.CUSTOM_FORWARD_CAST)


def _previews(device_type: object) -> bool:
    region = active.current.get()
    return device_type == "cuda" and region is not None and region.policy is not None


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


def _resumed_backward(resume: Callable[[], Any], node: Callable[[], Any], *gradients: Any) -> Any:
    with resume():
        return BackwardCFunction.apply(node(), *gradients)  # type: ignore[no-untyped-call]


class _CustomForwardNote:
    """`torch.amp.custom_fwd` notes on its `ctx` whether autocast was on, for `custom_bwd` to switch it on
    again after the block has ended. That takes the block's policy, and its preview."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def __set__(self, ctx: Any, was_on: bool) -> None:
        vars(ctx)[private.CUSTOM_FORWARD_NOTE] = was_on
        if was_on and _previews("cuda"):
            ctx.apply = functools.partial(_resumed_backward, self._capture(), weakref.ref(ctx))


def replacements(capture: Capture) -> list[Replacement]:
    """`capture` gives a context that puts the casting of now back in force."""
    found: list[Replacement] = [(BackwardCFunction, private.CUSTOM_FORWARD_NOTE, _CustomForwardNote(capture))]
    if not torch.cuda.is_available():
        found.append((torch.autocast, "__init__", _initialise_as_on_cuda))
        found.append((*private.CUSTOM_FORWARD_CAST, _cast_inputs_as_on_cuda))
    return found

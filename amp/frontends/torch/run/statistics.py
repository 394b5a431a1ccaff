"""Running statistics under PyTorch's own norm kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from amp.frontends.torch.plan.invocation import Slot, replaced, taken
from amp.frontends.torch.tensors import LOW


def guarding_statistics(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], slots: Sequence[Slot]
) -> Any:
    """One overflowed batch would leave the running statistics inf for good, so such a batch is left out."""
    statistics = taken(args, kwargs, slots)
    copies = [each.float() if each.dtype in LOW else each.clone() for each in statistics]
    args, kwargs = replaced(args, kwargs, zip(slots, copies, strict=True))
    result = function(*args, **kwargs)
    updated = [new.detach().to(dtype=old.dtype) for old, new in zip(statistics, copies, strict=True)]
    # Chosen on the device, so that the host never waits. NaN fails the comparison too.
    healthy = torch.cat(updated).abs_().lt(math.inf).all()
    for old, new in zip(statistics, updated, strict=True):
        torch.where(healthy, new, old.data, out=old.data)
    return result

"""A script's own `torch.autocast` and `GradScaler`, under the policy."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_exporting

from amp.frontends.torch.intercept import autocast, flags
from amp.frontends.torch.tensors import NUMPY_FLOATS
from amp.policy import active
from amp.scripts.regions import Asked, Regions
from amp.support.blocks import Block, Undos
from amp.support.patches import patch


def _stand_in(regions: Regions, dtype: torch.dtype) -> Block | None:
    """Take over a region, unless it is nested in one of another dtype: that is the model's own choice."""
    asked, outer = Asked(NUMPY_FLOATS[dtype]), active.current.get()
    if outer is not None and outer.low_dtype is not None and outer.stands_for != asked:
        return None
    if is_compiling() and not is_exporting():
        sys.modules["amp.frontends.torch.compiled.dynamo"].leave_frame_to_python()
    return regions.block(asked)


def _adapting(regions: Regions, initialise: Callable[..., None]) -> Callable[..., None]:
    """Make PyTorch's scaler hold in a preview, and start from the policy's scale in place of its own."""
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def adapted(*args: Any, **kwargs: Any) -> None:
        (given := signature.bind(*args, **kwargs)).apply_defaults()
        if given.arguments["device"] in flags.ABSENT_DEVICES:
            given.arguments["device"] = "cpu"
        given.arguments["init_scale"] = regions.policy.loss_scale or given.arguments["init_scale"]
        initialise(*given.args, **given.kwargs)

    return adapted


def take_over(regions: Regions, undos: Undos) -> None:
    patch(undos, autocast, "stand_in", lambda dtype: _stand_in(regions, dtype))
    patch(undos, torch.amp.GradScaler, "__init__", _adapting(regions, torch.amp.GradScaler.__init__))

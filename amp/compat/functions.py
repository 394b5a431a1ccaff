"""PyTorch's decorators for the `forward` and `backward` of a `torch.autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from amp.casting import auto_cast
from amp.casting.context import is_being_traced
from amp.compat.context import is_autocast_enabled
from amp.frontends.protocol import pytorch
from amp.support.dtypes import as_float_dtype


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str | None = None, cast_inputs: object = None
) -> Any:
    """Remember the policy for `custom_bwd`. It holds on any device, so `device_type` changes nothing.

    With `cast_inputs`, inside `auto_cast`, float tensors are cast to that dtype and both passes run uncast.
    """
    dtype = None if cast_inputs is None else as_float_dtype(cast_inputs)
    if fwd is None:
        return functools.partial(custom_fwd, cast_inputs=dtype)
    frontend = pytorch()
    target = None if dtype is None else frontend.from_numpy(np.empty(0, dtype)).dtype

    def cast(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        if type(value) is dict:
            return {key: cast(item) for key, item in value.items()}
        is_float = hasattr(value, "is_floating_point") and value.is_floating_point()
        return value.to(target) if is_float and value.dtype.itemsize <= 4 else value  # fp64 is never cast

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if is_being_traced():  # and so is backward, right away and under the same block
            ctx.amp_uncast = target is not None and not frontend.is_autocast_suspended()
            if not ctx.amp_uncast:
                return fwd(ctx, *args, **kwargs)
            with auto_cast(False):
                return fwd(ctx, *cast(args), **cast(kwargs))
        if target is not None and is_autocast_enabled() and not frontend.is_autocast_suspended():
            with auto_cast(False):
                return forward(ctx, *cast(args), **cast(kwargs))
        ctx.amp_resume = frontend.capture_region()
        return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str | None = None) -> Any:
    """Run `backward` under the policy that `forward` ran under."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if is_being_traced():
            with auto_cast(False) if ctx.amp_uncast else nullcontext():
                return bwd(ctx, *grads)
        if not hasattr(ctx, "amp_resume"):
            raise RuntimeError(
                "custom_bwd has no policy to restore; decorate forward(ctx, ...) with amp.custom_fwd"
            )
        with ctx.amp_resume():
            return bwd(ctx, *grads)

    return backward

"""PyTorch's decorators for the `forward` and `backward` of a `torch.autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from amp.casting import auto_cast
from amp.compat.context import is_autocast_enabled
from amp.support.dtypes import CASTABLE, as_float_dtype


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str | None = None, cast_inputs: object = None
) -> Any:
    """Remember the policy for `custom_bwd`. It holds on any device, so `device_type` changes nothing.

    With `cast_inputs`, inside `auto_cast`, float tensors are cast to that dtype and both passes run uncast.
    """
    dtype = None if cast_inputs is None else as_float_dtype(cast_inputs)
    if fwd is None:
        return functools.partial(custom_fwd, cast_inputs=dtype)
    from torch import Tensor

    from amp.frontends.torch import installation, sentinel, tensors

    def cast(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        if type(value) is dict:
            return {key: cast(item) for key, item in value.items()}
        if dtype is not None and isinstance(value, Tensor) and tensors.numpy_dtype(value) in CASTABLE:
            return value.to(tensors.TORCH_FLOATS[dtype])
        return value

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if dtype is not None and is_autocast_enabled() and not sentinel.is_lowered():
            with auto_cast(False):
                return forward(ctx, *cast(args), **cast(kwargs))
        ctx.amp_resume = installation.capture(observed=False)
        return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str | None = None) -> Any:
    """Run `backward` under the policy that `forward` ran under."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "amp_resume"):
            raise RuntimeError(
                "custom_bwd has no policy to restore; decorate forward(ctx, ...) with amp.custom_fwd"
            )
        with ctx.amp_resume():
            return bwd(ctx, *grads)

    return backward

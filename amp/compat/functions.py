"""PyTorch's decorators for the `forward` and `backward` of a `torch.autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from amp.casting.context import auto_cast, is_being_traced
from amp.compat.context import is_autocast_enabled
from amp.frontends.protocol import pytorch
from amp.support.dtypes import as_float_dtype


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str | None = None, cast_inputs: object = None
) -> Any:
    """Decorate a Function's forward for `custom_bwd`, and cast its inputs if `cast_inputs` is given.

    With `cast_inputs`, inside `auto_cast`, float tensors are cast to that dtype and both passes run
    uncast. The policy holds on any device, so `device_type` changes nothing."""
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
    def forward(*args: Any, **kwargs: Any) -> Any:
        is_casting = (is_being_traced() or is_autocast_enabled()) and not frontend.is_autocast_suspended()
        casts_inputs = target is not None and is_casting
        if args and hasattr(args[0], "save_for_backward"):  # with `setup_context`, forward gets no `ctx`
            args[0].amp_uncast = casts_inputs
        if not casts_inputs:
            return fwd(*args, **kwargs)
        with auto_cast(False):
            return fwd(*cast(args), **cast(kwargs))

    vars(forward)["amp_casts_inputs"] = target is not None
    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str | None = None) -> Any:
    """Run `backward` under the policy that `forward` ran under."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if is_being_traced():
            with auto_cast(False) if getattr(ctx, "amp_uncast", False) else nullcontext():
                return bwd(ctx, *grads)
        casts_inputs = getattr(ctx._forward_cls.forward, "amp_casts_inputs", None)
        if casts_inputs is None:
            raise RuntimeError("custom_bwd has no policy to restore; decorate forward with amp.custom_fwd")
        with auto_cast(False) if casts_inputs or not hasattr(ctx, "amp_resume") else ctx.amp_resume():
            return bwd(ctx, *grads)

    return backward

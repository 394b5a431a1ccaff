"""Patches of `torch.autocast` and of custom autograd functions, which stand while a block is open.

A `torch.autograd.Function` may switch autocast on again in its backward, as `custom_bwd` and other
libraries' checkpointing do. They mean the casting of their forward pass, so they get its policy. And on a
machine without CUDA, an autocast for "cuda" would switch itself off, but must hold in a preview.

Under `amp run` the patches stand throughout, and a script's regions give way to amp's blocks.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from amp.frontends.paths import current_path
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags
from amp.frontends.torch.tensors import LOW, TORCH_FLOATS
from amp.policy import active
from amp.support.blocks import Block, Undos
from amp.support.patches import Patch

# In a custom backward, outside its autocast: what puts the forward pass's casting back in force.
forward_casting: ContextVar[Callable[[], Block] | None] = ContextVar("amp_forward_casting", default=None)
# Under `amp run`: given the dtype of a 16-bit region, it returns a block to enter in its place, or None.
stand_in: Callable[[torch.dtype], Block | None] | None = None
_entered: ContextVar[tuple[tuple[torch.autocast, Block | None], ...]] = ContextVar(
    "amp_stand_ins", default=()
)
_initialise, _enter, _exit = torch.autocast.__init__, torch.autocast.__enter__, torch.autocast.__exit__
_cast_inputs = getattr(*private.CUSTOM_FORWARD_CAST)


def _previews(device_type: object) -> bool:
    """Return True if an autocast for this device must hold on the CPU, because amp is casting."""
    region = active.current.get()
    casts = (region is not None and region.low_dtype is not None) or forward_casting.get() is not None
    return device_type == "cuda" and (casts or stand_in is not None or active.imposed() is not None)


@functools.wraps(_initialise)
def _initialise_as_on_cuda(
    self: torch.autocast,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """Make a `torch.autocast`. One for "cuda" in a preview stays enabled, and does not warn."""
    previews = _previews(device_type)
    _initialise(self, device_type, dtype, enabled and not previews, cache_enabled)
    if previews:
        setattr(self, private.AUTOCAST_ENABLED, enabled)


def _cast_inputs_as_on_cuda(value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """Cast CPU tensors for a `custom_fwd` that names "cuda". PyTorch calls it only while that flag is on."""
    return _cast_inputs(value, "cpu" if device_type == "cuda" else device_type, dtype)


def _enter_as_in_forward(self: torch.autocast) -> Any:
    """Enter a `torch.autocast`. In a custom backward, first put the forward pass's policy in force."""
    if (resume := forward_casting.get()) is not None and getattr(self, private.AUTOCAST_ENABLED):
        vars(self)["amp_resumed"] = resume, (block := resume())
        block.__enter__()
        forward_casting.set(None)
    if stand_in is not None:
        is_low = getattr(self, private.AUTOCAST_ENABLED) and self.fast_dtype in LOW and resume is None
        own = stand_in(self.fast_dtype) if is_low else None
        if own is not None:
            own.__enter__()
        _entered.set((*_entered.get(), (self, own)))
        if own is not None:
            return self
    entered = _enter(self)  # type: ignore[no-untyped-call]
    _give_way_to_replay(self)
    return entered


def _give_way_to_replay(autocast: torch.autocast) -> None:
    """Make a 16-bit `torch.autocast` in a replayed loss function cast as the policy under test does.

    One inside the model holds, as it will in training, except in the fp32 run. So does any fp32 guard."""
    imposed = active.imposed()
    if imposed is None or not getattr(autocast, private.AUTOCAST_ENABLED) or autocast.fast_dtype not in LOW:
        return
    if imposed.policy is None:
        flags.write(tuple((False, dtype) for _, dtype in flags.read()))
    elif current_path(active.current.get()) is None:
        flags.write(((True, TORCH_FLOATS[imposed.policy.dtype]),) * len(flags.DEVICES))


def _exit_as_in_forward(self: torch.autocast, *error: Any) -> Any:
    """Leave a `torch.autocast`, and any policy that entering it put in force."""
    entered = list(_entered.get())
    if places := [at for at, (region, _) in enumerate(entered) if region is self]:
        _, own = entered.pop(places[-1])
        _entered.set(tuple(entered))
        if own is not None:
            return own.__exit__(*error)
    try:
        return _exit(self, *error)
    finally:
        if resumed := vars(self).pop("amp_resumed", None):
            resumed[1].__exit__()
            forward_casting.set(resumed[0])
            # The function casts only inside its autocast. The engine puts the flags back after this node.
            flags.write(tuple((False, dtype) for _, dtype in flags.read()))


def patches(capture: Callable[[], Callable[[], Block]], install: Callable[[Undos], None]) -> list[Patch]:
    """Return this file's patches.

    `capture` records the casting in force. `install` keeps the patches standing, since backward may run
    after the last block has ended."""

    def begin(undos: Undos, ctx: Any) -> None:
        install(undos)
        undos.assign(forward_casting, ctx.amp_resume)

    def backward(context: Callable[[], Any], *gradients: Any) -> Any:
        with Block(begin, ctx := context()):
            return BackwardCFunction.apply(ctx, *gradients)  # type: ignore[no-untyped-call]

    def note_casting(ctx: Any) -> None:
        """Record the casting in force on the node of a user's function, and wrap the node's backward."""
        if private.function_of(ctx).__module__.startswith(("amp.", "torch.")):
            return
        region = active.current.get()
        if region is not None and region.policy is not None and not flags.is_switched_off():
            ctx.amp_resume, ctx.apply = capture(), functools.partial(backward, weakref.ref(ctx))

    for function in (_enter_as_in_forward, _exit_as_in_forward, note_casting):
        private.only_inlined(function)
    without_cuda: list[Patch] = [
        (torch.autocast, "__init__", _initialise_as_on_cuda),
        (*private.CUSTOM_FORWARD_CAST, _cast_inputs_as_on_cuda),
    ]
    return [
        *(without_cuda if "cuda" in flags.ABSENT_DEVICES else []),
        (BackwardCFunction, "__init__", note_casting),
        (torch.autocast, "__enter__", _enter_as_in_forward),
        (torch.autocast, "__exit__", _exit_as_in_forward),
    ]

"""A `torch.autograd.Function` whose backward switches PyTorch's autocast on again, as `custom_bwd` and other
libraries' checkpointing do. What they mean is the casting of their forward pass, so they get its policy."""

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

# In such a backward, outside its autocast: what puts the forward pass's casting back in force.
forward_casting: ContextVar[Callable[[], Block] | None] = ContextVar("amp_forward_casting", default=None)
_enter, _exit = torch.autocast.__enter__, torch.autocast.__exit__


def _enter_as_in_forward(self: torch.autocast) -> Any:
    if (resume := forward_casting.get()) is not None and getattr(self, private.AUTOCAST_ENABLED):
        vars(self)["amp_resumed"] = resume, (block := resume())
        block.__enter__()
        forward_casting.set(None)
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
    try:
        return _exit(self, *error)
    finally:
        if resumed := vars(self).pop("amp_resumed", None):
            resumed[1].__exit__()
            forward_casting.set(resumed[0])
            # It casts where it means to. The engine puts the flags back after this node.
            flags.write(tuple((False, dtype) for _, dtype in flags.read()))


def replacements(capture: Callable[[], Callable[[], Block]], install: Callable[[Undos], None]) -> list[Any]:
    """`install` keeps these replacements standing, since backward may run after the last block has ended."""

    def begin(undos: Undos, ctx: Any) -> None:
        install(undos)
        undos.assign(forward_casting, ctx.amp_resume)

    def backward(context: Callable[[], Any], *gradients: Any) -> Any:
        with Block(begin, ctx := context()):
            return BackwardCFunction.apply(ctx, *gradients)  # type: ignore[no-untyped-call]

    def note_casting(ctx: Any) -> None:
        if private.function_of(ctx).__module__.startswith(("amp.", "torch.")):
            return
        region = active.current.get()
        if region is not None and region.policy is not None and not flags.is_switched_off():
            ctx.amp_resume, ctx.apply = capture(), functools.partial(backward, weakref.ref(ctx))

    for function in (_enter_as_in_forward, _exit_as_in_forward, note_casting):
        private.only_inlined(function)
    return [
        (BackwardCFunction, "__init__", note_casting),
        (torch.autocast, "__enter__", _enter_as_in_forward),
        (torch.autocast, "__exit__", _exit_as_in_forward),
    ]

"""A script's custom lists, which name ops as Paddle's tracer does, in amp's names."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from paddle.base import core

from amp.frontends.paddle import catalog, tracer
from amp.frontends.paddle.tensors import RAW
from amp.policy import vocabulary
from amp.policy.targets import table
from amp.scripts.notices import tell

_kernel_of = vars(core)["_get_phi_kernel_name"]


@functools.cache
def _ops_named(name: str) -> frozenset[str]:
    """Return the ops that Paddle runs under a name. One that amp does not know joins its vocabulary."""
    names = table("paddle")["names"]
    if known := frozenset(op for op, spellings in names.items() if name in spellings):
        return known
    if name in table("paddle")["own"]:
        return frozenset([name])
    kernel = _kernel_of(name)
    if kernel.startswith("_") or not callable(function := getattr(RAW, kernel, None)):
        return frozenset()
    op = catalog.Builtin(function, kernel, False).op(())
    if op in names:  # which Paddle lists under other names only
        return frozenset()
    if not vocabulary.lookup(op):
        vocabulary.add_user_op(op, None)
    tracer.further_names[op] = [name]
    return frozenset([op])


@functools.cache
def _tell_of(name: str) -> None:
    names = table("paddle")["names"]
    if meant := [each for op in vocabulary.lookup(name) for each in names.get(op, ())]:
        hint = f" Paddle calls that op {' or '.join(map(repr, meant))}."
    else:
        hint = ""
    tell(
        f"{name!r} on the script's custom list names no op that this Paddle casts, so it has no effect.{hint}"
    )


def translate(
    white: Iterable[str] | None, black: Iterable[str] | None, *, is_quiet: bool
) -> tuple[frozenset[str], frozenset[str]]:
    """Return both lists. As in Paddle, a name that is no op's changes nothing."""
    white, black = set(white or ()), set(black or ())
    if both := sorted(white & black):
        raise ValueError(f"{both[0]!r} is on both the custom white and black list; remove it from one")
    for name in sorted(white | black):
        if not (_ops_named(name) or is_quiet):
            _tell_of(name)
    lowered, kept = (frozenset[str]().union(*map(_ops_named, each)) for each in (white, black))
    return lowered - kept, kept

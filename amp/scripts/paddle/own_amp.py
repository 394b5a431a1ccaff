"""A script's own `auto_cast`, `decorate` and queries, as amp's. Paddle's switch themselves off on a CPU."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from amp.casting.context import auto_cast
from amp.casting.weights import decorate
from amp.compat import context
from amp.frontends.paddle import installation, tape, tracer
from amp.policy import active, devices
from amp.policy.documents import choice
from amp.policy.policy import LEVELS
from amp.scripts.paddle import lists, scalers
from amp.scripts.regions import Asked, Regions
from amp.support.blocks import Block, Undos
from amp.support.dtypes import BFLOAT16, FLOAT16, DType, as_low_dtype
from amp.support.patches import patch

_AUTO_CAST = sys.modules["paddle.amp.auto_cast"]


def _low_dtype(given: Any) -> DType:
    return as_low_dtype(str(getattr(given, "name", given)).lower())


def _region(
    regions: Regions,
    enable: bool = True,
    custom_white_list: Any = None,
    custom_black_list: Any = None,
    level: str = "O1",
    dtype: Any = "float16",
    use_promote: bool = True,
) -> AbstractContextManager[Any]:
    """Return what stands in for a call of Paddle's `amp_guard`."""
    outer, level = active.current.get(), choice("level", level.upper(), LEVELS)
    if not enable or level == "O0":
        return nullcontext() if outer is None else auto_cast(False)
    # In backward, the lists are those that `recompute` has read from Paddle's tracer.
    white, black = lists.translate(custom_white_list, custom_black_list, is_quiet=tape.is_running())
    asked = Asked(_low_dtype(dtype), level, bool(use_promote), white, black)
    is_nested = outer is not None and outer.policy is not None and outer.stands_for is not None
    return regions.block(asked.inside(outer.stands_for) if outer and is_nested else asked)


def _guard(regions: Regions, own: Callable[..., Any]) -> Callable[..., Any]:
    def enter(undos: Undos, args: Any, kwargs: Any) -> None:
        block = _region(regions, *args, **kwargs) if paddle.in_dynamic_mode() else own(*args, **kwargs)
        block.__enter__()
        undos.append(functools.partial(block.__exit__, None, None, None))

    return functools.wraps(own)(lambda *args, **kwargs: Block(enter, args, kwargs))


def _decorating(regions: Regions, own: Callable[..., Any]) -> Callable[..., Any]:
    """Follow the level and the dtype that the command names, if it does."""
    signature, request = inspect.signature(decorate), regions.request

    @functools.wraps(own)
    def as_amp_does(*args: Any, **kwargs: Any) -> Any:
        (given := signature.bind(*args, **kwargs)).apply_defaults()
        if not request.keeps_dtype:
            given.arguments["dtype"] = regions.policy.dtype
        if not request.keeps_level and given.arguments["level"] == "O2":
            given.arguments["level"] = regions.policy.level
        return decorate(*given.args, **given.kwargs)

    return as_amp_does


def _is_supported(regions: Regions, dtype: DType, device: str | None = None) -> bool:
    """Answer for the device that is previewed, or else for the one in use."""
    named = regions.policy.device or devices.chosen_device()
    profile = devices.get_profile(named) if named else devices.profile_of_location(tracer.location())
    return dtype in profile.dtypes


def _in_dynamic_mode(ours: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (ours if paddle.in_dynamic_mode() else own)(*args, **kwargs)


def _eagerly(call: Callable[..., Any]) -> Callable[..., Any]:
    """A function under `to_static` would be one op, which no policy reaches. `jit.save` still converts it."""

    @functools.wraps(call)
    def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return function._call_dygraph_function(*args, **kwargs)
        return call(function, *args, **kwargs)

    return run


def take_over(regions: Regions, undos: Undos) -> None:
    """Replace them under all of their names. `auto_cast`, `autocast` and `decorate` call what is replaced."""
    theirs, own_guard = paddle.amp, _AUTO_CAST.amp_guard
    installation.attach(undos)  # which wraps that guard
    guard, is_enabled = _guard(regions, own_guard), theirs.is_autocast_enabled
    dtype_in_force = theirs.get_autocast_dtype
    replacements = {
        own_guard: guard,
        _AUTO_CAST.amp_guard: guard,
        theirs.amp_decorate: _decorating(regions, theirs.amp_decorate),
        theirs.is_float16_supported: functools.partial(_is_supported, regions, FLOAT16),
        theirs.is_bfloat16_supported: functools.partial(_is_supported, regions, BFLOAT16),
        is_enabled: _in_dynamic_mode(context.is_autocast_enabled, is_enabled),
        dtype_in_force: _in_dynamic_mode(context.get_autocast_dtype, dtype_in_force),
        theirs.AmpScaler: scalers.AmpScaler,
        theirs.GradScaler: scalers.GradScaler,
    }
    installation.rebind(
        {id(key): each for key, each in replacements.items()}, functools.partial(patch, undos)
    )
    patch(undos, scalers.AmpScaler, "first_scale", regions.policy.loss_scale)
    patch(undos, StaticFunction, "__call__", _eagerly(StaticFunction.__call__))

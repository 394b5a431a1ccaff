"""A Paddle script's top-level calls of functions: the built-ins, and what a replay must repeat besides."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from amp.frontends.paddle import installation, tensors
from amp.frontends.paddle.catalog import FACTS, Builtin
from amp.frontends.paddle.invocation import floats_in
from amp.scripts.hooks import Call, TopLevel
from amp.support.blocks import Undos
from amp.support.patches import patch

# These run no built-in, or none while the dtype is already the one that they name.
_METHODS = ("astype", "float", "to", "detach", "register_hook", "_new_shared_tensor")
_CHANGE_FIRST_ARGUMENT = ("_setitem_dygraph", "register_hook", "_set_stop_gradient")
_STOP_GRADIENT = inspect.getattr_static(Tensor, "stop_gradient")
_RECOMPUTE = sys.modules["paddle.distributed.fleet.recompute.recompute"].RecomputeFunction


def _shown(calls: TopLevel, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def shown(*args: Any, **kwargs: Any) -> Any:
        if not calls.is_at_top_level():
            return function(*args, **kwargs)
        result = calls.hand_over(Call(function, args, kwargs))
        first = args[0] if args else None
        are_dense = all(isinstance(each, Tensor) and each.is_dense() for each in (first, result))
        if are_dense and result._is_shared_buffer_with(first):
            tensors.note_alias(result, first)  # outside a region, the front end notes no view
        return result

    return shown


@functools.cache
def show_builtins(calls: TopLevel) -> None:
    """Hand the top-level calls of built-ins over, from now on."""
    installation.rebind({id(each): _shown(calls, each) for each in installation.wrap_builtins()})


def _set_stop_gradient(tensor: Tensor, value: bool) -> None:
    _STOP_GRADIENT.__set__(tensor, value)


def show_the_rest(calls: TopLevel, undos: Undos) -> None:
    """Hand over what changes a tensor's dtype or its place on the tape, and each `PyLayer` as a whole."""
    show_builtins(calls)
    apply = inspect.getattr_static(paddle.autograd.PyLayer, "apply")

    def apply_whole(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        return _shown(calls, apply.__get__(None, kind))(*args, **kwargs)

    for name in _METHODS:
        patch(undos, Tensor, name, _shown(calls, getattr(Tensor, name)))
    patch(undos, Tensor, "stop_gradient", property(_STOP_GRADIENT.__get__, _shown(calls, _set_stop_gradient)))
    patch(undos, paddle.autograd.PyLayer, "apply", classmethod(apply_whole))
    patch(undos, _RECOMPUTE, "apply", staticmethod(_shown(calls, _RECOMPUTE.apply)))
    installation.rebind({id(paddle.grad): _shown(calls, paddle.grad)}, functools.partial(patch, undos))


def op_of(call: Call) -> str | None:
    builtin: Builtin | None = installation.wrap_builtins().get(call.function)
    if builtin is None or builtin.in_place or builtin.name in ("cast", *FACTS["moving"], *FACTS["creating"]):
        return None
    return builtin.op(call.args) if floats_in((call.args, call.kwargs)) else None


def written_by(call: Call) -> Any:
    return call.args[0] if getattr(call.function, "__name__", "") in _CHANGE_FIRST_ARGUMENT else None

"""A script's top-level calls: those of a module from outside any other, and of PyTorch's functions between.

The models' code runs inside them. So a call can be repeated, or stored and replayed, with no loss function.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from amp.casting.context import auto_cast
from amp.casting.weights import lowered_parameters
from amp.frontends.paths import Frame, running
from amp.frontends.protocol import pytorch
from amp.frontends.torch import private
from amp.frontends.torch.intercept import flags, installation, mode
from amp.frontends.torch.tensors import LOW, TORCH_FLOATS
from amp.frontends.torch.training import modules, shards
from amp.frontends.weights import UPDATES
from amp.policy import active
from amp.scripts.models import Models, has_weights, is_criterion
from amp.scripts.regions import Regions
from amp.steps.outputs import leaves_with_paths
from amp.support.blocks import Block, Undos, assigned
from amp.support.dtypes import DType
from amp.support.messages import source_lines
from amp.support.nests import map_leaves
from amp.support.patches import patch

# Whether a listener has a call in hand, or amp is at work, so that what runs is not the top level.
is_nested: ContextVar[bool] = ContextVar("amp_nested_call", default=False)
SCALARS = (bool, int, float, str, type(None))
_AT_LINE = (lambda function: function()).__code__


class Setting(NamedTuple):
    """All that a call depends on, besides its arguments and its model."""

    asked: DType | None  # by the region around it
    own_flags: flags.Flags | None  # of a region inside that one, such as an fp32 guard
    has_gradients: bool
    source: str  # file:line

    @staticmethod
    def here() -> Setting:
        region = active.current.get()
        policy = region and region.policy
        return Setting(
            (region.stands_for or policy.dtype) if region and policy else None,
            flags.changed_by_model(TORCH_FLOATS[policy.dtype]) if policy else None,
            torch.is_grad_enabled(),
            next(iter(source_lines()), "?:1"),
        )


class Call(NamedTuple):
    """One call of a module or a function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Listener = Callable[[Call], Any]  # it makes the call, and returns the result


def tensors_by_path(result: Any) -> dict[str, Tensor]:
    """Return the tensors in what a call has returned, but for those of a cache."""
    if isinstance(result, Tensor):
        return {"": result}
    return {path: each for path, each in leaves_with_paths(result) if isinstance(each, Tensor)}


def _is_narrow(value: Any) -> bool:
    """Return True for a 16-bit tensor or dtype."""
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype in LOW


def _widened(value: Any) -> Any:
    """Return a 16-bit tensor or dtype in fp32, and any other value as it is."""
    if not _is_narrow(value):
        return value
    return value.float() if isinstance(value, Tensor) else torch.float32


def _with_widened(nest: Any) -> Any:
    """Return the nest with `_widened` applied, or the very nest if that changes nothing."""
    return (
        map_leaves(_widened, nest) if any(_is_narrow(each) for _, each in leaves_with_paths(nest)) else nest
    )


class _Functions(mode.Spectator):
    """Hands the top-level calls of PyTorch's functions to the listener."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or not self._calls.is_at_top_level():
            return func(*args, **(kwargs or {}))
        return self._calls.hand_over(Call(func, args, kwargs or {}))


class Calls:
    """Gives each call of a module its path in its model, and shows the top-level calls to a listener."""

    def __init__(self, regions: Regions, models: Models, undos: Undos) -> None:
        self.regions, self.models = regions, models
        self.listener: Listener | None = None
        self.keeps_showing_functions = False  # outside regions too, from the first region or model on
        regions.on_entry = self._show_functions
        self._call_module = call_module = nn.Module.__call__

        @functools.wraps(call_module)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return call_module(module, *args, **kwargs)
            if (caller := running.get()) is None:
                return self._call_outermost(module, args, kwargs)
            if is_criterion(caller.module) and has_weights(module) and not is_criterion(module):
                return self._run_module(module, args, kwargs)
            if active.current.get() is not None:  # which follows modules, if it needs to
                return call_module(module, *args, **kwargs)
            token = running.set(Frame(module, caller, not torch.is_grad_enabled()))
            try:
                return call_module(module, *args, **kwargs)
            finally:
                running.reset(token)

        patch(undos, nn.Module, "__call__", call)
        for each in (call, self._call_outermost, self._run_module, _Functions.__torch_function__):
            private.only_inlined(each, with_callees=False)

    def is_at_top_level(self) -> bool:
        """Return whether there is a listener, and the script's own step is what makes a call now."""
        return not (
            self.listener is None
            or is_nested.get()
            or running.get()
            or private.in_backward()
            or is_compiling()
            or private.needs_pytorch_ops()
            or torch.utils.data.get_worker_info()
        )

    def hand_over(self, call: Call) -> Any:
        assert self.listener is not None
        with assigned(is_nested, True), mode.without_spectator():
            return self.listener(call)

    def _show_functions(self, undos: Undos) -> None:
        """Show the listener this thread's calls of functions too, until `undos` is run or for good."""
        if self.is_at_top_level() and mode.spectator() is None:
            mode.push(Undos() if self.keeps_showing_functions else undos, _Functions(self))

    def _call_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.is_at_top_level():
            if self.keeps_showing_functions:
                self._show_functions(Undos())
            return self.hand_over(Call(module, args, kwargs))
        return self._run_module(module, args, kwargs)

    def _run_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Call a module as a part of its model. With --cast-modules that is a region, with fp32 results."""
        regions, owner, is_inference = self.regions, self.models.owner(module), not torch.is_grad_enabled()
        if regions.policy.level == "O2" and regions.request.first_step is None:
            _mark_masters(owner)
        with assigned(running, outermost := Frame(owner, None, is_inference)):
            running.set(Frame(module, outermost, is_inference))
            is_outside = (region := active.current.get()) is None or region.low_dtype is None
            if not (regions.request.casts_modules and is_outside and has_weights(module)):
                return self._call_module(module, *args, **kwargs)
            with regions.block(regions.policy.dtype):
                result = self._call_module(module, *args, **kwargs)
        return result if next(module.parameters()).dtype in LOW else _with_widened(result)

    def replay(self, call: Call, setting: Setting, *, is_all_cast: bool = False) -> Any:
        """Make a call again inside a `Step`, where the policy under test stands in for each region's.

        Unless `is_all_cast`, a call from outside any region is not cast."""
        function, args, kwargs = call
        imposed = active.imposed()
        assert imposed is not None
        if imposed.is_exact:
            args, kwargs = _with_widened((args, kwargs))
        with ExitStack() as blocks:
            blocks.enter_context(pytorch().grad_mode(setting.has_gradients))  # a model may differentiate
            if setting.asked is not None:
                blocks.enter_context(self.regions.block(setting.asked))
            elif not is_all_cast:
                blocks.enter_context(auto_cast(False))
            if setting.own_flags is not None and not imposed.is_exact:
                blocks.enter_context(Block(flags.overwrite, setting.own_flags))
            # A frame at the script's line, which findings and tracebacks name.
            file, _, line = setting.source.rpartition(":")
            at_line = types.FunctionType(_AT_LINE.replace(co_filename=file, co_firstlineno=int(line)), {})
            return at_line(functools.partial(function, *args, **kwargs))


def _mark_masters(model: nn.Module) -> None:
    """Have ops read an fp32 model's weights in 16 bits, as a replay at O2 has imitated.

    `decorate` would leave a record on the modules, and a pickle of them would then need amp."""
    weights = list(model.parameters())
    if weights and not any(hasattr(x, UPDATES) or x.dtype in LOW or shards.is_sharded(x) for x in weights):
        modules.mark_masters(model, lowered_parameters([model], []))
        installation.notice_marks()

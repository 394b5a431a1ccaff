"""A script's top-level calls: those of a module from outside any other, and of functions between.

The models' code runs inside them. So a call can be repeated, or stored and replayed, with no loss function.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

from amp.casting.context import auto_cast
from amp.casting.weights import lowered_parameters
from amp.frontends.paths import Frame, running
from amp.frontends.weights import UPDATES
from amp.policy import active
from amp.scripts.hooks import Call, Hooks
from amp.scripts.models import Models, has_weights, is_criterion
from amp.scripts.regions import Asked, Regions
from amp.steps.outputs import leaves_with_paths
from amp.support.blocks import Undos, assigned
from amp.support.messages import source_lines
from amp.support.nests import map_leaves
from amp.support.patches import patch

# Whether a listener has a call in hand, or amp is at work, so that what runs is not the top level.
is_nested: ContextVar[bool] = ContextVar("amp_nested_call", default=False)
SCALARS = (bool, int, float, str, type(None))
_AT_LINE = (lambda function: function()).__code__


class Setting(NamedTuple):
    """All that a call depends on, besides its arguments and its model."""

    asked: Asked | None  # by the region around it
    own_flags: Any  # of a region inside that one, such as an fp32 guard
    has_gradients: bool
    source: str  # file:line


Listener = Callable[[Call], Any]  # it makes the call, and returns the result


class Calls:
    """Gives each call of a module its path in its model, and shows the top-level calls to a listener."""

    def __init__(self, hooks: Hooks, regions: Regions, models: Models, undos: Undos) -> None:
        self.hooks, self.regions, self.models = hooks, regions, models
        self.listener: Listener | None = None
        self.keeps_showing_functions = False  # outside regions too, from the first region or model on
        regions.on_entry = self._show_functions
        self._call_module = call_module = hooks.module.__call__
        is_traced, is_grad_enabled = hooks.is_traced, hooks.frontend.is_grad_enabled

        @functools.wraps(call_module)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_traced():
                return call_module(module, *args, **kwargs)
            if (caller := running.get()) is None:
                return self._call_outermost(module, args, kwargs)
            if is_criterion(caller.module) and has_weights(module) and not is_criterion(module):
                return self._run_module(module, args, kwargs)
            if active.current.get() is not None:  # which follows modules, if it needs to
                return call_module(module, *args, **kwargs)
            token = running.set(Frame(module, caller, not is_grad_enabled()))
            try:
                return call_module(module, *args, **kwargs)
            finally:
                running.reset(token)

        patch(undos, hooks.module, "__call__", call)
        for each in (call, self._call_outermost, self._run_module):
            hooks.keep_from_compiler(each)

    def setting(self) -> Setting:
        """Return that of a call which is made here."""
        region = active.current.get()
        policy = region and region.policy
        return Setting(
            (region.stands_for or Asked(policy.dtype)) if region and policy else None,
            self.hooks.own_flags(policy.dtype) if policy else None,
            self.hooks.frontend.is_grad_enabled(),
            next(iter(source_lines()), "?:1"),
        )

    def tensors_by_path(self, result: Any) -> dict[str, Any]:
        """Return the tensors in what a call has returned, but for those of a cache."""
        if isinstance(result, tensor := self.hooks.tensor):
            return {"": result}
        return {path: each for path, each in leaves_with_paths(result) if isinstance(each, tensor)}

    def widened(self, nest: Any) -> Any:
        """Return the nest with its 16-bit tensors and dtypes in fp32, or the very nest if it has none."""
        hooks = self.hooks
        if not any(hooks.is_narrow(each) for _, each in leaves_with_paths(nest)):
            return nest
        return map_leaves(lambda each: hooks.widened(each) if hooks.is_narrow(each) else each, nest)

    def is_at_top_level(self) -> bool:
        """Return whether there is a listener, and the script's own step is what makes a call now."""
        return not (self.listener is None or is_nested.get() or running.get() or self.hooks.is_busy())

    def hand_over(self, call: Call) -> Any:
        assert self.listener is not None
        with assigned(is_nested, True), self.hooks.inside_call():
            return self.listener(call)

    def _show_functions(self, undos: Undos) -> None:
        """Show the listener this thread's calls of functions too, until `undos` is run or for good."""
        if self.is_at_top_level():
            self.hooks.show_functions(self, Undos() if self.keeps_showing_functions else undos)

    def _call_outermost(self, module: Any, args: Any, kwargs: Any) -> Any:
        if self.is_at_top_level():
            if self.keeps_showing_functions:
                self._show_functions(Undos())
            return self.hand_over(Call(module, args, kwargs))
        return self._run_module(module, args, kwargs)

    def _run_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Call a module as a part of its model. With --cast-modules that is a region, with fp32 results."""
        regions, owner = self.regions, self.models.owner(module)
        is_inference = not self.hooks.frontend.is_grad_enabled()
        if regions.policy.level == "O2" and regions.request.first_step is None:
            self._mark_masters(owner)
        with assigned(running, outermost := Frame(owner, None, is_inference)):
            running.set(Frame(module, outermost, is_inference))
            is_outside = (region := active.current.get()) is None or region.low_dtype is None
            if not (regions.request.casts_modules and is_outside and has_weights(module)):
                return self._call_module(module, *args, **kwargs)
            with regions.block(Asked(regions.policy.dtype)):
                result = self._call_module(module, *args, **kwargs)
        return result if self.hooks.is_narrow(next(iter(module.parameters()))) else self.widened(result)

    def _mark_masters(self, model: Any) -> None:
        """Have ops read an fp32 model's weights in 16 bits, as a replay at O2 has imitated."""
        hooks, weights = self.hooks, list(model.parameters())
        is_plain = not any(
            hasattr(each, UPDATES) or hooks.is_narrow(each) or hooks.frontend.is_sharded(each)
            for each in weights
        )
        if weights and is_plain:
            hooks.mark_masters(model, lowered_parameters([model], []))

    def replay(self, call: Call, setting: Setting, *, is_all_cast: bool = False) -> Any:
        """Make a call again inside a `Step`, where the policy under test stands in for each region's.

        Unless `is_all_cast`, a call from outside any region is not cast."""
        function, args, kwargs = call
        imposed = active.imposed()
        assert imposed is not None
        if imposed.is_exact:
            args, kwargs = self.widened((args, kwargs))
        with ExitStack() as blocks:
            blocks.enter_context(self.hooks.frontend.grad_mode(setting.has_gradients))  # it may differentiate
            if setting.asked is not None:
                blocks.enter_context(self.regions.block(setting.asked))
            elif not is_all_cast:
                blocks.enter_context(auto_cast(False))
            if setting.own_flags is not None and not imposed.is_exact:
                blocks.enter_context(self.hooks.with_flags(setting.own_flags))
            # A frame at the script's line, which findings and tracebacks name.
            file, _, line = setting.source.rpartition(":")
            at_line = types.FunctionType(_AT_LINE.replace(co_filename=file, co_firstlineno=int(line)), {})
            return at_line(functools.partial(function, *args, **kwargs))

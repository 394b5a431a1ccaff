"""Running a call by its plan: on amp's primitive, or else on PyTorch's kernels."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from amp.frontends.torch import native, private
from amp.frontends.torch.plan.bindings import BINDINGS
from amp.frontends.torch.plan.invocation import Invocation, taken
from amp.frontends.torch.plan.planner import Conversion, Plan
from amp.frontends.torch.plan.routes import Method
from amp.frontends.torch.run import fallback, statistics
from amp.frontends.torch.run.bound import STATE, BoundPrimitive, apply_primitive, exact_readers
from amp.frontends.torch.run.fallback import TensorSaturation
from amp.frontends.torch.run.recipes import run_recipe
from amp.frontends.torch.run.weight_casts import cast_once
from amp.frontends.torch.run.zero_copy import can_share_memory
from amp.frontends.torch.tensors import CONVERSIONS
from amp.primitives.base import ShapeError
from amp.primitives.quantised import Tally

_CASTS = Conversion.CAST, Conversion.CAST_ONCE
# Whether an operand is cast before a product depends on whether it is a weight, or a view of one.
_READERS = exact_readers(("is_leaf",), ("_base", (type,)))
_MOST_BOUND = 1024
_bound: dict[Hashable, BoundPrimitive] = {}
if hasattr(os, "register_at_fork"):  # a child has other threads
    os.register_at_fork(after_in_child=_bound.clear)


class _Runner:
    """Runs the calls of one function by one plan."""

    def __init__(self, plan: Plan, function: Callable[..., Any]) -> None:
        self._plan, self._function = plan, function
        self._unguarded = replace(plan, statistics=()) if plan.statistics else plan
        self._slots = [slot for slot in plan.primitive_operands if slot is not None]
        self._state = (*STATE, private.allows_fused_attention) if plan.op.name == "attention" else STATE
        self._is_in_order = [key for key, _ in self._slots] == list(range(len(self._slots)))

    def run(
        self, args: Sequence[Any], kwargs: dict[str, Any], saturation: TensorSaturation | None = None,
        tally: Tally | None = None,
    ) -> Any:  # fmt: skip
        """Run a call, with PyTorch's autocast off. A recipe counts what it clips and flushes in `tally`."""
        plan, slots = self._plan, self._slots
        if plan.masters:
            with private.without_native_autocast():
                args, kwargs = fallback.with_masters_rounded(plan, args, kwargs, saturation)
        if plan.before_primitive:
            with private.without_native_autocast():
                args, kwargs = fallback.converted_arguments(
                    plan, plan.before_primitive, args, kwargs, saturation
                )
        if slots:
            with private.without_function_modes():
                try:
                    key = self, saturation is None, native.signature(_READERS, self._state, args, kwargs)
                    bound = _bound.get(key) or self._bind(key, args, kwargs)
                except RuntimeError:
                    bound = None
                if bound is not None:
                    operands = args[: len(slots)] if self._is_in_order else taken(args, kwargs, slots)
                    try:
                        if bound.records:
                            return apply_primitive(bound, saturation, *operands)[0]
                        operands = bound.with_mask(operands) if bound.draws else operands
                        return bound.forward.run(operands, bound.compute_forward, saturation)[0]
                    except ShapeError:  # PyTorch refuses the call in its own words
                        pass
        with private.without_native_autocast():
            if plan.statistics and (
                guard := statistics.guard_of(updated := taken(args, kwargs, plan.statistics))
            ):
                result = fallback.run_on_pytorch(self._unguarded, self._function, args, kwargs, saturation)
                guard.after(updated)
                return result
            if plan.recipe is None:
                return fallback.run_on_pytorch(plan, self._function, args, kwargs, saturation)
            call = Invocation(plan.op, self._function, args, kwargs, plan.operands)
            return run_recipe(plan, call, tally, saturation)

    def _bind(self, key: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> BoundPrimitive | None:
        """Return the call's primitive, and keep it under `key`. Return None if none can take the call."""
        call = Invocation(self._plan.op, self._function, args, kwargs, self._slots)
        binding = BINDINGS[self._plan.op.spelling]
        floats = call.operands[: binding.cast]
        if not can_share_memory(call.operands) or not all(map(Tensor.is_floating_point, floats)):
            return None
        try:
            if (primitive := binding.primitive(*args, **kwargs)) is None:
                return None
        except ShapeError:
            return None
        bound = BoundPrimitive(self._plan, primitive, call)
        if key[-1] is not None:
            if len(_bound) >= _MOST_BOUND:
                _bound.clear()
            _bound[key] = bound
        return bound

    def as_function(self) -> Callable[..., Any]:
        """Return a function of the call's own arguments that runs it, in as few calls as the plan allows."""
        plan, function, run = self._plan, self._function, self.run
        dtype = plan.dtype
        casts: Any = [
            (key, conversion is Conversion.CAST_ONCE)
            for (key, index), conversion in plan.conversions
            if type(key) is int and index is None and conversion in _CASTS
        ]

        def run_by_plan(*args: Any, **kwargs: Any) -> Any:
            return run(args, kwargs)

        def run_on_cast_operands(*args: Any, **kwargs: Any) -> Any:
            operands = list(args)
            for at, is_kept in casts:
                operands[at] = cast_once(args[at], dtype) if is_kept else CONVERSIONS[dtype](args[at])
            with private.without_native_autocast():
                return function(*operands, **kwargs)

        only_converts = plan.method is Method.NATIVE and not (plan.masters or plan.statistics or self._slots)
        chosen = (
            run_on_cast_operands if only_converts and len(casts) == len(plan.conversions) else run_by_plan
        )
        private.only_inlined(chosen)
        return chosen


runner_of = functools.lru_cache(maxsize=4096)(_Runner)

"""Loss scaling for a script: its own scaler goes on working, and amp stands in for a missing one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from amp.compat.scaler import GradScaler
from amp.frontends import events
from amp.frontends.protocol import parameters_of
from amp.policy import status
from amp.scaling import ranks
from amp.scaling.finite import unscale_all
from amp.scaling.rule import ScaleRule, ScaleState, advance
from amp.scripts import notices
from amp.scripts.calls import Calls, is_nested
from amp.support.blocks import Undos, assigned
from amp.support.dtypes import FLOAT16
from amp.support.patches import patch

# Lower and quicker to grow than a scaler's defaults, since the script expects no step to be skipped.
_FIRST_SCALE = 1024.0
_RULE = ScaleRule(growth_interval=200)
_PATIENCE = 32  # overflows in a row


class Scaling:
    """Stands in each of the script's backward passes."""

    def __init__(self, calls: Calls, undos: Undos) -> None:
        self._regions, self._models, self._frontend = calls.regions, calls.models, calls.hooks.frontend
        # Told of each pass before it runs: its outputs, and their gradients.
        self.before_backward: Callable[[Any, Any], None] = lambda *_: None
        self.after_scaling: Callable[[Any, Any], None] = lambda *_: None  # told of a loss, and its multiple
        self.holds_weights = False  # whether every gradient is thrown away, so that no weight moves
        self._state = ScaleState(self._regions.policy.loss_scale or _FIRST_SCALE)
        self._has_own_scaler = self._has_passed = False
        self._overflows = 0  # in a row
        self._spoilt: set[int] = set()  # the ids of the weights whose gradients an overflow has cost
        calls.hooks.follow_backward(self._backward, undos)
        calls.hooks.before_steps(self._before_step, undos)
        for kind in (*calls.hooks.scalers, GradScaler):
            patch(undos, kind, "scale", self._noticing(kind.scale))

    def _noticing(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(scale)
        def noticed(scaler: Any, outputs: Any) -> Any:
            self._has_own_scaler |= scaler.is_enabled()
            with assigned(is_nested, True):  # a captured loss is the one before this
                self.after_scaling(outputs, scaled := scale(scaler, outputs))
            return scaled

        return noticed

    def _backward(self, outputs: Any, gradients: Any, run: Callable[[Any], Any]) -> Any:
        """Run a pass that the script has started, or one of a replay."""
        if events.observers.get():
            return run(outputs)
        with assigned(is_nested, True):
            self.before_backward(outputs, gradients)
            if self.holds_weights:
                weights = self._weights(outputs)
                run(outputs)
                return self._discard(weights)
            if (asked := self._regions.asked) is None:
                if not self._has_passed:
                    notices.tell_if_no_region(self._regions.request)
                self._has_passed = True
                return run(outputs)
            policy = self._regions.policy_for(asked)
            is_ours = asked.dtype != FLOAT16 or policy.loss_scale or self._regions.request.casts_modules
            scales = policy.dtype == FLOAT16 and policy.level != "O0" and is_ours and not self._has_own_scaler
            flag = status.latest.get()
            saturates = flag is not None and bool(flag.register or (flag.profile and flag.profile.saturates))
            if not (scales or (saturates and self._has_own_scaler)):
                return run(outputs)
            return self._run_scaled(run, outputs, bool(scales))

    def _run_scaled(self, run: Callable[[Any], Any], outputs: Any, scales: bool) -> None:
        """Run a pass, and leave its gradients as the script expects them: under no scale of amp's.

        A device that saturates leaves no inf for the script's own scaler to find, so that is put in."""
        frontend, found, weights = self._frontend, status.FoundInf(), self._weights(outputs)
        scales = scales and all(frontend.dtype(each) != FLOAT16 for each in weights)
        scale = self._state.scale if scales else 1.0
        if scales:
            unscale_all(_gradients(weights), 1 / scale)  # what earlier passes have added up
        with frontend.grad_mode(True):
            scaled = tuple(frontend.scale(each, scale, lambda: found) for each in outputs)
        run(scaled)
        gradients = _gradients(weights)
        overflowed = (scales and not unscale_all(gradients, scale)) or found.overflowed
        (overflowed,) = ranks.any_rank([overflowed], gradients, ranks.running_job(gradients))
        if overflowed and self._has_own_scaler:
            frontend.unscale(gradients, math.inf)
        elif overflowed:
            self._discard(weights)
        if scales:
            self._advance(overflowed)

    def _weights(self, outputs: Any) -> list[Any]:
        """Return the tensors that a pass may reach. A reentrant checkpoint hides some from the tape."""
        reached = (leaf for each in outputs for leaf in self._frontend.leaves_of(each))
        held = (each for model in self._models.with_weights() for each in model.parameters())
        return [each for each in dict.fromkeys([*reached, *held]) if each.requires_grad]

    def _discard(self, weights: list[Any]) -> None:
        """Zero the gradients, for a script that updates by hand, and have optimizers skip these weights."""
        for each in weights:
            if each.grad is not None:
                self._frontend.gradient_buffer(each.grad).detach().zero_()
                self._spoilt.add(id(each))

    def _advance(self, overflowed: bool) -> None:
        self._state = advance(self._state, _RULE, not overflowed)
        self._overflows = self._overflows + 1 if overflowed else 0
        if self._overflows == _PATIENCE:
            notices.tell(
                f"the gradients were inf or NaN in {_PATIENCE} backward passes in a row, and those steps "
                "were skipped. `amp diagnose` finds the cause"
            )

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Make the optimizer pass over the weights that an overflow has reached, also in its closure."""
        closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        if closure is None:
            self._skip(optimizer)
            return None

        def then_skip() -> Any:
            loss = closure()
            self._skip(optimizer)
            return loss

        def swapped(value: Any) -> Any:
            return then_skip if value is closure else value

        return tuple(map(swapped, args)), {name: swapped(each) for name, each in kwargs.items()}

    def _skip(self, optimizer: Any) -> None:
        for weight in parameters_of(optimizer) if self._spoilt else ():
            if id(weight) in self._spoilt:
                self._spoilt.remove(id(weight))
                weight.grad = None


def _gradients(weights: list[Any]) -> list[Any]:
    return [each.grad for each in weights if each.grad is not None]

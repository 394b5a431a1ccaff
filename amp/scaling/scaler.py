"""The one loss scaler. `amp.GradScaler` adds Paddle's and PyTorch's spellings to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from amp.frontends.protocol import frontend_of, parameters_of
from amp.policy import devices, status
from amp.policy.status import FoundInf
from amp.scaling import ranks
from amp.scaling.finite import check_finite, refuse_underflow, status_is_clean
from amp.scaling.rule import ScaleRule, ScaleState, advance
from amp.scaling.step_state import GradientCheck, Overflow, StepState, step_or_undo
from amp.support.files import PathLike
from amp.support.messages import refuse_paddle
from amp.support.nests import leaves, map_leaves
from amp.support.peers import Peers
from amp.support.warnings import OverflowWarning, ScalerWarning, warn

# Skips in a row, at a scale that cannot drop, before the user is told.
_SKIPS_BEFORE_WARNING = 10
_MOST_ROUNDS = 32  # of scaling and unscaling by hand in one iteration; more means that `update()` is missing
_ALREADY_UNSCALED = "unscale_() or step() has already unscaled these gradients; call update() first"
_NO_UPDATE = (
    "the last iteration ended without update(), so it did not move the loss scale. "
    "That is harmless after an interrupt; otherwise call scaler.update() after scaler.step()"
)


class LossScaler:
    """Scales a loss, unscales its gradients, skips the steps that overflow, and moves the scale by a rule."""

    def __init__(
        self, state: ScaleState, rule: ScaleRule, *, enabled: bool = True, device: PathLike | None = None
    ) -> None:
        self._state = state
        self._rule = rule
        self._enabled = enabled
        self._device = None if device is None else devices.get_profile(device).source
        self._step = StepState()
        self._last_factor: float | None = None
        self._last_flagged = False
        self._skipped = False
        self._stuck_steps = 0
        self._backward_passes = 0
        self._optimizers: dict[int, weakref.ref[Any]] = {}  # all that it has unscaled, by id

    @property
    def skipped(self) -> bool:
        """Return whether this step overflowed. The answer lasts through `update()`, until the next check."""
        return self._skipped

    @property
    def skipped_steps(self) -> int:
        """Return how many steps have overflowed so far, this one included."""
        return self._state.skipped_steps + (self._skipped and bool(self._step.checks))

    def get_scale(self) -> float:
        """Return the current scale, or 1 while disabled."""
        return self._state.scale if self._enabled else 1.0

    def scale(self, outputs: Any) -> Any:
        """Return the loss, or each value of a nest, times the scale, in at least fp32."""
        if not self._enabled:
            return outputs
        self._begin_iteration()
        self._step.rounds += self._step.ends_round
        self._step.ends_round = False
        if self._step.rounds > _MOST_ROUNDS:
            raise RuntimeError(
                f"gradients were unscaled {_MOST_ROUNDS} times with no update(), so the scale cannot move; "
                "call scaler.update() after each iteration, and sum micro-batches before unscale_()"
            )
        factor = (self._step.factor_applied and self._step.factor) or self._state.scale
        scaled = map_leaves(lambda loss: self._scale_one(loss, factor), outputs)
        self._step.factor = self._last_factor = factor
        return scaled

    def _begin_iteration(self) -> None:
        self._drop_interrupted_step()
        checks = self._step.checks.values()
        if not self._rule.dynamic and checks and all(check.stepped for check in checks):
            self.update()  # a fixed scale needs no call from the user

    def _scale_one(self, loss: Any, factor: float) -> Any:
        if isinstance(loss, int | float | np.ndarray | np.generic):
            status.listen(self._step.found_inf)
            self._step.listens = self._step.factor_applied = True
        if type(loss) in (int, float):
            return loss * factor
        if self._rule.dynamic and getattr(loss, "requires_grad", False):
            self._step.note_loss(loss)
        return frontend_of(loss).scale(loss, factor, functools.partial(self._before_backward, factor))

    def _before_backward(self, factor: float) -> FoundInf:
        """Tell the current iteration that backward has begun. `scale()` may have run in an earlier one."""
        self._backward_passes += 1
        return self._step.before_backward(factor)

    def unscale_(self, optimizer: Any) -> bool:
        """Divide the gradients by the scale, in place, and return whether the step may be taken.

        Takes an optimizer, or any nest of hand-written gradients.
        """
        if not self._enabled:
            return True
        if self._step.unscaling is not None:
            warn(
                "unscale_() was interrupted and left the gradients partly scaled, so this step is dropped",
                ScalerWarning,
            )
            self._drop_interrupted_step()
        current = self._step
        if id(optimizer) in current.checks:
            # Once is an interrupt. A loop with no `update()` would never move the scale, nor free a gradient.
            if id(optimizer) in current.restarted or not current.has_started_over(optimizer):
                raise RuntimeError(_ALREADY_UNSCALED)
            warn(_NO_UPDATE, ScalerWarning)
            del current.checks[id(optimizer)]
            current.restarted.add(id(optimizer))
        flagged = current.found_inf.overflowed
        has_optimizer = hasattr(optimizer, "param_groups")
        if has_optimizer:
            with suppress(TypeError):  # it may take no weak reference
                self._optimizers[id(optimizer)] = weakref.ref(optimizer)
            gradients = [each for each in parameters_of(optimizer) if each.grad is not None]
            finite = not gradients or current.unscale_parameters(
                optimizer, gradients, self._factor_in_gradients()
            )
        else:
            gradients = list(leaves(optimizer))
            if current.has_unscaled(gradients):
                raise RuntimeError(_ALREADY_UNSCALED)
            scale = current.factor or self._state.scale
            refuse_underflow(gradients, scale)
            current.ends_round = True
            finite = current.unscale(gradients, scale)
            flagged = flagged or (not current.listens and self._latest_run_overflowed())
        tensors = parameters_of(optimizer) if has_optimizer else gradients
        flagged, overflowed, has_gradients = self._any_rank([flagged, not finite, bool(gradients)], tensors)
        current.found_inf.overflowed = flagged  # a status flag does not say whose gradient overflowed
        finite = not (has_gradients and (flagged or overflowed))
        current.record(GradientCheck(optimizer, finite, has_gradients, stepped=not has_optimizer))
        self._skipped = not all(each.finite for each in current.checks.values())
        current.unscaling = None
        return finite

    def _any_rank(self, flags: list[bool], tensors: list[Any]) -> list[bool]:
        return ranks.any_rank(flags, tensors, self._job(tensors))

    def _job(self, tensors: list[Any]) -> Peers | None:
        """Return the ranks that skip a step together."""
        return ranks.joined

    def _drop_interrupted_step(self) -> None:
        """Drop the gradients and start afresh if Ctrl-C cut `unscale_` or `step` short."""
        current = self._step
        if current.unscaling is not None or current.stepping:
            owners = [current.unscaling, *(check.owner for check in current.checks.values())]
            for parameter in (each for owner in owners for each in parameters_of(owner)):
                parameter.grad = None
            current.close()
            self._step = StepState()

    def _latest_run_overflowed(self) -> bool:
        """Return whether a saturating device raised its flag, for gradients that skipped `scale()`."""
        flag = status.latest.get()
        if self._device is None and flag is not None and flag is not self._step.earlier_run:
            return flag.read()
        return not status_is_clean(self._device)

    def _factor_in_gradients(self) -> float:
        """Return the factor that the gradients were scaled by, or raise if it cannot be known."""
        if self._step.factor is not None:
            return self._step.factor
        problem = "scale() was not called since the last update()"
        way_out = "Call zero_grad(), then scaler.scale(loss).backward()"
        if self._last_flagged:
            raise RuntimeError(f"{problem}, and the backward pass before it overflowed. {way_out}")
        if self._last_factor not in (None, self._state.scale):
            raise RuntimeError(
                f"{problem}, and the scale has changed, so the scale of these gradients is unknown. {way_out}"
            )
        warn(
            f"{problem}, yet the gradients are divided by the scale; call scaler.scale(loss).backward()",
            ScalerWarning,
        )
        return self._state.scale

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale if that is still to do, then call `optimizer.step` unless a gradient overflowed.

        A closure calls `scale(loss).backward()`. It runs again at a lower scale if its gradients overflow."""
        if not hasattr(optimizer, "param_groups"):
            refuse_paddle(optimizer)
            raise TypeError(
                f"step() takes an optimizer, not {type(optimizer).__name__}; "
                "for hand-written gradients, apply the update yourself if unscale_(gradients) returns True"
            )
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if closure := next(filter(callable, (*args, kwargs.get("closure"))), None):
            self._begin_iteration()
        earlier = self._step.checks.get(id(optimizer))
        self._step.stepping = True
        try:
            if earlier is not None and not earlier.stepped and self._step.unscaling is None:
                self._step.refuse_backward_since(earlier)
            elif closure is None or self._step.factor_applied:
                self.unscale_(optimizer)
            check = self._step.checks.get(id(optimizer), GradientCheck(optimizer, True, False))
            if closure is not None:
                evaluate = functools.partial(self._evaluate, optimizer, closure, not check.has_gradients)
                result = step_or_undo(optimizer, evaluate) if check.finite else None
                check = self._step.checks.get(id(optimizer), check)
            else:
                result = optimizer.step(*args, **kwargs) if check.finite and check.has_gradients else None
        except Exception:  # unlike after an interrupt, the caller may fix the cause and try again
            self._step.stepping = False
            raise
        check.stepped = True
        self._step.stepping = False
        return result

    def _evaluate(self, optimizer: Any, closure: Callable[[], Any], may_repeat: bool) -> Any:
        """Run the closure and unscale its gradients. Running it again would drop any from before the step."""
        parameters = parameters_of(optimizer)
        while True:
            self._step.reopen(optimizer)
            self._step.stepping = False  # or `scale` would take this step for one that was interrupted
            passes, loss, current = self._backward_passes, closure(), self._step
            current.factor = current.factor or self._state.scale  # for gradients that never were scaled
            if self._backward_passes == passes and id(optimizer) not in current.checks:
                current.reopen(optimizer)
            if id(optimizer) not in current.checks:
                self.unscale_(optimizer)
            if current.checks[id(optimizer)].finite:
                return loss
            lower = max(current.factor * self._rule.backoff_factor, self._rule.min_scale)
            can_help = may_repeat and self._rule.dynamic and lower < current.factor and check_finite(loss)
            if self._any_rank([not can_help], parameters)[0]:
                raise Overflow
            for parameter in parameters:
                parameter.grad = None
            current.carried = current.still_scaled(self._optimizers)
            self._state = replace(self._state, scale=lower, clean_streak=0)
            current.factor, current.found_inf.overflowed = self._state.scale, False

    def update(self, new_scale: Any = None) -> None:
        """End the iteration and move the scale. Without a checked gradient since the last call, it stays."""
        if not self._enabled:
            return
        if self._step.unscaling is not None:
            self._drop_interrupted_step()
        state = self._state
        forced = None if new_scale is None else ScaleState(new_scale).scale
        checked = [check.finite for check in self._step.checks.values() if check.has_gradients]
        if checked:
            self._state = advance(state, self._rule, all(checked))
            self._last_flagged = self._step.found_inf.overflowed
            self._step.close()
            moves = self._step.factor not in (None, self._state.scale if forced is None else forced)
            carried = self._step.still_scaled(self._optimizers) if moves else self._step.carried
            self._step = StepState(carried=carried)
        else:
            self._step.checks.clear()  # between micro-batches the factor and `found_inf` still stand
            self._step.restarted.clear()
            self._step.stepping = False
        if forced is not None:
            self._state = replace(self._state, scale=forced)
        if checked:
            self._count_stuck_steps(stuck=not all(checked) and self._state.scale >= state.scale)

    def _count_stuck_steps(self, stuck: bool) -> None:
        """Count the skips in a row at a scale that cannot drop, and warn when there are many."""
        at_floor = not self._rule.dynamic or self._state.scale <= self._rule.min_scale
        self._stuck_steps = self._stuck_steps + 1 if stuck and at_floor else 0
        if self._stuck_steps == _SKIPS_BEFORE_WARNING:
            cause = (
                "Lower the fixed scale, or look for inf or NaN in the forward pass"
                if self._state.scale > self._rule.min_scale
                else "No loss scale cures that: the forward pass is most likely producing inf or NaN"
            )
            warn(
                f"{_SKIPS_BEFORE_WARNING} steps in a row were skipped at loss scale {self._state.scale:g}, "
                f"which cannot drop. {cause}. amp.diagnose names the op",
                OverflowWarning,
            )

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data only, so that a pickle names none of the classes inside the scaler."""
        if (current := self._step).checks:
            raise RuntimeError("a scaler cannot be copied between unscale_() or step() and update()")
        step = current.factor, current.factor_applied, current.found_inf.overflowed
        parts = {"_state": asdict(self._state), "_rule": asdict(self._rule), "_step": step}
        return {**vars(self), **parts, "_optimizers": {}}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update({"_backward_passes": 0, "_optimizers": {}, **stored})
        if (old := vars(self).pop("_ledger", None)) is not None:  # a pickle that holds objects
            factor, applied, overflowed = old.factor, old.settled, old.latch.overflowed
        else:
            self._state, self._rule = ScaleState(**stored["_state"]), ScaleRule(**stored["_rule"])
            factor, applied, overflowed = stored["_step"]
        self._step = StepState(factor, applied)
        self._step.found_inf.overflowed = overflowed

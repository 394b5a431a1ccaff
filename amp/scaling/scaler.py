"""The one loss scaler. `amp.GradScaler` adds Paddle's and PyTorch's spellings to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from amp.frontends.protocol import DeviceScale, frontend_of, is_optimizer, parameters_of
from amp.policy import devices, status
from amp.policy.status import FoundInf
from amp.scaling import ranks
from amp.scaling.finite import check_finite, refuse_underflow, status_is_clean
from amp.scaling.rule import ScaleRule, ScaleState, advance
from amp.scaling.scale_store import ScaleStore
from amp.scaling.step_state import GradientCheck, Overflow, StepState, step_or_undo
from amp.scaling.stuck import StuckCounter
from amp.support.files import PathLike
from amp.support.nests import leaves, map_leaves
from amp.support.peers import Peers
from amp.support.warnings import ScalerWarning, warn

_MOST_ROUNDS = 32  # of scaling and unscaling by hand in one iteration; more means that `update()` is missing
_UNSTORED = ("_store", "_finite", "_optimizers", "_stuck", "_may_have_strays")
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
        self._store = ScaleStore(state)
        self._rule = rule
        self._enabled = enabled
        self._device = None if device is None else devices.get_profile(device).source
        self._step = StepState()
        self._last_factor: float | None = None
        self._last_flagged = False
        self._finite: list[Any] = []  # of each check of the latest step, as a bool or still on the device
        self._stuck = StuckCounter()
        self._may_have_strays = True  # whether a loss may have leaves that belong to no known optimizer
        self._backward_passes = 0
        self._optimizers: dict[int, weakref.ref[Any]] = {}  # all that it has unscaled, by id

    @property
    def _state(self) -> ScaleState:
        self._catch_up_with_device()
        return self._store.state

    @_state.setter
    def _state(self, state: ScaleState) -> None:
        if self._step.factor_applied:  # these gradients keep the scale that the device has now
            self._catch_up_with_device()
            self._store.is_ahead = False
        self._store.replace(state)
        if not self._step.factor_applied:
            self._push_scale()

    def _catch_up_with_device(self) -> None:
        """Wait for a device that is ahead, and give this iteration's factor its true value."""
        if self._store.is_ahead:
            self._store.fetch()
            self._step.factor = self._step.factor and self._store.state.scale

    def _scale_in_force(self) -> float:
        """Return the factor for this iteration's next gradients. It does not wait for the device."""
        return (self._step.factor_applied and self._step.factor) or self._store.state.scale

    def _push_scale(self) -> None:
        self._store.push(self._scale_in_force())

    @property
    def skipped(self) -> bool:
        """Return whether this step overflowed. The answer lasts through `update()`, until the next check."""
        return not all(self._finite)

    @property
    def skipped_steps(self) -> int:
        """Return how many steps have overflowed so far, this one included."""
        return self._state.skipped_steps + (bool(self._step.checks) and self.skipped)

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
        scaled = map_leaves(self._scale_one, outputs)
        self._step.factor = self._last_factor = self._scale_in_force()
        return scaled

    def _begin_iteration(self) -> None:
        self._drop_interrupted_step()
        checks = self._step.checks.values()
        if not self._rule.dynamic and checks and all(check.stepped for check in checks):
            self.update()  # a fixed scale needs no call from the user

    def _scale_one(self, loss: Any) -> Any:
        if (device := self._store.device_for(loss)) is None:
            self._catch_up_with_device()
        factor = self._scale_in_force()
        if isinstance(loss, int | float | np.ndarray | np.generic):
            status.listen(self._step.found_inf)
            self._step.listens = self._step.factor_applied = True
        if type(loss) in (int, float):
            return loss * factor
        if self._rule.dynamic and getattr(loss, "requires_grad", False):
            self._step.note_loss(loss)
        if device is None:
            return frontend_of(loss).scale(loss, factor, functools.partial(self._before_backward, factor))
        self._push_scale()
        return frontend_of(loss).scale(loss, device.factor, self._before_backward)

    def _before_backward(self, factor: float | None = None) -> FoundInf:
        """Tell the current iteration that backward has begun. `scale()` may have run in an earlier one.

        There is no `factor` if the pass reads the scale on the device, which is the one in force."""
        self._backward_passes += 1
        if factor is not None:
            self._catch_up_with_device()
        return self._step.before_backward(factor or self._scale_in_force())

    def unscale_(self, optimizer: Any) -> bool:
        """Divide the gradients by the scale, in place, and return whether the step may be taken.

        Takes an optimizer, or any nest of hand-written gradients. For a fused optimizer on an accelerator,
        the answer waits for the device only if it is looked at.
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
        has_optimizer = is_optimizer(optimizer)
        finite: Any = True
        if has_optimizer:
            self._may_have_strays |= id(optimizer) not in self._optimizers
            with suppress(TypeError):  # it may take no weak reference
                self._optimizers[id(optimizer)] = weakref.ref(optimizer)
            gradients = [each for each in parameters_of(optimizer) if each.grad is not None]
            if gradients and (device := self._device_that_judges(optimizer)):
                scale = self._factor_in_gradients()
                finite = current.unscale_parameters(optimizer, gradients, scale, device.unscale)
                self._record(GradientCheck(optimizer, finite, has_gradients=True))
                return cast(bool, finite)
            if gradients:
                self._leave_device()
                finite = current.unscale_parameters(optimizer, gradients, self._factor_in_gradients())
        else:
            self._leave_device()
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
        self._record(GradientCheck(optimizer, finite, has_gradients, stepped=not has_optimizer))
        return bool(finite)

    def _record(self, check: GradientCheck) -> None:
        self._step.record(check)
        self._finite = [each.finite for each in self._step.checks.values()]
        self._step.unscaling = None

    def _device_that_judges(self, optimizer: Any) -> DeviceScale | None:
        """Return the scale on the device, if the host need not learn whether this optimizer steps.

        The fused kernel tests its input, which proves the result finite only if the scale is at least 1."""
        device, scale = self._store.device, self._store.state.scale
        if (
            device is None
            or self._step.found_inf.overflowed
            or self._job(parameters_of(optimizer)) is not None
        ):
            return None
        is_usual = self._step.factor in (None, scale) and min(scale, self._rule.min_scale) >= 1
        return device if is_usual and device.lets_skip(optimizer) else None

    def _leave_device(self) -> None:
        """Get ready for a check whose answer the host reads."""
        if self._store.device is not None and self._store.device.is_capturing():
            raise RuntimeError(
                "this step must read its finite check on the host, which a graph cannot capture. Give the "
                "optimizer fused=True and fp32 weights, or call step() and update() after each replay"
            )
        self._catch_up_with_device()

    def _any_rank(self, flags: list[bool], tensors: list[Any]) -> list[bool]:
        return ranks.any_rank(flags, tensors, self._job(tensors))

    def _job(self, tensors: list[Any]) -> Peers | None:
        """Return the ranks that skip a step together."""
        return ranks.joined or (frontend_of(tensors[0]).replica_peers(tensors) if tensors else None)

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
        if self._store.is_in_graph:
            return self._store.state.scale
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
        if not is_optimizer(optimizer):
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
            elif not isinstance(check.finite, bool) and self._store.device is not None:
                result = self._store.device.step(optimizer, check.finite, args, kwargs)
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
            self._push_scale()

    def update(self, new_scale: Any = None) -> None:
        """End the iteration and move the scale. Without a checked gradient since the last call, it stays."""
        if not self._enabled:
            return
        if self._step.unscaling is not None:
            self._drop_interrupted_step()
        checked = [check.finite for check in self._step.checks.values() if check.has_gradients]
        is_unread = bool(checked) and not any(isinstance(each, bool) for each in checked)
        if is_unread and new_scale is None and self._step.factor in (None, self._store.state.scale):
            self._update_on_device(checked)
            return
        forced = None if new_scale is None else ScaleState(new_scale).scale
        state = self._state if checked else self._store.state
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
        self._store.end_iteration(self._scale_in_force())
        if checked:
            self._stuck.note(state, self._store.state, self._rule)

    def _update_on_device(self, checked: list[Any]) -> None:
        """End an iteration whose checks the host has not read. The scale may move in any of those.

        Walking the tape for gradients that no optimizer has shown would slow every step, so that is done
        after a new optimizer, and for as long as it finds some."""
        current = self._step
        if not self._may_have_strays:
            current.loss = None
        pending = current.still_scaled(self._optimizers) if self._rule.dynamic else {}
        self._may_have_strays = bool(pending)
        self._store.advance(checked, self._rule, [gradient for _, gradient, _ in pending.values()])
        current.close()
        self._step, self._last_flagged = StepState(), False
        self._stuck.note_unread(self._store.peek, self._rule)

    def __getstate__(self) -> dict[str, Any]:
        """Return plain data only, so that a pickle names none of the classes inside the scaler."""
        if (current := self._step).checks:
            raise RuntimeError("a scaler cannot be copied between unscale_() or step() and update()")
        parts = {"_state": asdict(self._state), "_rule": asdict(self._rule), "_skipped": self.skipped}
        step = current.factor, current.factor_applied, current.found_inf.overflowed
        kept = {name: value for name, value in vars(self).items() if name not in _UNSTORED}
        return {**kept, **parts, "_step": step, "_stuck_steps": self._stuck.steps}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        rest = dict(stored)
        state, rule, skipped = rest.pop("_state"), rest.pop("_rule"), rest.pop("_skipped")
        if (old := rest.pop("_ledger", None)) is not None:  # a pickle that holds objects
            factor, applied, overflowed = old.factor, old.settled, old.latch.overflowed
        else:
            state, rule = ScaleState(**state), ScaleRule(**rule)
            factor, applied, overflowed = rest.pop("_step")
        LossScaler.__init__(self, state, rule)
        self._stuck = StuckCounter(rest.pop("_stuck_steps"))
        vars(self).update(rest, _finite=[not skipped], _step=StepState(factor, applied))
        self._step.found_inf.overflowed = overflowed

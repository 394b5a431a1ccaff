"""The one loss scaler. `amp.GradScaler` adds Paddle's and PyTorch's spellings to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from amp.frontends.protocol import frontend_of, parameters_of
from amp.policy import devices, status
from amp.policy.status import Latch
from amp.scaling.finite import any_shard, check_finite, refuse_underflow, status_is_clean
from amp.scaling.ledger import Ledger, Overflow, Verdict, step_or_undo
from amp.scaling.rule import ScaleRule, ScaleState, advance
from amp.support.files import PathLike
from amp.support.foreign import refuse_paddle
from amp.support.messages import warn
from amp.support.nests import leaves, map_leaves

# Skips in a row, at a scale that cannot drop, before the user is told.
_PATIENCE = 10
_MOST_ROUNDS = 32  # of scaling and unscaling by hand in one iteration; more means that `update()` is missing
_TWICE = "unscale_() or step() has already unscaled these gradients; call update() first"
_NO_UPDATE = (
    "the last iteration ended without update(), so it did not move the loss scale. "
    "That is harmless after an interrupt; otherwise call scaler.update() after scaler.step()"
)
_reduce_flags: Callable[[list[bool]], list[bool]] = list


def set_flag_reducer(reducer: Callable[[list[bool]], list[bool]] | None) -> None:
    """Install the function that ORs overflow flags over all ranks, so that they skip together."""
    global _reduce_flags
    _reduce_flags = reducer or list


class LossScaler:
    """Scales a loss, unscales its gradients, skips the steps that overflow, and moves the scale by a rule."""

    _backward_passes = 0

    @functools.cached_property
    def _optimizers(self) -> dict[int, weakref.ref[Any]]:
        """All that it has unscaled, by id. A pickle leaves them out."""
        return {}

    def __init__(
        self, state: ScaleState, rule: ScaleRule, *, enabled: bool = True, device: PathLike | None = None
    ) -> None:
        self._state = state
        self._rule = rule
        self._enabled = enabled
        self._device = None if device is None else devices.get_profile(device).source
        self._ledger = Ledger()
        self._last_factor: float | None = None
        self._last_flagged = False
        self._skipped = False
        self._stuck_steps = 0

    @property
    def skipped(self) -> bool:
        """Whether this step overflowed. It keeps its answer through `update()`, until the next check."""
        return self._skipped

    @property
    def skipped_steps(self) -> int:
        """How many steps have overflowed so far, this one included."""
        return self._state.skipped_steps + (self._skipped and bool(self._ledger.verdicts))

    def get_scale(self) -> float:
        """The current scale, or 1 while disabled."""
        return self._state.scale if self._enabled else 1.0

    def scale(self, outputs: Any) -> Any:
        """The loss, or each value of a nest, times the scale, in at least fp32."""
        if not self._enabled:
            return outputs
        self._begin_iteration()
        self._ledger.rounds += self._ledger.ends_round
        self._ledger.ends_round = False
        if self._ledger.rounds > _MOST_ROUNDS:
            raise RuntimeError(
                f"gradients were unscaled {_MOST_ROUNDS} times with no update(), so the scale cannot move; "
                "call scaler.update() after each iteration, and sum micro-batches before unscale_()"
            )
        factor = (self._ledger.settled and self._ledger.factor) or self._state.scale
        scaled = map_leaves(lambda loss: self._scale_one(loss, factor), outputs)
        self._ledger.factor = self._last_factor = factor
        return scaled

    def _begin_iteration(self) -> None:
        self._drop_interrupted_step()
        verdicts = self._ledger.verdicts.values()
        if not self._rule.dynamic and verdicts and all(verdict.stepped for verdict in verdicts):
            self.update()  # a fixed scale needs no call from the user

    def _scale_one(self, loss: Any, factor: float) -> Any:
        if isinstance(loss, int | float | np.ndarray | np.generic):
            status.listen(self._ledger.latch)
            self._ledger.listens = self._ledger.settled = True
        if type(loss) in (int, float):
            return loss * factor
        if self._rule.dynamic and getattr(loss, "requires_grad", False):
            self._ledger.note_loss(loss)
        return frontend_of(loss).scale(loss, factor, functools.partial(self._before_backward, factor))

    def _before_backward(self, factor: float) -> Latch:
        """The ledger is looked up now: backward may run in a later iteration than `scale()` did."""
        self._backward_passes += 1
        return self._ledger.before_backward(factor)

    def unscale_(self, optimizer: Any) -> bool:
        """Divide the gradients by the scale, in place, and return whether the step may be taken.

        Takes an optimizer, or any nest of hand-written gradients.
        """
        if not self._enabled:
            return True
        if self._ledger.unscaling is not None:
            warn("unscale_() was interrupted and left the gradients partly scaled, so this step is dropped")
            self._drop_interrupted_step()
        ledger = self._ledger
        if id(optimizer) in ledger.verdicts:
            # Once is an interrupt. A loop with no `update()` would never move the scale, nor free a gradient.
            if id(optimizer) in ledger.restarted or not ledger.has_started_over(optimizer):
                raise RuntimeError(_TWICE)
            warn(_NO_UPDATE)
            del ledger.verdicts[id(optimizer)]
            ledger.restarted.add(id(optimizer))
        flagged = ledger.latch.overflowed
        has_optimizer = hasattr(optimizer, "param_groups")
        if has_optimizer:
            with suppress(TypeError):  # it may take no weak reference
                self._optimizers[id(optimizer)] = weakref.ref(optimizer)
            gradients = [each for each in parameters_of(optimizer) if each.grad is not None]
            finite = not gradients or ledger.unscale_parameters(
                optimizer, gradients, self._factor_in_gradients()
            )
        else:
            gradients = list(leaves(optimizer))
            if ledger.has_unscaled(gradients):
                raise RuntimeError(_TWICE)
            scale = ledger.factor or self._state.scale
            refuse_underflow(gradients, scale)
            ledger.ends_round = True
            finite = ledger.unscale(gradients, scale)
            flagged = flagged or (not ledger.listens and self._latest_run_overflowed())
        tensors = parameters_of(optimizer) if has_optimizer else gradients
        flagged, overflowed, has_gradients = self._any_rank([flagged, not finite, bool(gradients)], tensors)
        ledger.latch.overflowed = flagged  # a status flag does not say whose gradient overflowed
        finite = not (has_gradients and (flagged or overflowed))
        ledger.record(Verdict(optimizer, finite, has_gradients, stepped=not has_optimizer))
        self._skipped = not all(each.finite for each in ledger.verdicts.values())
        ledger.unscaling = None
        return finite

    def _any_rank(self, flags: list[bool], tensors: list[Any]) -> list[bool]:
        return _reduce_flags(any_shard(flags, tensors))

    def _drop_interrupted_step(self) -> None:
        """After Ctrl-C in `unscale_` or `step`, the next iteration starts afresh."""
        ledger = self._ledger
        if ledger.unscaling is not None or ledger.stepping:
            owners = [ledger.unscaling, *(verdict.owner for verdict in ledger.verdicts.values())]
            for parameter in (each for owner in owners for each in parameters_of(owner)):
                parameter.grad = None
            ledger.close()
            self._ledger = Ledger()

    def _latest_run_overflowed(self) -> bool:
        """For gradients that never went through `scale()`. Only a device that saturates raises a flag."""
        flag = status.latest.get()
        if self._device is None and flag is not None and flag is not self._ledger.earlier_run:
            return flag.read()
        return not status_is_clean(self._device)

    def _factor_in_gradients(self) -> float:
        if self._ledger.factor is not None:
            return self._ledger.factor
        problem = "scale() was not called since the last update()"
        way_out = "Call zero_grad(), then scaler.scale(loss).backward()"
        if self._last_flagged:
            raise RuntimeError(f"{problem}, and the backward pass before it overflowed. {way_out}")
        if self._last_factor not in (None, self._state.scale):
            raise RuntimeError(
                f"{problem}, and the scale has changed, so the scale of these gradients is unknown. {way_out}"
            )
        warn(f"{problem}, yet the gradients are divided by the scale; call scaler.scale(loss).backward()")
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
        earlier = self._ledger.verdicts.get(id(optimizer))
        self._ledger.stepping = True
        try:
            if earlier is not None and not earlier.stepped and self._ledger.unscaling is None:
                self._ledger.refuse_backward_since(earlier)
            elif closure is None or self._ledger.settled:
                self.unscale_(optimizer)
            verdict = self._ledger.verdicts.get(id(optimizer), Verdict(optimizer, True, False))
            if closure is not None:
                evaluate = functools.partial(self._evaluate, optimizer, closure, not verdict.has_gradients)
                result = step_or_undo(optimizer, evaluate) if verdict.finite else None
                verdict = self._ledger.verdicts.get(id(optimizer), verdict)
            else:
                result = optimizer.step(*args, **kwargs) if verdict.finite and verdict.has_gradients else None
        except Exception:  # unlike an interrupt, an error is the caller's to mend before it tries again
            self._ledger.stepping = False
            raise
        verdict.stepped = True
        self._ledger.stepping = False
        return result

    def _evaluate(self, optimizer: Any, closure: Callable[[], Any], may_repeat: bool) -> Any:
        """Run the closure and unscale its gradients. Running it again would drop any from before the step."""
        parameters = parameters_of(optimizer)
        while True:
            self._ledger.reopen(optimizer)
            self._ledger.stepping = False  # or `scale` would take this step for one that was interrupted
            passes, loss, ledger = self._backward_passes, closure(), self._ledger
            ledger.factor = ledger.factor or self._state.scale  # for gradients that never were scaled
            if self._backward_passes == passes and id(optimizer) not in ledger.verdicts:
                ledger.reopen(optimizer)
            if id(optimizer) not in ledger.verdicts:
                self.unscale_(optimizer)
            if ledger.verdicts[id(optimizer)].finite:
                return loss
            lower = max(ledger.factor * self._rule.backoff_factor, self._rule.min_scale)
            can_help = may_repeat and self._rule.dynamic and lower < ledger.factor and check_finite(loss)
            if self._any_rank([not can_help], parameters)[0]:
                raise Overflow
            for parameter in parameters:
                parameter.grad = None
            ledger.carried = ledger.still_scaled(self._optimizers)
            self._state = replace(self._state, scale=lower, clean_streak=0)
            ledger.factor, ledger.latch.overflowed = self._state.scale, False

    def update(self, new_scale: Any = None) -> None:
        """End the iteration and move the scale. Without a checked gradient since the last call, it stays."""
        if not self._enabled:
            return
        if self._ledger.unscaling is not None:
            self._drop_interrupted_step()
        state = self._state
        forced = None if new_scale is None else ScaleState(new_scale).scale
        checked = [verdict.finite for verdict in self._ledger.verdicts.values() if verdict.has_gradients]
        if checked:
            self._state = advance(state, self._rule, all(checked))
            self._last_flagged = self._ledger.latch.overflowed
            self._ledger.close()
            moves = self._ledger.factor not in (None, self._state.scale if forced is None else forced)
            carried = self._ledger.still_scaled(self._optimizers) if moves else self._ledger.carried
            self._ledger = Ledger(carried=carried)
        else:
            self._ledger.verdicts.clear()  # between micro-batches the factor and the latch still stand
            self._ledger.restarted.clear()
            self._ledger.stepping = False
        if forced is not None:
            self._state = replace(self._state, scale=forced)
        if checked:
            self._count_stuck_steps(stuck=not all(checked) and self._state.scale >= state.scale)

    def _count_stuck_steps(self, stuck: bool) -> None:
        at_floor = not self._rule.dynamic or self._state.scale <= self._rule.min_scale
        self._stuck_steps = self._stuck_steps + 1 if stuck and at_floor else 0
        if self._stuck_steps == _PATIENCE:
            cause = (
                "Lower the fixed scale, or look for inf or NaN in the forward pass"
                if self._state.scale > self._rule.min_scale
                else "No loss scale cures that: the forward pass is most likely producing inf or NaN"
            )
            warn(
                f"{_PATIENCE} steps in a row were skipped at loss scale {self._state.scale:g}, which cannot "
                f"drop. {cause}. amp.diagnose names the op",
                RuntimeWarning,
            )

    def __getstate__(self) -> dict[str, Any]:
        if (ledger := self._ledger).verdicts:
            raise RuntimeError("a scaler cannot be copied between unscale_() or step() and update()")
        fresh = Ledger(ledger.factor, ledger.settled, ledger.latch)
        return {**vars(self), "_ledger": fresh, "_optimizers": {}}

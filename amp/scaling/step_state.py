"""The scaler's record of one iteration: which gradients are unscaled, which optimizers have stepped, and how
to undo a step whose closure overflows."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from amp.frontends.protocol import Undo, by_frontend, frontend_of, parameters_of
from amp.policy import status
from amp.policy.status import FoundInf, StatusFlag
from amp.scaling.finite import unscale_all
from amp.support.nests import map_leaves

_MIXED = (
    "a scaled backward pass ran after unscale_(), so these gradients are partly scaled. "
    "Call unscale_() after the last backward pass; to start over, call update() and zero_grad()"
)


def _buffer(gradient: Any) -> Any:
    """What to know a gradient by: two `amp.Tensor`s may wrap one array."""
    if isinstance(gradient, np.ndarray):
        return gradient
    frontend = frontend_of(gradient)
    return frontend.to_numpy(gradient) if frontend.name == "numpy" else gradient


@dataclass
class OptimizerState:
    """Of one optimizer, or of one nest of plain arrays."""

    owner: Any  # held so that its id stays unique
    finite: bool
    has_gradients: bool
    stepped: bool = False
    touched: bool = False  # by a backward pass, since it was unscaled


@dataclass
class StepState:
    factor: float | None = None  # what `scale()` multiplied by
    settled: bool = False  # whether a gradient bears the factor, which then outlasts a scale set or loaded
    found_inf: FoundInf = field(default_factory=FoundInf)
    listens: bool = False  # whether the latch takes the overflows of hand-written gradients
    earlier_run: StatusFlag | None = field(default_factory=status.latest.get)  # none of this iteration's
    verdicts: dict[int, OptimizerState] = field(default_factory=dict)
    unscaling: Any = None  # the optimizer whose gradients are being divided; still set, that was cut short
    stepping: bool = False  # likewise, for an optimizer's step
    restarted: set[int] = field(default_factory=set)  # the optimizers that began again with no `update()`
    rounds: int = 0  # how often `scale()` has followed the unscaling of hand-written gradients
    ends_round: bool = False
    loss: Any = None  # the latest that was scaled
    _reached: dict[int, Any] = field(default_factory=dict)  # by id, the leaves of the losses before it
    # By its id, each gradient from before the factor changed: its parameter, itself, and the factor it bears.
    carried: dict[int, tuple[Any, Any, float]] = field(default_factory=dict)
    _unscaled: dict[int, Any] = field(default_factory=dict)
    _mixed: set[int] = field(default_factory=set)
    _unwatched: list[OptimizerState] = field(default_factory=list)
    _watches: list[Undo] = field(default_factory=list)

    def unscale_parameters(self, optimizer: Any, parameters: list[Any], scale: float) -> bool:
        if self._mixed and any(id(_buffer(parameter.grad)) in self._mixed for parameter in parameters):
            raise RuntimeError(_MIXED)
        self._rescale_carried(scale)
        for frontend, group in by_frontend(parameters).items():
            frontend.widen_gradients(optimizer, group)
        self.unscaling = optimizer
        try:
            return self.unscale([parameter.grad for parameter in parameters], scale)
        except (TypeError, ValueError):  # a refusal, which comes before any write
            self.unscaling = None
            raise

    def unscale(self, gradients: list[Any], scale: float) -> bool:
        """Unscale each gradient once, even if two optimizers share it."""
        buffers = list(map(_buffer, gradients))
        fresh = {id(each): each for each in buffers if id(each) not in self._unscaled}
        shared = by_frontend(each for each in buffers if id(each) not in fresh)
        finite = unscale_all(fresh.values(), scale)
        self._unscaled.update(fresh)
        return finite and all(frontend.all_finite(group) for frontend, group in shared.items())

    def note_loss(self, loss: Any) -> None:
        """Its tape is walked only if another loss follows, or if the factor changes."""
        if self.loss is not None:
            self._reached.update({id(each): each for each in frontend_of(self.loss).leaves_of(self.loss)})
        self.loss = loss

    def still_scaled(self, optimizers: dict[int, weakref.ref[Any]]) -> dict[int, tuple[Any, Any, float]]:
        """Return the value for `carried` if the factor changed now."""
        found = [each for optimizer in optimizers.values() for each in parameters_of(optimizer())]
        self.note_loss(None)
        with_gradients = (each for each in (*found, *self._reached.values()) if each.grad is not None)
        pending = (each for each in with_gradients if id(_buffer(each.grad)) not in self._unscaled)
        return {id(each.grad): (each, each.grad, self.factor or 1.0) for each in pending} | self.carried

    def reopen(self, optimizer: Any) -> None:
        """Let a backward pass add to this optimizer's unscaled gradients, which it will scale first."""
        verdict = self.verdicts.pop(id(optimizer), None)
        self._unwatched = [each for each in self._unwatched if each is not verdict]
        for each in parameters_of(optimizer):
            if each.grad is not None:
                self._unscaled.pop(id(_buffer(each.grad)), None)
                self.carried.setdefault(id(each.grad), (each, each.grad, 1.0))

    def _rescale_carried(self, factor: float) -> None:
        while self.carried:
            parameter, gradient, earlier = self.carried.popitem()[1]
            if parameter.grad is gradient and earlier != factor:
                unscale_all([gradient], earlier / factor)

    def has_unscaled(self, gradients: list[Any]) -> bool:
        return bool(gradients) and all(id(_buffer(each)) in self._unscaled for each in gradients)

    def has_started_over(self, optimizer: Any) -> bool:
        """Whether all its gradients are new since its verdict, and come from a scaled backward pass."""
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        is_new = not any(id(_buffer(each)) in self._unscaled for each in gradients)
        return is_new and self.verdicts[id(optimizer)].touched

    def record(self, verdict: OptimizerState) -> None:
        self.verdicts[id(verdict.owner)] = verdict
        self._unwatched.append(verdict)

    def before_backward(self, factor: float) -> FoundInf:
        """Watch the gradients that are already unscaled: a scaled backward must not add to them unnoticed."""
        if self.settled and factor != self.factor:
            raise RuntimeError(
                f"this loss was scaled by {factor:g}, but this iteration's gradients by {self.factor:g}; "
                "call scaler.scale(loss) after the update() that moved the scale"
            )
        self.factor, self.settled = factor, True
        self._rescale_carried(factor)
        while self._unwatched:
            verdict = self._unwatched[-1]
            for parameter in parameters_of(verdict.owner):
                if parameter.requires_grad:
                    touch = functools.partial(self._touch, verdict)
                    self._watches.append(frontend_of(parameter).on_gradient(parameter, touch))
            self._unwatched.pop()
        return self.found_inf

    def _touch(self, verdict: OptimizerState, parameter: Any) -> None:
        verdict.touched = True
        if (key := id(_buffer(parameter.grad))) in self._unscaled:
            self._mixed.add(key)

    def refuse_backward_since(self, verdict: OptimizerState) -> None:
        if verdict.touched:
            raise RuntimeError(_MIXED)

    def close(self) -> None:
        for undo in self._watches:
            undo()


class Overflow(Exception):
    """A closure raises it to abandon the step."""


def _copied(value: Any) -> Any:
    return value.detach().clone() if hasattr(value, "detach") else copy.copy(value)


def step_or_undo(optimizer: Any, closure: Callable[[], Any]) -> Any:
    """Step, unless the closure raises `Overflow`. The weights may have moved by then, and are put back."""
    weights = [(each, _copied(each)) for each in parameters_of(optimizer) if each.requires_grad]
    states = {key: map_leaves(_copied, state) for key, state in optimizer.state.items()}
    try:
        return optimizer.step(closure)
    except Overflow:
        for parameter, values in weights:
            parameter.detach().copy_(values)
            parameter.grad = None
        optimizer.state.clear()
        optimizer.state.update(states)
        return None

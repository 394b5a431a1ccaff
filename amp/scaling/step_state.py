"""The scaler's record of one iteration, and how to undo a step whose closure overflows."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from amp.frontends.protocol import Undo, by_frontend, frontend_of, parameters_of
from amp.policy import status
from amp.policy.status import FoundInf, StatusFlag
from amp.scaling.finite import unscale_all
from amp.support.nests import map_leaves

Unscale = Callable[[list[Any]], Any]

_PARTLY_SCALED = (
    "a scaled backward pass ran after unscale_(), so these gradients are partly scaled. "
    "Call unscale_() after the last backward pass; to start over, call update() and zero_grad()"
)
_buffer_finders: dict[type, Callable[[Any], Any]] = {}


def _buffer(gradient: Any) -> Any:
    """Return the object whose id identifies a gradient."""
    if (kind := type(gradient)) not in _buffer_finders:
        _buffer_finders[kind] = frontend_of(gradient).gradient_buffer
    return _buffer_finders[kind](gradient)


@dataclass
class GradientCheck:
    """The result of unscaling the gradients of one optimizer, or one nest of plain arrays."""

    owner: Any  # held so that its id stays unique
    finite: Any  # a bool, or what `DeviceScale.unscale` returns
    has_gradients: bool
    stepped: bool = False
    changed_since: bool = False  # whether a backward pass has added to the gradients since


@dataclass
class StepState:
    """What has happened to the gradients since the last `update()`."""

    factor: float | None = None  # what `scale()` multiplied by
    factor_applied: bool = False  # once a gradient holds the factor, a scale set or loaded cannot replace it
    found_inf: FoundInf = field(default_factory=FoundInf)
    listens: bool = False  # whether `found_inf` takes the overflows of hand-written gradients
    # The status flag from before this iteration, whose overflows do not count.
    earlier_run: StatusFlag | None = field(default_factory=status.latest.get)
    checks: dict[int, GradientCheck] = field(default_factory=dict)  # by the id of the owner
    unscaling: Any = None  # the optimizer whose gradients are being divided; an interrupt leaves it set
    stepping: bool = False  # whether an optimizer is stepping; an interrupt leaves it set
    restarted: set[int] = field(default_factory=set)  # the optimizers that began again with no `update()`
    rounds: int = 0  # how often `scale()` has followed the unscaling of hand-written gradients
    ends_round: bool = False
    loss: Any = None  # the latest that was scaled
    _earlier_leaves: dict[int, Any] = field(default_factory=dict)  # of the losses before it, by id
    # By its id, each gradient from before the factor changed: its parameter, itself, and its factor.
    carried: dict[int, tuple[Any, Any, float]] = field(default_factory=dict)
    _unscaled: dict[int, Any] = field(default_factory=dict)
    _partly_scaled: set[int] = field(default_factory=set)
    _unhooked: list[GradientCheck] = field(default_factory=list)  # those with no gradient hooks yet
    _hooks: list[Undo] = field(default_factory=list)

    def unscale_parameters(
        self, optimizer: Any, parameters: list[Any], scale: float, on_device: Unscale | None = None
    ) -> Any:
        """Unscale the gradients of an optimizer's parameters, and return whether they are finite."""
        if self._partly_scaled and any(
            id(_buffer(parameter.grad)) in self._partly_scaled for parameter in parameters
        ):
            raise RuntimeError(_PARTLY_SCALED)
        self._rescale_carried(scale)
        for frontend, group in by_frontend(parameters).items():
            frontend.widen_gradients(optimizer, group)
        self.unscaling = optimizer
        try:
            return self.unscale([parameter.grad for parameter in parameters], scale, on_device)
        except (TypeError, ValueError):  # a refusal, which comes before any write
            self.unscaling = None
            raise

    def unscale(self, gradients: list[Any], scale: float, on_device: Unscale | None = None) -> Any:
        """Unscale each gradient once, even if two optimizers share it, by `on_device` if that is given."""
        fresh = {id(each): each for each in map(_buffer, gradients)}
        shared = by_frontend([fresh.pop(key) for key in fresh.keys() & self._unscaled.keys()])
        finite = on_device(list(fresh.values())) if on_device else unscale_all(fresh.values(), scale)
        self._unscaled.update(fresh)
        if not shared:
            return finite
        return bool(finite) and all(frontend.all_finite(group) for frontend, group in shared.items())

    def note_loss(self, loss: Any) -> None:
        """Remember a scaled loss. Its tape is walked only if another loss follows, or the factor changes."""
        if self.loss is not None:
            self._earlier_leaves.update(
                {id(each): each for each in frontend_of(self.loss).leaves_of(self.loss)}
            )
        self.loss = loss

    def still_scaled(self, optimizers: dict[int, weakref.ref[Any]]) -> dict[int, tuple[Any, Any, float]]:
        """Return the gradients that nothing has unscaled yet, in the form of `carried`."""
        found = [each for optimizer in optimizers.values() for each in parameters_of(optimizer())]
        self.note_loss(None)
        with_gradients = (each for each in (*found, *self._earlier_leaves.values()) if each.grad is not None)
        entries = ((each, _buffer(each.grad), self.factor or 1.0) for each in with_gradients)
        return {id(each[1]): each for each in entries if id(each[1]) not in self._unscaled} | self.carried

    def reopen(self, optimizer: Any) -> None:
        """Let a backward pass add to this optimizer's unscaled gradients, which it will scale first."""
        check = self.checks.pop(id(optimizer), None)
        self._unhooked = [each for each in self._unhooked if each is not check]
        for each in parameters_of(optimizer):
            if each.grad is not None:
                self._unscaled.pop(id(gradient := _buffer(each.grad)), None)
                self.carried.setdefault(id(gradient), (each, gradient, 1.0))

    def _rescale_carried(self, factor: float) -> None:
        """Bring the gradients that were scaled by an earlier factor to this one."""
        while self.carried:
            parameter, gradient, earlier = self.carried.popitem()[1]
            if earlier != factor and parameter.grad is not None and _buffer(parameter.grad) is gradient:
                unscale_all([gradient], earlier / factor)

    def has_unscaled(self, gradients: list[Any]) -> bool:
        return bool(gradients) and all(id(_buffer(each)) in self._unscaled for each in gradients)

    def has_started_over(self, optimizer: Any) -> bool:
        """Return whether a scaled backward pass has replaced all the optimizer's checked gradients."""
        gradients = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
        is_new = not any(id(_buffer(each)) in self._unscaled for each in gradients)
        return is_new and self.checks[id(optimizer)].changed_since

    def record(self, check: GradientCheck) -> None:
        self.checks[id(check.owner)] = check
        self._unhooked.append(check)

    def before_backward(self, factor: float) -> FoundInf:
        """Fix this iteration's factor, and hook the unscaled gradients to notice if backward adds to them."""
        if self.factor_applied and factor != self.factor:
            raise RuntimeError(
                f"this loss was scaled by {factor:g}, but this iteration's gradients by {self.factor:g}; "
                "call scaler.scale(loss) after the update() that moved the scale"
            )
        self.factor, self.factor_applied = factor, True
        self._rescale_carried(factor)
        while self._unhooked:
            check = self._unhooked[-1]
            for parameter in parameters_of(check.owner):
                if parameter.requires_grad:
                    hook = functools.partial(self._note_change, check)
                    self._hooks.append(frontend_of(parameter).on_gradient(parameter, hook))
            self._unhooked.pop()
        return self.found_inf

    def _note_change(self, check: GradientCheck, parameter: Any) -> None:
        check.changed_since = True
        if (key := id(_buffer(parameter.grad))) in self._unscaled:
            self._partly_scaled.add(key)

    def refuse_backward_since(self, check: GradientCheck) -> None:
        """Raise if a backward pass has added to the gradients since they were checked."""
        if check.changed_since:
            raise RuntimeError(_PARTLY_SCALED)

    def close(self) -> None:
        """Remove the gradient hooks."""
        for undo in self._hooks:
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

"""The dispatcher that all front ends share: it decides an op's precision, and reports what the op did.

A front end finds the operands, calls `decide`, and runs the op. If there are observers, or the device
saturates, it also gives the results of both passes to a `Reporter`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from amp.frontends import events, values
from amp.frontends.events import Event, Observer, Phase
from amp.frontends.paths import Frame, path_of, paths_of_op
from amp.frontends.values import Place, Source
from amp.policy.active import Caster, Region
from amp.policy.decision import Decision
from amp.policy.status import FoundInf
from amp.primitives.quantised import Tally
from amp.support.dtypes import DType


def decide(
    op: str,
    dtypes: tuple[DType, ...],
    region: Region,
    caster: Caster,
    frame: Frame | None,
    weights: Iterable[Any],
    refine: Callable[[Decision], Decision] | None = None,
) -> Decision:
    """Return the precision of one call, and note in the region which entries and recipe it used.

    `weights` has each operand, or the tensor that it is a view of. `refine` applies what only the front end
    knows of the call, such as a dtype that it names or shapes that a recipe cannot take."""
    decision = caster.decide(op, dtypes, paths_of_op(frame, region, weights) if caster.scoped else ())
    if refine is not None:
        decision = refine(decision)
    if decision.scoped:
        region.matched |= decision.scoped
    if decision.recipe is not None:
        region.ran_recipe = True
    return decision


class Reporter:
    """Reports both passes of one call to the observers and to the device's status flag.

    A tape keeps it until backward, so it holds no tensor and no module."""

    def __init__(
        self,
        op: str,
        decision: Decision,
        region: Region | None,
        frame: Frame | None,
        number: int | None = None,
    ) -> None:
        self.op = op
        self.decision = decision
        self.module = path_of(frame, region)
        self.number = events.next_call() if number is None else number
        self.policy = None if region is None else region.policy
        self.flops = 0, 0  # of the forward and the backward pass
        self.unseen_flops = 0, 0
        self.tally = Tally()
        self._status = None if region is None else region.status

    def flag_forward(self, saturated: bool, device: str) -> None:
        """Update the status flag of a saturating device after the forward pass."""
        if self._status is not None:
            self._status.after_forward(saturated, self.op, self.module, device)

    def flag_backward(self, saturated: bool, found_infs: Iterable[FoundInf]) -> None:
        """Update the status flag, and the scalers whose losses started this backward pass."""
        if self._status is not None:
            self._status.after_backward(saturated, found_infs)

    def forward(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        places: Sequence[Place | None],
        *,
        saturated: bool = False,
        in_place: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Name the outputs, and send the forward event. `places` has the inputs', then the outputs'."""
        read, made = places[: len(inputs)], places[len(inputs) :]
        sources = tuple(map(values.source_at, read))
        viewed = () if in_place else {id(place.owner) for place in read if place}
        for position, place in enumerate(made):
            is_written = place is not None and id(place.owner) not in viewed
            values.record_source(place, Source(self.number, position), is_written=is_written)
        details = {"sources": sources, "options": options or {}, "counts": dict(self.tally.forward)}
        events.emit(self._event("forward", inputs, outputs, saturated, details), events.observers.get())

    def backward(
        self, incoming: Sequence[Any], outgoing: Sequence[Any], saturated: bool, observers: Iterable[Observer]
    ) -> None:
        """Send the backward event, with the gradients of the op's results and of its operands."""
        details = {"counts": dict(self.tally.backward)}
        events.emit(self._event("backward", incoming, outgoing, saturated, details), observers)

    def _event(
        self, phase: Phase, inputs: Sequence[Any], outputs: Sequence[Any], saturated: bool, details: Any
    ) -> Event:
        which = int(phase == "backward")
        return Event(
            op=self.op,
            module=self.module,
            phase=phase,
            decision=self.decision,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            call=self.number,
            policy=self.policy,
            flops=self.flops[which],
            unseen_flops=self.unseen_flops[which],
            saturated=saturated,
            **details,
        )

"""The record of one step: for every op its statistics, and which ops made its operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amp.debugging.places import source_lines
from amp.debugging.summary import Summary, float_array, summarise, summarise_all
from amp.frontends.events import Event
from amp.frontends.values import Source
from amp.policy import status
from amp.policy.decision import Decision
from amp.policy.vocabulary import having

Key = tuple[str, str | None, int]  # an op, its module, and how often the two have run before
_REARRANGES = having("rearranges")


class Scaled(NamedTuple):
    """Which of a hand-written op's values bear the loss scale."""

    operands: list[bool]
    outputs: list[bool]


@dataclass(slots=True, eq=False)
class Record:
    key: Key
    decision: Decision
    flops: int  # of both phases
    saturated: bool
    producers: list[int]  # positions in the trace
    operands: list[Summary]  # in the policy's run, only those that an op made
    outputs: list[Summary]
    source: str | None
    incoming: list[Summary] = field(default_factory=list)  # the outputs' gradients
    outgoing: list[Summary] = field(default_factory=list)  # the operands' gradients
    saturated_backward: bool = False
    is_gradient: bool = False  # a hand-written op on scaled gradients, which has no backward of its own
    given_fp32: bool = False  # whether every operand of a matrix product was fp32 before the policy's cast

    @property
    def results(self) -> list[Summary]:
        return self.outputs or self.outgoing


class Trace:
    """An observer. That of the fp32 run also reads the weights and the source lines."""

    def __init__(self, *, reference: bool, weights: Iterable[Any] = ()) -> None:
        self.records: list[Record] = []
        self.backward_order: list[int] = []
        self.scaled: dict[Key, Scaled] = {}  # only a program has such ops
        self.unseen_flops: Counter[str] = Counter()  # by the op that hides them
        self._reference = reference
        # Each is measured once, however many tokens are generated.
        self._weights: dict[int, list[Summary] | None] = dict.fromkeys(map(id, weights))
        self._seen: Counter[tuple[str, str | None]] = Counter()
        self._by_call: dict[int, int] = {}
        self._outputs: dict[tuple[int, int], Summary] = {}  # by the call and the position that name them

    def __call__(self, event: Event) -> None:
        if event.unseen_flops:
            self.unseen_flops[event.op] += event.unseen_flops
        if event.phase == "forward":
            self._forward(event)
        elif (position := self._by_call.get(event.call)) is not None:
            self._backward(event, position)

    def ends(self) -> list[int]:
        """The positions of the ops whose results no other op was seen to read."""
        read = {position for record in self.records for position in record.producers}
        return [position for position in range(len(self.records)) if position not in read]

    def position_of(self, source: Source | None) -> int | None:
        """Return the position of the op that made a value, or None if this run did not make it."""
        return None if source is None else self._by_call.get(source.call)

    def _measure(self, tensor: Any) -> list[Summary]:
        summaries = self._weights.get(id(tensor)) or summarise_all([tensor], finite_part=True)
        if id(tensor) in self._weights:
            self._weights[id(tensor)] = summaries
        return summaries

    def _operands(self, event: Event) -> list[Summary]:
        """Summarise the operands. A whole result of an earlier op is not measured again."""
        operands = []
        count = 3 if event.op == "attention" else None  # its mask is clamped to the dtype's range
        for tensor, source in zip(event.inputs[:count], event.sources, strict=False):
            if source and source.is_whole and (known := self._outputs.get(source[:2])):
                operands.append(known)
            elif self.position_of(source) is not None or (
                self._reference and event.op != "embedding" and getattr(tensor, "ndim", 0) > 0
            ):
                operands += self._measure(tensor)
        return operands

    def _forward(self, event: Event) -> None:
        producers = [position for position in map(self.position_of, event.sources) if position is not None]
        operands = self._operands(event)
        position, outputs = len(self.records), []
        for index, tensor in enumerate(event.outputs):
            if (array := float_array(tensor)) is None:
                continue
            if event.op in _REARRANGES and producers and operands:
                summary = operands[0]
            else:
                summary = summarise(array, finite_part=self._reference)
            outputs.append(summary)
            self._outputs[event.call, index] = summary
        if not outputs:
            return
        site = event.op, event.module
        source = next(iter(source_lines()), None) if self._reference else None
        key = (*site, self._seen[site])
        self._seen[site] += 1
        self._by_call[event.call] = position
        record = Record(
            key, event.decision, event.flops, event.saturated, producers, operands, outputs, source
        )
        record.given_fp32 = bool(event.flops) and all(_is_wide(each) for each in event.inputs)
        self.records.append(record)

    def _backward(self, event: Event, position: int) -> None:
        record = self.records[position]
        record.flops += event.flops
        record.saturated_backward |= event.saturated
        self.backward_order.append(position)
        if event.op not in _REARRANGES or event.op == "expand":  # whose gradient is a sum
            record.incoming = summarise_all(event.inputs, finite_part=self._reference)
            record.outgoing = summarise_all(event.outputs, finite_part=self._reference)


class ProgramTrace(Trace):
    """The trace of a NumPy program, which may write to an array unobserved, and has no tape."""

    def __init__(self, *, reference: bool) -> None:
        super().__init__(reference=reference)
        self._last_unscaled: int | None = None  # the last op before a scaler was first called

    def _operands(self, event: Event) -> list[Summary]:
        arrays = (each for each in event.inputs if getattr(each, "ndim", 0))  # kernels keep a scalar in fp32
        return summarise_all(arrays, finite_part=self._reference)

    def _forward(self, event: Event) -> None:
        if self._last_unscaled is None and status.listening():
            self._last_unscaled = len(self.records) - 1
        super()._forward(event)

    def end_of_forward(self, loss: float) -> int | None:
        """The op that gave the loss. No observer sees scalar arithmetic, so failing that, the last op before
        a gradient was scaled, if any was."""
        for position, record in enumerate(self.records):
            if any(each.size == 1 and abs(float(each.sample[0])) == abs(loss) for each in record.outputs):
                return position
        return self._last_unscaled

    def find_gradients(self, probe: Trace) -> None:
        """The gradients are the values that are larger in `probe`, the same step at a higher loss scale."""
        twins = {record.key: record for record in probe.records}
        for record in self.records:
            twin = twins.get(record.key, record)
            scaled = Scaled(
                _have_grown(record.operands, twin.operands), _have_grown(record.outputs, twin.outputs)
            )
            if any(scaled.operands) or any(scaled.outputs):
                self.scaled[record.key] = scaled
        self.separate_gradients(self.scaled)

    def separate_gradients(self, scaled: dict[Key, Scaled]) -> None:
        """Record those values as a tape's backward pass would have."""
        for position, record in enumerate(self.records):
            if (which := scaled.get(record.key)) is not None:
                record.operands, record.incoming = _partition(record.operands, which.operands)
                record.outputs, record.outgoing = _partition(record.outputs, which.outputs)
                record.saturated, record.saturated_backward = False, record.saturated
                record.is_gradient = True
                self.backward_order.append(position)


def _is_wide(operand: Any) -> bool:
    return not hasattr(operand, "dtype") or operand.dtype.itemsize != 2


def _have_grown(before: list[Summary], after: list[Summary]) -> list[bool]:
    return [later.peak > 2 * earlier.peak for earlier, later in zip(before, after, strict=False)]


def _partition(summaries: list[Summary], chosen: list[bool]) -> tuple[list[Summary], list[Summary]]:
    """Those that are not chosen, and those that are."""
    parts: tuple[list[Summary], list[Summary]] = [], []
    for index, summary in enumerate(summaries):
        parts[index < len(chosen) and chosen[index]].append(summary)
    return parts

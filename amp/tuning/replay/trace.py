"""The record of one step: for every op its statistics, and which ops made its operands."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amp.debugging.summary import Summary, array_of, float_array, summarise, summarise_all
from amp.debugging.values import checksum
from amp.frontends.events import Event
from amp.frontends.values import Source
from amp.policy import status
from amp.policy.decision import Decision
from amp.policy.vocabulary import having
from amp.steps.protocol import Backward, Outcome
from amp.support.dtypes import FLOAT64, FLOATS, LOW
from amp.support.messages import source_lines

Key = tuple[str, str | None, int]  # an op, its module, and how often the two have run before
_REARRANGES = having("rearranges")


class ScaledValues(NamedTuple):
    """Which of a hand-written op's values bear the loss scale."""

    operands: list[bool]
    outputs: list[bool]


@dataclass(slots=True, eq=False)
class Record:
    """What is kept of one op: summaries of its values in both passes, and the ops that fed it."""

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
    is_derivative: bool = False  # the op's backward, which the loss itself has run
    given_fp32: bool = False  # whether every operand of a matrix product was fp32 before the policy's cast

    @property
    def op(self) -> str:
        return self.key[0]

    @property
    def module(self) -> str | None:
        return self.key[1]

    @property
    def results(self) -> list[Summary]:
        """Return the outputs, or the gradients of a hand-written op that gives only those."""
        return self.outputs or self.outgoing


class Trace:
    """An observer that keeps a `Record` of each op. In the fp32 run it adds weights and source lines."""

    follows_casts = True

    def __init__(self, *, reference: bool) -> None:
        self.records: list[Record] = []
        self.backward_order: list[int] = []
        self.scaled: dict[Key, ScaledValues] = {}  # only a program has such ops
        self.unseen_flops: Counter[str] = Counter()  # by the op that hides them
        self.choices = 0  # a checksum of the ids and flags that ops have computed from floats
        self.has_loss = False  # set between the passes: a backward op before that is part of the loss
        self._reference = reference
        # By id, the operands that no op made. A weight is measured once, however many tokens are generated.
        self._constants: dict[int, tuple[weakref.ref[Any], list[Summary]]] = {}
        self._seen: Counter[tuple[str, str | None, bool]] = Counter()
        self._by_call: dict[int, int] = {}  # the position of each call's record
        self._makers: dict[int, int] = {}  # that too, and for a cast that has none, that of what it copies
        self._derivatives: list[int] = []
        self._outputs: dict[tuple[int, int], Summary] = {}  # by the call and the position that name them

    def __call__(self, event: Event) -> None:
        if event.unseen_flops:
            self.unseen_flops[event.op] += event.unseen_flops
        if event.phase == "forward":
            (self._cast if event.op == "cast" else self._forward)(event)
        elif (position := self._by_call.get(event.call)) is not None:
            (self._backward if self.has_loss else self._derivative)(event, position)

    def ends(self) -> list[int]:
        """Return the positions of the ops whose results no other op was seen to read."""
        read = {position for record in self.records for position in record.producers}
        return [position for position in range(len(self.records)) if position not in read]

    def _position_of(self, source: Source | None) -> int | None:
        """Return the position of the op that made a value, or None if this run did not make it."""
        return None if source is None else self._makers.get(source.call)

    def loss_position(self, outcome: Outcome) -> int | None:
        """Return the position of the op that ends the forward pass, if that is known."""
        position = self._position_of(outcome.loss_source)
        has_ops = outcome.backward is Backward.TAPE and self.records
        return len(self.records) - 1 if position is None and has_ops else position

    def first_difference(self, other: Trace) -> Record | None:
        """Return the first op whose results differ in another run, or None if there is none."""
        for record, twin in zip(self.records, other.records, strict=False):
            if record.key != twin.key or not all(map(_is_same, record.results, twin.results)):
                return record
        return None

    def find_gradients(self, probe: Trace) -> None:
        """Mark as gradients the values that are larger in `probe`, the same step at a higher loss scale."""
        twins = {record.key: record for record in probe.records}
        for record in self.records:
            twin = twins.get(record.key, record)
            scaled = ScaledValues(
                _have_grown(record.operands, twin.operands), _have_grown(record.outputs, twin.outputs)
            )
            if any(scaled.operands) or any(scaled.outputs):
                self.scaled[record.key] = scaled
        self.separate_gradients(self.scaled)

    def separate_gradients(self, scaled: dict[Key, ScaledValues]) -> None:
        """Record hand-written gradients as a tape's backward pass would have."""
        for position, record in enumerate(self.records):
            if (which := scaled.get(record.key)) is not None:
                record.operands, record.incoming = _partition(record.operands, which.operands)
                record.outputs, record.outgoing = _partition(record.outputs, which.outputs)
                record.saturated, record.saturated_backward = False, record.saturated
                record.is_gradient = True
                self.backward_order.append(position)

    def _measure_constant(self, tensor: Any) -> list[Summary]:
        known = self._constants.get(id(tensor))
        if known is None or known[0]() is not tensor:
            known = weakref.ref(tensor), summarise_all([tensor], finite_part=True)
            self._constants[id(tensor)] = known
        return known[1]

    def _operands(self, event: Event) -> list[Summary]:
        """Summarise the operands. A whole result of an earlier op is not measured again."""
        operands = []
        count = 3 if event.op == "attention" else None  # its mask is clamped to the dtype's range
        for tensor, source in zip(event.inputs[:count], event.sources, strict=False):
            if source and source.is_whole and (known := self._outputs.get(source[:2])):
                operands.append(known)
            elif self._position_of(source) is not None:
                operands += summarise_all([tensor], finite_part=self._reference)
            elif self._reference and event.op != "embedding" and getattr(tensor, "ndim", 0) > 0:
                operands += self._measure_constant(tensor)
        return operands

    def _producers(self, event: Event) -> list[int]:
        """Return the ops that made the operands.

        The tape sums the derivatives that a loss takes out of sight, so that is found by its shape."""
        found = []
        for tensor, source in zip(event.inputs, event.sources, strict=False):
            position = self._position_of(source)
            is_weight = getattr(tensor, "is_leaf", False) and tensor.requires_grad
            for at in reversed(self._derivatives) if position is None and not is_weight else ():
                if any(each.shape == getattr(tensor, "shape", None) for each in self.records[at].outputs):
                    position = at
                    break
            found += [] if position is None else [position]
        return found

    def _add(
        self, event: Event, producers: list[int], operands: list[Summary], outputs: list[Summary]
    ) -> Record:
        """Append a record. Derivatives are counted from -1 down, so that each pairs with its like."""
        is_derivative = event.phase == "backward"
        count = self._seen[event.op, event.module, is_derivative]
        self._seen[event.op, event.module, is_derivative] += 1
        key = event.op, event.module, ~count if is_derivative else count
        source = next(iter(source_lines()), None) if self._reference or event.op == "cast" else None
        record = Record(
            key, event.decision, event.flops, event.saturated, producers, operands, outputs, source
        )
        record.is_derivative = is_derivative
        self.records.append(record)
        return record

    def _forward(self, event: Event) -> None:
        producers, operands, outputs = self._producers(event), self._operands(event), []
        for index, tensor in enumerate(event.outputs):
            if (array := float_array(tensor)) is None:
                self._note_choice(tensor)
                continue
            if event.op in _REARRANGES and producers and operands:
                summary = operands[0]
            else:
                summary = summarise(array, finite_part=self._reference)
            outputs.append(summary)
            self._outputs[event.call, index] = summary
        if outputs:
            self._by_call[event.call] = self._makers[event.call] = len(self.records)
            record = self._add(event, producers, operands, outputs)
            record.given_fp32 = bool(event.flops) and all(_is_wide(each) for each in event.inputs)

    def _note_choice(self, tensor: Any) -> None:
        if (array := array_of(tensor)) is not None and array.dtype.kind in "iub":
            self.choices = checksum(array, self.choices)

    def _cast(self, event: Event) -> None:
        """Record the model's own cast to 16 bits, with the values before it as its operand.

        The fp32 run has no such op. Any other cast only passes its operand on."""
        source, result = event.sources[0], float_array(event.outputs[0])
        known = self._outputs.get(source[:2]) if source and source.is_whole else None
        if self._reference or result is None or result.dtype not in LOW:
            if (position := self._position_of(source)) is not None:
                self._makers[event.call] = position
            if known:
                self._outputs[event.call, 0] = known
            return
        before = array_of(event.inputs[0])
        assert before is not None
        before = before if before.dtype in FLOATS else before.astype(FLOAT64)
        self._makers[event.call] = len(self.records)
        self._outputs[event.call, 0] = summary = summarise(result)
        self._add(event, self._producers(event), [summarise(before, finite_part=True)], [summary])

    def _derivative(self, event: Event, position: int) -> None:
        """Record an op's backward inside the loss as one more forward op, fed by the derivative before it."""
        operands, outputs = (
            summarise_all(x, finite_part=self._reference) for x in (event.inputs, event.outputs)
        )
        if outputs:
            record = self._add(event, [position, *self._derivatives[-1:]], operands, outputs)
            record.source = self.records[position].source
            self._derivatives.append(len(self.records) - 1)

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

    def loss_position(self, outcome: Outcome) -> int | None:
        """Return the op of the fp32 run that gave the loss, or else the last before a gradient was scaled.

        No observer sees scalar arithmetic, so the loss is found by its value."""
        if not self._reference or outcome.backward is Backward.INFERENCE:
            return None
        for position, record in enumerate(self.records):
            if any(x.size == 1 and abs(float(x.sample[0])) == abs(outcome.loss) for x in record.outputs):
                return position
        return self._last_unscaled


def _is_same(first: Summary, second: Summary) -> bool:
    return first.peak == second.peak and first.sample.tobytes() == second.sample.tobytes()


def _is_wide(operand: Any) -> bool:
    return "float16" not in str(getattr(operand, "dtype", ""))


def _have_grown(before: list[Summary], after: list[Summary]) -> list[bool]:
    return [later.peak > 2 * earlier.peak for earlier, later in zip(before, after, strict=False)]


def _partition(summaries: list[Summary], chosen: list[bool]) -> tuple[list[Summary], list[Summary]]:
    """Split the summaries into those that are not chosen and those that are."""
    parts: tuple[list[Summary], list[Summary]] = [], []
    for index, summary in enumerate(summaries):
        parts[index < len(chosen) and chosen[index]].append(summary)
    return parts

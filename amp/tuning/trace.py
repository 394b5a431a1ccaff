"""The record of one step: for every op its statistics, and which ops made its operands."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from amp.debugging.places import source_lines
from amp.debugging.summary import Summary, float_array, summarise, summarise_all
from amp.frontends import Event
from amp.policy import Decision

Key = tuple[str, str | None, int]  # an op, its module, and how often the two have run before
_REARRANGES = frozenset({"reshape", "transpose", "expand", "copy"})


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


class Trace:
    """An observer. That of the fp32 run also reads the weights and the source lines."""

    def __init__(self, *, reference: bool) -> None:
        self.records: list[Record] = []
        self.backward_order: list[int] = []
        self._reference = reference
        self._seen: Counter[tuple[str, str | None]] = Counter()
        self._by_call: dict[int, int] = {}
        self._made: dict[int, tuple[weakref.ref[Any], int, Summary]] = {}
        self._latest: dict[tuple[int, ...], tuple[int, Summary]] = {}

    def __call__(self, event: Event) -> None:
        if event.phase == "forward":
            self._forward(event)
        elif (position := self._by_call.get(event.call)) is not None:
            self._backward(event, position)

    def producer(self, tensor: Any) -> tuple[int, Summary] | None:
        made = self._made.get(id(tensor))
        if made is not None and made[0]() is tensor:
            return made[1:]
        # On the tape but made out of sight, as by `.float()`: most likely from the last result of its shape.
        return None if getattr(tensor, "is_leaf", True) else self._latest.get(tuple(tensor.shape))

    def _forward(self, event: Event) -> None:
        producers, operands = [], []
        for index, tensor in enumerate(event.inputs):
            made = self.producer(tensor)
            if made is not None:
                producers.append(made[0])
            if event.op == "attention" and index > 2:
                continue  # a mask is clamped to the dtype's range
            if made is not None:
                operands.append(made[1])
            elif self._reference and event.op != "embedding" and getattr(tensor, "ndim", 0) > 0:
                operands += summarise_all([tensor], finite_part=True)

        position, outputs = len(self.records), []
        for tensor in event.outputs:
            if (array := float_array(tensor)) is None:
                continue
            if event.op in _REARRANGES and producers and operands:
                summary = operands[0]
            else:
                summary = summarise(array, finite_part=self._reference)
            outputs.append(summary)
            self._latest[array.shape] = position, summary
            if array.ndim or hasattr(tensor, "is_leaf"):  # NumPy's scalars take no weak reference
                self._made[id(tensor)] = weakref.ref(tensor), position, summary
        if not outputs:
            return
        site = event.op, event.module
        source = next(iter(source_lines()), None) if self._reference else None
        key = (*site, self._seen[site])
        self._seen[site] += 1
        self._by_call[event.call] = position
        self.records.append(
            Record(key, event.decision, event.flops, event.saturated, producers, operands, outputs, source)
        )

    def _backward(self, event: Event, position: int) -> None:
        record = self.records[position]
        record.flops += event.flops
        record.saturated_backward |= event.saturated
        self.backward_order.append(position)
        if event.op not in _REARRANGES or event.op == "expand":  # whose gradient is a sum
            record.incoming = summarise_all(event.inputs, finite_part=self._reference)
            record.outgoing = summarise_all(event.outputs, finite_part=self._reference)

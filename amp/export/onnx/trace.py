"""Running a model once, and lowering each op that depends on its input."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from amp.export.onnx import guard
from amp.export.onnx.graph import BOOL, Graph, Value
from amp.export.onnx.guard import Guard, Guarded, array_of
from amp.export.onnx.lowerings import lower
from amp.frontends import events
from amp.frontends.numpy import tape
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tensor import Tensor, tensor
from amp.frontends.weights import is_master
from amp.nn import Module
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, DType
from amp.support.nests import as_arguments, children, dotted, map_leaves


def _named_leaves(nest: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, Mapping | list | tuple):
        for key, item in children(nest).items():
            yield from _named_leaves(item, dotted(name, key))
    elif nest is not None:
        yield name, nest


class _Tracer:
    def __init__(self, model: Any) -> None:
        self.graph = Graph()
        self.guard = Guard()
        named = [*model.named_parameters(), *model.named_buffers()] if isinstance(model, Module) else []
        self._names = {id(each): name for name, each in named}

    def value(self, operand: Any, low: DType | None = None) -> Any:
        """Numbers and None stay as they are. A master weight is rounded to `low`."""
        if isinstance(operand, Guarded):
            return self.guard.entry(operand).value
        if operand is None or isinstance(operand, bool | int | float | np.generic):
            return operand
        values = as_array(operand)
        source = getattr(operand, "_viewed", None)
        if low is not None and values.dtype == FLOAT32 and is_master(operand if source is None else source):
            values = values.astype(low)
        return self.graph.constant(values, name=self._names.get(id(operand), ""))

    def observe(self, event: events.Event) -> None:
        key, self.guard.key = self.guard.key, None
        options = dict(event.options)
        static = True
        given = key if isinstance(key, tuple) else (key,)
        computed = {place: self.value(part) for place, part in enumerate(given) if isinstance(part, Guarded)}
        random = event.op == "dropout" or bool(options.get("dropout_p"))
        if not (computed or random or any(isinstance(each, Guarded) for each in event.inputs)):
            return  # its result is a constant, already computed under the policy
        if computed:
            options["key"] = tuple(computed.get(place, part) for place, part in enumerate(options["key"]))
            static = event.op != "index" or all(part.dtype != BOOL for part in computed.values())
        (output,) = event.outputs
        if not isinstance(output, Tensor):
            self.guard.refuse(f"{event.op} draws random numbers on a plain array; make it an amp.tensor")
        self.graph.scope = f"{event.module}/{event.op}" if event.module else event.op
        low = None if event.policy is None or event.decision.reads_masters_whole else event.policy.dtype
        operands = [self.value(operand, low) for operand in event.inputs]
        try:
            value = lower(self.graph, event, operands, options, array_of(output))
        except NotImplementedError as error:
            self.guard.refuse(f"{error}" + (f" (in the module {event.module!r})" if event.module else ""))
        self.guard.add(output, replace(value, shape=output.shape), static)

    def declare_inputs(self, arguments: Any, name: str) -> list[Value]:
        values = []
        for path, each in _named_leaves(arguments, name):
            if isinstance(each, Tensor):
                values.append(Value(self.graph, self.graph.unique_name(path), each.dtype, each.shape))
                self.guard.add(each, values[-1])
        if not values:
            raise TypeError("inputs holds no array; pass an example array, a tuple of them, or a dict")
        return values

    def declare_outputs(self, results: Any) -> dict[str, tuple[Value, list[int | None]]]:
        outputs = {}
        for name, each in _named_leaves(results, "" if isinstance(results, Mapping) else "output"):
            if not isinstance(each, Storage | np.ndarray):
                raise TypeError(f"the model's result {name!r} must be a tensor, not {type(each).__name__}")
            value = self.value(each)
            static = not isinstance(each, Guarded) or self.guard.entry(each).static
            outputs[name] = value, [size if static else None for size in value.shape]
        if not outputs:
            raise TypeError("the model returned no tensor, so there is nothing to export")
        return outputs


def _as_argument(leaf: Any) -> Any:
    """Every array becomes a graph input. Anything else, such as a flag, is a setting of the model."""
    return tensor(leaf) if hasattr(leaf, "dtype") else leaf


def trace(model: Any, inputs: Any) -> bytes:
    """The serialized ONNX model of one call, under the `auto_cast` in force."""
    tracer = _Tracer(model)
    arguments = map_leaves(_as_argument, inputs)
    positional, named = as_arguments(arguments)
    try:
        with (
            assigned(guard.current, tracer.guard),
            assigned(events.observers, (tracer.observe,)),
            assigned(tape.replaying, True),  # so that the example leaves running statistics alone
        ):
            given = positional[0] if len(positional) == 1 else arguments
            declared = tracer.declare_inputs(given, "" if named else "input")
            results = model(*positional, **named)
            if tracer.guard.refusal is not None:
                raise tracer.guard.refusal
            return tracer.graph.serialize(declared, tracer.declare_outputs(results))
    finally:
        tracer.guard.release()

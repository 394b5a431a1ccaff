"""Running a model once, and lowering each op that depends on its input."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from amp.export.onnx.graph import BOOL, Graph, Value
from amp.export.onnx.guard import Guard, TracedTensor, is_traced
from amp.export.onnx.lowerings import lower
from amp.frontends import events
from amp.frontends.numpy import dispatch, tape
from amp.frontends.numpy.storage import Storage, as_array
from amp.frontends.numpy.tensor import Tensor, tensor
from amp.frontends.weights import is_master
from amp.nn import Module
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, DType
from amp.support.nests import as_arguments, map_with_paths


class _OnnxTracer:
    """Builds the graph from the events of one forward pass."""

    def __init__(self, model: Any) -> None:
        self.graph = Graph()
        self.guard = Guard()
        self.inputs: list[Value] = []
        self.outputs: dict[str, tuple[Value, list[int | None]]] = {}  # each with its declared shape
        named = [*model.named_parameters(), *model.named_buffers()] if isinstance(model, Module) else []
        self._names = {id(each): name for name, each in named}

    def _value_of(self, operand: Any, low: DType | None = None) -> Any:
        """Return an operand as a value of the graph, with a master weight rounded to `low`.

        Numbers and None stay as they are."""
        if is_traced(operand):
            return operand.graph_value()
        if operand is None or isinstance(operand, bool | int | float | np.generic):
            return operand
        values = as_array(operand)
        source = getattr(operand, "_viewed", None)
        if low is not None and values.dtype == FLOAT32 and is_master(operand if source is None else source):
            values = values.astype(low)
        return self.graph.constant(values, name=self._names.get(id(operand), ""))

    def on_event(self, event: events.Event) -> None:
        """Add the op to the graph, if it depends on the input or draws random numbers."""
        options = dict(event.options)
        indices = self.guard.take_traced_indices(options["key"]) if event.op in ("index", "index_put") else {}
        is_random = event.op == "dropout" or bool(options.get("dropout_p"))
        if not (indices or is_random or any(map(is_traced, event.inputs))):
            return  # its result is a constant, already computed under the policy
        if indices:
            options["key"] = tuple(indices.get(place, part) for place, part in enumerate(options["key"]))
        (output,) = event.outputs
        if not isinstance(output, Tensor):
            self.guard.refuse(f"{event.op} of a plain array would be frozen; make that array an amp.tensor")
        self.graph.scope = f"{event.module}/{event.op}" if event.module else event.op
        low = None if event.policy is None or event.decision.reads_masters_whole else event.policy.dtype
        operands = [self._value_of(operand, low) for operand in event.inputs]
        try:
            value = lower(self.graph, event, operands, options, output.numpy())
        except NotImplementedError as error:
            self.guard.refuse(f"{error}" + (f" (in the module {event.module!r})" if event.module else ""))
        has_fixed_shape = event.op != "index" or all(part.dtype != BOOL for part in indices.values())
        self.guard.trace_result(output, replace(value, shape=output.shape), has_fixed_shape)

    def add_input(self, name: str, leaf: Any) -> Any:
        """Return a traced copy of an array. Any other value, such as a flag, is a setting of the model."""
        if not hasattr(leaf, "dtype"):
            return leaf
        example = tensor(leaf).numpy()
        self.inputs.append(Value(self.graph, self.graph.unique_name(name), example.dtype, example.shape))
        return TracedTensor(example, self.guard, self.inputs[-1])

    def add_output(self, name: str, result: Any) -> None:
        if not isinstance(result, Storage | np.ndarray):
            raise TypeError(f"the model's result {name!r} must be a tensor, not {type(result).__name__}")
        value = self._value_of(result)
        has_fixed_shape = not is_traced(result) or result.has_fixed_shape
        self.outputs[name] = value, [size if has_fixed_shape else None for size in value.shape]


def trace(model: Any, inputs: Any) -> bytes:
    """Return the serialized ONNX model of one call, under the `auto_cast` in force."""
    tracer = _OnnxTracer(model)
    positional, named = as_arguments(inputs)
    map_with_names = functools.partial(map_with_paths, by_field=False)
    try:
        if len(positional) == 1:
            positional = (map_with_names(tracer.add_input, positional[0], "input"),)
        else:
            positional = map_with_names(tracer.add_input, positional, "input")
        named = map_with_names(tracer.add_input, named)
        if not tracer.inputs:
            raise TypeError("inputs holds no array; pass an example array, a tuple of them, or a dict")
        with (
            assigned(dispatch.replace_result, tracer.guard.replace_result),
            assigned(events.observers, (tracer.on_event,)),
            assigned(tape.replaying, True),  # so that the example leaves running statistics alone
        ):
            results = model(*positional, **named)
        tracer.guard.require_nothing_frozen()
        map_with_names(tracer.add_output, results, "" if isinstance(results, Mapping) else "output")
        if not tracer.outputs:
            raise TypeError("the model returned no tensor, so there is nothing to export")
        return tracer.graph.serialize(tracer.inputs, tracer.outputs)
    finally:
        tracer.guard.release()

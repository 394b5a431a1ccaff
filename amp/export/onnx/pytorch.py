"""Exporting a PyTorch model to ONNX with PyTorch's own exporter."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from inspect import Parameter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from onnxscript import optimizer
from torch.export import ShapesCollection

from amp.export.onnx.axes import axes_by_input, name_axes, named_inputs
from amp.export.onnx.tables import rounding_tables
from amp.export.onnx.weights import round_weights
from amp.frontends.torch import private
from amp.frontends.torch.tensors import from_numpy
from amp.policy.policy import Policy
from amp.support.nests import as_arguments, map_leaves

_RESULTS = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool


def _as_argument(leaf: Any) -> Any:
    """Return an array or a tensor as a new tensor, since the exporter merges inputs that are one object."""
    if isinstance(leaf, np.ndarray):
        return from_numpy(leaf)
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _results(returned: Any) -> list[Any]:
    """Return what the graph computes of a model's results, without other objects such as a cache."""
    found = []
    for leaf in private.exported_leaves(returned):
        if isinstance(leaf, _RESULTS):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf):
            found += _results([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _simplify(model: ir.Model) -> None:
    """Fold constants and round the weights.

    The exporter's optimizer also fuses nodes, which moves roundings and gives a 16-bit Conv the fp32 weights
    of the batch norm after it."""
    passes.InlinePass()(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
    round_weights(model)
    ir.passes.Sequential(passes.IdentityEliminationPass(), passes.NameFixPass())(model)


def _keywords_declared(model: torch.nn.Module, named: Iterable[str]) -> AbstractContextManager[Any]:
    """Declare for a while what `forward` takes through `**kwargs`, on which dynamic shapes would fail."""
    declared = inspect.signature(model.forward).parameters
    if not (extra := [name for name in named if name not in declared]):
        return nullcontext()
    kept = [each for each in declared.values() if each.kind is not Parameter.VAR_KEYWORD]
    forward: Any = functools.partial(model.forward)
    forward.__signature__ = inspect.Signature(
        kept + [Parameter(name, Parameter.KEYWORD_ONLY) for name in extra]
    )
    return mock.patch.object(model, "forward", forward)


def _trace(
    model: torch.nn.Module, positional: tuple[Any, ...], named: dict[str, Any], shapes: ShapesCollection
) -> Any:
    """Return the exporter's program for one call."""
    with (
        torch.no_grad(),  # or attention is traced by one kernel and decomposed by another
        model.register_forward_hook(lambda _module, _inputs, returned: _results(returned)),
        _keywords_declared(model, named if shapes else ()),
    ):
        dynamic = shapes.dynamic_shapes(model, positional, named) if shapes else None  # type: ignore[no-untyped-call]
        try:
            return torch.onnx.export(
                model,
                positional,
                kwargs=named,
                dynamic_shapes=dynamic,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            if shapes:
                error.add_note(
                    "If it exports without dynamic_axes, give an example in which each named axis is at "
                    "least 2 long, or name fewer axes."
                )
            raise


def export(model: torch.nn.Module, inputs: Any, path: Path, policy: Policy, dynamic_axes: Any) -> None:
    """Write one call of the model to `path`, under the policy, whose `auto_cast` is in force."""
    positional, named = as_arguments(map_leaves(_as_argument, inputs))
    tensors = named_inputs(model, positional, named)
    axes = axes_by_input(dynamic_axes, tensors)
    shapes = ShapesCollection()  # type: ignore[no-untyped-call]
    for key in filter(axes.get, axes):
        shapes[tensors[key]] = dict.fromkeys(axes[key], torch.export.Dim.AUTO)

    @torch.no_grad()
    def run() -> list[torch.Tensor]:
        args, kwargs = map_leaves(_as_argument, (positional, named))
        return _results(model(*args, **kwargs))

    with rounding_tables(model, policy, run):
        program = _trace(model, positional, named, shapes)
    graph = program.model.graph
    if not graph.outputs:
        raise TypeError("the model returned no tensor, so there is nothing to export")
    _simplify(program.model)
    if shapes:
        name_axes(graph, axes, program.exported_program.range_constraints)
    weights = (each.const_value for each in graph.initializers.values())
    if sum(each.nbytes for each in weights if each is not None) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            "the weights exceed the 2 GB that one ONNX file holds; call amp.apply(model, policy) and then "
            "torch.onnx.export, which puts them in a second file"
        )
    path.write_bytes(program.model_proto.SerializeToString())

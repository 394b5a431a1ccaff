"""The axes of a PyTorch model's inputs whose size may vary, and their names in the graph."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch

from amp.support.messages import unknown
from amp.support.nests import map_with_paths
from amp.support.warnings import InputWarning, warn

Axes = dict[int, str]
_FORMS = 'pass {0: "batch"} for every input, or {"input_ids": {0: "batch", 1: "tokens"}} by input'


def named_inputs(
    model: torch.nn.Module, positional: tuple[Any, ...], named: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """Return the tensors of a call in the graph's order, by the name of their argument and their key path."""
    arguments = {**inspect.signature(model.forward).bind_partial(*positional).arguments, **named}
    found: dict[str, Any] = {}
    map_with_paths(found.setdefault, arguments)
    return {key: leaf for key, leaf in found.items() if isinstance(leaf, torch.Tensor)}


def _is_axes(given: Any) -> bool:
    return isinstance(given, Mapping) and all(
        isinstance(axis, int) and isinstance(name, str) and name for axis, name in given.items()
    )


def axes_by_input(given: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, Axes]:
    """Return the named axes of each input, counted from the front, or raise if they misfit the example."""
    if _is_axes(given):
        for axis in given:
            if not any(-each.ndim <= axis < each.ndim for each in tensors.values()):
                raise ValueError(f"dynamic_axes names the axis {axis}, which no input has")
        given = {
            key: {axis: name for axis, name in given.items() if -each.ndim <= axis < each.ndim}
            for key, each in tensors.items()
        }
    elif not isinstance(given, Mapping) or not all(map(_is_axes, given.values())):
        raise TypeError(f"dynamic_axes cannot be {given!r:.200}; {_FORMS}")
    found: dict[str, Axes] = {key: {} for key in tensors}
    first_uses: dict[str, tuple[str, int]] = {}
    for key, axes in given.items():
        if key not in tensors:
            raise unknown("input in dynamic_axes", key, tensors)
        shape = tuple(tensors[key].shape)
        for axis, name in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ValueError(f"dynamic_axes names the axis {axis} of {key!r}, whose shape is {shape}")
            first, size = first_uses.setdefault(name, (key, shape[axis]))
            if size != shape[axis]:
                raise ValueError(
                    f"the axis {name!r} has the size {size} in {first!r} and {shape[axis]} in {key!r}; "
                    "axes of one name are equally long, so give each input its own names"
                )
            found[key][axis % len(shape)] = name
    return found


def _check_limits(axis: str, least: float, most: float) -> None:
    """Raise if the trace holds for one size of an axis alone, and warn if only for some."""
    if least == most:
        raise ValueError(
            f"{axis} cannot vary: the model or another input fixes it at {least:.0f}. Name it in every "
            "input that has it, or leave it out of dynamic_axes"
        )
    if least > 2 or most < math.inf:  # the exporter assumes at least 2 of its own accord
        warn(
            f"{axis} was traced for sizes from {least:.0f} to {most:.0f}; if the model's code branches on "
            "that size, the graph is wrong for others, which need an export of their own",
            InputWarning,
        )


def name_axes(graph: ir.Graph, axes: Mapping[str, Axes], ranges: Mapping[Any, Any]) -> None:
    """Put the user's names in place of the exporter's symbols, whose possible sizes are in `ranges`.

    PyTorch's own renaming gives up if an argument is no tensor."""
    if len(graph.inputs) != len(axes):
        raise TypeError("with dynamic_axes, pass the example's tensors in lists, tuples and dicts alone")
    limits = {str(symbol): (float(each.lower), float(each.upper)) for symbol, each in ranges.items()}
    names: dict[str, str] = {}
    for value, (key, named) in zip(graph.inputs, axes.items(), strict=True):
        assert value.shape is not None
        for axis, name in named.items():
            size = value.shape[axis]
            least, most = (size, size) if isinstance(size, int) else limits.get(str(size), (0, math.inf))
            _check_limits(f"the axis {name!r} of {key!r}", least, most)
            names.setdefault(str(size), name)
    for value in (*graph.inputs, *(each for node in graph.all_nodes() for each in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([_renamed(size, names) for size in value.shape])


def _renamed(size: int | ir.SymbolicDim, names: Mapping[str, str]) -> int | str | None:
    """Return a size, which may be an expression such as `2*s77`, with these names for its symbols."""
    if isinstance(size, int):
        return size
    text = size.value
    return text and (names.get(text) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text))

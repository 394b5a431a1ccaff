"""Storing the weights of PyTorch's graph in 16 bits, where that changes no result."""

from __future__ import annotations

import onnx_ir as ir

from amp import kernels
from amp.support.dtypes import BFLOAT16, FLOAT16

_LOW = {ir.DataType.FLOAT16: FLOAT16, ir.DataType.BFLOAT16: BFLOAT16}
# These only move or pick values, so a rounding after them may as well come before.
_MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


def _dtypes_read(value: ir.Value) -> set[ir.DataType]:
    """Return the dtypes in which the graph computes with an fp32 value, or returns it."""
    found = {ir.DataType.FLOAT} if value.is_graph_output() else set()
    for node in value.consumers():
        if node.op_type == "Cast":
            found.add(ir.DataType(node.attributes["to"].as_int()))
        elif node.op_type in _MOVES:
            found.update(*map(_dtypes_read, node.outputs))
        elif node.op_type not in ("Shape", "Size"):
            found.add(ir.DataType.FLOAT)
    return found


def _retype(value: ir.Value, low: ir.DataType) -> None:
    """Give a value the dtype `low`, and likewise what is moved from it, up to the casts that round it."""
    value.type = ir.TensorType(low)
    for node, place in tuple(value.uses()):
        if node.op_type == "Cast":
            node.op_type = "Identity"
            node.attributes.clear()
        elif node.op_type == "Concat":  # whose other parts may be fp32
            widen = ir.node("Cast", [value], {"to": ir.DataType.FLOAT})
            node.prepend(widen)
            node.replace_input_with(place, widen.outputs[0])
        elif node.op_type in _MOVES:
            for output in node.outputs:
                _retype(output, low)


def round_weights(model: ir.Model) -> None:
    """Store in 16 bits each fp32 weight that is rounded to them before every use.

    One that is also read whole, as a table tied to the output layer may be, keeps its one fp32 copy."""
    for weight in model.graph.initializers.values():
        if weight.dtype != ir.DataType.FLOAT or weight.const_value is None:
            continue
        low, *others = _dtypes_read(weight) or {ir.DataType.FLOAT}
        if low in _LOW and not others:
            rounded = kernels.cast(weight.const_value.numpy(), _LOW[low])
            weight.const_value = ir.Tensor(rounded, low, name=weight.name)
            _retype(weight, low)
